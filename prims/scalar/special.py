"""Inverse, logarithmic and activation functions and their kin, composed of the table's few ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...meta import refusal
from .arithmetic import binade, computed, computed_coefficient, inexact, surrogate, where
from .elementary import (
    atan2,
    cos,
    erf,
    hypot,
    isnan,
    log,
    log1p,
    logaddexp,
    odd,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from .rounding import floor, round
from .value import Scalar, ScalarLike, as_scalar, elementwise, from_parts, result_dtype

_FAR = 2.0**28  # past this, 1 is lost beside a square
_SINC_TERMS = 12  # of the series in (pi x)**2 <= 1: float64 accuracy for the first derivatives too


def _widening(*aliases: str) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """`elementwise`, for a function that takes integers as floats, and rounds only its result."""

    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @functools.wraps(function)
        def rounded_once(input: Scalar, *args: Any, **kwargs: Any) -> Scalar:
            dtype = inexact(input)
            return function(computed(input, dtype), *args, **kwargs).to(dtype)

        return elementwise(*aliases)(rounded_once)

    return register


@_widening()
def tan(x: Scalar) -> Scalar:
    return sin(x) / cos(x)


@_widening("arctan")
def atan(x: Scalar) -> Scalar:
    return atan2(x, 1)


@_widening("arcsin")
def asin(x: Scalar) -> Scalar:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@_widening("arccos")
def acos(x: Scalar) -> Scalar:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@_widening("arcsinh")
def asinh(x: Scalar) -> Scalar:
    def of_size(m: Scalar) -> Scalar:
        return where(m > _FAR, log(m) + math.log(2), log1p(m + m * m / (1 + hypot(1, m))))

    return odd(of_size, x)


@_widening("arccosh")
def acosh(x: Scalar) -> Scalar:
    return where(x > _FAR, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@_widening("arctanh")
def atanh(x: Scalar) -> Scalar:
    return 0.5 * (log1p(x) - log1p(-x))


@_widening()
def sinc(x: Scalar) -> Scalar:
    # Near 0 the quotient's derivatives cancel, and the series' do not.
    # Each branch gets a harmless argument where it is not taken, so that no order meets NaN.
    is_near = abs(x) <= 1 / math.pi
    angle, x = math.pi * where(is_near, x, 0), where(is_near, 1, x)
    series = as_scalar(1, x.dtype)
    for n in range(2 * _SINC_TERMS, 0, -2):
        series = 1 - series * (angle * angle) * (1 / (n * (n + 1)))
    turns = round(x.real)  # taken off before pi is rounded into them
    wave = sin(math.pi * (x - turns))
    wave = where(turns == 2 * floor(turns * 0.5), wave, -wave)
    return where(is_near, series, wave / math.pi / x)


@_widening()
def exp2(x: Scalar) -> Scalar:
    return 2.0**x


@_widening()
def log2(x: Scalar) -> Scalar:
    power = log(x) / math.log(2)
    if x.dtype.is_complex:
        return power
    return surrogate(where(x == binade(x), round(power), power), power)


@_widening()
def log10(x: Scalar) -> Scalar:
    return log(x) / math.log(10)


@_widening()
def logit(x: Scalar, eps: float | None = None) -> Scalar:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return log(x / (1 - x))


def _times_log(input: ScalarLike, other: ScalarLike, logarithm: Callable[..., Scalar]) -> Scalar:
    dtype = inexact(input, other)
    x, y = computed(input, dtype), computed(other, dtype)
    product = x * logarithm(y)
    return where((x == 0) & ~isnan(y) & isnan(product), 0, product).to(dtype)


@elementwise()
def xlogy(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _times_log(input, other, log)


@elementwise()
def xlog1py(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _times_log(input, other, log1p)


@_widening()
def softplus(x: Scalar, beta: float = 1.0, threshold: float = 20.0) -> Scalar:
    return where(x * beta > threshold, x, logaddexp(x * beta, 0) / beta)


@_widening("logsigmoid")
def log_sigmoid(x: Scalar) -> Scalar:
    return -logaddexp(-x, 0)


@_widening()
def silu(x: Scalar, inplace: bool = False) -> Scalar:
    return x * sigmoid(x)


@_widening()
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "none":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    raise refusal(ValueError, f"approximate is {approximate!r}; pass 'none' or 'tanh'")


@_widening()
def leaky_relu(x: Scalar, negative_slope: float = 0.01, inplace: bool = False) -> Scalar:
    return where(x > 0, x, x * negative_slope)


@elementwise()
def angle(input: Scalar) -> Scalar:
    turn = atan2(input.imag, input.real)
    return turn if input.dtype.is_complex else surrogate(turn, 0 * input)  # a step has no slope


@elementwise()
def lerp(input: Scalar, end: ScalarLike, weight: ScalarLike) -> Scalar:
    """From the nearer end, so that both ends are exact."""
    dtype = inexact(input, end, weight)
    a, b = computed(input, dtype), computed(end, dtype)
    w = computed_coefficient("weight", weight, dtype)
    return where(abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)).to(dtype)


@elementwise()
def addcmul(input: Scalar, tensor1: Scalar, tensor2: Scalar, *, value: float = 1) -> Scalar:
    dtype = result_dtype(input, tensor1, tensor2)
    x, a, b = (computed(operand, dtype) for operand in (input, tensor1, tensor2))
    return (x + computed_coefficient("value", value, dtype) * a * b).to(dtype)


@elementwise()
def addcdiv(input: Scalar, tensor1: Scalar, tensor2: Scalar, *, value: float = 1) -> Scalar:
    dtype = inexact(input, tensor1, tensor2)
    x, a, b = (computed(operand, dtype) for operand in (input, tensor1, tensor2))
    return (x + computed_coefficient("value", value, dtype) * a / b).to(dtype)


@elementwise()
def nan_to_num(
    input: Scalar, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Scalar:
    if input.dtype.is_complex:
        return from_parts(*(nan_to_num(part, nan, posinf, neginf) for part in input.parts))
    if not input.dtype.is_floating_point:
        return input
    top = torch.finfo(input.dtype).max
    # Eager rounds a replacement that is out of range to an infinity.
    replacements = nan or 0, top if posinf is None else posinf, -top if neginf is None else neginf
    for_nan, for_posinf, for_neginf = (as_scalar(x, input.dtype) for x in replacements)
    finite = where(isnan(input), for_nan, input)
    finite = where(input == math.inf, for_posinf, finite)
    return where(input == -math.inf, for_neginf, finite)
