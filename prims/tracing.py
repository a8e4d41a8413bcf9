"""Tracing: from Python functions of Scalars to the text that a prim carries."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..meta import dtypes, refusal
from .reduction import Reduction, function_text
from .scalar.expr import POSITION, Expr, apply, arguments, fold_identity, walk
from .scalar.function import Function
from .scalar.table import FOLDS
from .scalar.value import Scalar, as_scalar, from_parts, opaque, result_dtype

if TYPE_CHECKING:
    from .monoid import Monoid

_PROMOTION_ROUNDS = 8


class Traced(NamedTuple):
    text: str
    layout: Any  # the nesting of the results: a tuple of layouts, or anything else for one result

    def pack(self, results: Sequence[Any]) -> Any:
        return nest(self.layout, results) if isinstance(self.layout, tuple) else results[0]


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def nest(like: Any, flat: Sequence[Any]) -> Any:
    """The inverse of `leaves`, in tuples. Named ones stay named."""
    return _filled(like, iter(flat))


def _filled(tree: Any, remaining: Iterator[Any]) -> Any:
    # Not a closure: a recursive one is a reference cycle, which would keep the results alive.
    if not isinstance(tree, (tuple, list)):
        return next(remaining)
    branches = [_filled(branch, remaining) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


def layout_of(tree: Any) -> Any:
    return nest(tree, [None] * len(leaves(tree)))


def one_or_tuple(scalars: Sequence[Scalar]) -> Any:
    return scalars[0] if len(scalars) == 1 else tuple(scalars)


def _scalars(args: Sequence[Expr]) -> list[Scalar]:
    return [Scalar(arg) for arg in args]


def variables(operands: Sequence[torch.dtype]) -> list[Scalar]:
    return _scalars(arguments(operands))


@opaque
def neutral_part(value: Any, dtype: torch.dtype) -> Scalar:
    """Part of an identity as a `dtype`. For integers an infinity is the end of the range."""
    if not dtypes.is_inexact(dtype) and value in (-math.inf, math.inf):
        value = dtypes.value_range(dtype)[value > 0]
    return as_scalar(value, dtype)


_ARGUMENTS = {
    "combine": "two states",
    "merge": "one state",
    "shortcut": "one state",
    "finish": "one state",
    "derivative": "the elements, the final state and the cotangents",
}


def call_part(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, and say what it is given if that does not fit it."""
    if inspect.isfunction(function) and not torch.compiler.is_dynamo_compiling():
        try:
            inspect.signature(function).bind(*args)
        except TypeError:
            given = _ARGUMENTS.get(name, f"one element of each of the {len(args)} operand(s)")
            raise refusal(
                TypeError, f"{name} takes {inspect.signature(function)}; make it take {given}"
            ) from None
    result = function(*args)
    if result is None:
        raise refusal(TypeError, f"{name} returned None; return a scalar or a tuple of them")
    return result


def map_text(operands: tuple[torch.dtype, ...], results: Sequence[Any]) -> str:
    typed = [as_scalar(result, result_dtype(result)).expr for result in results]
    if any(x.op in FOLDS or x is POSITION for x in walk(typed)) or not typed:
        raise refusal(ValueError, "a map has at least one result, and no fold or position")
    return function_text(Function(operands, tuple(typed)))


