"""Monoids for products, in which a block may leave the range although the result does not.

Each state starts with the naive product. Only derivative rules and the oracle read that
component, so kernels do not compute it.
"""

import operator
from collections.abc import Callable

import torch

from .monoid import Monoid
from .scalar import Scalar, detach, fold, isfinite, isnan, minimum, surrogate, where
from .scaled import ONE, Scaled

type Factor = Callable[[Scalar], Scalar]
type State = tuple[Scalar, Scaled]
type _WideState = tuple[Scalar, Scalar, Scalar]


def _lift(value: Scalar) -> State:
    return value, Scaled.from_value(detach(value))


def _normalize(number: Scaled) -> Scaled:
    return number.normalize(is_differentiable=False)


def make_product_monoid(factor: Factor, dtype: torch.dtype) -> Monoid:
    """Return a Monoid for `reduce` that multiplies `factor(element)` into a `dtype`.

    States are normalized only when combined, so the shortcut multiplies the factors as they are.
    """

    def combine(first: State, second: State) -> State:
        return first[0] * second[0], _normalize(first[1]).multiply(_normalize(second[1]))

    def shortcut(state: State) -> tuple[Scalar, State]:
        naive, (mantissa, exponent) = state
        product = fold.prod(mantissa)
        # An overflow shows in the product. This bounds every partial product from below.
        lower_bound = fold.prod(minimum(abs(mantissa), 1))
        is_valid = isfinite(product) & (lower_bound > 2 * torch.finfo(mantissa.dtype).tiny)
        return is_valid, (fold.prod(naive), Scaled(product, fold.sum(exponent)))

    return Monoid(
        combine,
        (1, ONE),
        lambda x: _lift(factor(x)),
        lambda state: surrogate(_normalize(state[1]).to_value(), state[0]).to(dtype),
        shortcut=None if dtype.is_complex else shortcut,
    )


def make_cumulative_product_monoid(factor: Factor, dtype: torch.dtype) -> Monoid:
    """Return a Monoid for `scan` that multiplies `factor(element)`, a `dtype`, into a `dtype`."""

    def is_within_one_step(accumulator: Scalar) -> bool:
        """Return whether every value of `dtype` is a normalized mantissa of `accumulator`."""
        return accumulator.real.dtype == torch.float64 and dtype.to_real() != torch.float64

    def lift(x: Scalar) -> State:
        naive, scaled = _lift(factor(x))
        return naive, scaled if is_within_one_step(naive) else _normalize(scaled)

    def finish(state: State) -> Scalar:
        naive, scaled = state
        return surrogate(scaled.to_value(is_one_step=is_within_one_step(naive)), naive).to(dtype)

    return Monoid(
        lambda p, q: (p[0] * q[0], _normalize(p[1].multiply(q[1]))), (1, ONE), lift, finish
    )


def make_float64_product_monoid(factor: Factor, dtype: torch.dtype) -> Monoid:
    """Return a Monoid for `scan` that multiplies half-precision factors in float64.

    It takes half the instructions of a separate exponent. A block between two prefixes in the range
    of `dtype` is in that of float64. The last component replaces the NaN of a zero prefix times a
    block that overflowed: it is a signed zero, or NaN after a factor that is not finite.
    """

    def lift(x: Scalar) -> _WideState:
        value = factor(x)
        return value, detach(value).double(), detach(value) * 0

    def finish(state: _WideState) -> Scalar:
        naive, product, zero = state
        product = product.to(zero.dtype)
        return surrogate(where(isnan(product), zero, product), naive).to(dtype)

    return Monoid(lambda p, q: tuple(map(operator.mul, p, q)), (1, 1, 1), lift, finish)
