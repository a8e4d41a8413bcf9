"""Bounded: the true values of a tensor, and how far from each a sound kernel may be."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .arithmetic import Arithmetic, Array, rounded

EXACT = np.float64(0)


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def underflow(dtype: torch.dtype) -> float:
    """What a result near zero may lose: subnormals may be flushed, but for those of float16."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


@dataclass(frozen=True)
class Model:
    """What a sound kernel is taken to be."""

    arithmetic: Arithmetic  # of the truth
    accumulator: torch.dtype  # the least precision that it accumulates in
    chain: float  # the most additions that it makes one after another into one accumulator
    least_roundoff: float = 0.0  # of an elementwise step, if it may read rounded intermediates

    def held_in(self, dtype: torch.dtype) -> torch.dtype:
        """That our own formula widens a step to float64 binds no other kernel."""
        return self.accumulator if dtype == torch.float64 else torch.float32


class Places(NamedTuple):
    """What some indices point into, so that an index is judged by the value that it picks."""

    source: "Bounded"  # (rows, length)
    rows: Array  # the row of each index
    ties: str  # which of tied places are right: "first", "any" or "earlier"

    def at(self, indices: Array) -> "Bounded":
        last = self.source.value.shape[-1] - 1
        return self.source.moved(lambda x: x[self.rows, np.clip(indices, 0, last)])

    def is_contested(self, indices: Array) -> Array:
        """Whether a kernel may pick another place, for a tie or for a rounding."""
        order = np.argsort(self.source.value, -1)
        ordered = self.source.moved(lambda x: np.take_along_axis(x, order, -1))
        error = np.broadcast_to(ordered.error, order.shape)
        doubt = error[:, 1:] + error[:, :-1]
        is_close = ~(np.diff(rounded(ordered.value)) > doubt)
        is_close &= (doubt > 0) | (self.ties != "first")
        beside = np.pad(is_close, [(0, 0), (1, 1)])
        return (beside[:, 1:] | beside[:, :-1])[self.rows, np.argsort(order)[self.rows, indices]]


@dataclass(eq=False)
class Bounded:
    """`error` is float64, or `EXACT`. Where it is inf or NaN, any answer is sound."""

    value: Array
    error: Array = EXACT
    places: Places | None = None

    @property
    def is_exact(self) -> bool:
        return self.error is EXACT

    @functools.cached_property
    def finite(self) -> Array:
        """The values as float64, with 0 for infinities and NaN: those are never rounded."""
        plain = rounded(self.value)
        return plain if self.is_finite else np.where(np.isfinite(plain), plain, 0)

    @functools.cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value).all())

    @functools.cached_property
    def size(self) -> Array:
        return np.abs(self.finite)

    def moved(self, move: Callable[[Array], Array]) -> "Bounded":
        """With the elements rearranged by `move`."""
        value, error, places = self.value, self.error, self.places
        if not self.is_exact:
            value, error = np.broadcast_arrays(value, error)
        return Bounded(
            move(value),
            EXACT if self.is_exact else move(error),
            places and places._replace(rows=move(places.rows)),
        )

    def with_error(self, error: Array) -> "Bounded":
        return replace(self, error=error)


class Complex(NamedTuple):
    real: Bounded
    imag: Bounded

    def moved(self, move: Callable[[Array], Array]) -> "Complex":
        return Complex(self.real.moved(move), self.imag.moved(move))


type Truth = Any  # Bounded | Complex


def joined(join: Callable[..., Array], parts: Sequence[Truth]) -> Truth:
    """One array out of the elements of several."""
    if isinstance(parts[0], Complex):
        return Complex(*(joined(join, column) for column in zip(*parts, strict=True)))
    value = join(*(x.value for x in parts))
    if all(x.is_exact for x in parts):
        return Bounded(value)
    return Bounded(value, join(*(np.broadcast_to(x.error, x.value.shape) for x in parts)))


def from_tensor(tensor: torch.Tensor, arithmetic: Arithmetic) -> Truth:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return Complex(from_tensor(tensor.real, arithmetic), from_tensor(tensor.imag, arithmetic))
    if tensor.is_floating_point():
        return Bounded(arithmetic.real(tensor.double().numpy()))
    return Bounded(tensor.numpy())
