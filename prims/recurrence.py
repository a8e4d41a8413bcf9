"""The derivative of any Monoid through its `combine`, as scans.

With `s[i] = combine(s[i-1], lift(x[i]))`, tangents and cotangents of the state obey a linear
recurrence `v[i] = A[i] v[i-1] + b[i]`. Such steps compose, so the recurrence is itself a scan.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..meta import Dims, inverse_permutation, other_dims, reduced_shape, sizes
from . import product_rule, summation
from .indexing import slice
from .mapping import bind, evaluate, leaves_of, only_wanted, presence, zeros
from .monoid import Monoid
from .movement import filled_with_size, positions, reshape, spread, transpose
from .prim import PRIMS, Maybe
from .reduction import Reduction, read_reduction
from .scalar import Expr, Function, Scalar, from_parts, gate, times
from .scalar.derivative import dependents, pullback, pushforward
from .scalar.expr import POSITION, apply, arguments, const, substitute, walk


def _split(number: Scalar) -> list[Expr]:
    return [part.expr for part in number.parts]


def _join(components: Sequence[Expr]) -> Scalar:
    return from_parts(*map(Scalar, components))


class _Step:
    """One step of a scan, over arguments numbered elements first, then the state before it."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction
        self.elements = reduction.lift.args
        self._count = len(self.elements)
        self.position, *self.before = self.fresh((torch.int64, *reduction.state))
        self.lifted = substitute(reduction.lift.results, {POSITION: self.position})
        self.after = reduction.pairwise(*self.before, *self.lifted)
        self.live: list[int] = []  # the parts of the state that a derivative flows through
        while True:
            active = dependents(self.after, self.elements + self.of_live(self.before))
            live = [part for part, x in enumerate(self.after) if x in active]
            if live == self.live:
                break
            self.live = live
        sources = self.of_live(self.before)
        self.jacobian = [
            pullback([x], [const(1, x.dtype)], sources) for x in self.of_live(self.after)
        ]

    def fresh(self, dtypes: Sequence[torch.dtype]) -> list[Expr]:
        self._count += len(dtypes)
        return arguments(dtypes, self._count - len(dtypes))

    def of_live(self, state: Sequence[Expr]) -> list[Expr]:
        return [state[part] for part in self.live]

    @functools.cached_property
    def is_product(self) -> bool:
        """Whether the live components are one real or complex number, which the step multiplies."""
        before, lifted, after = map(self.of_live, (self.before, self.lifted, self.after))
        if len(before) not in (1, 2) or before[0].dtype != before[-1].dtype:
            return False
        return after == _split(_join(before) * _join(lifted))

    def finish_rule(
        self, rule: Callable[..., list[Expr]], state: Maybe, seeds: Maybe
    ) -> list[Expr]:
        """A derivative `rule` of finish, by the live parts of the state, taken at `state`."""
        own = self.fresh(self.reduction.state)
        results = rule(self.reduction.finish(*own), self.of_live(own), seeds)
        return substitute(results, dict(zip(own, state, strict=True)))


def _backward(results: Sequence[Expr], sources: Sequence[Expr], seeds: Maybe) -> list[Expr]:
    return pullback(results, seeds, sources)


def _is_identity(matrix: Sequence[Sequence[Expr]]) -> bool:
    return all(x.is_const(i == j) for i, row in enumerate(matrix) for j, x in enumerate(row))


def _is_selection(entry: Expr) -> bool:
    return entry.is_const() or (entry.op == "where" and all(map(_is_selection, entry.args[1:])))


def _fill_pattern(matrix: Sequence[Sequence[Expr]]) -> list[tuple[int, int]]:
    """The entries that can be nonzero in a product of such matrices."""
    places = range(len(matrix))
    filled = {(i, j) for i in places for j in places if i == j or not matrix[i][j].is_const(0)}
    for k, i, j in itertools.product(places, repeat=3):
        if (i, k) in filled and (k, j) in filled:
            filled.add((i, j))
    return sorted(filled)


def _affine(pattern: Sequence[tuple[int, int]], selects: bool) -> Monoid:
    """Composes the steps `v -> A v + b`. A state is the entries of `A` in `pattern`, and `b`."""

    def term(entry: Scalar, value: Scalar) -> Scalar:
        # What was not selected gets nothing, even of an infinite cotangent.
        return gate(entry, times(value, entry)) if selects else times(value, entry)

    def combine(first: Any, second: Any) -> Any:
        earlier, later = (dict(zip(pattern, state[0], strict=True)) for state in (first, second))

        def dot(row: int, column: dict[int, Scalar]) -> Any:
            return sum(term(later[row, k], x) for k, x in column.items() if (row, k) in later)

        composed = [dot(i, {k: x for (k, c), x in earlier.items() if c == j}) for i, j in pattern]
        return composed, [dot(i, dict(enumerate(first[1]))) + b for i, b in enumerate(second[1])]

    unit = [float(i == j) for i, j in pattern]
    return Monoid(combine, (unit, [0.0] * int(sum(unit))))


