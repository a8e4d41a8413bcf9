"""The one table of scalar ops: what each takes, what it means, and its derivative.

Ops compute on bool, int32, int64, float32 and float64. Every other dtype is storage, reached by
`cast`, and a complex number is taken apart by `real` and `imag`, so a printer has few cases.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

BOOL = (torch.bool,)
INTS = (torch.int32, torch.int64)
FLOATS = (torch.float32, torch.float64)
NUMBERS = INTS + FLOATS
BITS = BOOL + INTS
COMPUTED = BOOL + NUMBERS


@dataclass(frozen=True)
class Op:
    """An op whose operands share one dtype out of `dtypes`.

    `pullback(g, result, *operands)` gives each operand's share of the cotangent `g`, or None.
    """

    arity: int
    dtypes: tuple[torch.dtype, ...]
    torch: Callable[..., Any]
    numpy: Callable[..., Any]
    pullback: Callable[..., tuple[Any, ...]] | None = None
    compares: bool = False


def _torch_binade(x: torch.Tensor) -> torch.Tensor:
    single = x.dtype == torch.float32
    bits, exponent = (torch.int32, 0xFF << 23) if single else (torch.int64, 0x7FF << 52)
    return (x.view(bits) & exponent).view(x.dtype)


def _torch_rem(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On the CPU `fmod` is NaN if the quotient overflows, so take off multiples of `b` first."""
    if a.is_floating_point() and a.device.type == "cpu":
        step = 2.0 ** (100 if a.dtype == torch.float32 else 900)
        a = torch.fmod(torch.fmod(a, b * step * step), b * step)
    return torch.fmod(a, b)


def _numpy_binade(x: Any) -> Any:
    power = np.ldexp(np.ones_like(x), np.frexp(x)[1] - 1)
    return np.where(np.isfinite(x), power * (np.abs(x) >= np.finfo(x.dtype).tiny), np.inf)


