"""Where the maths has no one answer, the truth at inputs nearby shows which answers are valid."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..meta import Dims
from .arithmetic import Array, rounded
from .bounded import Bounded, Truth, roundoff
from .comparison import allowance_of

type TruthAt = Callable[[Sequence[Tensor]], list[Truth]]

_HUGE = 1e100  # stands for infinity, and its root divides what vanishes from what does not


def _with_huge(x: Tensor, direction: int) -> Tensor:
    """The infinities all differ, and the two directions order them oppositely."""
    if not x.is_floating_point():
        return x
    x = x.double()
    growth = torch.linspace(-direction, direction, x.numel(), dtype=x.dtype, device=x.device).exp()
    return torch.where(x.isinf(), x.sign() * _HUGE * growth.view(x.shape), x)


def _limit(x: Bounded) -> Array:
    value, far = rounded(x.value), math.sqrt(_HUGE)
    vanished = np.where(np.abs(value) < 1 / far, 0, value)
    return np.where(np.abs(value) > far, np.copysign(np.inf, value), vanished)


def without_limits(
    results: Sequence[Tensor], truths: Sequence[Truth], inputs: Sequence[Tensor], truth_at: TruthAt
) -> list[Tensor]:
    """`results`, with NaN where that is the truth and they hold the limit as inputs grow to their
    infinities: 0 beside a `+inf` in a softmax, or `inf` for a variance.
    """
    if not any(x.isinf().any() for x in inputs):
        return list(results)
    runs = [truth_at([_with_huge(x, direction) for x in inputs]) for direction in (1, -1)]
    conventional = []
    for y, truth, *approaches in zip(results, truths, *runs, strict=True):
        if y.is_floating_point():
            agreements = [y.double().numpy() == _limit(x) for x in approaches]
            is_limit = np.isnan(truth.value) & np.logical_and(*agreements)
            y = y.masked_fill(torch.tensor(is_limit, device="cpu"), math.nan)
        conventional.append(y)
    return conventional


def _leaning(truth: Bounded, got: Tensor, along: Dims) -> Array:
    """The sign of each miss. That of a row's largest is doubled, so that it wins a tie alone."""
    miss = got.double().numpy() - truth.finite
    is_largest = np.abs(miss) == np.max(np.abs(miss), along, keepdims=True, initial=0)
    is_wrong = np.abs(miss) > allowance_of(truth, got.dtype)
    return np.where(is_wrong, np.sign(miss) * (1 + is_largest), 0)


def _nudged(x: Tensor, hairs: Array) -> Tensor:
    """A hair is far less than a rounding, or in float64 one. Equal values move equally far."""
    hair = 2.0**-52 if x.dtype == torch.float64 else 2.0**-40
    x = x.double()
    return x + torch.tensor(hairs * hair, device="cpu") * torch.where(x == 0, 1, x.abs())


def _widened(truth: Bounded, got: Tensor, nearby: Sequence[Bounded], along: Dims) -> Bounded:
    """Tied maxima may share a cotangent in any way, and may not each take it. So an element may be
    off by its row's steepest jump, if it takes no more than the whole row has, and if the row's
    total is off only as far as that jumps.
    """

    def total(x: Array) -> Array:
        return np.sum(x, along, keepdims=True)

    given, slopes = got.double().numpy(), [x.finite for x in (truth, *nearby)]
    jumps = [x.finite - truth.finite for x in nearby]
    steepest = np.abs(jumps).max(0).max(along, keepdims=True, initial=0)
    rounding = allowance_of(truth, got.dtype) + 4 * roundoff(got.dtype) * (np.abs(given) + steepest)
    leeway = total(rounding) + sum(np.abs(total(jump)) for jump in jumps)
    is_share = np.abs(total(given - truth.finite)) <= leeway
    for sign in (1, -1):
        whole = np.max([total(np.maximum(sign * x, 0)) for x in slopes], 0)
        is_share = is_share & (sign * given <= whole + total(rounding))
    return truth.with_error(truth.error + np.where(is_share, 2 * steepest, 0))


@np.errstate(all="ignore")
def allowing_kinks(
    gradients: Sequence[Tensor],
    truths: Sequence[Truth],
    inputs: Sequence[Tensor],
    along: Sequence[Dims],
    truth_at: TruthAt,
) -> Sequence[Truth]:
    """The `truths` of the `gradients` of the floating `inputs`, with room for any subgradient.

    Subgradients differ across their kink. So each input is moved a hair, either way, along the
    kernel's disagreement with the truth, and the truth jumps only if there is a kink.
    """
    if any(x.is_complex() for x in inputs):
        return truths
    places = [place for place, x in enumerate(inputs) if x.is_floating_point()]
    hairs = {
        place: _leaning(truth, got, along[place])
        for place, got, truth in zip(places, gradients, truths, strict=True)
    }
    runs = [
        truth_at([_nudged(x, way * hairs[i]) if i in hairs else x for i, x in enumerate(inputs)])
        for way in (1, -1)
    ]
    return [
        _widened(truth, got, nearby, along[place])
        for place, got, truth, *nearby in zip(places, gradients, truths, *runs, strict=True)
    ]
