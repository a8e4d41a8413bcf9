"""Floating-point numbers with a separate exponent, whose products and sums stay in range."""

from typing import NamedTuple

import torch

from .scalar import Scalar, as_scalar, from_parts, gate, maximum, where


def _get_radix(dtype: torch.dtype) -> float:
    """Return a power of two such that one step normalizes any finite `dtype`, even a subnormal."""
    return 2.0 ** (100 if dtype.to_real() == torch.float32 else 800)


def _select_step(is_up: Scalar, is_down: Scalar, dtype: torch.dtype) -> Scalar:
    radix = _get_radix(dtype)
    return where(is_up, radix, where(is_down, 1 / radix, as_scalar(1, dtype)))


class Scaled(NamedTuple):
    """`mantissa * radix ** exponent`. The mantissa is real or complex, and carries the derivative.

    The exponent is a whole number in the mantissa's real dtype, so both fill the same vector
    lanes. A mantissa is normalized if it is within a factor of `sqrt(radix)` of 1, or is 0 or
    not finite. Scaling is exact, so results have the bits of plain arithmetic where that stays in
    range.
    """

    mantissa: Scalar
    exponent: Scalar

    @staticmethod
    def from_value(value: Scalar) -> "Scaled":
        """Return `value`, not normalized."""
        return Scaled(value, value.real.zeros_like())

    def normalize(self, *, is_differentiable: bool = True) -> "Scaled":
        """Return the number normalized. Only a derivative depends on the exponent of a zero."""
        mantissa, exponent, dtype = *self, self.exponent.dtype
        magnitude, limit = abs(mantissa.real), _get_radix(dtype) ** 0.5
        if mantissa.dtype.is_complex:
            magnitude = maximum(magnitude, abs(mantissa.imag))
        is_large, is_small = magnitude > limit, magnitude < 1 / limit
        if is_differentiable:
            is_small = is_small & (magnitude > 0)
        exponent = where(is_large, exponent + 1, where(is_small, exponent - 1, exponent))
        return Scaled(mantissa * _select_step(is_small, is_large, dtype), exponent)

    def to_value(self, *, is_one_step: bool = False) -> Scalar:
        """Return the plain number. A normalized mantissa leaves its range within two steps."""
        mantissa, exponent = self
        step = _select_step(exponent > 0, exponent < 0, exponent.dtype)
        value = mantissa * step
        return value if is_one_step else value * where(abs(exponent) > 1, step, 1)

    def conjugate(self) -> "Scaled":
        return Scaled(self.mantissa.conj(), self.exponent)

    def multiply(self, other: "Scaled") -> "Scaled":
        """Return the product of two normalized numbers, not normalized."""
        return Scaled(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def multiply_gated(self, other: "Scaled") -> "Scaled":
        """`multiply`, but 0 where `self` is 0, even if `other` is NaN or infinite."""
        product, exponent = self.multiply(other)
        is_complex = self.mantissa.dtype.is_complex
        weight = (self.mantissa != 0).to(exponent.dtype) if is_complex else self.mantissa
        return Scaled(from_parts(*(gate(weight, part) for part in product.parts)), exponent)

    def add(self, other: "Scaled") -> "Scaled":
        """Return the sum of two normalized numbers, not normalized."""
        larger = maximum(self.exponent, other.exponent)
        exponent = where(
            self.mantissa == 0, other.exponent, where(other.mantissa == 0, self.exponent, larger)
        )
        first, second = (Scaled(x.mantissa, x.exponent - exponent) for x in (self, other))
        return Scaled(first.to_value() + second.to_value(), exponent)


# For the identity of a Monoid, which takes Python numbers.
ZERO, ONE = Scaled._make((0, 0)), Scaled._make((1, 0))
