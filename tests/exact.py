"""Each statistic of one row by its textbook formula, in 2,400 bits and with no overflow.

Derivatives are central differences, with a step far below any float.
"""

import functools
import itertools
import operator

import mpmath
import torch

mp = mpmath.mp.clone()
mp.prec = 2400
STEP = mp.ldexp(1, -1160)


def mean(x):
    return mp.fsum(x) / len(x)


def var(x, correction=1):
    centre = mean(x)
    return mp.fsum(abs(v - centre) ** 2 for v in x) / (len(x) - correction)


def norm(x, order):
    return mp.fsum(abs(v) ** order for v in x) ** (1 / mp.mpf(order))


@functools.lru_cache(maxsize=256)
def _exp(x):
    return mp.exp(x) if mp.re(x) > -5000 else mp.zero


def logsumexp(x):
    top = max(map(mp.re, x))
    return top + mp.log(mp.fsum(_exp(v - top) for v in x))


def log_softmax(x):
    total = logsumexp(x)
    return [v - total for v in x]


def softmax(x):
    weights = [_exp(v - max(x)) for v in x]
    return [w / mp.fsum(weights) for w in weights]


def rms_norm(x, eps):
    root = mp.sqrt(mean([v * v for v in x]) + eps)
    return [v / root for v in x]


def layer_norm(x, eps):
    centre = mean(x)
    return rms_norm([v - centre for v in x], eps)


def running(statistic):
    return lambda x: [statistic(x[: end + 1]) for end in range(len(x))]


def cumprod(x):
    return list(itertools.accumulate(x, operator.mul))


def numbers(tensor):
    return [mp.mpmathify(v) for v in tensor.flatten().tolist()]


def values(statistic, row):
    result = statistic(row)
    return result if isinstance(result, list) else [result]


def jacobian(statistic, row):
    """`[i][j]` is the gradient of the real part of result j by element i, in torch's convention."""

    def slopes(place, direction):
        above, below = (
            values(
                statistic, [v + sign * direction * STEP * (i == place) for i, v in enumerate(row)]
            )
            for sign in (1, -1)
        )
        return [direction * mp.re(a - b) / (2 * STEP) for a, b in zip(above, below, strict=True)]

    directions = [1, mp.j] if isinstance(row[0], mp.mpc) else [1]
    return [
        [mp.fsum(parts) for parts in zip(*(slopes(place, d) for d in directions), strict=True)]
        for place in range(len(row))
    ]


def is_rounding_of(got, exact, scale, dtype, ulps):
    """Whether `got` is within `ulps` at the magnitude `scale`, after a rounding to `dtype`."""
    stored, computed = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    slack = ulps * computed.eps * (scale + computed.tiny) + stored.eps * (abs(exact) + stored.tiny)
    if abs(exact) + slack > stored.max and not mp.isfinite(got):
        return not mp.isnan(got) or isinstance(got, mp.mpc) or slack > abs(exact)
    return abs(got - exact) <= slack
