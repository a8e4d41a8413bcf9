"""The elementwise and data-movement prims over shards. Each is the same prim on local tensors."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch

from ...meta import Dims, Shape, Size, other_dims, sizes
from ..prim import Prim
from .layout import (
    Cut,
    Dim,
    axes_of,
    length_of,
    places,
    rank_count,
    replaced,
    reshaped,
    size_of,
    whole,
)
from .sharded import Sharded, aligned, aligned_beside

Operands = Sequence[Sharded]

# The row that a derivative is being taken along, so that no rank numbers more of it than its own.
current_row: ContextVar[Dim | None] = ContextVar("current_row", default=None)


class Counted(sympy.Dummy):
    """The size of a dim whose shards are counted only when a compiled graph runs."""

    value: torch.Tensor


def elementwise(prim: Prim, operands: Operands, *params: Any) -> list[Sharded]:
    """What is broadcast in every operand is computed once."""
    once = set.intersection(*(set(x.repeated) for x in operands))
    compact = aligned(
        [
            Sharded(x.local, tuple(whole(1) if i in once else d for i, d in enumerate(x.layout)))
            for x in operands
        ]
    )
    layout = tuple(
        operands[0].layout[i] if i in once else d for i, d in enumerate(compact[0].layout)
    )
    return [Sharded(x, layout) for x in prim([x.local for x in compact], *params)]


def along_whole_rows(prim: Prim, operands: Operands, dim: int, *params: Any) -> list[Sharded]:
    """For a prim that needs all of its `dim`, which is gathered if it is cut."""
    operands = aligned_beside([x.whole_along([dim]) for x in operands], dim)
    results = prim([x.local for x in operands], dim, *params)
    return [Sharded(x, replaced(operands[0].layout, dim, whole(x.shape[dim]))) for x in results]


def _with_whole_ones(a: Sharded) -> Sharded:
    """A dim of size 1 that is cut lies on one rank alone."""
    ones = [i for i, dim in enumerate(a.layout) if axes_of(dim) and a.shape[i] == 1]
    return a.whole_along(ones) if ones else a


def broadcast_in_dim(_: Prim, operands: Operands, shape: Shape, dims: Dims) -> list[Sharded]:
    a, layout = _with_whole_ones(operands[0]), list(map(whole, shape))
    for index, dim in zip(dims, a.layout, strict=True):
        layout[index] = dim if axes_of(dim) else layout[index]
    local = a.local
    for index in other_dims(dims, len(shape)):
        local = local.unsqueeze(index)
    return [Sharded(local, tuple(layout), a.limit)]


def reshape(_: Prim, operands: Operands, shape: Shape) -> list[Sharded]:
    a = _with_whole_ones(operands[0])
    old, new = ([i for i, n in enumerate(each) if n != 1] for each in (a.shape, shape))
    if [a.shape[i] for i in old] == [shape[i] for i in new]:  # what is broadcast stays so
        dims, lengths = [whole(1)] * len(shape), [1] * len(shape)
        for source, target in zip(old, new, strict=True):
            dims[target], lengths[target] = a.layout[source], a.local.shape[source]
        return [Sharded(a.local.reshape(lengths), tuple(dims))]
    layout = None if sizes.is_empty(shape) else reshaped(a.layout, shape)
    if layout is None:
        return [Sharded.of(a.whole_along(range(a.ndim)).local.reshape(shape))]
    return [Sharded(a.to(a.layout).local.reshape([length_of(dim) for dim in layout]), layout)]


def transpose(_: Prim, operands: Operands, permutation: Dims) -> list[Sharded]:
    (a,) = operands
    return [Sharded(a.local.permute(permutation), tuple(a.layout[dim] for dim in permutation))]


def iota(prim: Prim, operands: Operands, length: Size, start: Size) -> list[Sharded]:
    like, row = operands[0].local.detach(), current_row.get()
    if row is not None and length == size_of(row):
        return [Sharded(places(row, like.device) + start, (row,))]
    if isinstance(start, sympy.Expr):
        shift, counted = start.as_coeff_Add()
        assert isinstance(counted, Counted)
        return [Sharded.of(prim([like], length, int(shift))[0] + counted.value)]
    return [Sharded(prim([like], length, start)[0], (whole(length),), start + length)]


def slice(prim: Prim, operands: Operands, dim: int, start: Size, length: Size) -> list[Sharded]:
    (a,) = operands
    cut, *others = a.layout[dim]
    if others or not cut.axes:
        return along_whole_rows(prim, operands, dim, start, length)
    kept = [range(max(run.start, start), min(run.stop, start + length)) for run in cut.runs]
    new = Cut.of(cut.axes, [len(run) for run in kept])
    local = a.local.narrow(dim, min(max(start - cut.start, 0), cut.length), new.length)
    return [Sharded(local, replaced(a.layout, dim, (new,)))]


def concatenate(prim: Prim, operands: Operands, dim: int) -> list[Sharded]:
    """Beside one operand that is cut, the others go to the first rank or the last."""
    divided = [i for i, x in enumerate(operands) if axes_of(x.layout[dim])]
    if len(divided) != 1 or len(operands[divided[0]].layout[dim]) > 1:
        return along_whole_rows(prim, operands, dim)
    (middle,), parts = divided, aligned_beside(operands, dim)
    axes = axes_of(parts[middle].layout[dim])
    others = [0] * (rank_count(axes) - 1)
    for i, x in enumerate(parts):
        if i != middle:
            lengths = [x.shape[dim], *others] if i < middle else [*others, x.shape[dim]]
            parts[i] = x.to(replaced(x.layout, dim, (Cut.of(axes, lengths),)))
    totals = [sum(each) for each in zip(*(x.layout[dim][0].lengths for x in parts), strict=True)]
    (local,) = prim([x.local for x in parts], dim)
    return [Sharded(local, replaced(parts[0].layout, dim, (Cut.of(axes, totals),)))]