class MonoidTracer:
    """Settles the dtypes of a Monoid's state, then traces each of its functions."""

    def __init__(self, monoid: "Monoid", operands: tuple[torch.dtype, ...]) -> None:
        self.monoid = monoid
        self.elements = arguments(operands)
        self.identity = leaves(monoid.identity)
        elements = _scalars(self.elements)
        lifted = (
            call_part("lift", monoid.lift, *elements) if monoid.lift else one_or_tuple(elements)
        )
        self.lifted = self._parts(lifted, "lift" if monoid.lift else "the operands")
        self.declared = self._settle_dtypes()
        self.held = [dtypes.computation_dtype(dtype) for dtype in self.declared]

    def _parts(self, state: Any, source: str) -> list[Any]:
        parts = leaves(state)
        if len(parts) != len(self.identity):
            raise refusal(
                ValueError,
                f"a state of {len(parts)} part(s) came from {source}, but the identity "
                f"{self.monoid.identity!r} has {len(self.identity)}; make them alike",
            )
        return parts

    def _settle_dtypes(self) -> list[torch.dtype]:
        typed = [part.dtype for part in self.lifted if isinstance(part, Scalar)]
        floats = [
            d.to_real() for d in typed + [x.dtype for x in self.elements] if dtypes.is_inexact(d)
        ]
        weak_float = functools.reduce(torch.promote_types, floats or [torch.float32])

        def first_guess(part: Any, neutral: Any) -> torch.dtype:
            if isinstance(part, Scalar):
                return part.dtype
            dtype = result_dtype(part, neutral)
            return (
                torch.promote_types(weak_float, dtype)
                if dtype.is_complex
                else (weak_float if dtype.is_floating_point else dtype)
            )

        state = list(map(first_guess, self.lifted, self.identity))
        for _ in range(_PROMOTION_ROUNDS):
            joined = self._join(state)[1]
            promoted = [
                result_dtype(as_scalar(0, d), x) for d, x in zip(state, joined, strict=True)
            ]
            if promoted == state:
                break
            state = promoted
        return state

    def _state(self, part_dtypes: Sequence[torch.dtype], start: int) -> tuple[list[Expr], Any]:
        """Real arguments numbered from `start`, and the state that they make."""
        widths = [2 if dtype.is_complex else 1 for dtype in part_dtypes]
        reals = [d.to_real() for d, n in zip(part_dtypes, widths, strict=True) for _ in range(n)]
        args = arguments(reals, start)
        remaining = iter(_scalars(args))
        parts = [from_parts(*(next(remaining) for _ in range(width))) for width in widths]
        return args, nest(self.monoid.identity, parts)

    def _join(self, part_dtypes: Sequence[torch.dtype]) -> tuple[list[Expr], list[Any]]:
        args, first = self._state(part_dtypes, 0)
        if self.monoid.merge:
            return args, self._parts(call_part("merge", self.monoid.merge, first), "merge")
        assert self.monoid.combine
        more, second = self._state(part_dtypes, len(args))
        joined = call_part("combine", self.monoid.combine, first, second)
        return args + more, self._parts(joined, "combine")

    def _flat(self, parts: Sequence[Any]) -> list[Expr]:
        typed = map(as_scalar, parts, self.held)
        return [real.expr for part in typed for real in part.parts]

    def _shortcut(self) -> Function | None:
        if self.monoid.shortcut is None:
            return None
        args, state = self._state(self.held, 0)
        holds, *quick = leaves(call_part("shortcut", self.monoid.shortcut, state))
        parts = self._flat(self._parts(quick, "shortcut"))
        return Function.over(args, [as_scalar(holds, result_dtype(holds)).expr, *parts])

    def _finish(self) -> tuple[Function, Any]:
        finish = functools.partial(call_part, "finish", self.monoid.finish or (lambda state: state))
        args, state = self._state(self.held, 0)
        results = finish(state)
        # The results have the dtypes that they would have had, were the state not held wider.
        narrow = results if self.held == self.declared else finish(self._state(self.declared, 0)[1])
        rounded = map(as_scalar, leaves(results), map(result_dtype, leaves(narrow)))
        return Function.over(args, [x.expr for x in rounded]), layout_of(results)

    def _derivative(self, finish: Function, layout: Any) -> Function | None:
        if self.monoid.derivative is None:
            return None
        args, state = self._state(self.held, len(self.elements))
        cotangents = arguments(finish.dtypes, len(self.elements) + len(args))
        elements = one_or_tuple(_scalars(self.elements))
        given = elements, state, nest(layout, _scalars(cotangents))
        shares = leaves(call_part("derivative", self.monoid.derivative, *given))
        if len(shares) != len(self.elements):
            raise refusal(
                ValueError, f"derivative gave {len(shares)} result(s); give one for each operand"
            )
        typed = [as_scalar(s, x.dtype) for s, x in zip(shares, self.elements, strict=True)]
        return Function.over(self.elements + args + cotangents, [share.expr for share in typed])

    def trace(self) -> Traced:
        args, joined = self._join(self.held)
        join = Function.over(args, self._flat(joined))
        neutral = self._flat(list(map(neutral_part, self.identity, self.declared)))
        finish, layout = self._finish()
        reduction = Reduction(
            Function.over(self.elements, self._flat(self.lifted)),
            Function.over((), neutral),
            finish,
            merge=join if self.monoid.merge else None,
            combine=None if self.monoid.merge else join,
            derivative=self._derivative(finish, layout),
            shortcut=self._shortcut(),
        )
        if fault := reduction.fault():
            raise refusal(ValueError, f"the Monoid is not usable: {fault}")
        return Traced(_as_folds(reduction).text, layout)


def _as_folds(reduction: Reduction) -> Reduction:
    """Restate a `combine` that is just one table op on each part, as every backend has those."""
    if reduction.combine is None:
        return reduction
    args, size = reduction.combine.args, len(reduction.state)
    merged = []
    for part, joined in enumerate(reduction.combine.results):
        fold, neutral = f"fold_{joined.op}", reduction.identity.results[part]
        if fold not in FOLDS or set(joined.args) != {args[part], args[size + part]}:
            return reduction
        result = apply(fold, args[part])
        if neutral is not fold_identity(fold, joined.dtype):
            if joined.op not in ("max", "min"):
                return reduction
            beyond = apply("lt", *((result, neutral) if joined.op == "max" else (neutral, result)))
            result = apply("where", beyond, neutral, result)
        merged.append(result)
    return replace(reduction, merge=Function.over(args[:size], merged), combine=None)
