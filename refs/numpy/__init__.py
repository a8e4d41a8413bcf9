"""NumPy 2's reductions on tensors: a thin front over the Monoids of the torch refs."""

from .sums import (
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    nancumprod,
    nancumsum,
    nanprod,
    nansum,
    prod,
    sum,
)

__all__ = [
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "nancumprod",
    "nancumsum",
    "nanprod",
    "nansum",
    "prod",
    "sum",
]
