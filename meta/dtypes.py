"""Kinds of dtype, and the rules that give a result's dtype and an accumulator's."""

import math
from collections.abc import Collection
from typing import Any

import torch

from .errors import refusal

BOOL = frozenset({torch.bool})
WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
COMPLEXES = frozenset({torch.complex64, torch.complex128})
INEXACT = FLOATS | COMPLEXES
ORDERED = BOOL | INTEGERS | FLOATS
STANDARD = ORDERED | COMPLEXES

_COMPUTED_IN = {
    **dict.fromkeys(HALVES, torch.float32),
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    torch.uint32: torch.int64,
    torch.complex32: torch.complex64,
}


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def computation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in: it holds every value, in 32 bits or more."""
    return _COMPUTED_IN.get(dtype, dtype)


def widest_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The most precise dtype of the same kind that is cheap on `device`.

    float64 runs at 1/64 speed on consumer GPUs, so only the CPU widens to it.
    """
    if device.type == "cpu" and is_inexact(dtype):
        return torch.complex128 if dtype.is_complex else torch.float64
    return computation_dtype(dtype)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """torch sums and multiplies bools and integers as int64."""
    return dtype if is_inexact(dtype) else torch.int64


def inexact_dtype(dtype: torch.dtype) -> torch.dtype:
    """Bools and integers become the default float."""
    return dtype if is_inexact(dtype) else torch.get_default_dtype()


def value_range(dtype: torch.dtype) -> tuple[float, float]:
    """The least and greatest value of an ordered dtype."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(
    dtype: torch.dtype,
    allowed: Collection[torch.dtype],
    kind: type[Exception] = NotImplementedError,
    role: str = "the input",
) -> None:
    if not isinstance(dtype, torch.dtype):
        raise refusal(TypeError, f"dtype must be a torch.dtype, but got {dtype!r}")
    if dtype not in allowed:
        names = ", ".join(sorted(map(dtype_name, allowed)))
        raise refusal(kind, f"{role} has dtype {dtype_name(dtype)}; convert it to one of {names}")


def promoted(left: Any, right: Any) -> torch.dtype:
    """torch's promotion of two tensors, in which a 0-d one matters only if of a higher kind."""
    if bool(left.ndim) == bool(right.ndim):
        return torch.promote_types(left.dtype, right.dtype)
    strong, weak = (left.dtype, right.dtype) if left.ndim else (right.dtype, left.dtype)
    if torch.can_cast(weak, strong):
        return strong
    if weak.is_complex and strong.is_floating_point:
        return strong.to_complex()
    return torch.promote_types(strong, weak)


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """The signed integer of the same width."""
    return {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def infinity_bits(dtype: torch.dtype) -> int:
    """Infinity read as an integer, which every NaN exceeds in size. 0 if `dtype` has none."""
    if not dtype.is_floating_point:
        return 0
    return (1 << (8 * dtype.itemsize - 1)) - int(1 / torch.finfo(dtype).eps)
