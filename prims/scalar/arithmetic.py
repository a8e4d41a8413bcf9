"""Arithmetic, comparison and selection on Scalars, with torch's promotion, over every dtype."""

from collections.abc import Callable

import torch

from ...meta import dtypes, refusal
from .value import (
    Scalar,
    ScalarLike,
    apply,
    as_scalar,
    check_representable,
    elementwise,
    from_parts,
    opaque,
    result_dtype,
)

_SIGN_BIT = -(2**63)
_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


@opaque
def computed(value: ScalarLike, dtype: torch.dtype) -> Scalar:
    """`value` as a `dtype`, in the form that the table's ops take. uint64 lends its bits."""
    x = as_scalar(value, dtype)
    return x.to(torch.int64) if dtype == torch.uint64 else x.widened()


def _order_key(value: ScalarLike, dtype: torch.dtype) -> Scalar:
    x = computed(value, dtype)
    if dtype == torch.uint64:
        return x ^ _SIGN_BIT
    return x.to(torch.int32) if dtype == torch.bool else x


def inexact(*values: ScalarLike) -> torch.dtype:
    dtype = result_dtype(*values)
    return dtype if dtypes.is_inexact(dtype) else torch.float32


def partwise(op: str, *values: ScalarLike, table_op: Callable[..., Scalar] = apply) -> Scalar:
    """An op that treats the parts of a complex number alike."""
    dtype = result_dtype(*values)
    if dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
    operands = zip(*(computed(value, dtype).parts for value in values), strict=True)
    return from_parts(*(table_op(op, *parts) for parts in operands)).to(dtype)


def extreme(op: str, *values: ScalarLike, table_op: Callable[..., Scalar] = apply) -> Scalar:
    dtype = result_dtype(*values)
    if dtype.is_complex:
        raise refusal(TypeError, f"complex numbers have no {op}; compare their abs or real parts")
    if dtype == torch.uint64:
        return (table_op(op, *(_order_key(v, dtype) for v in values)) ^ _SIGN_BIT).to(dtype)
    return partwise(op, *values, table_op=table_op)


@elementwise()
def where(condition: ScalarLike, input: ScalarLike, other: ScalarLike) -> Scalar:
    chosen, dtype = as_scalar(condition, torch.bool), result_dtype(input, other)
    if dtype not in dtypes.HALVES:  # eager rounds to an infinity there
        check_representable("input", input, dtype)
        check_representable("other", other, dtype)
    return partwise("where", input, other, table_op=lambda op, a, b: apply(op, chosen, a, b))


@elementwise()
def masked_fill(input: Scalar, mask: Scalar, value: ScalarLike) -> Scalar:
    check_representable("value", value, input.dtype)
    return where(mask, as_scalar(value, input.dtype), input)


def computed_coefficient(name: str, value: ScalarLike, dtype: torch.dtype) -> Scalar:
    """Return the argument `name` of an op on `dtype`, range-checked and widened."""
    if dtypes.is_inexact(dtype):
        check_representable(name, value, dtypes.computation_dtype(dtype))
        return _factor(value, dtype)
    check_representable(name, value, dtype)
    return computed(value, dtype)


def _add_scaled(op: str, input: ScalarLike, other: ScalarLike, alpha: float) -> Scalar:
    """Return `op(input, alpha * other)`. The operands are promoted first, without `alpha`."""
    dtype, alpha_dtype = result_dtype(input, other), result_dtype(alpha)
    is_bool_mismatch = alpha_dtype == torch.bool and dtype != torch.bool
    if is_bool_mismatch or (dtypes.is_inexact(alpha_dtype) and not dtypes.is_inexact(dtype)):
        raise refusal(RuntimeError, f"alpha={alpha!r} is not valid for a result of {dtype}")
    if alpha == 1:
        return partwise(op, input, other)
    scaled = computed(other, dtype) * computed_coefficient("alpha", alpha, dtype)
    return partwise(op, computed(input, dtype), scaled).to(dtype)


@elementwise()
def add(input: ScalarLike, other: ScalarLike, *, alpha: float = 1) -> Scalar:
    return _add_scaled("add", input, other, alpha)


@elementwise("subtract")
def sub(input: ScalarLike, other: ScalarLike, *, alpha: float = 1) -> Scalar:
    return _add_scaled("sub", input, other, alpha)


@elementwise("clone")
def positive(input: Scalar) -> Scalar:
    return input


@elementwise("negative")
def neg(input: Scalar) -> Scalar:
    return partwise("neg", input)


def _factor(value: ScalarLike, dtype: torch.dtype) -> Scalar:
    """As in eager, a Python factor or divisor is not rounded to half precision first."""
    if dtype in dtypes.HALVES and not isinstance(value, Scalar):
        return as_scalar(value, torch.float32)
    if dtype.is_complex and not result_dtype(value).is_complex:
        return computed(value, dtype.to_real())
    return computed(value, dtype)


@elementwise("multiply")
def mul(input: ScalarLike, other: ScalarLike) -> Scalar:
    dtype = result_dtype(input, other)
    a, b = _factor(input, dtype), _factor(other, dtype)
    if a.dtype.is_complex and b.dtype.is_complex:
        parts = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    else:
        parts = [partwise("mul", p, q) for p in a.parts for q in b.parts]
    return from_parts(*parts).to(dtype)


