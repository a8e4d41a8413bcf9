"""Reductions and scans along the last axis, with the error of the worst sensible order."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..prims.reduction import Reduction
from ..prims.scalar.expr import POSITION, Expr, apply, rebuild, rewrite
from ..prims.scalar.table import FOLDS
from .arithmetic import Array
from .bounded import Bounded, Model, Truth, joined, roundoff, underflow
from .propagation import Merge, evaluate, within

_LANES = 64  # a kernel may sum every second, fourth, ... term apart
_WALK = 4  # a random walk of n roundings stays within this many times sqrt(n)


def _total(x: Array, is_running: bool) -> Array:
    return np.cumsum(x, -1) if is_running else np.sum(x, -1, keepdims=True)


def _reach(x: Bounded, is_running: bool) -> Array:
    """The largest partial sum, of any run of terms or of the lanes of a vector."""
    prefixes = np.cumsum(x.finite, -1)
    if is_running:
        high, low = np.maximum.accumulate(prefixes, -1), np.minimum.accumulate(prefixes, -1)
        return np.maximum(high, 0) - np.minimum(low, 0)
    *rows, length = prefixes.shape
    lanes = x.finite[..., : length - length % _LANES].reshape(*rows, -1, _LANES).sum(-2)
    runs = prefixes.max(-1, keepdims=True, initial=0) - prefixes.min(-1, keepdims=True, initial=0)
    return runs + _total(np.abs(lanes), False) / 2


def _sum_error(x: Bounded, held: torch.dtype, model: Model, is_running: bool) -> Array:
    """An addition errs by a roundoff of its partial sum. On constant data all lean one way."""
    length, magnitude = x.value.shape[-1], _total(x.size, is_running)
    count = np.arange(1, length + 1) if is_running else length
    reach = np.minimum(magnitude, _reach(x, is_running)) if length > _LANES else magnitude
    step = roundoff(held) * reach
    drift = count * step
    if x.is_exact and not is_running:
        # Adding a term loses no more than the term. A running mean still rounds at every step.
        lost = _total(np.minimum(x.size, step), False) + _WALK * math.sqrt(length) * step
        drift = np.minimum(drift, lost)
    depth = min(model.chain, length) + math.log2(length)
    drift = np.minimum(drift, roundoff(held) * magnitude * depth)
    error = drift + 2 * roundoff(held) * magnitude
    return error if x.is_exact else error + _total(x.error, is_running)


def _plain_sum_error(x: Bounded, held: torch.dtype, model: Model, is_running: bool) -> Array:
    """Small integers add up exactly in every order. Partial sums may leave the range."""
    magnitude = _total(x.size, is_running)
    is_whole = _total((x.finite != np.rint(x.finite)) | (x.error != 0), is_running) == 0
    error = _sum_error(x, held, model, is_running)
    error = np.where(is_whole & (magnitude * roundoff(held) <= 1), 0, error)
    return np.where(magnitude > torch.finfo(held).max, np.inf, error)


def _product_error(x: Bounded, result: Bounded, held: torch.dtype, is_running: bool) -> Array:
    """Each factor but 1 rounds once. Partial products may leave the range."""
    sizes, info = np.where(x.size > 0, x.size, 1), torch.finfo(held)
    relative = _total(roundoff(held) * (sizes != 1) + x.error / sizes, is_running)
    error = result.size * np.expm1(2 * relative) + np.where(relative > 0, underflow(held), 0)
    up, down = (_total(np.maximum(sign * np.log(sizes), 0), is_running) for sign in (1, -1))
    is_open = (up > math.log(info.max)) | (down > -math.log(info.tiny))
    return np.where(is_open | (_total(x.error * (x.size == 0), is_running) > 0), np.inf, error)


def _is_count(term: Expr) -> bool:
    if term.op == "where":
        return all(map(_is_count, term.args[1:]))
    is_flag = term.op == "cast" and term.args[0].dtype == torch.bool
    return is_flag or term.is_const(0) or term.is_const(1)


def _fold(op: str, term: Expr, x: Bounded, model: Model, is_plain: bool) -> Bounded:
    result = Bounded(model.arithmetic.fold(op, x.value))
    if term.dtype.is_floating_point and op in ("add", "mul"):
        held = model.held_in(term.dtype)
        if op == "mul":
            return result.with_error(_product_error(x, result, held, False))
        if x.is_exact and _is_count(term):
            return result
        return result.with_error(
            (_plain_sum_error if is_plain else _sum_error)(x, held, model, False)
        )
    if x.is_exact:
        return result
    if op == "add":
        return result.with_error(_total(x.error, False))
    doubt = within(result, x) if op in ("max", "min") else np.where(x.error > 0, np.inf, 0)
    return result.with_error(doubt.max(-1, keepdims=True))


def _plain_sums(node: Expr, args: list[Expr]) -> Expr:
    """A kernel adds up the plain terms, whatever our formula keeps apart."""
    if node.op == "fold_add" and args[0].op == "surrogate":
        return apply("surrogate", *(apply("fold_add", term) for term in args[0].args))
    return rebuild(node, args)


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op == "cast" else node


def _plain_op(reduction: Reduction) -> str | None:
    """The op, if the one result is just the sum or product of the first part of the state."""
    join, size = reduction.pairwise, len(reduction.state)
    step = join.results[0].args[1] if join.results[0].op == "surrogate" else join.results[0]
    is_plain = (
        [_uncast(x) for x in reduction.finish.results] == reduction.finish.args[:1]
        and step.op in ("add", "mul")
        and step.dtype.is_floating_point
        and set(step.args) == {join.args[0], join.args[size]}
    )
    return step.op if is_plain else None


def _spread(parts: Sequence[Truth], shape: tuple[int, ...]) -> list[Truth]:
    return [part.moved(lambda x: np.broadcast_to(x, shape)) for part in parts]


def _cut(state: Sequence[Bounded], index: slice) -> list[Bounded]:
    return [part.moved(lambda x: x[..., index]) for part in state]


def _end_to_end(*states: Sequence[Bounded]) -> list[Bounded]:
    return [joined(lambda *x: np.concatenate(x, -1), parts) for parts in zip(*states, strict=True)]


def _woven(first: Array, odd: Array, even: Array) -> Array:
    woven = np.empty((*odd.shape[:-1], 1 + odd.shape[-1] + even.shape[-1]), odd.dtype)
    woven[..., :1], woven[..., 1::2], woven[..., 2::2] = first, odd, even
    return woven


class Rows:
    """A Monoid at work on the rows of some operands of `shape`.

    `is_final` says that its results are the kernel's, so that a plain sum must be done as a sum.
    """

    def __init__(
        self,
        reduction: Reduction,
        operands: Sequence[Truth],
        shape: tuple[int, ...],
        model: Model,
        is_final: bool,
    ) -> None:
        self.reduction, self.shape, self.model = reduction, shape, model
        self.plain_op = _plain_op(reduction)
        self.is_final = is_final
        self.elements = dict(zip(reduction.lift.args, operands, strict=True))
        self.elements[POSITION] = Bounded(np.arange(shape[-1]))

    def lifted(self) -> list[Bounded]:
        return _spread(evaluate(self.reduction.lift.results, self.elements, self.model), self.shape)

    def _identity(self) -> list[Bounded]:
        neutral = evaluate(self.reduction.identity.results, {}, self.model)
        return _spread(neutral, (*self.shape[:-1], 1))

    def _finished(self, state: Sequence[Bounded]) -> list[Truth]:
        finish = self.reduction.finish
        return evaluate(finish.results, dict(zip(finish.args, state, strict=False)), self.model)

    def _combined(self, p: list[Bounded], q: list[Bounded], width: int) -> list[Bounded]:
        """A kernel may take the `width` elements of `q` one by one, and round at each."""
        join = self.reduction.pairwise
        leaves = dict(zip(join.args, p + q, strict=True))
        steps = min(width, self.model.chain)
        state = evaluate(join.results, leaves, self.model, Merge(steps, steps))
        most = torch.finfo(self.model.accumulator).max
        in_range = [
            x if x.is_exact else x.with_error(np.where(x.size > most, np.inf, x.error))
            for x in state
        ]
        return _spread(in_range, q[0].value.shape)

    def _fold(self, node: Expr, term: Bounded) -> Bounded:
        is_plain = self.is_final and self.plain_op is not None
        (term,) = _spread([term], self.shape)
        return _fold(FOLDS[node.op], node.args[0], term, self.model, is_plain)

    def reduce(self) -> list[Truth]:
        """The results, with the last axis kept."""
        if not math.prod(self.shape):
            return self._finished(self._identity())
        if self.reduction.merge:
            # Merging partial results, a kernel may shift them again and again.
            merges = min(self.shape[-1], self.model.chain)
            shifts = min(merges, _WALK * math.sqrt(merges))
            lift, folded = self.reduction.lift.results, rewrite(self.reduction.folded, _plain_sums)
            lifted = dict(zip(lift, evaluate(lift, self.elements, self.model), strict=True))
            merge = Merge(1, shifts, self._fold)
            return self._finished(evaluate(folded, self.elements | lifted, self.model, merge))
        state, width = self.lifted(), 1
        while (length := state[0].value.shape[-1]) > 1:
            left, right = _cut(state, np.s_[:-1:2]), _cut(state, np.s_[1::2])
            rest = _cut(state, np.s_[length - length % 2 :])
            state, width = _end_to_end(self._combined(left, right, width), rest), 2 * width
        return self._finished(state)

    def scan(self, reverse: bool, exclusive: bool) -> list[Truth]:
        if not math.prod(self.shape):
            return self._finished(self.lifted())
        visit = np.s_[:: -1 if reverse else 1]
        state = _cut(self.lifted(), visit)
        state = [self._running(state[0])] if self.plain_op else self._prefixes(state, 1)
        if exclusive:
            state = _end_to_end(self._identity()[: len(state)], _cut(state, np.s_[:-1]))
        return self._finished(_cut(state, visit))

    def _running(self, x: Bounded) -> Bounded:
        assert self.plain_op
        held = self.model.held_in(self.reduction.state[0])
        result = Bounded(self.model.arithmetic.accumulate(self.plain_op, x.value))
        if self.plain_op == "mul":
            return result.with_error(_product_error(x, result, held, True))
        error = (_plain_sum_error if self.is_final else _sum_error)(x, held, self.model, True)
        return result.with_error(error)

    def _prefixes(self, state: list[Bounded], width: int) -> list[Bounded]:
        length = state[0].value.shape[-1]
        if length < 2:
            return state
        pairs = self._combined(_cut(state, np.s_[:-1:2]), _cut(state, np.s_[1::2]), width)
        odd = self._prefixes(pairs, 2 * width)
        before = _cut(odd, np.s_[: (length - 1) // 2])
        even = self._combined(before, _cut(state, np.s_[2::2]), width)
        thirds = zip(_cut(state, np.s_[:1]), odd, even, strict=True)
        return [joined(_woven, parts) for parts in thirds]
