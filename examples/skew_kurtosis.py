"""Skewness and excess kurtosis in one pass, by merging central moments (Pébay's formulas).

The same `combine` joins the states of batches, so a stream never has to be held in memory.
"""

import functools
from typing import NamedTuple

import torch

from primrefs import prims


class Moments(NamedTuple):
    """`m2`, `m3` and `m4` are sums of powers of the deviations from the mean."""

    count: float
    mean: float
    m2: float
    m3: float
    m4: float


def combine(p, q):
    count = p.count + q.count
    a, b = p.count / count.clamp(min=1), q.count / count.clamp(min=1)
    delta, pairs = q.mean - p.mean, p.count * b
    m2 = pairs * delta**2
    m3 = pairs * delta**3 * (a - b) + 3 * delta * (a * q.m2 - b * p.m2)
    m4 = (
        pairs * delta**4 * (a * a - a * b + b * b)
        + 6 * delta**2 * (a * a * q.m2 + b * b * p.m2)
        + 4 * delta * (a * q.m3 - b * p.m3)
    )
    return Moments(count, p.mean + b * delta, p.m2 + q.m2 + m2, p.m3 + q.m3 + m3, p.m4 + q.m4 + m4)


def shape_of(m):
    return m.count.sqrt() * m.m3 / m.m2**1.5, m.count * m.m4 / m.m2**2 - 3


MOMENTS = prims.Monoid(
    combine,
    identity=Moments(0.0, 0.0, 0.0, 0.0, 0.0),
    lift=lambda x: Moments(1.0, x, 0.0, 0.0, 0.0),
)
SHAPE = MOMENTS.replace(finish=shape_of)


def skew_kurtosis(x):
    """Of each column."""
    return prims.reduce(SHAPE, x, dims=(0,))


def streamed_skew_kurtosis(batches):
    """The same for the rows of all the batches. `combine` and `shape_of` take tensors too."""
    states = (prims.reduce(MOMENTS, batch, dims=(0,)) for batch in batches)
    return shape_of(functools.reduce(combine, states))


if __name__ == "__main__":
    print(prims.check_laws(SHAPE))
    stream = (torch.empty(10_000, 1, dtype=torch.float64).exponential_() for _ in range(100))
    print(streamed_skew_kurtosis(stream), "for an exponential distribution, which has 2 and 6")
