"""How each prim runs over shards."""

from collections.abc import Callable, Sequence
from typing import Any

from ...meta import TensorMeta
from ..prim import INTERPRETERS, Prim, check_operand
from . import folding, moving, selecting
from .sharded import Sharded

RULES: dict[str, Callable[..., list[Sharded]]] = {
    "map": moving.elementwise,
    "convert_element_type": moving.elementwise,
    "reduce": folding.reduce,
    "scan": folding.scan,
    "kth": selecting.kth,
    "sort": moving.along_whole_rows,
    "broadcast_in_dim": moving.broadcast_in_dim,
    "reshape": moving.reshape,
    "transpose": moving.transpose,
    "iota": moving.iota,
    "slice": moving.slice,
    "concatenate": moving.concatenate,
    "gather": selecting.gather,
    "scatter_add": moving.along_whole_rows,
}


def interpret(prim: Prim, operands: Sequence[Any], params: tuple[Any, ...]) -> list[Sharded]:
    for x in operands:
        check_operand(x)
    # On the whole shapes, so that a bad call is refused by every rank, and before any collective.
    prim.meta([TensorMeta(x.shape, x.dtype, device=x.device) for x in operands], *params)
    return RULES[prim.name](prim, [Sharded.of(x) for x in operands], *params)


INTERPRETERS[Sharded] = interpret
