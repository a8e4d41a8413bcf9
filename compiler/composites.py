"""The torch calls that are a few lines of others, as prims for `trace`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import prims, refs
from ..meta import DimsLike, TensorLike, canonical_dim, canonical_dims, dtypes, refusal, sizes
from ..prims.movement import filled_with_size
from ..prims.scalar import FUNCTIONS, Scalar, where
from ..prims.scalar.value import result_dtype
from ..refs.pipeline import broadcast_together
from .pointwise import is_traced, pointwise
from .views import listed


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return input / other
    if rounding_mode == "floor":
        return input // other
    if rounding_mode != "trunc":
        raise refusal(RuntimeError, f"rounding_mode is {rounding_mode!r}; use floor, trunc or None")
    if dtypes.is_inexact(result_dtype(input, other)):
        return (input / other).trunc()
    return (input - FUNCTIONS["fmod"](input, other)) // other


def _where(condition: TensorLike, input: Any = None, other: Any = None) -> TensorLike:
    if input is None:
        raise NotImplementedError("where(condition) cannot be decomposed: its shape is data")
    dtypes.check_dtype(condition.dtype, {torch.bool}, RuntimeError, "the condition")
    return pointwise(where, condition, input, other)


def _masked_fill(input: TensorLike, mask: TensorLike, value: Any) -> TensorLike:
    """Unlike `where`, it promotes nothing."""
    value = value.to(input.dtype) if is_traced(value) else value
    return pointwise(FUNCTIONS["masked_fill"], input, mask, value)


def _nan_to_num(input: TensorLike, *args: Any, **kwargs: Any) -> TensorLike:
    """Not widened first, as `pointwise` would: an infinity becomes the top of its own dtype."""
    return prims.map(lambda x: FUNCTIONS["nan_to_num"](x, *args, **kwargs), input)


def _full(like: TensorLike, size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> TensorLike:
    zero = filled_with_size(like, (), 0).to(dtype or like.dtype)
    return _masked_fill(zero, zero == 0, fill_value).expand(size).contiguous()


def _without_stacklevel(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, _stacklevel=None, **kwargs: function(*args, **kwargs)


def _dot(input: TensorLike, tensor: TensorLike) -> TensorLike:
    if input.ndim != 1:
        raise refusal(RuntimeError, f"it takes vectors, not shape {input.shape}; use linalg.vecdot")
    sizes.require_same_shape(input.shape, tensor.shape, "pass vectors of one length")
    return (input * tensor).sum(0, dtype=input.dtype)


def _linalg_norm(
    input: TensorLike, ord: Any = None, dim: DimsLike = None, keepdim: bool = False, **options: Any
) -> TensorLike:
    if ord not in (None, "fro") and len(canonical_dims(dim, input.ndim)) > 1:
        raise NotImplementedError(f"linalg.norm(ord={ord!r}) of a matrix cannot be decomposed")
    return refs.norm(input, ord, dim, keepdim, **options)


def _normalize(input: TensorLike, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> TensorLike:
    return input / input.norm(p, dim, True).clamp_min(eps)


def _cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Any:
    a, b = (_normalize(x, 2, dim, eps) for x in broadcast_together(x1, x2))
    return (a * b).sum(dim)


def _sort(input: TensorLike, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    rows, dim = input if input.ndim else input[None], canonical_dim(dim, input.ndim)
    results = prims.sort(rows, dim, descending=descending)
    values, indices = results if input.ndim else (x[0] for x in results)
    # The indices of the prim itself are read as any valid answer. A copy is the one answer.
    return torch.return_types.sort((values, indices.clone() if stable else indices))


def _cross_entropy(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", **options: Any
) -> TensorLike:
    ignored = options.pop("ignore_index", -100)
    if unusual := [name for name, x in options.items() if is_traced(x) or x]:
        raise NotImplementedError(f"cross_entropy({unusual[0]}=) cannot be decomposed into prims")
    dtypes.check_dtype(target.dtype, {torch.int64}, role="the target")
    dim, counted = min(1, input.ndim - 1), target != ignored
    classes = torch.where(counted, target, 0).unsqueeze(dim)
    losses = torch.where(counted, -input.log_softmax(dim).gather(dim, classes).squeeze(dim), 0)
    if reduction not in ("none", "sum", "mean"):
        raise refusal(ValueError, f"reduction is none, sum or mean, but got {reduction!r}")
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


COMPOSITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("div", "divide"), functools.partial(pointwise, _div)),
    "rsub": lambda input, other, alpha=1: pointwise(FUNCTIONS["sub"], other, input, alpha=alpha),
    "where": _where,
    "masked_fill": _masked_fill,
    "nan_to_num": _nan_to_num,
    "new_full": _full,
    "new_zeros": lambda like, *size, **options: _full(like, listed(size), 0, **options),
    "new_ones": lambda like, *size, **options: _full(like, listed(size), 1, **options),
    "full_like": lambda input, *args, **options: _full(input, input.shape, *args, **options),
    "zeros_like": lambda input, **options: _full(input, input.shape, 0, **options),
    "ones_like": lambda input, **options: _full(input, input.shape, 1, **options),
    "softmax": _without_stacklevel(refs.softmax),
    "log_softmax": _without_stacklevel(refs.log_softmax),
    "linalg.norm": _linalg_norm,
    "linalg.vecdot": lambda x, y, dim=-1: (x.conj() * y).sum(dim),
    "dot": _dot,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "cross_entropy": _cross_entropy,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs).indices,
}
