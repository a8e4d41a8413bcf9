"""Layer, group and RMS normalization.

A row is measured in a unit of its own, so its residual and gain may be far from 1, and so would
their cotangents be. So each is differentiated as its effect on the result: a shift and a stretch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import prims
from ..meta import Dims, Size, TensorLike, dtypes, memory_order, reduced_shape, refusal, sizes
from ..prims import Monoid
from ..prims.movement import spread
from ..prims.prim import check_operand
from ..prims.scalar import Scalar, detach, fold, hypot, sqrt, surrogate
from . import pipeline
from .moments import NO_MOMENTS, Moments
from .norms import Squares
from .pipeline import broadcast_to, follows_cpu, for_several_readers, require_elements, reshape_all
from .registry import ref


def _least_unit(eps: float) -> float:
    """Values far below `sqrt(eps)` need no scaling up: eps drowns their squares anyway."""
    return 2.0 ** math.floor(math.log2(eps) / 2) if 0 < eps < math.inf else 0.0


def _inverse_root(mean_square: Scalar, eps: float, unit: Scalar) -> Scalar:
    """`1 / sqrt(mean_square + eps)`, in `unit`s."""
    if mean_square.dtype.is_complex:
        return (mean_square + eps / unit / unit) ** -0.5
    plain = 1 / sqrt(mean_square + eps / unit / unit)
    return (
        surrogate(1 / hypot(sqrt(mean_square), math.sqrt(eps) / unit), plain) if eps > 0 else plain
    )


def _with_stretch(gain: Scalar) -> Scalar:
    return surrogate(gain, gain / detach(gain))


def _stretch_share(cotangent: Scalar, gain: Scalar, deviation: Scalar) -> Scalar:
    """An element's share of the cotangent of the stretch, before the factor of 1/std/count."""
    stretch = gain / detach(gain)
    return -cotangent * (stretch * stretch * (deviation * gain)).conj()


@functools.cache
def _standardizing(eps: float, reported: torch.dtype, device: torch.device) -> Monoid:
    """Gives the four operands of `_standardize`, then the mean and 1/std as ATen reports them."""
    accepts_zeros = pipeline.has_costly_fallback(device)

    def gain(m: Moments) -> Scalar:
        return _inverse_root(m.exact_squares() / m.count, eps, m.unit)

    def finish(m: Moments) -> tuple[Scalar, ...]:
        report = (
            detach(x.to(reported).widened()).to(reported) for x in (m.mean(), gain(m) / m.unit)
        )
        residual = surrogate(m.residual, m.residual * detach(gain(m)))
        return detach(1 / m.unit), detach(m.pivot), residual, _with_stretch(gain(m)), *report

    def derivative(x: Scalar, m: Moments, cotangents: Sequence[Scalar]) -> Scalar:
        of_shift, of_stretch = (cotangent / m.count for cotangent in cotangents[2:4])
        share = of_shift + _stretch_share(of_stretch, gain(m), m.deviation(x.widened()))
        return share * detach(gain(m) / m.unit)

    return Monoid(
        lift=lambda x: Moments.of(x.widened()),
        merge=lambda m: m.merged(_least_unit(eps)),
        shortcut=lambda m: m.merged_unscaled(accepts_zeros),
        identity=NO_MOMENTS,
        finish=finish,
        derivative=derivative,
    )


def _standardize(x: Scalar, scale: Scalar, pivot: Scalar, residual: Scalar, gain: Scalar) -> Scalar:
    x = x.widened()
    standard = surrogate(((x * scale - pivot) - residual) * gain, x * detach(scale * gain))
    return (standard - surrogate(0, residual)) * surrogate(1, gain)


@functools.cache
def _rescaling(eps: float, device: torch.device) -> Monoid:
    accepts_zeros = pipeline.has_costly_fallback(device)

    def scale_and_gain(state: tuple[Scalar, Squares]) -> tuple[Scalar, Scalar]:
        count, (unit, total) = state
        return detach(1 / unit), _inverse_root(total / count, eps, unit)

    def finish(state: tuple[Scalar, Squares]) -> tuple[Scalar, Scalar]:
        scale, gain = scale_and_gain(state)
        return scale, _with_stretch(gain)

    def derivative(x: Scalar, state: tuple[Scalar, Squares], cotangents: Any) -> Scalar:
        scale, gain = scale_and_gain(state)
        share = _stretch_share(cotangents[1] / state[0], gain, x.widened() * scale)
        return share * detach(scale * gain).conj()

    def shortcut(state: tuple[Scalar, Squares]) -> Any:
        holds, squares = state[1].merged_unscaled(accepts_zeros)
        return holds, (fold.sum(state[0]), squares)

    return Monoid(
        lift=lambda x: (1, Squares.of(x.widened(), conjugating=False)),  # as in eager
        merge=lambda state: (fold.sum(state[0]), state[1].merged(_least_unit(eps))),
        shortcut=shortcut,
        identity=(0, Squares(0, 0)),
        finish=finish,
        derivative=derivative,
    )


