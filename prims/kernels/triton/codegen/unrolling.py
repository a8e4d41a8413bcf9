"""Applies a Reduction's functions to the states of one thread, as unrolled scalar expressions."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from ....reduction import Reduction
from ....scalar import Expr, Function
from ....scalar.expr import apply, cast, const, fold_identity, rebuild, walk
from ....scalar.function import stages
from ....scalar.table import FOLDS
from ...layout import round_down_to_power_of_2
from .expr import make_fast_exp, make_fma

type State = list[Expr]
# Takes the op of each of some folds and a thread's value of each, and returns the lanes' totals.
type LaneFold = Callable[[Sequence[str], Sequence[Expr]], list[Expr]]

_MAX_CHAIN_LENGTH = 8


class Group(NamedTuple):
    """States that count only where `is_valid` is true. None stands for always."""

    states: Sequence[State]
    is_valid: Expr | None = None


def instantiate_exprs(
    roots: Sequence[Expr], values: dict[Expr, Expr], fast_nodes: Collection[Expr] = ()
) -> list[Expr]:
    """Return `roots` with the nodes of `values` replaced, and add every visited node to `values`.

    The `exp` nodes among `fast_nodes` are approximated.
    """
    for node in walk(roots, values.__contains__):
        if node not in values:
            result = rebuild(node, [values[operand] for operand in node.args])
            is_fast = node in fast_nodes and (result.op, result.dtype) == ("exp", torch.float32)
            values[node] = make_fast_exp(*result.args) if is_fast and node.op == "exp" else result
    return [values[root] for root in roots]


def _reduce_pairwise[T](combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Combine `items` in order, in a balanced tree."""
    if len(items) == 1:
        return items[0]
    middle = round_down_to_power_of_2(len(items) - 1)
    return combine(*(_reduce_pairwise(combine, x) for x in (items[:middle], items[middle:])))


def _is_float_flag(term: Expr) -> bool:
    return term.op == "cast" and term.dtype.is_floating_point and term.args[0].dtype == torch.bool


def _expose_square(term: Expr) -> Expr:
    """Rewrite `where(c, 0, x * x)` as a product, so that it fuses with an addition."""
    if term.op == "where" and term.args[1].is_const(0) and term.args[2].op == "mul":
        condition, zero, square = term.args
        if square.args[0] is square.args[1]:
            root = apply("where", condition, zero, square.args[0])
            return apply("mul", root, root)
    return term


def _accumulate_term(total: Expr, term: Expr) -> Expr:
    """Return `total + term` as one instruction where a fused or a predicated one does it."""
    if _is_float_flag(term):
        return apply("where", term.args[0], apply("add", total, const(1, term.dtype)), total)
    return make_fma(term, total)


def _fold_terms(op: str, terms: Sequence[Expr]) -> Expr:
    terms = list(map(_expose_square, terms))
    if op == "add" and any(term.op == "mul" or _is_float_flag(term) for term in terms):
        chains = itertools.batched(terms, _MAX_CHAIN_LENGTH)
        terms = [functools.reduce(_accumulate_term, chain) for chain in chains]
    return _reduce_pairwise(functools.partial(apply, op), terms)


def _mask_value(is_valid: Expr | None, value: Expr, neutral: Expr) -> Expr:
    return apply("where", is_valid, value, neutral) if is_valid else value


def _merge_adjacent(groups: Sequence[Group]) -> list[Group]:
    runs = itertools.groupby(groups, lambda group: group.is_valid)
    return [Group([state for x in run for state in x.states], is_valid) for is_valid, run in runs]


class Unroller:
    """With `has_fast_exp`, the exponentials of `merge` and `combine` are approximated."""

    def __init__(self, reduction: Reduction, has_fast_exp: bool) -> None:
        self.reduction, self._has_fast_exp = reduction, has_fast_exp
        self.identity: State = list(reduction.identity.results)

    def _get_fast_nodes(self, function: Function) -> set[Expr]:
        return set(function.nodes) if self._has_fast_exp else set()

    def combine_states(self, first: State, second: State) -> State:
        if second == self.identity:
            return first
        function = self.reduction.pairwise
        values = dict(zip(function.args, first + second, strict=True))
        return instantiate_exprs(function.results, values, self._get_fast_nodes(function))

    def mask_state(self, is_valid: Expr | None, state: State) -> State:
        return [_mask_value(is_valid, *pair) for pair in zip(state, self.identity, strict=True)]

    def merge_groups(self, groups: Sequence[Group]) -> State:
        """Return the state of `groups`, in order."""
        if self.reduction.merge:
            if all(group.is_valid for group in groups):  # `merge` needs at least one state
                groups = [*groups, Group([self.identity])]
            return self.merge_rows([groups])[0]
        totals = [
            self.mask_state(group.is_valid, _reduce_pairwise(self.combine_states, group.states))
            for group in _merge_adjacent(groups)
        ]
        return _reduce_pairwise(self.combine_states, totals)

    def merge_rows(
        self,
        rows: Sequence[Sequence[Group]],
        fold_lanes: LaneFold | None = None,
        state_count: Expr | None = None,
    ) -> list[State]:
        """Return `merge` of each row's groups; with `fold_lanes`, of those of all its lanes.

        `state_count` is the number of valid states in a row, if that is known.
        """
        merge = self.reduction.merge
        assert merge is not None
        fast_nodes, rows = self._get_fast_nodes(merge), list(map(_merge_adjacent, rows))
        # For each row, group and state: the value of each node of `merge`.
        values = [
            [[dict(zip(merge.args, x, strict=True)) for x in group.states] for group in groups]
            for groups in rows
        ]
        for stage in stages(merge.results):
            totals: dict[tuple[int, Expr], Expr] = {}
            partials: dict[tuple[int, Expr], Expr] = {}
            for (row, groups), fold in itertools.product(enumerate(rows), stage):
                op, neutral = FOLDS[fold.op], fold_identity(fold.op, fold.dtype)
                terms = [
                    [instantiate_exprs(fold.args, x, fast_nodes)[0] for x in g] for g in values[row]
                ]
                first, *others = {term for group_terms in terms for term in group_terms}
                if state_count and op == "add" and first.is_const() and not others:
                    totals[row, fold] = apply("mul", first, cast(state_count, fold.dtype))
                    continue
                masked = [
                    _mask_value(group.is_valid, _fold_terms(op, group_terms), neutral)
                    for group, group_terms in zip(groups, terms, strict=True)
                ]
                partials[row, fold] = _reduce_pairwise(functools.partial(apply, op), masked)
            results = list(partials.values())
            if fold_lanes:
                results = fold_lanes([FOLDS[fold.op] for _, fold in partials], results)
            for (row, fold), total in (totals | dict(zip(partials, results, strict=True))).items():
                for state_values in itertools.chain(*values[row]):
                    state_values[fold] = total
        return [
            instantiate_exprs(merge.results, row_values[0][0], fast_nodes) for row_values in values
        ]