@elementwise()
def true_divide(input: ScalarLike, other: ScalarLike) -> Scalar:
    dtype = inexact(input, other)
    a, b = _factor(input, dtype), _factor(other, dtype)
    if b.dtype.is_complex:
        unit = unit_near(maximum(binade(b.real), binade(b.imag)))
        b = b / unit
        return (a * conj(b) / (b.real * b.real + b.imag * b.imag) / unit).to(dtype)
    return from_parts(*(apply("div", part, b) for part in a.parts)).to(dtype)


@elementwise("conj_physical", "conjugate")
def conj(input: Scalar) -> Scalar:
    return from_parts(input.real, -input.imag) if input.dtype.is_complex else input


@elementwise("max")
def maximum(input: ScalarLike, other: ScalarLike) -> Scalar:
    return extreme("max", input, other)


@elementwise("min")
def minimum(input: ScalarLike, other: ScalarLike) -> Scalar:
    return extreme("min", input, other)


def _compare(op: str, left: ScalarLike, right: ScalarLike) -> Scalar:
    dtype = result_dtype(left, right)
    if not dtype.is_complex:
        return apply(op, _order_key(left, dtype), _order_key(right, dtype))
    a, b = computed(left, dtype), computed(right, dtype)
    if op in ("eq", "ne"):
        return partwise("and" if op == "eq" else "or", *map(_compare, [op] * 2, a.parts, b.parts))
    # Lexicographic, as in NumPy.
    ordered = (a.imag == a.imag) & (b.imag == b.imag)
    return ((a.real < b.real) & ordered) | ((a.real == b.real) & _compare(op, a.imag, b.imag))


@elementwise()
def eq(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _compare("eq", input, other)


@elementwise("not_equal")
def ne(input: ScalarLike, other: ScalarLike) -> Scalar:
    if isinstance(input, Scalar) and input.dtype == torch.bool and type(other) is int and not other:
        return input
    return _compare("ne", input, other)


@elementwise("less")
def lt(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _compare("lt", input, other)


@elementwise("less_equal")
def le(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _compare("le", input, other)


@elementwise("greater")
def gt(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _compare("lt", other, input)


@elementwise("greater_equal")
def ge(input: ScalarLike, other: ScalarLike) -> Scalar:
    return _compare("le", other, input)


@elementwise("and")
def bitwise_and(input: ScalarLike, other: ScalarLike) -> Scalar:
    return partwise("and", input, other)


@elementwise("or")
def bitwise_or(input: ScalarLike, other: ScalarLike) -> Scalar:
    return partwise("or", input, other)


@elementwise("xor")
def bitwise_xor(input: ScalarLike, other: ScalarLike) -> Scalar:
    return partwise("xor", input, other)


@elementwise()
def bitwise_not(input: Scalar) -> Scalar:
    return partwise("not", input)


@elementwise()
def logical_and(input: ScalarLike, other: ScalarLike) -> Scalar:
    return as_scalar(input, torch.bool) & as_scalar(other, torch.bool)


@elementwise()
def logical_or(input: ScalarLike, other: ScalarLike) -> Scalar:
    return as_scalar(input, torch.bool) | as_scalar(other, torch.bool)


@elementwise()
def logical_xor(input: ScalarLike, other: ScalarLike) -> Scalar:
    return as_scalar(input, torch.bool) ^ as_scalar(other, torch.bool)


@elementwise()
def logical_not(input: Scalar) -> Scalar:
    return ~input.to(torch.bool)


@opaque
def surrogate(value: ScalarLike, differentiated: ScalarLike) -> Scalar:
    """`value`, with the derivatives of `differentiated` in place of its own."""
    return partwise("surrogate", value, differentiated)


@elementwise()
def detach(input: Scalar) -> Scalar:
    return surrogate(input, 0) if dtypes.is_inexact(input.dtype) else input


@opaque
def gate(weight: Scalar, value: Scalar) -> Scalar:
    """`value`, a multiple of the real `weight`, but 0 where `weight` is 0 though NaN be there."""
    parts = value.widened().parts
    return from_parts(*(apply("gate", weight.to(p.dtype), p) for p in parts)).to(value.dtype)


@opaque
def times(weight: Scalar, value: Scalar) -> Scalar:
    """The product, in which a zero `weight` beats NaN and infinity."""
    return gate(weight, weight * value)


@opaque
def binade(x: Scalar) -> Scalar:
    """The power of two at or below |x|: 0 if x is subnormal, inf if it is not finite."""
    return apply("binade", x.widened())


@opaque
def unit_near(power_of_two: Scalar) -> Scalar:
    """A binade held far enough inside the range that its reciprocal is a safe, exact scale."""
    limit = 2.0 ** (100 if power_of_two.dtype == torch.float32 else 900)
    return minimum(maximum(power_of_two, 1 / limit), limit)


@opaque
def is_moderate(squares: Scalar) -> Scalar:
    """Whether a sum of unscaled squares has lost nothing to underflow, and has room to grow."""
    limit = 2.0 ** (80 if squares.dtype == torch.float32 else 800)
    return (squares > 1 / limit) & (squares < limit)
