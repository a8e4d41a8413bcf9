"""The calling convention of NumPy's elementwise functions: weak numbers, out, where and dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import prims
from ...meta import Shape, TensorLike, refusal, sizes
from ...prims.prim import check_operand, is_operand
from ...prims.scalar import where as choose
from ...prims.tracing import leaves, one_or_tuple
from ..pipeline import broadcast_to
from ..registry import publish
from .operands import as_operand, cast, constant
from .pipeline import ArrayLike, as_mask
from .promotion import as_dtype, promoted
from .registry import check_same_kind, renamed, store

# From operands, some of them weak numbers, and the `dtype` that was asked for, to the results.
type Compute = Callable[[Sequence[Any], torch.dtype | None], Any]

_CHOOSE = prims.Elementwise(choose)


def is_weak(value: Any) -> bool:
    """A Python number takes the dtype of the other operand, if that is of its kind or higher."""
    return type(value) in (bool, int, float, complex)


def typed(operands: Sequence[Any], dtype: torch.dtype) -> list[TensorLike]:
    """The operands, with each weak number as a `dtype`."""
    like = next(filter(is_operand, operands))
    return [constant(x, dtype, like) if is_weak(x) else x for x in operands]


def _common_shape(operands: Sequence[TensorLike]) -> Shape:
    try:
        return sizes.broadcast_shapes(*(x.shape for x in operands))
    except RuntimeError as error:
        raise refusal(ValueError, str(error)) from None


def broadcasting_map(function: prims.Elementwise, operands: Sequence[TensorLike]) -> Any:
    shape = _common_shape(operands)
    return prims.map(function, *(broadcast_to(x, shape) for x in operands))


def _operands(values: Sequence[ArrayLike]) -> list[Any]:
    """Operands of prims on one device. Weak numbers stay as they are, unless all are such."""
    if all(map(is_weak, values)):
        return [constant(value, promoted(*values), as_operand(0)) for value in values]
    like = next(filter(is_operand, values), None)
    return [value if is_weak(value) else as_operand(value, like) for value in values]


def _targets(out: Any, count: int) -> Sequence[TensorLike | None]:
    """Where each of `count` results goes. None stands for a new tensor."""
    if out is None or out is ...:
        return [None] * count
    targets = out if isinstance(out, tuple) else (out,)
    if len(targets) != count:
        raise refusal(TypeError, f"out must be a tuple of {count} tensor(s)")
    for target in targets:
        if target is not None:
            check_operand(target)
    return targets


def _masked(result: TensorLike, target: TensorLike | None, where: ArrayLike) -> TensorLike:
    """Where the mask is false, `target` keeps its values. With no target they are 0."""
    check_same_kind(result.dtype, target)
    if where is not True and where is not None:
        result = broadcast_to(result, _common_shape([result, as_operand(where, result)]))
    if target is not None:
        result = broadcast_to(cast(result, target.dtype), _common_shape([result, target]))
    if (mask := as_mask(where, result)) is None:
        return result
    kept = constant(0, result.dtype, result) if target is None else target
    return broadcasting_map(_CHOOSE, [mask, result, kept])


def apply(compute: Compute, values: Sequence[ArrayLike], out: Any, where: Any, dtype: Any) -> Any:
    results = leaves(compute(_operands(values), None if dtype is None else as_dtype(dtype)))
    targets = _targets(out, len(results))
    masked = [_masked(*pair, where) for pair in zip(results, targets, strict=True)]
    return one_or_tuple(store(masked, targets))


def ufunc[F: Callable[..., Any]](body: F) -> F:
    """Register `refs.numpy.<name>`, for a `body` that calls `apply`."""
    return publish(f"numpy.{body.__name__}", body, lambda args, kwargs: body(*args, **kwargs))


def _doc(name: str, example: str, shown: str) -> str:
    return f"""As `numpy.{name}`.

    >>> refs.numpy.{name}({example}).tolist()
    {shown}
    """


def unary(name: str, compute: Compute, shown: str) -> Any:
    def function(
        x: ArrayLike, /, out: Any = None, *, where: ArrayLike = True, dtype: Any = None
    ) -> TensorLike:
        return apply(compute, [x], out, where, dtype)

    return ufunc(renamed(function, name, _doc(name, "[-math.inf, 0.0, math.inf]", shown)))


def binary(name: str, compute: Compute, shown: str) -> Any:
    def function(
        x1: ArrayLike,
        x2: ArrayLike,
        /,
        out: Any = None,
        *,
        where: ArrayLike = True,
        dtype: Any = None,
    ) -> TensorLike:
        return apply(compute, [x1, x2], out, where, dtype)

    return ufunc(renamed(function, name, _doc(name, "[-7, 0, 2], 2", shown)))
