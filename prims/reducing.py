"""The `reduce` prim."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..meta import (
    Dims,
    Shape,
    Size,
    TensorLike,
    TensorMeta,
    blame,
    check_canonical,
    reduced_shape,
    refusal,
)
from . import kernels, portable, recurrence
from .mapping import bind, evaluate, leaves_of, only_wanted, operand_dtypes, presence
from .monoid import Monoid
from .movement import positions, shifted, spread
from .portable import Run
from .prim import Maybe, Prim, check_alike, define
from .reduction import Reduction, read_reduction
from .scalar import Expr, Function, Scalar
from .scalar.derivative import detached, pullback, transpose
from .scalar.expr import POSITION, arguments, const, substitute, walk
from .scalar.function import stages, varying
from .summation import guard_sums


def _has_fold_rule(reduction: Reduction) -> bool:
    """Whether the derivative is one expression with folds. Else it is a recurrence, by scans.

    A product takes the scans, which are right at zeros to every order.
    """
    if reduction.merge is None:
        return False
    return not any(x.op == "fold_mul" and x.dtype.is_floating_point for x in reduction.merge.folds)


def _cotangent_args(reduction: Reduction) -> list[Expr]:
    return arguments(reduction.finish.dtypes, len(reduction.lift.params))


@functools.lru_cache(maxsize=4096)
def _gradient(text: str, given: tuple[bool, ...]) -> list[Expr]:
    """The elements' cotangents, in terms of the elements, the `given` cotangents and folds."""
    reduction = read_reduction(text)
    elements = reduction.lift.args
    seeds = only_wanted(_cotangent_args(reduction), given)
    shares = [const(0, x.dtype) for x in elements]
    if rule := reduction.derivative:
        covered = len(rule.params) - len(elements) - len(reduction.state)
        leading = zip(seeds[:covered], reduction.finish.dtypes, strict=False)
        shares = rule(*elements, *reduction.folded, *(g or const(0, d) for g, d in leading))
        seeds[:covered] = [None] * covered
    rest = pullback(reduction.finish(*reduction.folded), seeds, elements, elements)
    return [(Scalar(a) + Scalar(b)).expr for a, b in zip(shares, rest, strict=True)]


@functools.lru_cache(maxsize=4096)
def _exposing(text: str) -> tuple[str, int]:
    """The reduction with more results: the parts of its state that its derivative reads."""
    reduction = read_reduction(text)
    if not _has_fold_rule(reduction):
        return text, 0
    finish, parts = reduction.finish, reduction.folded
    read = walk(_gradient(text, (True,) * len(finish.results)), parts.__contains__)
    extra = [x for x, part in zip(finish.args, parts, strict=True) if part in read and part.args]
    finish = Function(finish.params, (*finish.results, *extra))
    return replace(reduction, finish=finish).text, len(extra)


@functools.lru_cache(maxsize=4096)
def _saved(text: str) -> tuple[set[Expr], dict[Expr, int]]:
    """What the derivative reads, and which result holds each part of the state among that."""
    reduction = read_reduction(text)
    results = reduction.finish.results
    held = {reduction.folded[x.value]: index for index, x in enumerate(results) if x.op == "arg"}
    read = set(walk(_gradient(text, (True,) * len(results)), held.__contains__))
    return read, {part: index for part, index in held.items() if part in read and part.args}


@functools.lru_cache(maxsize=4096)
def _folds_text(leaves: tuple[Expr, ...], folds: tuple[Expr, ...]) -> str:
    lift = Function.over(leaves, [fold.args[0] for fold in folds])
    return Reduction.of_folds(lift, [fold.op for fold in folds]).text


