"""The derivative of a cumulative product, by two scans of numbers with a separate exponent.

An element's derivative multiplies the product before it by a sum of products after it. Either may
leave the range where the derivative does not. Nothing is divided, so zeros need no special case.
"""

from collections.abc import Callable, Sequence

from .monoid import Monoid
from .scalar import Scalar
from .scaled import ONE, ZERO, Scaled

# Takes a Monoid, its elements, `backward` and `exclusive`, and returns the results of the scan.
type Scan = Callable[[Monoid, Sequence[Scalar], bool, bool], Sequence[Scalar]]
type _AffineMap = tuple[Scaled, Scaled]  # the slope and the offset


def _compose(first: _AffineMap, second: _AffineMap) -> _AffineMap:
    offset = first[1].multiply_gated(second[0]).normalize().add(second[1])
    return first[0].multiply(second[0]).normalize(), offset.normalize()


def _normalize(value: Scalar) -> Scaled:
    return Scaled.from_value(value).normalize()


_PRODUCT = Monoid(lambda p, q: p.multiply(q).normalize(), ONE, _normalize)
_RECURRENCE = Monoid(
    _compose,
    (ONE, ZERO),
    lambda slope, *offset: (_normalize(slope), Scaled(*offset).normalize()),
    lambda state: state[1],
)


def compute_vjp(scan: Scan, factor: Scalar, cotangent: Scalar, exclusive: bool) -> Scalar:
    """Return the cotangent of `factor`, given the `cotangent` of its cumulative product."""
    before = Scaled(*scan(_PRODUCT, [factor], False, True))
    slope, direct = factor.conj(), _normalize(cotangent)
    offset = direct if exclusive else direct.multiply_gated(_normalize(slope))
    after = Scaled(*scan(_RECURRENCE, [slope, *offset], True, True))
    if not exclusive:
        after = after.add(direct).normalize()
    return after.multiply_gated(before.conjugate()).normalize().to_value()


def compute_jvp(scan: Scan, factor: Scalar, tangent: Scalar, exclusive: bool) -> Scalar:
    """Return the tangent of the cumulative product of `factor`, given its own `tangent`."""
    before = Scaled(*scan(_PRODUCT, [factor], False, True))
    offset = _normalize(tangent).multiply_gated(before)
    return Scaled(*scan(_RECURRENCE, [factor, *offset], False, exclusive)).to_value()
