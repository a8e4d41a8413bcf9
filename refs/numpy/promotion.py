"""NumPy's dtype rules, on torch dtypes. bfloat16 is promoted as float16 is."""

import functools
from typing import Any

import numpy as np
import torch

from ...meta import dtypes, refusal
from ...prims.scalar.expr import NUMPY_TYPES

SUPPORTED = dtypes.STANDARD | dtypes.WIDE_UNSIGNED
REAL = SUPPORTED - dtypes.COMPLEXES
INTEGRAL = REAL - dtypes.FLOATS  # with bool

_FROM_NUMPY = {np.dtype(kind): dtype for dtype, kind in NUMPY_TYPES.items()}


def as_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for a torch dtype, a NumPy one, a Python type or a name."""
    if not isinstance(dtype, torch.dtype):
        try:
            dtype = _FROM_NUMPY[np.dtype(dtype).newbyteorder("=")]
        except (TypeError, KeyError):
            raise refusal(
                TypeError, f"{dtype!r} is not a dtype of tensors; use a bool or numeric one"
            ) from None
    dtypes.check_dtype(dtype, SUPPORTED, TypeError, "an argument")
    return dtype


def promoted(*operands: torch.dtype | complex) -> torch.dtype:
    """`np.result_type` of dtypes and Python numbers, which matter only if of a higher kind."""
    halves = {x for x in operands if isinstance(x, torch.dtype)} & dtypes.HALVES
    kinds = [NUMPY_TYPES.get(x, np.float16) if isinstance(x, torch.dtype) else x for x in operands]
    dtype = _FROM_NUMPY[np.result_type(*kinds)]
    return functools.reduce(torch.promote_types, halves) if dtype == torch.float16 else dtype


def total_dtype(dtype: torch.dtype) -> torch.dtype:
    """Bools and integers are summed and multiplied in 64 bits, and unsigned ones stay so."""
    return dtypes.sum_dtype(dtype) if dtype.is_signed or dtype == torch.bool else torch.uint64


def mean_dtype(dtype: torch.dtype) -> torch.dtype:
    """Bools and integers are averaged in float64."""
    return dtype if dtypes.is_inexact(dtype) else torch.float64
