"""Whether a tensor that a kernel returned lies within what the truth allows."""

from typing import Any, NamedTuple

import numpy as np
import torch

from .arithmetic import Arithmetic, Array, rounded
from .bounded import Bounded, Complex, Truth, from_tensor, roundoff, underflow


class Miss(NamedTuple):
    """An element that is wrong."""

    kind: str
    index: tuple[int, ...]
    right: Any
    got: Any
    allowance: float


def allowance_of(truth: Bounded, dtype: torch.dtype) -> Array:
    """What is not exact may be rounded once more, so a result may be a whole ulp off."""
    if not dtype.is_floating_point:
        return truth.error
    last = np.where(truth.error != 0, roundoff(dtype) * truth.size + underflow(dtype), 0)
    return truth.error + last


def _wrong_floats(
    truth: Bounded, got: Bounded, allowance: Array, dtype: torch.dtype, arithmetic: Arithmetic
) -> Array:
    right, given = rounded(truth.value), rounded(got.value)
    distance = np.abs(rounded(arithmetic.call("sub", got.value, truth.value)))
    wrong = ~(distance <= allowance)
    if wrong.any():
        overflows = np.abs(right) + allowance >= torch.finfo(dtype).max
        wrong &= ~(overflows & (given == np.copysign(np.inf, right)))
        wrong &= ~(np.isnan(right) & np.isnan(given)) & np.isfinite(allowance)
    return wrong


def _wrong_indices(truth: Bounded, got: Array) -> Array:
    assert truth.places
    source, rows, ties = truth.places
    wrong, length = got != truth.value, source.value.shape[-1]
    if not (wrong.any() and length):
        return wrong
    ours, theirs = truth.places.at(truth.value), truth.places.at(got.astype(np.int64))
    doubt = ours.error + theirs.error
    is_valid = (doubt != 0) & (np.abs(rounded(ours.value) - rounded(theirs.value)) <= doubt)
    is_valid |= np.isnan(ours.value) & np.isnan(theirs.value)  # no rule orders NaNs
    if ties != "first":
        is_valid |= ours.value == theirs.value
    is_valid &= (got >= 0) & (got < length)
    if ties == "earlier":
        is_valid &= (got < truth.value) | (doubt != 0)
    if ties == "any":  # of tied elements any may be picked, but none twice
        is_valid &= _repeats(rows * length + got) <= _repeats(rows * length + truth.value)
    return wrong & ~is_valid


def _repeats(x: Array) -> Array:
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    return counts[inverse]


def _miss(truth: Bounded, got: Bounded, dtype: torch.dtype, arithmetic: Arithmetic) -> Miss | None:
    allowance = allowance_of(truth, dtype)
    if dtype.is_floating_point:
        wrong = _wrong_floats(truth, got, allowance, dtype, arithmetic)
    elif truth.places:
        wrong, allowance = _wrong_indices(truth, got.value), 0
    else:
        is_doubtful = ~(np.abs(truth.finite - got.finite) > allowance) & (allowance != 0)
        wrong = (got.value != truth.value) & ~is_doubtful
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), np.shape(wrong))))
    read = rounded if dtype.is_floating_point else np.asarray
    right, given = (read(x.value[index]).item() for x in (truth, got))
    allowed = float(np.broadcast_to(allowance, np.shape(wrong))[index])
    return Miss("index" if truth.places else "value", index, right, given, allowed)


def compare(truth: Truth, result: torch.Tensor, arithmetic: Arithmetic) -> Miss | None:
    """The first wrong element of `result`, which has the right shape and dtype."""
    got = from_tensor(result, arithmetic)
    with np.errstate(all="ignore"):
        if not isinstance(truth, Complex):
            return _miss(truth, got, result.dtype, arithmetic)
        # A complex number is accurate as a whole, and not in each part.
        error = truth.real.error + truth.imag.error
        for part, given in zip(truth, got, strict=True):
            if miss := _miss(part.with_error(error), given, result.dtype.to_real(), arithmetic):
                right = complex(*(rounded(x.value[miss.index]) for x in truth))
                return miss._replace(right=right, got=result[miss.index].item())
    return None