def _rescale(x: Scalar, scale: Scalar, gain: Scalar) -> Scalar:
    zero = scale.zeros_like()
    return _standardize(x, scale, zero, zero, gain)


@functools.cache
def _affine(normalize: Any, weighted: bool, biased: bool, dtype: torch.dtype) -> prims.Elementwise:
    def function(*operands: Scalar) -> Scalar:
        split = len(operands) - weighted - biased
        y = normalize(*operands[:split])
        y = y * operands[split].widened() if weighted else y
        return (y + operands[-1].widened() if biased else y).to(dtype)

    return prims.Elementwise(function)


def _trailing_dims(
    input: TensorLike,
    shape: Sequence[Size],
    parameters: Sequence[TensorLike],
    if_too_long: type[Exception] = RuntimeError,
) -> Dims:
    if not isinstance(shape, (tuple, list)):
        raise refusal(TypeError, f"normalized_shape must be a tuple of sizes, but got {shape!r}")
    shape = [sizes.as_size(size, "a size in normalized_shape") for size in shape]
    if not 1 <= len(shape) <= input.ndim:
        raise refusal(
            if_too_long if shape else RuntimeError,
            f"normalized_shape {tuple(shape)} must be the end of the shape {tuple(input.shape)}",
        )
    remedy = "normalized_shape must be the end of the input's shape, and that of weight and bias"
    sizes.require_same_shape(input.shape[-len(shape) :], shape, remedy)
    for parameter in parameters:
        sizes.require_same_shape(parameter.shape, shape, remedy)
    return tuple(range(input.ndim - len(shape), input.ndim))


def _statistics_dtype(input: TensorLike, parameters: Sequence[TensorLike]) -> torch.dtype:
    """Half inputs may have float32 parameters. On the CPU the statistics follow those."""
    wide = dtypes.computation_dtype(input.dtype)
    for parameter in parameters:
        allowed = {input.dtype, wide} & {parameters[0].dtype} or {input.dtype}
        dtypes.check_dtype(parameter.dtype, allowed, RuntimeError, "a weight or bias")
    dtypes.check_dtype(input.dtype, dtypes.FLOATS)
    if not follows_cpu(input):
        return wide
    return parameters[0].dtype if parameters else input.dtype


def _given(*parameters: TensorLike | None) -> list[TensorLike]:
    given = [parameter for parameter in parameters if parameter is not None]
    for parameter in given:
        check_operand(parameter)
    return given


@ref("native_layer_norm", out=None)
def native_layer_norm(
    input: TensorLike,
    normalized_shape: Sequence[Size],
    weight: TensorLike | None,
    bias: TensorLike | None,
    eps: float,
) -> tuple[TensorLike, ...]:
    """`layer_norm`, with the mean and 1/std that it used."""
    parameters = _given(weight, bias)
    dims = _trailing_dims(input, normalized_shape, parameters)
    monoid = _standardizing(float(eps), _statistics_dtype(input, parameters), input.device)
    x = for_several_readers(input)
    *statistics, mean, gain = prims.reduce(monoid, x, dims)
    y = prims.map(
        _affine(_standardize, weight is not None, bias is not None, input.dtype),
        x,
        *(spread(part, x.shape, dims) for part in statistics),
        *(broadcast_to(for_several_readers(parameter), x.shape) for parameter in parameters),
        contiguous=True,
    )
    return y, *reshape_all((mean, gain), reduced_shape(x.shape, dims, keepdim=True))


