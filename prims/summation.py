"""Sums whose partial results do not overflow, and a cumulative sum whose error does not grow."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..meta import dtypes
from .monoid import Monoid
from .reduction import Reduction
from .scalar import (
    Function,
    Scalar,
    detach,
    fold,
    from_parts,
    isfinite,
    surrogate,
    where,
)
from .scalar.expr import apply, arguments, const, walk

HEADROOM = 2.0**48  # more than any count of elements

# A block between two finite prefixes is at most twice the greatest number.
_BLOCK_HEADROOM = 2.0**16

type Term = Callable[..., Scalar]
# The naive sum, which only derivative rules and the oracle read; the sum over `_BLOCK_HEADROOM`;
# and all that the second has lost to rounding, unscaled.
type _Compensated = tuple[Scalar, Scalar, Scalar]


def _add_with_error(p: _Compensated, q: _Compensated) -> _Compensated:
    """Knuth's two-sum."""
    total = p[1] + q[1]
    from_q = total - p[1]
    error = (p[1] - (total - from_q)) + (q[1] - from_q)
    return p[0] + q[0], total, error * _BLOCK_HEADROOM + (p[2] + q[2])


def make_compensated_sum_monoid(term: Term, dtype: torch.dtype) -> Monoid:
    """Return a Monoid that sums `term(*elements)`, a `dtype`, with twice its precision."""

    def lift(*elements: Scalar) -> _Compensated:
        value = term(*elements)
        scaled = detach(value) * (1 / _BLOCK_HEADROOM)
        return value, scaled, detach(value) - scaled * _BLOCK_HEADROOM

    def finish(state: _Compensated) -> Scalar:
        naive, scaled, error = state
        correction = from_parts(*(where(isfinite(part), part, 0) for part in error.parts))
        return surrogate(scaled * _BLOCK_HEADROOM + correction, naive).to(dtype)

    return Monoid(_add_with_error, (0, 0, 0), lift, finish)


def make_scaled_sum_monoid(term: Term, dtype: torch.dtype) -> Monoid:
    """Return a Monoid that sums bfloat16 terms in float32, where scaling them is exact."""

    def lift(*elements: Scalar) -> tuple[Scalar, Scalar]:
        value = term(*elements)
        return value, detach(value) * (1 / _BLOCK_HEADROOM)

    return Monoid(
        lambda p, q: (p[0] + q[0], p[1] + q[1]),
        (0, 0),
        lift,
        lambda state: surrogate(state[1] * _BLOCK_HEADROOM, state[0]).to(dtype),
    )


def running_sum(
    term: Term, dtype: torch.dtype, device: torch.device, result_dtype: torch.dtype | None = None
) -> Monoid:
    """Return a Monoid for `scan` that sums `term(*elements)`, cast to `dtype`.

    A scan adds terms one after another, so it needs about twice the precision of `dtype`.
    `result_dtype` is `dtype` by default.
    """
    wide, result_dtype = dtypes.widest_dtype(dtype, device), result_dtype or dtype

    def widen_term(*elements: Scalar) -> Scalar:
        return term(*elements).to(dtype).to(wide)

    if wide == dtype and dtypes.is_inexact(dtype):
        return make_compensated_sum_monoid(widen_term, result_dtype)
    if (dtype, wide) == (torch.bfloat16, torch.float32):
        return make_scaled_sum_monoid(widen_term, result_dtype)
    return Monoid(lambda p, q: p + q, 0, widen_term, lambda state: state.to(result_dtype))


def _find_independent_sums(reduction: Reduction, merge: Function) -> list[int]:
    """Return the floating components that are a builtin sum, and that no other component reads."""
    functions = [merge.results]
    if reduction.shortcut:
        is_valid, *state = reduction.shortcut.results
        functions.append((*state, is_valid))
    return [
        index
        for index, x in enumerate(merge.args)
        if x.dtype.is_floating_point
        and all(
            results[index] is apply("fold_add", x)
            and x not in walk([*results[:index], *results[index + 1 :]])
            for results in functions
        )
    ]


def guard_sums(reduction: Reduction) -> Reduction:
    """Return a pruned `reduction` whose builtin sums survive the overflow of a partial sum.

    Each gets a second sum, over `HEADROOM`, which replaces a result that is not finite. The
    shortcut derives it from the first.
    """
    merge, lift = reduction.merge, reduction.lift
    if merge is None or not (indices := _find_independent_sums(reduction, merge)):
        return reduction
    totals = [Scalar(merge.args[index]) for index in indices]
    scaled = [Scalar(x) for x in arguments([x.dtype for x in totals], len(merge.args))]
    state, guarded = [*merge.args, *(x.expr for x in scaled)], list(merge.args)
    always = const(True, torch.bool)
    is_valid, *quick = (
        reduction.shortcut.results if reduction.shortcut else (always, *merge.results)
    )
    for index, total, backup in zip(indices, totals, scaled, strict=True):
        guarded[index] = where(isfinite(total), total, backup * HEADROOM).expr
        is_valid = apply("and", is_valid, isfinite(fold.sum(total)).expr)
        quick.append((fold.sum(total) * (1 / HEADROOM)).expr)
    lifted = [(Scalar(lift.results[index]) * (1 / HEADROOM)).expr for index in indices]
    return replace(
        reduction,
        lift=Function(lift.params, (*lift.results, *lifted)),
        identity=Function((), (*reduction.identity.results, *(const(0, x.dtype) for x in scaled))),
        finish=Function.over(state, reduction.finish(*guarded)),
        merge=Function.over(state, [*merge.results, *(fold.sum(x).expr for x in scaled)]),
        shortcut=Function.over(state, [is_valid, *quick]),
    )
