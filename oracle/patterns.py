"""Rows of data on which reductions go wrong. One input holds many, a pattern to a row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..meta import dtypes, inverse_permutation, other_dims
from .arithmetic import Array

_PEAK, _PIT = 48.0, -20.0  # exp(_PEAK) outweighs any row, and the two do not cancel


def edges(length: int) -> list[int]:
    """The places where a kernel's tiles begin and end, the likeliest to be missed first."""
    powers = [2**k for k in range(length.bit_length())]
    tails = [(length - 1) // tile * tile for tile in powers]
    near = [place + step for place in (*tails[::-1], *powers) for step in (0, -1)]
    return [x for x in dict.fromkeys([length - 1, 0, *near]) if 0 <= x < length]


@dataclass(frozen=True)
class _Draw:
    """What a pattern draws its rows from."""

    random: np.random.Generator
    rows: int
    length: int
    dtype: torch.dtype
    sweeps: bool  # whether the rows go through the edges in turn

    def normal(self) -> Array:
        return self.random.standard_normal((self.rows, self.length))

    def uniform(self, low: float, high: float) -> Array:
        return self.random.uniform(low, high, (self.rows, self.length))

    def integers(self, low: int, high: int) -> Array:
        return self.random.integers(low, high, (self.rows, self.length), endpoint=True) * 1.0

    def full(self, *choices: float) -> Array:
        return np.repeat(
            self.random.choice(np.array(choices, float), (self.rows, 1)), self.length, 1
        )

    def ramp(self) -> Array:
        return np.linspace(-1, 1, self.length) * self.full(-1, 1)

    def edge(self, turn: int = 0) -> Array:
        places = np.array(edges(self.length))
        if self.sweeps:
            return places[(np.arange(self.rows) + turn) % len(places)]
        return self.random.choice(places, self.rows)

    def at(self, places: Array, value: float, x: Array) -> Array:
        x[np.arange(self.rows), places] = value
        return x

    def before(self, places: Array, value: float, x: Array) -> Array:
        return np.where(np.arange(self.length) < places[:, None], value, x)

    @property
    def limits(self) -> torch.finfo:
        return torch.finfo(self.dtype if dtypes.is_inexact(self.dtype) else torch.float32)

    def around(self, offset: float) -> Array:
        """Noise that is not lost in rounding."""
        return offset + self.normal() * max(1, abs(offset) * self.limits.eps)


def _spikes(d: _Draw, peak: Array, pit: Array, background: Array) -> Array:
    # A kernel may shift a long row by its first element, so that one is no outlier.
    first = 0 if d.length <= 16 else 1
    return d.at(np.maximum(peak, first), _PEAK, d.at(np.maximum(pit, first), _PIT, background))


def _last(d: _Draw) -> Array:
    end = np.full(d.rows, d.length - 1)
    return _spikes(d, end, end - 1, d.full(0))


def _twins(d: _Draw) -> Array:
    x = d.uniform(-1, 1)
    for turn, value in enumerate((-2.0, -2.0, 2.0, 2.0)):
        d.at(d.edge(turn), value, x)
    return x


def _nearly_constant(d: _Draw) -> Array:
    """One ulp apart, mostly on one side."""
    steps = np.sign(d.normal()) * (d.uniform(0, 1) < 0.1)
    steps[:, 0] *= d.length <= 16
    return d.full(-192, 192, 197) + steps * max(128 * d.limits.eps, not dtypes.is_inexact(d.dtype))


def _wide(d: _Draw) -> Array:
    x = d.normal() * 10 ** d.uniform(-3, 3)
    x[:, 0] = 1
    return x


def _whole_range(d: _Draw) -> Array:
    if d.dtype == torch.bool or dtypes.is_inexact(d.dtype):
        return d.uniform(0.5, 1) * min(1e8, d.limits.max * 0.9)
    low, high = map(int, dtypes.value_range(d.dtype))
    return d.random.integers(low, high, (d.rows, d.length), dtypes.dtype_name(d.dtype), True)


Pattern = Callable[[_Draw], Array]

_FINITE: dict[str, Pattern] = {
    "normal": _Draw.normal,
    "spikes": lambda d: _spikes(d, d.edge(), d.edge(1), d.full(0)),
    "negative": lambda d: d.uniform(-9, -1),
    "offset 1000": lambda d: d.around(1000),
    "twins": _twins,
    "positive": lambda d: d.uniform(1, 9),
    "small": lambda d: d.normal() * 1e-3,
    "counts": lambda d: d.integers(0, 7),
    "drifting": lambda d: 50 * d.ramp() + d.normal(),
    "constant": lambda d: d.full(0.1, 0.3, 0.7, -1.1),
    "large": lambda d: d.normal() * 300,
    "near one": lambda d: np.exp(d.normal() * 10 / max(d.length, 30)) * np.sign(d.normal()),
    "last": _last,
    "ascending": lambda d: np.sort(d.normal()) * 10,
    "offset -1000": lambda d: d.around(-1000),
    "ties": lambda d: d.integers(-2, 2),
    "step": lambda d: np.sign(d.ramp()) * d.uniform(90, 110),
    "descending": lambda d: -np.sort(d.normal()) * 10,
    "tiny": lambda d: d.normal() * max(1e-8, d.limits.tiny),
    "offset 100": lambda d: d.around(100),
    "nearly constant": _nearly_constant,
    "hole": lambda d: d.at(d.edge(), 0, d.full(1)) if d.length <= 16 else d.at(-1, 0, d.full(1)),
    "zeros": lambda d: d.full(0),
    "whole range": _whole_range,
    "offset 30000": lambda d: d.around(30000),
    "wide": _wide,
    "far below": lambda d: d.uniform(0.5, 1) * -min(1e12, d.limits.max * 0.9),
}
_NOT_FINITE: dict[str, Pattern] = {
    "a nan": lambda d: d.at(d.edge(), math.nan, d.normal()),
    "leading -inf": lambda d: d.before(d.edge(), -math.inf, d.normal()),
    "an inf": lambda d: d.at(d.edge(), math.inf, d.normal()),
    "all -inf": lambda d: d.full(-math.inf),
    "last nan": lambda d: d.at(-1, math.nan, d.normal()),
    "a -inf": lambda d: d.at(d.edge(), -math.inf, d.normal()),
    "nans": lambda d: np.where(d.uniform(0, 1) < 0.2, math.nan, d.integers(0, 3)),
    "leading inf": lambda d: d.before(d.edge(), math.inf, d.normal()),
    "both infs": lambda d: d.at(d.edge(), math.inf, d.at(d.edge(1), -math.inf, d.normal())),
    "leading nan": lambda d: d.before(d.edge(), math.nan, d.normal()),
    "trailing -inf": lambda d: d.before(d.edge(), -math.inf, d.normal())[:, ::-1],
    "all -inf but the last": lambda d: d.at(-1, 1, d.full(-math.inf)),
    "all nan": lambda d: d.full(math.nan),
    "all inf": lambda d: d.full(math.inf),
}
_EXTREME: dict[str, Pattern] = {
    "huge": lambda d: d.normal() * d.limits.max**0.65,
    "minute": lambda d: d.normal() * d.limits.tiny**0.65,
    "near the top": lambda d: d.uniform(0.3, 0.9) * d.limits.max * d.full(-1, 1),
}
PATTERNS = _FINITE | _NOT_FINITE | _EXTREME

GROUPS = {
    "finite": list(_FINITE),
    "not finite": list(_NOT_FINITE),
    "extreme": list(_EXTREME),
    # Long rows are dear, so these come in the order of what they find.
    "long": [
        *("last", "constant", "drifting", "last nan", "counts"),
        *("twins", "all -inf but the last", "offset 100", "negative", "spikes", "an inf"),
    ],
}
GROUPS["long and finite"] = [name for name in GROUPS["long"] if name in _FINITE]


def _converted(x: Array, dtype: torch.dtype) -> torch.Tensor:
    if x.dtype == np.float64 and not dtype.is_floating_point:
        low, high = dtypes.value_range(dtype)
        x = np.clip(np.rint(np.nan_to_num(x)), max(low, -(2.0**62)), min(high, 2.0**62))
    return torch.from_numpy(x.copy()).to(dtype)


def sample(
    pattern: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    along: Sequence[int] = (-1,),
    seed: int = 0,
    first: int = 0,
) -> torch.Tensor:
    """A tensor whose rows, `along` some dims, follow a pattern.

    For a group of patterns the rows take them in turn, from the `first`.

    >>> oracle.sample("last", (1, 4), torch.float32)
    tensor([[  0.,   0., -20.,  48.]])
    """
    if pattern not in PATTERNS and pattern not in GROUPS:
        listed = ", ".join([*GROUPS, *PATTERNS])
        raise ValueError(f"sample(): there is no pattern {pattern!r}; use one of: {listed}")
    if dtype.is_complex:
        real, imag = (
            sample(pattern, shape, dtype.to_real(), along, seed + i, first) for i in (0, 1)
        )
        return torch.complex(real, imag)
    dims = tuple(dim % len(shape) for dim in along) if shape else ()
    kept = other_dims(dims, len(shape))
    rows, length = (math.prod(shape[dim] for dim in part) for part in (kept, dims))
    names, random = GROUPS.get(pattern, [pattern]), np.random.default_rng(seed)
    data = torch.empty(rows, length, dtype=dtype, device="cpu")
    for row in range(min(rows, len(names)) if length else 0):
        target = data[row :: len(names)]
        draw = _Draw(random, len(target), length, dtype, sweeps=len(names) == 1 < rows)
        target.copy_(_converted(PATTERNS[names[(first + row) % len(names)]](draw), dtype))
    order = kept + dims
    return data.view([shape[dim] for dim in order]).permute(inverse_permutation(order)).contiguous()
