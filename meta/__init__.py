"""Sizes, dims, dtype rules and errors. Nothing here touches data."""

from . import dtypes, sizes
from .dims import (
    Dims,
    DimsLike,
    canonical_dim,
    canonical_dims,
    check_canonical,
    each_dim,
    inverse_permutation,
    is_empty_list,
    other_dims,
    reduced_shape,
)
from .errors import blame, rank_outside, refusal
from .sizes import Shape, Size
from .tensor import TensorLike, TensorMeta, dense_strides, memory_order

__all__ = [
    "Dims",
    "DimsLike",
    "Shape",
    "Size",
    "TensorLike",
    "TensorMeta",
    "blame",
    "canonical_dim",
    "canonical_dims",
    "check_canonical",
    "dense_strides",
    "dtypes",
    "each_dim",
    "inverse_permutation",
    "is_empty_list",
    "memory_order",
    "other_dims",
    "rank_outside",
    "reduced_shape",
    "refusal",
    "sizes",
]
