"""`reduce` and `scan` over shards: each rank folds its own elements, and only states travel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...meta import Dims, TensorMeta, dtypes, other_dims
from ..mapping import Map
from ..movement import spread
from ..prim import Maybe, Prim
from ..reducing import Reduce
from ..reduction import function_text, read_reduction
from ..scalar import Function
from ..scalar.expr import POSITION, apply, arg, arguments, substitute
from ..scanning import Scan
from . import exchange
from .layout import Dim, Layout, axes_of, merged, own_rank, places
from .moving import Operands, current_row
from .sharded import Sharded, aligned


class _Halves(NamedTuple):
    """A Reduction in two steps, as the texts that prims take."""

    to_state: str  # from elements
    needs_shift: bool  # it takes one more operand: what turns a local position into a global one
    to_results: str  # from states
    between_states: str  # from states to a state, for a scan of the ranks' totals
    after_carry: str  # the map from an earlier state and a later one to the results


@functools.lru_cache(maxsize=1024)
def _halves(text: str) -> _Halves:
    reduction = read_reduction(text).pruned()
    lift, state, both = reduction.lift, reduction.finish.args, arguments(reduction.state * 2)
    if lift.reads_position:
        position = apply("add", POSITION, arg(len(lift.params), torch.int64))
        shifted = substitute(lift.results, {POSITION: position})
        lift = Function((*lift.params, torch.int64), tuple(shifted))
    of_states = replace(reduction, lift=Function.over(state, state))
    return _Halves(
        replace(reduction, lift=lift).finishing(state).text,
        reduction.lift.reads_position,
        of_states.text,
        of_states.finishing(state).text,
        function_text(Function.over(both, reduction.finish(*reduction.pairwise(*both)))),
    )


def _row(layout: Layout, dims: Dims) -> Dim:
    return merged([layout[dim] for dim in dims])


def _elements(halves: _Halves, tensors: Sequence[Tensor], row: Dim, dims: Dims) -> list[Tensor]:
    """The operands of `to_state`."""
    if not halves.needs_shift:
        return list(tensors)
    like = tensors[0]
    if len(row) == 1:
        shift = like.new_zeros((), dtype=torch.int64) + row[0].start
    else:
        own = places(row, like.device)
        extents = [n if dim in dims else 1 for dim, n in enumerate(like.shape)]
        shift = (own - torch.arange(own.shape[0], device=like.device)).reshape(extents)
    return [*tensors, shift.expand(like.shape)]


def _reduce(tensors: Sequence[Tensor], row: Dim, text: str, dims: Dims) -> Maybe:
    halves = _halves(text)
    state = Reduce(_elements(halves, tensors, row, dims), halves.to_state, dims)
    return Reduce(exchange.from_all(state, axes_of(row)), halves.to_results, (0,))


def _scan(
    tensors: Sequence[Tensor], row: Dim, text: str, dim: int, reverse: bool, exclusive: bool
) -> Maybe:
    halves, axes, shape = _halves(text), axes_of(row), tensors[0].shape
    elements = _elements(halves, tensors, row, (dim,))
    # The total is the last prefix, since `reduce` may reorder what a scan must not.
    prefixes = Scan(elements, halves.to_state, dim, reverse, False)
    identity = Reduce([x.narrow(dim, 0, 0) for x in elements], halves.to_state, (dim,))
    totals = [x.select(dim, 0 if reverse else -1) for x in prefixes] if shape[dim] else identity
    carries = Scan(exchange.from_all(totals, axes), halves.between_states, 0, reverse, True)
    if exclusive:
        pairs = ([x.unsqueeze(dim), y] for x, y in zip(identity, prefixes, strict=True))
        padded = [torch.cat(pair[::-1] if reverse else pair, dim) for pair in pairs]
        prefixes = [x.narrow(dim, int(reverse), shape[dim]) for x in padded]
    carry = [spread(x[own_rank(axes)], shape, (dim,)) for x in carries]
    return Map([*carry, *prefixes], halves.after_carry, True)


@dataclass(frozen=True)
class _Call:
    """A prim whose rows are cut, with `run` to compute it from local tensors."""

    prim: Prim
    run: Callable[..., Maybe]
    params: tuple[Any, ...]
    row: Dim
    operand_layout: Layout
    result_layout: Layout


def _wrapped(tensors: Maybe, layouts: Sequence[Any]) -> Maybe:
    pairs = zip(tensors, layouts, strict=True)
    return [None if x is None else Sharded(x, layout) for x, layout in pairs]


class _Across(torch.autograd.Function):
    """The derivative is the prim's own rule, run over shards, and not that of the two halves.

    So a Monoid's `derivative` sees the state of the whole row, as it does on one machine.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = call.run(tensors, call.row, *call.params)
        operands = _wrapped(tensors, [call.operand_layout] * len(tensors))
        ctx.call, ctx.operands = call, [TensorMeta.of(x) for x in operands]
        ctx.constants = {*call.prim.constant_results(*call.params)}
        ctx.constants |= {i for i, x in enumerate(results) if not dtypes.is_inexact(x.dtype)}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[index] for index in ctx.constants))
        if any(ctx.needs_input_grad):
            wrapped = _wrapped(results, [call.result_layout] * len(results))
            saved = call.prim.residuals(operands, wrapped, *call.params)
            ctx.layouts = [x and x.layout for x in saved]
            ctx.save_for_backward(*(x and x.local for x in saved))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, wanted = ctx.call, ctx.needs_input_grad[1:]
        given = [None if index in ctx.constants else g for index, g in enumerate(cotangents)]
        if all(g is None for g in given):
            return (None,) * len(ctx.needs_input_grad)
        saved = _wrapped(ctx.saved_tensors, ctx.layouts)
        given = _wrapped(given, [call.result_layout] * len(given))
        token = current_row.set(call.row)
        try:
            shares = call.prim.vjp(ctx.operands, saved, given, wanted, *call.params)
        finally:
            current_row.reset(token)
        return None, *(x and x.to(call.operand_layout).local for x in shares)


def _fold(call: _Call, operands: Operands) -> list[Sharded]:
    tensors = [x.local for x in operands]
    results: Any
    if not axes_of(call.row):
        results = call.prim(tensors, *call.params)
    elif torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        params, hidden = call.prim.recording(*call.params)
        results = _Across.apply(replace(call, params=params), *tensors)
        results = results[: len(results) - hidden]
    else:
        results = _Across.apply(call, *tensors)  # which refuses forward mode, lest it be lost
    return [Sharded(x, call.result_layout) for x in results]


def reduce(prim: Prim, operands: Operands, text: str, dims: Dims) -> list[Sharded]:
    operands = aligned(operands)
    layout = operands[0].layout
    kept = tuple(layout[dim] for dim in other_dims(dims, len(layout)))
    return _fold(_Call(prim, _reduce, (text, dims), _row(layout, dims), layout, kept), operands)


def scan(prim: Prim, operands: Operands, text: str, dim: int, *flags: bool) -> list[Sharded]:
    operands = aligned(operands)
    if len(operands[0].layout[dim]) > 1:  # the ranks' elements interleave, so no one carry serves
        operands = [x.whole_along([dim]) for x in operands]
    layout = operands[0].layout
    return _fold(_Call(prim, _scan, (text, dim, *flags), layout[dim], layout, layout), operands)
