"""The arithmetic that the truth is computed in: always wider than that of the kernel on trial."""

import decimal
import functools
from typing import Any

import numpy as np

from ..prims.scalar.table import OPS

type Array = Any  # a NumPy array, or a NumPy scalar

_UFUNCS = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Arithmetic:
    """The scalar table's ops, with real numbers held in one of NumPy's types."""

    def __init__(self, held_as: Any) -> None:
        self.held_as = held_as

    def real(self, x: Array) -> Array:
        return np.asarray(x, self.held_as)

    def call(self, op: str, *args: Array) -> Array:
        return OPS[op].numpy(*args)

    def fold(self, op: str, x: Array) -> Array:
        """Along the last axis, which is not empty, and is kept."""
        return _UFUNCS[op].reduce(x, -1, x.dtype, keepdims=True)

    def accumulate(self, op: str, x: Array) -> Array:
        return _UFUNCS[op].accumulate(x, -1, x.dtype)


def rounded(x: Array) -> Array:
    """A number of any arithmetic as a float64."""
    return np.asarray(np.real(x), np.float64)


def _pair(high: Array, low: Array) -> Array:
    """The normalised `high + low`. An infinity or a NaN has no low word."""
    low = np.where(np.isfinite(low), low, 0)
    total = np.where(low == 0, high, high + low)
    pair = np.array(total, np.complex128)
    pair.imag = np.where(np.isfinite(total), low - (total - high), 0)
    return pair


def _add(a: Array, b: Array) -> Array:
    total = a.real + b.real
    from_b = total - a.real
    return _pair(total, (a.real - (total - from_b)) + (b.real - from_b) + (a.imag + b.imag))


def _halves(x: Array) -> tuple[Array, Array]:
    """Two parts short enough that their products with other halves are exact."""
    mantissa, exponent = np.frexp(x)
    high = np.ldexp(np.rint(mantissa * 2.0**26), exponent - 26)
    return high, x - high


def _mul(a: Array, b: Array) -> Array:
    product, (p, q), (r, s) = a.real * b.real, _halves(a.real), _halves(b.real)
    lost = (p * r - product) + p * s + q * r + q * s
    return _pair(product, lost + (a.real * b.imag + a.imag * b.real))


def _div(a: Array, b: Array) -> Array:
    quotient = a.real / b.real
    return _pair(quotient, _add(a, -_mul(b, quotient)).real / b.real)


def _sqrt(a: Array) -> Array:
    root = np.sqrt(a.real)
    return _pair(root, _add(a, -_mul(root, root)).real / (2 * root))


_STEPS = 1024  # of the table of exp, in each doubling


@functools.cache
def _exp_table() -> tuple[Array, Array]:
    """`log(2) / _STEPS`, and the `exp` of each multiple of it below `log(2)`."""
    with decimal.localcontext(prec=40):
        step = decimal.Decimal(2).ln() / _STEPS
        exact = [step, *((step * index).exp() for index in range(_STEPS))]
        pairs = np.array([complex(float(x), float(x - decimal.Decimal(float(x)))) for x in exact])
    return pairs[0], pairs[1:]


def _exp(a: Array) -> Array:
    step, table = _exp_table()
    in_range = np.abs(a.real) < 700
    steps = np.rint(np.where(in_range, a.real, 0) / step.real)
    rest = np.expm1(_add(a, -_mul(step, steps)).real)
    doublings, index = np.divmod(steps.astype(np.int64), _STEPS)
    power = _mul(table[index], _pair(np.ones_like(rest), rest))
    return np.where(in_range, power * np.ldexp(1.0, doublings), np.exp(a.real))


def _log(a: Array) -> Array:
    guess = np.log(a.real)
    return _add(guess, np.where(np.abs(guess) < 700, _add(_mul(a, _exp(-guess)), -1.0).real, 0))


def _log1p(a: Array) -> Array:
    return np.where(np.abs(a.real) < 1 / _STEPS, np.log1p(a.real), _log(_add(a, 1.0)))


def _pow(a: Array, b: Array) -> Array:
    plain = np.power(a.real, b.real)
    return _pair(plain, np.where(a.real > 0, _add(_exp(_mul(b, _log(a))), -plain).real, 0))


class DoubleWords(Arithmetic):
    """Pairs of float64, for platforms whose longdouble is no wider than one.

    A pair is held as a complex number, whose order in NumPy is the order of the pair's sum.
    """

    _OWN = {  # noqa: RUF012
        "add": _add,
        "sub": lambda a, b: _add(a, -b),
        "mul": _mul,
        "div": _div,
        "sqrt": _sqrt,
        "exp": _exp,
        "log": _log,
        "log1p": _log1p,
        "pow": _pow,
        "abs": lambda a: np.where(np.signbit(a.real), -a, a),
    }

    def __init__(self) -> None:
        super().__init__(np.complex128)

    def call(self, op: str, *args: Array) -> Array:
        if not np.iscomplexobj(args[0]) or OPS[op].compares or op in ("neg", "max", "min"):
            return super().call(op, *args)
        if op in self._OWN:
            return self._OWN[op](*args)
        # The rest round once to float64, which is a small part of what a kernel is allowed.
        return self.real(super().call(op, *map(rounded, args)))

    def fold(self, op: str, x: Array) -> Array:
        if not np.iscomplexobj(x) or op not in self._OWN:
            return super().fold(op, x)
        while half := x.shape[-1] // 2:
            joined = self.call(op, x[..., :half], x[..., half : 2 * half])
            x = np.concatenate([joined, x[..., 2 * half :]], -1)
        return x

    def accumulate(self, op: str, x: Array) -> Array:
        if x.shape[-1] < 2:
            return x
        prefixes = np.array(x)
        odd = prefixes[..., 1::2] = self.accumulate(op, self.call(op, x[..., :-1:2], x[..., 1::2]))
        prefixes[..., 2::2] = self.call(op, odd[..., : (x.shape[-1] - 1) // 2], x[..., 2::2])
        return prefixes


FLOAT64 = Arithmetic(np.float64)


def beyond_float64() -> Arithmetic:
    is_wider = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant
    return Arithmetic(np.longdouble) if is_wider else DoubleWords()
