"""A kernel's view of its tensors: real arrays, walked along as few axes as their strides allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta import Dims, TensorMeta, dense_strides, memory_order, other_dims
from ..scalar import Function, Scalar, from_parts
from ..scalar.expr import arguments


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array, in elements


class Layout(NamedTuple):
    """Axes from outermost to innermost. Each list has at least one, if only of size 1."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    revisits: int = 1  # the size of the last kept axis but one, if in memory it is the innermost


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_2(value: float) -> int:
    """Return the least power of two that is not less than `value`, and at least 1."""
    return 1 << (max(math.ceil(value), 1) - 1).bit_length()


def round_down_to_power_of_2(value: float) -> int:
    """Return the greatest power of two that is not greater than `value`, and at least 1."""
    return 1 << (max(int(value), 1).bit_length() - 1)


def footprint(x: TensorMeta) -> int:
    """The bytes that `x` really holds, however far it is broadcast."""
    held = (size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    return torch.Size(held).numel() * x.dtype.itemsize


def _coalesced(dims: Sequence[int], arrays: Sequence[TensorMeta]) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    for dim in dims:
        axis = Axis(arrays[0].shape[dim], tuple(x.strides[dim] for x in arrays))
        if axis.size == 1:
            continue
        if axes and axes[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = Axis(axes.pop().size * axis.size, axis.strides)
        axes.append(axis)
    return tuple(axes) or (Axis(1, (0,) * len(arrays)),)


def layout_of(arrays: Sequence[TensorMeta], dims: Dims) -> Layout:
    """The axes of same-shaped arrays, in the memory order of the largest."""
    order = memory_order(*sorted(arrays, key=_weight, reverse=True))
    kept = _coalesced([dim for dim in order if dim not in dims], arrays)
    return Layout(kept, _coalesced([dim for dim in order if dim in dims], arrays))


def _weight(x: TensorMeta) -> int:
    return 0 if x.device.type == "meta" else footprint(x)


def over_rows(result: TensorMeta, shape: Sequence[int], dims: Dims) -> TensorMeta:
    """The result of a reduction over `dims`, as an array of the whole `shape`."""
    strides = dict(zip(other_dims(dims, len(shape)), result.strides, strict=True))
    return TensorMeta(
        shape, result.dtype, [strides.get(dim, 0) for dim in range(len(shape))], result.device
    )


def position_array(shape: Sequence[int], dims: Dims) -> TensorMeta:
    """An array with no memory, in which each element's offset is its `position`."""
    strides = dict(zip(dims, dense_strides([shape[dim] for dim in dims]), strict=True))
    return TensorMeta(shape, torch.int64, [strides.get(d, 0) for d in range(len(shape))], "meta")


def real_arrays(tensors: Sequence[TensorMeta]) -> list[TensorMeta]:
    """Each complex tensor as two real ones."""
    arrays = []
    for x in tensors:
        part = TensorMeta(x.shape, x.dtype.to_real(), [2 * s for s in x.strides], x.device)
        arrays += [part, part] if x.dtype.is_complex else [x]
    return arrays


def real_views(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that `real_arrays` describes."""
    views = []
    for x in map(resolve_lazy_view, tensors):
        views += torch.view_as_real(x).unbind(-1) if x.is_complex() else [x]
    return views


def resolve_lazy_view(x: Tensor) -> Tensor:
    """Return `x` with a lazy conjugation or negation carried out, and the same strides."""
    if not (x.is_conj() or x.is_neg()):
        return x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (
        x.as_strided((span,), (1,)).resolve_conj().resolve_neg().as_strided(x.shape, x.stride(), 0)
    )


def over_reals(function: Function) -> Function:
    """The same function, with each complex argument and result as two real ones."""
    counts = [2 if dtype.is_complex else 1 for dtype in function.params]
    args = arguments(
        d.to_real() for d, n in zip(function.params, counts, strict=True) for _ in range(n)
    )
    parts = map(Scalar, args)
    results = function(*(from_parts(*(next(parts) for _ in range(n))).expr for n in counts))
    return Function.over(args, [part.expr for x in results for part in Scalar(x).parts])