class _Rows:
    """Evaluates expressions that hold folds, by one `reduce` for each pass and then a `map`."""

    def __init__(
        self, elements: Mapping[Expr, Any], common: Mapping[Expr, Any], shape: Shape, dims: Dims
    ) -> None:
        self.elements, self.common = dict(elements), dict(common)
        self.shape, self.dims = shape, dims

    def _operands(self, roots: Sequence[Expr]) -> dict[Expr, Any]:
        """The elements, and what `roots` read that is common to a row, worked out once a row."""
        varies = varying(roots, self.elements)
        nodes = walk(roots, lambda node: node not in varies)
        shared = [node for node in nodes if node not in varies and not node.is_const()]
        if not (shared or self.elements):
            shared = [next(iter(self.common))]
        values = evaluate(shared, self.common)
        return self.elements | bind(shared, [spread(x, self.shape, self.dims) for x in values])

    def fold(self, roots: Sequence[Expr]) -> None:
        for stage in stages(roots, self.common.__contains__):
            lifted = [fold.args[0] for fold in stage]
            bound = self._operands(lifted)
            leaves = leaves_of(lifted, bound)
            text = _folds_text(tuple(leaves), tuple(stage))
            self.common |= bind(stage, Reduce([bound[x] for x in leaves], text, self.dims))

    def per_element(self, roots: Sequence[Expr | None]) -> list[Any]:
        present = [root for root in roots if root is not None]
        self.fold(present)
        bound = self._operands(present)
        if POSITION in walk(present, bound.__contains__):
            bound[POSITION] = positions(next(iter(bound.values())), self.shape, self.dims)
        return evaluate(roots, bound)

    def per_row(self, roots: Sequence[Expr]) -> list[Any]:
        self.fold(roots)
        return evaluate(roots, self.common) if self.common else [None] * len(roots)


def _own_rule(
    reduction: Reduction, operands: Maybe, dims: Dims
) -> tuple[Function, _Rows, list[Expr]]:
    """The `derivative` of a Monoid with no fold rule, its rows with the final state worked out
    again, and its cotangent arguments.
    """
    rule, count = reduction.derivative, len(operands)
    assert rule is not None
    state = Reduce(operands, reduction.finishing(reduction.finish.args).text, dims)
    common = bind(rule.args[count : count + len(state)], state)
    rows = _Rows(bind(rule.args[:count], operands), common, operands[0].shape, dims)
    return rule, rows, rule.args[count + len(state) :]


