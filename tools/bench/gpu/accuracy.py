"""A guard against timing wrong code. `primrefs check` is the test of accuracy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ....meta import dtypes
from .programs import Inputs

_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


def is_half(x: Tensor | nn.Module) -> bool:
    return isinstance(x, Tensor) and x.dtype in dtypes.HALVES


def upcast_inputs(inputs: Inputs) -> Inputs:
    """Eager accumulates some half ops in half precision, which is too inaccurate a reference."""
    return tuple(
        x.detach().float().requires_grad_(x.requires_grad)
        if isinstance(x, Tensor) and is_half(x)
        else x
        for x in inputs
    )


def get_tolerance(inputs: Inputs) -> float:
    uses_half = any(is_half(x) or isinstance(x, nn.Module) for x in inputs)  # models autocast
    return _HALF_TOLERANCE if uses_half else _FLOAT32_TOLERANCE


def _compute_tensor_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return 1.0
    if not expected.is_floating_point():
        return (actual != expected).float().mean().item()
    actual, expected = (x.detach().float().nan_to_num(0, 1, -1) for x in (actual, expected))
    difference, scale = (x.norm(dtype=torch.float64) for x in (actual - expected, expected))
    return (difference / scale.clamp_min(1e-30)).clamp_max(1).item()


def compute_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest error of any output, at most 1.

    It is the relative L2 error of a floating output, and the mismatch rate of any other.
    """
    return max(_compute_tensor_error(*pair) for pair in zip(actual, expected, strict=True))
