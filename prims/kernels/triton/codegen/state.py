"""Rewrites a Reduction's state into the form that is cheapest in a GPU's registers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from ....reduction import Reduction
from ....scalar import Expr, Function
from ....scalar.expr import POSITION, apply, arg, arguments, cast, const, rebuild
from ....scalar.function import stages
from ....scalar.legalize import legalize
from ...layout import over_reals

_INT64_MAX, _INT32_MAX = const(2**63 - 1, torch.int64), const(2**31 - 1, torch.int32)
_SELECTING_OPS = ("max", "min", "fold_max", "fold_min")


def get_storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which threads and kernels exchange a state component of `dtype`."""
    return {torch.bool: torch.int32, torch.uint64: torch.int64}.get(dtype, dtype)


def legalize_function(function: Function) -> Function:
    """Return `function` over real arguments and results, with only ops that Triton has."""
    function = over_reals(function)
    return Function(function.params, tuple(legalize(function.results)))


def _convert_state(
    reduction: Reduction,
    dtypes: Sequence[torch.dtype],
    encode_component: Callable[[int, Expr, Mapping[Expr, Expr]], Expr],
    decode_component: Callable[[int, Expr], Expr],
) -> Reduction:
    """Return `reduction` with a state of `dtypes`.

    `encode_component` takes an index, the old value, and the new argument behind each old one.
    """
    size = len(dtypes)

    def convert_function(function: Function, state_count: int, state_start: int | None) -> Function:
        args = arguments([*dtypes] * state_count) if state_count else function.args
        old = [decode_component(i % size, x) for i, x in enumerate(args)] if state_count else args
        results, encoded = function(*old), dict(zip(old, args, strict=True)) if state_count else {}
        if state_start is not None:
            state = results[state_start:]
            results[state_start:] = [encode_component(i, x, encoded) for i, x in enumerate(state)]
        return Function(tuple(x.dtype for x in args), tuple(results))

    return Reduction(
        convert_function(reduction.lift, 0, 0),
        convert_function(reduction.identity, 0, 0),
        convert_function(reduction.finish, 1, None),
        merge=reduction.merge and convert_function(reduction.merge, 1, 0),
        combine=reduction.combine and convert_function(reduction.combine, 2, 0),
        shortcut=reduction.shortcut and convert_function(reduction.shortcut, 1, 1),
    )


def _narrow_index(node: Expr, leaves: Mapping[Expr, Expr]) -> Expr | None:
    """Return the int64 `node` in int32, if it only selects among positions and constants.

    The greatest int64, which stands for no position, becomes the greatest int32.
    """
    if node in leaves:
        return leaves[node] if leaves[node].dtype == torch.int32 else None
    if node is _INT64_MAX:
        return _INT32_MAX
    if node is POSITION or _is_flag(node) or (node.is_const() and abs(node.value) < 2**31 - 1):
        return cast(node, torch.int32)
    if node.op not in ("where", *_SELECTING_OPS):
        return None
    args = [x if x.dtype == torch.bool else _narrow_index(x, leaves) for x in node.args]
    return None if None in args else rebuild(node, [x for x in args if x])


def _is_flag(node: Expr) -> bool:
    if node.op == "where":
        return all(map(_is_flag, node.args[1:]))
    is_cast_bool = node.op == "cast" and node.args[0].dtype == torch.bool
    return is_cast_bool or node.is_const(0) or node.is_const(1)


def _narrow_flag(node: Expr) -> Expr:
    if node.op == "where":
        return rebuild(node, [node.args[0], *map(_narrow_flag, node.args[1:])])
    return cast(node, torch.int32)


def _is_count(reduction: Reduction, index: int) -> bool:
    """Return whether a component is a sum of zeros and ones."""
    if not (reduction.merge and reduction.identity.results[index].is_const(0)):
        return False
    merged = [reduction.merge.results[index]]
    merged += [reduction.shortcut.results[1 + index]] if reduction.shortcut else []
    total = apply("fold_add", reduction.merge.args[index])
    return _is_flag(reduction.lift.results[index]) and all(x is total for x in merged)


def _narrow_state(reduction: Reduction) -> Reduction:
    """Return `reduction` with its counts and positions in int32, for rows that allow it."""
    candidates = {i for i, dtype in enumerate(reduction.state) if dtype == torch.int64}
    counts = {index for index in candidates if _is_count(reduction, index)}
    join = reduction.merge or reduction.pairwise
    saturates = any(_INT64_MAX in f.nodes for f in (reduction.lift, reduction.identity, join))
    failed: set[int] = set()

    def encode_component(index: int, value: Expr, leaves: Mapping[Expr, Expr]) -> Expr:
        if index in counts:
            return (
                _narrow_flag(value) if _is_flag(value) else rebuild(value, [leaves[value.args[0]]])
            )
        narrow = _narrow_index(value, leaves) if index in candidates else value
        if narrow is None:
            failed.add(index)
        return narrow or value

    def decode_component(index: int, value: Expr) -> Expr:
        if index not in candidates:
            return value
        wide = cast(value, torch.int64)
        if index in counts or not (saturates or reduction.shortcut):
            return wide
        return apply("where", apply("eq", value, _INT32_MAX), _INT64_MAX, wide)

    while True:
        dtypes = [torch.int32 if i in candidates else d for i, d in enumerate(reduction.state)]
        narrowed = _convert_state(reduction, dtypes, encode_component, decode_component)
        if candidates.isdisjoint(failed):
            return narrowed
        candidates -= failed


def prepare_reduction(reduction: Reduction, has_int32_positions: bool) -> Reduction:
    """Return `reduction`, legalized, with a state of the narrowest storage dtypes."""
    functions = reduction.lift, reduction.identity, reduction.finish
    optional = reduction.merge, reduction.combine, None, reduction.shortcut
    legal = Reduction(
        *map(legalize_function, functions), *(f and legalize_function(f) for f in optional)
    )
    legal = _narrow_state(legal) if has_int32_positions else legal
    dtypes = list(map(get_storage_dtype, legal.state))
    return _convert_state(
        legal,
        dtypes,
        lambda index, value, _: cast(value, dtypes[index]),
        lambda index, value: cast(value, legal.state[index]),
    )


def make_shortcut_reduction(reduction: Reduction) -> Reduction:
    """Return a Reduction that runs `reduction.shortcut`. It finishes to `(is_valid, *state)`."""
    shortcut, lift = reduction.shortcut, reduction.lift
    assert shortcut is not None
    if len(stages(shortcut.results)) == 1:
        # The folds can accumulate over the whole split, and only their totals need to be valid.
        folded = Function(lift.params, tuple(shortcut(*lift.results)))
        terms = Function(lift.params, tuple(fold.args[0] for fold in folded.folds))
        if folded.folds:
            plain = Reduction.of_folds(terms, [fold.op for fold in folded.folds])
            return replace(plain, finish=Function.over(folded.folds, folded.results))
    # One more component records whether every merge so far was valid.
    flag, is_valid = arg(len(reduction.state), torch.bool), const(True, torch.bool)
    holds, *merged = shortcut.results
    state = [*shortcut.args, flag]
    return Reduction(
        Function(lift.params, (*lift.results, is_valid)),
        Function((), (*reduction.identity.results, is_valid)),
        Function.over(state, [flag, *shortcut.args]),
        merge=Function.over(state, [*merged, apply("and", apply("fold_and", flag), holds)]),
    )
