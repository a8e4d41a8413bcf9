"""The primitives. They are strict: no promotion, no implicit broadcasting, canonical dims."""

from . import scalar
from .indexing import concatenate, gather, scatter_add, slice
from .laws import check_laws
from .mapping import convert_element_type, map
from .monoid import Elementwise, Monoid
from .movement import broadcast_in_dim, iota, reshape, transpose
from .ordering import kth, sort
from .prim import PRIMS
from .reducing import reduce
from .scanning import scan
from .sharding import named_axes

__all__ = [
    "PRIMS",
    "Elementwise",
    "Monoid",
    "broadcast_in_dim",
    "check_laws",
    "concatenate",
    "convert_element_type",
    "gather",
    "iota",
    "kth",
    "map",
    "named_axes",
    "reduce",
    "reshape",
    "scalar",
    "scan",
    "scatter_add",
    "slice",
    "sort",
    "transpose",
]
