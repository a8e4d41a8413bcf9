"""Reduction: a Monoid traced at given dtypes. It is plain data, and every consumer reads it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch

from .scalar import text as texts
from .scalar.expr import Expr, apply, arguments, fold_identity, rebuild, rewrite
from .scalar.function import Function
from .scalar.table import COMPUTED, FOLDS


def of_two(merge: Function) -> Function:
    """What a function with folds does to just two states."""
    both = arguments(merge.params * 2)
    left, right = {}, {}
    for node in merge.nodes:
        if node.op == "arg":
            left[node], right[node] = both[node.value], both[len(merge.params) + node.value]
        elif node.op in FOLDS:
            (operand,) = node.args
            left[node] = right[node] = apply(FOLDS[node.op], left[operand], right[operand])
        else:
            for side in (left, right):
                side[node] = rebuild(node, [side[operand] for operand in node.args])
    return Function.over(both, [left[result] for result in merge.results])


@dataclass(frozen=True)
class Reduction:
    """Functions over a flat state of real scalars. Exactly one of `merge` and `combine` is set."""

    lift: Function  # elements -> state
    identity: Function  # () -> state
    finish: Function  # state -> results
    merge: Function | None = None  # state -> state, by folds across any number of states
    combine: Function | None = None  # state, state -> state
    derivative: Function | None = None  # elements, state, leading cotangents -> element cotangents
    shortcut: Function | None = None  # state -> whether it holds, then the merged state

    @staticmethod
    def of_folds(lift: Function, folds: Sequence[str]) -> "Reduction":
        """Folds each result of `lift` by itself."""
        state = arguments(lift.dtypes)
        identity = [fold_identity(fold, x.dtype) for fold, x in zip(folds, state, strict=True)]
        merged = [apply(fold, x) for fold, x in zip(folds, state, strict=True)]
        return Reduction(
            lift,
            Function.over((), identity),
            Function.over(state, state),
            merge=Function.over(state, merged),
        )

    @property
    def state(self) -> tuple[torch.dtype, ...]:
        return self.identity.dtypes

    @functools.cached_property
    def text(self) -> str:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return texts.write({name: part for name, part in parts.items() if part})

    @functools.cached_property
    def pairwise(self) -> Function:
        """`combine`, or what `merge` does to just two states."""
        if self.merge is None:
            assert self.combine is not None
            return self.combine
        return of_two(self.merge)

    @functools.cached_property
    def folded(self) -> list[Expr]:
        """The final state as folds over the elements themselves. Needs `merge`."""
        assert self.merge is not None
        return self.merge(*self.lift.results)

    @functools.cached_property
    def plain_folds(self) -> list[str] | None:
        """The fold of each part of the state, if the merge does no more than that."""
        if self.merge is None:
            return None
        pairs = zip(self.merge.results, self.merge.args, strict=True)
        plain = all(result.op in FOLDS and result.args == (x,) for result, x in pairs)
        return [result.op for result in self.merge.results] if plain else None

    def finishing(self, results: Sequence[Expr]) -> "Reduction":
        """The same reduction with other results, which are expressions of `finish.args`."""
        return replace(self, finish=Function(self.state, tuple(results)), derivative=None)

    def select_surrogates(self, operand_index: int) -> "Reduction":
        """Return the reduction whose `finish` has one operand of each surrogate in its stead."""

        def select(node: Expr, args: list[Expr]) -> Expr:
            return args[operand_index] if node.op == "surrogate" else rebuild(node, args)

        return self.finishing(rewrite(self.finish.results, select))

    def pruned(self) -> "Reduction":
        """Without the derivative, and the parts of the state that no result's value needs."""
        if (values := self.select_surrogates(0)).finish.used != self.finish.used:
            return values.pruned()
        size = len(self.state)
        join = self.merge or self.pairwise
        kept: list[int] = []
        needed = set(self.finish.used) or {0}
        while len(kept) < len(needed):
            kept = sorted(needed)
            reads = Function(join.params, tuple(join.results[part] for part in kept)).used
            needed |= {index % size for index in reads}

        def pick(parts: Sequence[Expr]) -> list[Expr]:
            return [parts[base + part] for base in range(0, len(parts), size) for part in kept]

        joined, shortcut = Function.over(pick(join.args), pick(join.results)), None
        if self.shortcut:
            holds, *quick = self.shortcut.results
            if needed.issuperset(Function(self.state, (holds, *pick(quick))).used):
                shortcut = Function.over(pick(self.shortcut.args), [holds, *pick(quick)])
        return Reduction(
            Function(self.lift.params, tuple(pick(self.lift.results))),
            Function.over((), pick(self.identity.results)),
            Function.over(pick(self.finish.args), self.finish.results),
            merge=joined if self.merge else None,
            combine=None if self.merge else joined,
            shortcut=shortcut,
        )

    def fault(self) -> str | None:
        """Why the parts do not fit together, if they do not."""
        state, join = self.state, self.merge or self.combine
        if join is None or (self.merge and self.combine):
            return "it needs exactly one of merge and combine"
        if (
            not state
            or self.identity.params
            or not all(x.is_const() for x in self.identity.results)
        ):
            return "its identity is not a list of constants"
        if not set(state) <= {*COMPUTED, torch.uint64} or not self.lift.params:
            return "its state or its operands have unusable dtypes"
        if (self.lift.dtypes, join.dtypes, self.finish.params) != (state,) * 3:
            return "its parts disagree about the state's dtypes"
        if join.params != state * (1 if self.merge else 2) or not self.finish.results:
            return "a part has the wrong number of arguments or results"
        if self.lift.folds or self.finish.folds or (self.combine and self.combine.folds):
            return "it uses a fold outside merge and derivative"
        if join.reads_position or self.finish.reads_position:
            return "it uses position outside lift and derivative"
        if self.merge and self.merge.varies():
            return "merge returns a value of one state; pass it through a fold"
        if quick := self.shortcut:
            if (quick.params, quick.dtypes) != (state, (torch.bool, *state)):
                return "a shortcut takes a state, and gives a bool and a state"
            if quick.varies() or quick.reads_position:
                return "shortcut returns a value of one state; pass it through a fold"
        if self.derivative:
            given, expected = self.derivative.params, self.lift.params + state + self.finish.dtypes
            if given != expected[: max(len(given), len(self.lift.params + state))]:
                return "its derivative has the wrong arguments"
            if self.derivative.dtypes != self.lift.params:
                return "its derivative has the wrong results"
        return None


@functools.lru_cache(maxsize=4096)
def read_reduction(text: str) -> Reduction:
    sections = texts.read(text)
    try:
        reduction = Reduction(**sections)
    except TypeError:
        raise texts.malformed(f"a Monoid cannot be made of {sorted(sections)[:8]}") from None
    if fault := reduction.fault():
        raise texts.malformed(fault)
    return reduction


def function_text(function: Function) -> str:
    return texts.write({"map": function})


@functools.lru_cache(maxsize=4096)
def read_function(text: str) -> Function:
    sections = texts.read(text)
    function = sections.get("map")
    if function is None or len(sections) != 1 or not (function.params and function.results):
        raise texts.malformed("a map is one function, with arguments and results")
    if function.folds or function.reads_position:
        raise texts.malformed("a map cannot use a fold or position")
    return function
