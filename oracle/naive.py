"""Our sums and products that guard against overflow, as the naive ones that a kernel may use."""

import functools

import torch

from ..prims import products, summation
from ..prims.reduction import Reduction, read_reduction
from ..prims.scalar import Expr, Function, Scalar

# An accumulator's dtype, and that of the result.
_SINGLE = ((torch.float32, torch.float32),)
_ALL = (
    *((dtype, dtype) for dtype in (torch.float32, torch.float64)),
    *((dtype, dtype) for dtype in (torch.complex64, torch.complex128)),
    (torch.float64, torch.float32),
    (torch.complex128, torch.complex64),
)
_GUARDED_MONOIDS = {
    products.make_product_monoid: _ALL,
    products.make_cumulative_product_monoid: _ALL,
    products.make_float64_product_monoid: _SINGLE,
    summation.make_compensated_sum_monoid: _ALL,
    summation.make_scaled_sum_monoid: _SINGLE,
}


def _get_signature(reduction: Reduction) -> tuple[Function, tuple[Expr, ...]]:
    """Return what identifies a guarded Monoid, whatever its `lift` and its result dtype."""
    return reduction.pairwise, tuple(x for x in reduction.finish.nodes if x.op == "surrogate")


@functools.cache
def _list_guarded_signatures() -> set[tuple[Function, tuple[Expr, ...]]]:
    return {
        _get_signature(read_reduction(make_monoid(Scalar.widened, dtype).trace((wide,)).text))
        for make_monoid, dtype_pairs in _GUARDED_MONOIDS.items()
        for wide, dtype in dtype_pairs
    }


def remove_range_guards(reduction: Reduction) -> Reduction:
    """Return the naive form of `reduction` if it is a guarded Monoid, and otherwise `reduction`."""
    is_guarded = _get_signature(reduction) in _list_guarded_signatures()
    return reduction.select_surrogates(1) if is_guarded else reduction
