"""Errors for bad input: eager's exception types, prefixed with the function that was called."""

from typing import Any

import torch


def refusal[E: Exception](kind: type[E], reason: str) -> E:
    """An exception for bad input. `reason` gives the value and the remedy."""
    error: Any = kind(reason)
    if not torch.compiler.is_dynamo_compiling():  # Dynamo cannot edit an exception
        error.unblamed = reason
    return error


def blame(error: Exception, function: str) -> None:
    """Name `function` in a refusal on its way up. The outermost caller has the last word."""
    if not torch.compiler.is_dynamo_compiling() and (reason := getattr(error, "unblamed", None)):
        error.__init__(f"{function}(): {reason}")  # NumPy's AxisError ignores `args`


def rank_outside(length: int, rank_bound: int | None = None) -> RuntimeError:
    """What every implementation of `kth` raises, as only they see the ranks."""
    if rank_bound is not None and rank_bound < length:
        return refusal(
            RuntimeError, f"expected ranks in [0, rank_bound={rank_bound}), but one is out of range"
        )
    return refusal(
        RuntimeError,
        f"a rank lies outside a row of {length} elements; ranks count from 0, "
        "and a quantile lies in [0, 1]",
    )