@ref("layer_norm", out=None)
def layer_norm(
    input: TensorLike,
    normalized_shape: Sequence[Size],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> TensorLike:
    """Zero mean and unit variance over the trailing dims, as `torch.layer_norm`.

    >>> refs.layer_norm(torch.tensor([1e30, 3e30]), (2,))
    tensor([-1.,  1.])
    """
    return native_layer_norm(input, normalized_shape, weight, bias, eps)[0]


@ref("rms_norm", out=None)
def rms_norm(
    input: TensorLike,
    normalized_shape: Sequence[Size],
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> TensorLike:
    """Unit mean square over the trailing dims, as `torch.rms_norm`.

    >>> refs.rms_norm(torch.tensor([-1e30, 7e30]), (2,))
    tensor([-0.2000,  1.4000])
    """
    dims = _trailing_dims(input, normalized_shape, _given(weight), ValueError)
    dtypes.check_dtype(input.dtype, dtypes.INEXACT)
    if eps is None:
        eps = torch.finfo(dtypes.computation_dtype(input.dtype)).eps
    x = for_several_readers(input)
    statistics = prims.reduce(_rescaling(float(eps), input.device), x, dims)
    return prims.map(
        _affine(_rescale, weight is not None, False, input.dtype),
        x,
        *(spread(part, x.shape, dims) for part in statistics),
        *(broadcast_to(for_several_readers(parameter), x.shape) for parameter in _given(weight)),
        contiguous=not _is_channels_last(input),
    )


def _group_norm(
    input: TensorLike, groups: int, weight: TensorLike | None, bias: TensorLike | None, eps: float
) -> tuple[TensorLike, ...]:
    groups = sizes.as_size(groups, "num_groups")
    if input.ndim < 2 or groups <= 0:
        raise refusal(
            IndexError if input.ndim < 2 else RuntimeError,
            f"expected a shape (N, C, ...) and groups, but got {tuple(input.shape)} and {groups}",
        )
    batch, channels, *rest = input.shape

    def reason() -> str:
        return f"{channels} channels do not divide into {groups} groups; change num_groups"

    sizes.require(channels, ">=", 1, RuntimeError, reason)
    sizes.require(channels % groups, "==", 0, RuntimeError, reason)
    require_elements(input, range(2, input.ndim), RuntimeError)
    parameters = _given(weight, bias)
    for parameter in parameters:
        sizes.require_same_shape(parameter.shape, (channels,), "give one weight and bias a channel")
    if input.dtype not in dtypes.FLOATS and sizes.known(batch, "==", 0):  # eager runs no kernel
        nothing = prims.reshape(input, (batch, groups))
        return prims.convert_element_type(input, input.dtype), nothing, nothing
    monoid = _standardizing(float(eps), _statistics_dtype(input, parameters), input.device)
    x, by_group = for_several_readers(input), (batch, groups, channels // groups)
    grouped = prims.reshape(x, (*by_group, *rest))
    *statistics, mean, gain = prims.reduce(monoid, grouped, range(2, grouped.ndim))
    by_channel = [prims.reshape(spread(s, by_group, (2,)), (batch, channels)) for s in statistics]
    y = prims.map(
        _affine(_standardize, weight is not None, bias is not None, input.dtype),
        x,
        *(prims.broadcast_in_dim(part, x.shape, (0, 1)) for part in by_channel),
        *(prims.broadcast_in_dim(for_several_readers(p), x.shape, (1,)) for p in parameters),
        contiguous=not (follows_cpu(input) and _is_channels_last(input)),
    )
    return y, mean, gain


def _is_channels_last(x: TensorLike) -> bool:
    return x.ndim in (4, 5) and memory_order(x) == (0, *range(2, x.ndim), 1)


@ref("native_group_norm", out=None)
def native_group_norm(
    input: TensorLike,
    weight: TensorLike | None,
    bias: TensorLike | None,
    N: Size,
    C: Size,
    HxW: Size,
    group: int,
    eps: float,
) -> tuple[TensorLike, ...]:
    """`group_norm`, with the mean and 1/std that it used."""
    y, mean, gain = _group_norm(input, group, weight, bias, eps)
    reported = mean.dtype if follows_cpu(input) else input.dtype
    return y, *(
        x if x.dtype == reported else prims.convert_element_type(x, reported) for x in (mean, gain)
    )


@ref("group_norm", out=None)
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> TensorLike:
    """Zero mean and unit variance over each group of channels, as `torch.group_norm`.

    >>> refs.group_norm(torch.tensor([[1e30, 3e30, 7e30, 5e30]]), 2)
    tensor([[-1.,  1.,  1., -1.]])
    """
    return _group_norm(input, num_groups, weight, bias, eps)[0]
