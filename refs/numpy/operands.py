"""From what NumPy takes as an array to an operand of prims."""

from typing import Any

import numpy as np
import torch

from ... import prims
from ...meta import TensorLike, TensorMeta, refusal
from ...prims import torch_private
from ...prims.mapping import evaluate
from ...prims.movement import filled_with_size
from ...prims.prim import check_operand, is_operand
from ...prims.scalar.expr import NUMPY_TYPES, arg, const
from .promotion import as_dtype, promoted

IS_NEGATIVE = prims.Elementwise(lambda x: x < 0)


def _holds_operand(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return is_operand(value)


def _as_array(value: Any, dtype: torch.dtype | None) -> np.ndarray:
    try:
        return np.asarray(value, dtype and NUMPY_TYPES.get(dtype, np.float64))
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(type(error), f"{error}; pass numbers that make one array") from None


def _stacked(rows: Any, like: TensorLike | None) -> TensorLike:
    rows = [as_operand(row, like) for row in rows]
    if any(row.shape != rows[0].shape for row in rows):
        shapes = [tuple(row.shape) for row in rows]
        raise refusal(ValueError, f"a list holds tensors of shapes {shapes}; make them alike")
    dtype = promoted(*(row.dtype for row in rows))
    return prims.concatenate([prims.reshape(cast(x, dtype), (1, *x.shape)) for x in rows], 0)


def as_operand(value: Any, like: TensorLike | None = None) -> TensorLike:
    """A tensor as it is; an array, a list or a number in NumPy's dtype, where `like` is."""
    if is_operand(value):
        check_operand(value)
        as_dtype(value.dtype)
        return value
    if _holds_operand(value):
        return _stacked(value, like)
    if isinstance(value, np.ma.MaskedArray):
        raise refusal(TypeError, "got a masked array; pass its .data, and where=~array.mask")
    array = _as_array(value, None)
    dtype = as_dtype(array.dtype)
    if like is not None and not array.ndim:
        return constant(array.item(), dtype, like)
    if isinstance(like, TensorMeta):
        return TensorMeta(array.shape, dtype, device=like.device)
    # torch shares only memory that is writable, native, aligned and not reversed.
    shared = np.require(array, NUMPY_TYPES[dtype], ["W", "A"])
    if any(stride < 0 or stride % shared.itemsize for stride in shared.strides):
        shared = shared.copy()
    device = None if like is None else like.device
    return torch.as_tensor(shared.view(NUMPY_TYPES[dtype]), device=device)


def constant(value: Any, dtype: torch.dtype, like: TensorLike) -> TensorLike:
    """A number as a 0-d operand, so that one kernel serves every value of it."""
    number = _as_array(value, dtype)
    if number.ndim:
        raise refusal(ValueError, f"expected one number, but got shape {number.shape}")
    source = {arg(0, torch.int64): filled_with_size(like, (), 0)}
    return evaluate([const(number.item(), dtype)], source)[0]


def cast(x: TensorLike, dtype: torch.dtype) -> TensorLike:
    return x if x.dtype == dtype else prims.convert_element_type(x, dtype)


def refuse_if(is_wrong: prims.Elementwise, x: TensorLike, kind: type[Exception], why: str) -> None:
    """An error that depends on values. It is skipped where there are none to read: on shapes
    alone, under `vmap`, and while a graph is traced.
    """
    if torch_private.has_values(x) and prims.map(is_wrong, x.detach()).any():
        raise refusal(kind, why)
