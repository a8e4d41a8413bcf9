"""The `out=` argument: eager's rules for its dtype, its device and resizing it."""

import enum
import warnings
from typing import Any

import torch

from ..meta import TensorLike, TensorMeta, refusal, sizes
from ..meta.dtypes import dtype_name, is_inexact
from ..prims import convert_element_type
from ..prims.prim import check_operand


class Out(enum.Enum):
    EXACT = enum.auto()  # `out` has the result's dtype
    CASTS = enum.auto()  # a lone result is cast to `out`, but not down to a lower kind
    SETS_DTYPE = enum.auto()  # `out` stands for `dtype=`
    SETS_INEXACT_DTYPE = enum.auto()  # the same, for an input that needs no `dtype=`
    TRUTH = enum.auto()  # `out` is bool or uint8

    def allows(self, result: torch.dtype, target: torch.dtype) -> bool:
        if self is Out.TRUTH:
            return target in (torch.bool, torch.uint8)
        return torch.can_cast(result, target) if self is Out.CASTS else result == target


def _wrong_dtype(target: TensorLike, expected: torch.dtype) -> RuntimeError:
    return refusal(
        RuntimeError,
        f"out has dtype {dtype_name(target.dtype)}, but the result is {dtype_name(expected)}; "
        "pass an out of that dtype",
    )


def aimed_at(target: Any, rule: Out, input: TensorLike, kwargs: dict[str, Any]) -> TensorLike:
    """Adapt a call so that its result has the precision of `target`. Gives the input to use."""
    if isinstance(target, (tuple, list)):
        return input
    check_operand(target)
    if rule is Out.SETS_DTYPE or (rule is Out.SETS_INEXACT_DTYPE and is_inexact(input.dtype)):
        if kwargs.get("dtype") not in (None, target.dtype):
            raise _wrong_dtype(target, kwargs["dtype"])
        if rule is Out.SETS_INEXACT_DTYPE and not is_inexact(target.dtype):
            raise _wrong_dtype(target, input.dtype)
        kwargs["dtype"] = target.dtype
    elif rule is Out.CASTS and is_inexact(input.dtype):
        wide = torch.promote_types(input.dtype, target.dtype.to_real())
        return input if wide == input.dtype else convert_element_type(input, wide)
    return input


def _check(result: TensorLike, target: TensorLike, rule: Out, input: TensorLike) -> None:
    check_operand(target)
    if not rule.allows(result.dtype, target.dtype):
        raise _wrong_dtype(target, result.dtype)
    if target.device != result.device:
        raise refusal(
            RuntimeError, f"out is on {target.device}, but the input on {result.device}; move it"
        )
    if target is input and isinstance(input, torch.Tensor) and target.shape != result.shape:
        raise refusal(
            RuntimeError,
            f"out is the input, which would be resized to {tuple(result.shape)}; pass another out",
        )
    if result.requires_grad or (target.requires_grad and torch.is_grad_enabled()):
        raise refusal(
            RuntimeError,
            "out= does not support automatic differentiation, but an argument requires grad; "
            "drop out=, or use torch.no_grad()",
        )


def _store(result: TensorLike, target: TensorLike) -> TensorLike:
    fits = target.ndim == result.ndim and all(
        sizes.known(a, "==", b) for a, b in zip(target.shape, result.shape, strict=True)
    )
    if isinstance(target, TensorMeta):
        return target if fits else TensorMeta(result.shape, target.dtype, device=target.device)
    if not fits and target.shape != result.shape:
        if target.numel():
            warnings.warn(
                f"An output with one or more elements was resized from {tuple(target.shape)} to "
                f"{tuple(result.shape)}; pass an empty out, or one of the right shape",
                stacklevel=6,
            )
        target.resize_(result.shape)
    return target.copy_(result)


def write_out(results: Any, out: Any, rule: Out, input: TensorLike = None) -> Any:
    """Store one result or a tuple of them. Nothing is changed unless every check passes."""
    if not isinstance(results, tuple):
        _check(results, out, rule, input)
        return _store(results, out)
    if not isinstance(out, (tuple, list)) or len(out) != len(results):
        raise refusal(TypeError, f"out must be a tuple of {len(results)} tensors")
    if isinstance(out[0], torch.Tensor) and len(set(map(id, out))) < len(out):
        raise refusal(ValueError, "out holds one tensor twice; pass one for each result")
    for result, target in zip(results, out, strict=True):
        _check(result, target, Out.EXACT, input)
    return type(results)([_store(*pair) for pair in zip(results, out, strict=True)])