class _Tensors:
    """The tensors that a step's arguments stand for. The states are scanned only if read."""

    def __init__(self, step: _Step, operands: Maybe, dim: int, reverse: bool) -> None:
        self.step, self.operands, self.dim, self.reverse = step, operands, dim, reverse
        self.bound = bind(step.elements, operands)

    def provide(self, roots: Sequence[Expr]) -> None:
        unbound = set(walk(roots)) - set(self.bound)
        reduction = self.step.reduction
        if parts := [part for part, x in enumerate(self.step.before) if x in unbound]:
            text = reduction.finishing([reduction.finish.args[part] for part in parts]).text
            states = PRIMS["scan"](self.operands, text, self.dim, self.reverse, True)
            self.bound |= bind([self.step.before[part] for part in parts], states)
        if self.step.position in unbound:
            like = next(iter(self.bound.values()))
            self.bound[self.step.position] = positions(like, like.shape, (self.dim,))

    def evaluate(self, roots: Sequence[Expr | None]) -> list[Any]:
        self.provide([root for root in roots if root is not None])
        return evaluate(roots, self.bound)

    def _scan_roots(
        self,
        roots: Sequence[Expr],
        make_text: Callable[[tuple[Expr, ...], torch.device], str],
        backward: bool,
        exclusive: bool,
    ) -> list[Expr]:
        """Scan the leaves of `roots` by `make_text(leaves, device)`, and bind the results."""
        self.provide(roots)
        leaves = leaves_of(roots, self.bound)
        operands = [self.bound[leaf] for leaf in leaves]
        text = make_text(tuple(leaves), operands[0].device)
        values = PRIMS["scan"](operands, text, self.dim, self.reverse != backward, exclusive)
        args = self.step.fresh([x.dtype for x in values])
        self.bound |= bind(args, values)
        return args

    def scan(
        self, monoid: Monoid, elements: Sequence[Scalar], backward: bool, exclusive: bool
    ) -> list[Scalar]:
        """Scan `monoid` over `elements`, which are expressions of the bound tensors."""
        roots = tuple(x.expr for x in elements)
        results = self._scan_roots(
            roots, lambda leaves, _: _compose_lift(monoid, leaves, roots), backward, exclusive
        )
        return list(map(Scalar, results))

    def solve(
        self, matrix: Any, offsets: Sequence[Expr], backward: bool, exclusive: bool
    ) -> list[Expr]:
        """Run the recurrence from zero, and give the arguments that stand for its values."""
        entries = tuple(entry for row in matrix for entry in row)
        return self._scan_roots(
            [*entries, *offsets],
            lambda leaves, device: _solver(leaves, entries, tuple(offsets), device),
            backward,
            exclusive,
        )


@functools.lru_cache(maxsize=1024)
def _compose_lift(monoid: Monoid, leaves: tuple[Expr, ...], roots: tuple[Expr, ...]) -> str:
    """Return the text of `monoid` over `roots`, as a Reduction whose operands are `leaves`."""
    reduction = read_reduction(monoid.trace(tuple(x.dtype for x in roots)).text)
    return replace(reduction, lift=Function.over(leaves, reduction.lift(*roots))).text


@functools.lru_cache(maxsize=1024)
def _solver(
    leaves: tuple[Expr, ...], entries: tuple[Expr, ...], offsets: tuple[Expr, ...], device: Any
) -> str:
    size, function = len(offsets), Function.over(leaves, entries + offsets)
    matrix = [entries[row * size : (row + 1) * size] for row in range(size)]

    def lifted(*operands: Scalar) -> list[Scalar]:
        return [Scalar(x) for x in function(*(operand.expr for operand in operands))]

    if size == 1 and _is_identity(matrix):
        (offset,) = offsets
        # A cotangent that was widened exactly needs only the accumulator of its own dtype.
        narrow = offset.args[0].dtype if offset.op == "cast" else offset.dtype
        is_widened = narrow.is_floating_point and narrow.itemsize < offset.dtype.itemsize
        dtype = narrow if is_widened else offset.dtype
        monoid = summation.running_sum(lambda *x: lifted(*x)[1], dtype, device, offset.dtype)
    else:
        pattern = _fill_pattern(matrix)
        places = [i * size + j for i, j in pattern] + list(range(len(entries), len(entries) + size))
        monoid = _affine(pattern, all(map(_is_selection, entries))).replace(
            lift=lambda *x: operator.itemgetter(*places)(lifted(*x)),
            finish=lambda state: [b.to(x.dtype) for b, x in zip(state[1], offsets, strict=True)],
        )
    return monoid.trace(function.params).text


@functools.lru_cache(maxsize=1024)
def is_linear(reduction: Reduction) -> bool:
    """Whether the derivative is the same at every input, so that nothing need be saved."""
    step = _Step(reduction)
    state = step.of_live(step.after)
    seeds = step.fresh([x.dtype for x in state])
    shares = pullback(state, seeds, step.elements + step.of_live(step.before))
    results = step.finish_rule(_backward, step.after, step.fresh(reduction.finish.dtypes))
    return set(walk(shares + results)).isdisjoint(step.elements + step.before)