def _share_of_extreme(g: Any, result: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = (g * 0.5).where(a == b, g)
    return share.where((a == result) | a.isnan(), 0), share.where((b == result) | b.isnan(), 0)


def _pow_pullback(g: Any, result: Any, base: Any, exponent: Any) -> tuple[Any, Any]:
    by_base = (g * exponent * base ** (exponent - 1)).where(exponent != 0, 0)
    return by_base, (g * result * base.log()).where((base != 0) | (exponent < 0), 0)


def _atan2_pullback(g: Any, _: Any, y: Any, x: Any) -> tuple[Any, Any]:
    radius = y.hypot(x)
    return g * (x / radius) / radius, -g * (y / radius) / radius


def _erf_pullback(g: Any, _: Any, x: Any) -> tuple[Any]:
    return (g * (2 / math.sqrt(math.pi)) * (-x * x).exp(),)


OPS: dict[str, Op] = {
    "neg": Op(1, NUMBERS, torch.neg, operator.neg, lambda g, r, a: (-g,)),
    "abs": Op(1, NUMBERS, torch.abs, operator.abs, lambda g, r, a: (g * a.sign(),)),
    "add": Op(2, NUMBERS, torch.add, operator.add, lambda g, r, a, b: (g, g)),
    "sub": Op(2, NUMBERS, torch.sub, operator.sub, lambda g, r, a, b: (g, -g)),
    "mul": Op(2, NUMBERS, torch.mul, operator.mul, lambda g, r, a, b: (g * b, g * a)),
    "div": Op(2, FLOATS, torch.div, operator.truediv, lambda g, r, a, b: (g / b, -g * (r / b))),
    # C's integer division and remainder. As in NumPy, a zero divisor gives 0: see `legalize`.
    "quot": Op(
        2,
        INTS,
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: (a - np.fmod(a, b)) // b,
    ),
    "rem": Op(2, NUMBERS, _torch_rem, np.fmod, lambda g, r, a, b: (g, -g * ((a - r) / b).round())),
    "pow": Op(2, FLOATS, torch.pow, np.power, _pow_pullback),
    "max": Op(2, NUMBERS, torch.maximum, np.maximum, _share_of_extreme),  # NaN wins
    "min": Op(2, NUMBERS, torch.minimum, np.minimum, _share_of_extreme),
    "eq": Op(2, NUMBERS, torch.eq, operator.eq, compares=True),
    "ne": Op(2, NUMBERS, torch.ne, operator.ne, compares=True),
    "lt": Op(2, NUMBERS, torch.lt, operator.lt, compares=True),
    "le": Op(2, NUMBERS, torch.le, operator.le, compares=True),
    "and": Op(2, BITS, torch.bitwise_and, operator.and_),
    "or": Op(2, BITS, torch.bitwise_or, operator.or_),
    "xor": Op(2, BITS, torch.bitwise_xor, operator.xor),
    "not": Op(1, BITS, torch.bitwise_not, operator.invert),
    # The count is taken modulo the width: see `legalize`.
    "shl": Op(2, INTS, torch.bitwise_left_shift, lambda a, b: a << (b & (a.itemsize * 8 - 1))),
    "shr": Op(2, INTS, torch.bitwise_right_shift, lambda a, b: a >> (b & (a.itemsize * 8 - 1))),
    "exp": Op(1, FLOATS, torch.exp, np.exp, lambda g, r, a: (g * r,)),
    "expm1": Op(1, FLOATS, torch.expm1, np.expm1, lambda g, r, a: (g * a.exp(),)),
    "log": Op(1, FLOATS, torch.log, np.log, lambda g, r, a: (g / a,)),
    "log1p": Op(1, FLOATS, torch.log1p, np.log1p, lambda g, r, a: (g / (1 + a),)),
    "sqrt": Op(1, FLOATS, torch.sqrt, np.sqrt, lambda g, r, a: (g / (2 * r),)),
    "sin": Op(1, FLOATS, torch.sin, np.sin, lambda g, r, a: (g * a.cos(),)),
    "cos": Op(1, FLOATS, torch.cos, np.cos, lambda g, r, a: (-g * a.sin(),)),
    "tanh": Op(1, FLOATS, torch.tanh, np.tanh, lambda g, r, a: (g * (1 - r * r),)),
    "erf": Op(1, FLOATS, torch.erf, np.vectorize(math.erf, otypes=[float]), _erf_pullback),
    "atan2": Op(2, FLOATS, torch.atan2, np.arctan2, _atan2_pullback),
    "floor": Op(1, FLOATS, torch.floor, np.floor),
    "round": Op(1, FLOATS, torch.round, np.rint),  # half to even
    "copysign": Op(
        2, FLOATS, torch.copysign, np.copysign, lambda g, r, a, b: (g * r.sign() * a.sign(), None)
    ),
    # The exponent bits alone: the power of two at or below |x|, 0 if subnormal, inf if not finite.
    "binade": Op(1, FLOATS, _torch_binade, _numpy_binade),
    # The value of the first operand, with the derivative of the second.
    "surrogate": Op(2, FLOATS, lambda a, b: a, lambda a, b: a, lambda g, r, a, b: (None, g)),
    # The second operand, but 0 where the first is 0: a product with a zero that beats NaN.
    "gate": Op(
        2,
        FLOATS,
        lambda a, b: torch.where(a == 0, 0, b),
        lambda a, b: np.where(a == 0, 0, b),
        lambda g, r, a, b: (None, g),
    ),
}

# `fold_add(x)` and its kin join x across all the states of a merge with the op that they name.
FOLDS = {f"fold_{name}": name for name in ("add", "mul", "max", "min", "and", "or", "xor")}

# The rest have typing rules of their own, in `expr.apply`.
STRUCTURAL = ("where", "cast", "real", "imag", "complex")
LEAVES = ("arg", "const", "position")