@define
class Reduce(Prim):
    schema = "reduce(Tensor[] operands, str monoid, int[] dims) -> Tensor[]"

    def meta(self, operands: Maybe, text: str, dims: Dims) -> list[TensorMeta]:
        reduction = read_reduction(text)
        check_alike(operands, reduction.lift.params)
        like = operands[0]
        check_canonical(dims, like.ndim)
        shape = reduced_shape(like.shape, dims)
        return [TensorMeta(shape, dtype, None, like.device) for dtype in reduction.finish.dtypes]

    def portable(self, operands: Maybe, text: str, dims: Dims) -> list[Tensor]:
        like, results = TensorMeta.of(operands[0]), self.meta(operands, text, dims)
        return portable.plan_reduce(read_reduction(text).pruned(), like, dims, results)(operands)

    def plan(self, operands: Maybe, text: str, dims: Dims) -> Run:
        reduction, results = read_reduction(text).pruned(), self.meta(operands, text, dims)
        spec = kernels.FusedReductionSpec.from_reduction(reduction, operands, dims, results)
        if kernel := kernels.compile_kernel(spec):
            return kernel
        # ATen sums these in other lanes than their real, widened parts, which may overflow alone.
        if any(x.dtype == torch.bfloat16 or x.dtype.is_complex for x in operands):
            reduction = guard_sums(reduction)
        return portable.plan_reduce(reduction, operands[0], dims, results)

    def batched(self, _: Size, text: str, dims: Dims) -> tuple[str, Dims]:
        return text, shifted(dims)

    def recording(self, text: str, dims: Dims) -> tuple[tuple[str, Dims], int]:
        exposed, hidden = _exposing(text)
        return (exposed, dims), hidden

    def constant_results(self, text: str, _: Dims) -> list[int]:
        return detached(read_reduction(text).finish.results)

    def residuals(self, operands: Maybe, results: Maybe, text: str, _: Dims) -> Maybe:
        reduction = read_reduction(text)
        if not _has_fold_rule(reduction):
            return operands
        read, held = _saved(text)
        needed = only_wanted(operands, [x in read for x in reduction.lift.args])
        return [*needed, *(results[index] for index in held.values())]

    def vjp(
        self, operands: Maybe, saved: Maybe, cotangents: Maybe, wanted: Maybe, text: str, dims: Dims
    ) -> Maybe:
        reduction = read_reduction(text)
        if reduction.derivative and not _has_fold_rule(reduction):
            rule, rows, seeds = _own_rule(reduction, saved, dims)
            rows.common |= bind(seeds, cotangents)
            absent = {x: const(0, x.dtype) for x in seeds if x not in rows.common}
            return rows.per_element(only_wanted(substitute(rule.results, absent), wanted))
        if not _has_fold_rule(reduction):
            return recurrence.reduce_vjp(reduction, saved, cotangents, wanted, dims)
        count = len(operands)
        common = bind(
            [*_saved(text)[1], *_cotangent_args(reduction)], [*saved[count:], *cotangents]
        )
        rows = _Rows(bind(reduction.lift.args, saved[:count]), common, operands[0].shape, dims)
        return rows.per_element(only_wanted(_gradient(text, presence(cotangents)), wanted))

    def jvp(self, operands: Maybe, tangents: Maybe, text: str, dims: Dims) -> Maybe:
        reduction = read_reduction(text)
        if reduction.derivative and not _has_fold_rule(reduction):
            rule, rows, cotangents = _own_rule(reduction, operands, dims)
            seeds = arguments(reduction.lift.params, len(rule.params))
            given = only_wanted(seeds, presence(tangents))
            pushed = transpose(rule.results, cotangents, given, list(rows.elements))
            rows.elements |= bind(seeds, tangents)
            return rows.per_row(pushed)
        if not _has_fold_rule(reduction):
            return recurrence.reduce_jvp(reduction, operands, tangents, dims)
        elements, cotangents = reduction.lift.args, _cotangent_args(reduction)
        seeds = arguments(reduction.lift.params, len(elements) + len(cotangents))
        gradient = _gradient(text, (True,) * len(cotangents))
        pushed = transpose(gradient, cotangents, only_wanted(seeds, presence(tangents)), elements)
        bound = bind(elements + seeds, [*operands, *tangents])
        return _Rows(bound, {}, operands[0].shape, dims).per_row(pushed)


def reduce(monoid: Monoid, operands: TensorLike | Sequence[TensorLike], dims: Sequence[int]) -> Any:
    """Reduce a tensor, or several of one shape, over `dims`, which are ascending and not negative.

    >>> extent = prims.Monoid(
    ...     lift=lambda x: (x, x),
    ...     combine=lambda p, q: (torch.minimum(p[0], q[0]), torch.maximum(p[1], q[1])),
    ...     identity=(math.inf, -math.inf),
    ...     finish=lambda state: state[1] - state[0],
    ... )
    >>> prims.reduce(extent, torch.tensor([[1.0, 4.0], [2.0, 2.0]]), dims=(1,))
    tensor([3., 0.])
    """
    listed = operands if isinstance(operands, (tuple, list)) else (operands,)
    try:
        if not isinstance(dims, (tuple, list, range)):
            raise refusal(TypeError, f"dims is {dims!r}; pass a tuple of dims")
        traced = Monoid.checked(monoid).trace(operand_dtypes(listed))
    except Exception as error:
        blame(error, "prims.reduce")
        raise
    return traced.pack(Reduce(listed, traced.text, tuple(dims)))


@functools.cache
def _summing(dtype: Any) -> Monoid:
    return Monoid(lambda p, q: p + q, 0, Scalar.widened, lambda state: state.to(dtype))


def total(a: TensorLike, dims: Dims) -> TensorLike:
    """The sum of `a` in its own dtype: the transpose of a broadcast."""
    return reduce(_summing(a.dtype), a, dims) if dims else a