def _sum(left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    return [apply("add", a, b) for a, b in zip(left, right, strict=True)]


def _pull_back(
    tensors: _Tensors, seeds: Sequence[Expr | None], wanted: Maybe, exclusive: bool
) -> Maybe:
    step = tensors.step
    if not step.live:
        return [None] * len(wanted)
    after, before = step.of_live(step.after), step.of_live(step.before)
    direct = step.finish_rule(_backward, step.before if exclusive else step.after, seeds)
    if step.is_product:
        factor = step.of_live(step.lifted)
        grad = product_rule.compute_vjp(tensors.scan, _join(factor), _join(direct), exclusive)
        return tensors.evaluate(only_wanted(pullback(factor, _split(grad), step.elements), wanted))
    matrix = list(zip(*step.jacobian, strict=True))
    if exclusive or _is_identity(matrix):
        carried = tensors.solve(matrix, direct, True, exclusive)
    else:
        carried = _sum(direct, tensors.solve(matrix, pullback(after, direct, before), True, True))
    return tensors.evaluate(only_wanted(pullback(after, carried, step.elements), wanted))


def scan_vjp(
    reduction: Reduction,
    operands: Maybe,
    cotangents: Maybe,
    wanted: Maybe,
    dim: int,
    reverse: bool,
    exclusive: bool,
) -> Maybe:
    tensors = _Tensors(_Step(reduction), operands, dim, reverse)
    seeds = tensors.step.fresh(reduction.finish.dtypes)
    tensors.bound |= bind(seeds, cotangents)
    return _pull_back(tensors, only_wanted(seeds, presence(cotangents)), wanted, exclusive)


def scan_jvp(
    reduction: Reduction, operands: Maybe, tangents: Maybe, dim: int, reverse: bool, exclusive: bool
) -> Maybe:
    step = _Step(reduction)
    if not step.live:
        return [None] * len(reduction.finish.results)
    tensors, seeds = _Tensors(step, operands, dim, reverse), step.fresh(reduction.lift.params)
    tensors.bound |= bind(seeds, tangents)
    present = only_wanted(seeds, presence(tangents))
    if step.is_product:
        factor = step.of_live(step.lifted)
        tangent = _join(pushforward(factor, step.elements, present))
        carried = _split(product_rule.compute_jvp(tensors.scan, _join(factor), tangent, exclusive))
    else:
        direct = pushforward(step.of_live(step.after), step.elements, present)
        carried = tensors.solve(step.jacobian, direct, False, exclusive)
    state = step.before if exclusive else step.after
    return tensors.evaluate(step.finish_rule(pushforward, state, carried))


def _as_rows(x: Any, dims: Dims) -> Any:
    """`dims` made into one trailing dim."""
    if x is None:
        return None
    length = sizes.product(x.shape[dim] for dim in dims)
    moved = transpose(x, other_dims(dims, x.ndim) + dims)
    return reshape(moved, (*reduced_shape(x.shape, dims), length))


def reduce_vjp(
    reduction: Reduction, operands: Maybe, cotangents: Maybe, wanted: Maybe, dims: Dims
) -> Maybe:
    """A reduction is the last value of a scan."""
    like = operands[0]
    if len(dims) != 1:
        order = other_dims(dims, like.ndim) + dims
        rows = [_as_rows(x, dims) for x in operands]
        shares = reduce_vjp(reduction, rows, cotangents, wanted, (rows[0].ndim - 1,))
        shape, undo = [like.shape[dim] for dim in order], inverse_permutation(order)
        return [x if x is None else transpose(reshape(x, shape), undo) for x in shares]
    step = _Step(reduction)
    tensors = _Tensors(step, operands, dims[0], False)
    last, *seeds = step.fresh((torch.int64, *reduction.finish.dtypes))
    spreads = [g if g is None else spread(g, like.shape, dims) for g in cotangents]
    tensors.bound |= bind(seeds, spreads)
    tensors.bound[last] = filled_with_size(like, like.shape, like.shape[dims[0]] - 1)
    at_last = [Scalar(g).where(Scalar(step.position) == Scalar(last), 0).expr for g in seeds]
    return _pull_back(tensors, only_wanted(at_last, presence(cotangents)), wanted, False)


def reduce_jvp(reduction: Reduction, operands: Maybe, tangents: Maybe, dims: Dims) -> Maybe:
    like, shape = operands[0], reduced_shape(operands[0].shape, dims)
    length = sizes.product(like.shape[dim] for dim in dims)
    if sizes.known(length, "==", 0):
        return [zeros(like, shape, dtype) for dtype in reduction.finish.dtypes]
    rows, row_tangents = ([_as_rows(x, dims) for x in group] for group in (operands, tangents))
    pushed = scan_jvp(reduction, rows, row_tangents, len(shape), False, False)
    return [x if x is None else reshape(slice(x, len(shape), length - 1, 1), shape) for x in pushed]
