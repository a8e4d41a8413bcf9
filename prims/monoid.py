"""Monoid and Elementwise: Python functions, and the traces that are kept of them."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from ..meta import refusal
from .guards import Guard, all_hold, guards_of
from .scalar.arithmetic import where
from .scalar.value import Scalar, result_dtype
from .tracing import (
    MonoidTracer,
    Traced,
    call_part,
    layout_of,
    leaves,
    map_text,
    nest,
    neutral_part,
    one_or_tuple,
    variables,
)

FUNCTION_PARTS = ("combine", "merge", "lift", "finish", "derivative", "shortcut")

_NUMBERS = (int, float, complex, np.number, np.bool_)


class _KeepsTraces:
    @functools.cached_property  # as a field, it would shift the others in torch 2.11's Dynamo
    def _traces(self) -> dict[tuple[torch.dtype, ...], tuple[Traced, list[Guard]]]:
        return {}

    def _kept(self, operands: tuple[torch.dtype, ...]) -> Traced | None:
        """The trace for these dtypes, unless something that it read has changed."""
        traced, guards = self._traces.get(operands, (None, None))
        return traced if not guards or all_hold(guards) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}}  # guards watch this process's variables


@dataclass(frozen=True, eq=False)
class Elementwise(_KeepsTraces):
    """A function for `prims.map` whose traces are kept, as those of a Monoid are.

    >>> doubled = prims.Elementwise(lambda x: 2 * x)
    >>> prims.map(doubled, torch.arange(3))
    tensor([0, 2, 4])
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise refusal(TypeError, f"expected a function, but got a {kind}")

    def trace(self, operands: tuple[torch.dtype, ...]) -> Traced:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import trace_map

            return trace_map(self.function, operands)
        if not (traced := self._kept(operands)):
            guards = guards_of([self.function])
            results = call_part("the function", self.function, *variables(operands))
            traced = Traced(map_text(operands, leaves(results)), layout_of(results))
            self._traces[operands] = traced, guards
        return traced


@dataclass(frozen=True, eq=False)
class Monoid(_KeepsTraces):
    """What `prims.reduce` and `prims.scan` compute: `finish` of the `combine` of each `lift`.

    A state is a scalar or a tuple of states. One narrower than 32 bits is held in 32. The
    functions are traced once for each set of operand dtypes, and again if a value that they read
    from a closure, a global or an attribute has changed.

    Args:
        combine: two states to one. Associative, and for `reduce` commutative.
        identity: the state of no elements, in Python numbers.
        lift: one element of each operand to a state. By default the elements are the state.
        finish: a state to a result or a tuple of them. By default the state is the result.
        merge: in place of `combine`, any number of states to one. It takes one state, and
            joins values across them all with `scalar.fold.sum`, `prod`, `max` and `min`.
        derivative: for `reduce`, `(elements, final state, cotangents)` to the elements'
            cotangents. By default the other functions are differentiated.
        shortcut: a cheaper `merge` that is good on most data. It gives whether it holds, and a
            state. Kernels try it on each block, and take `merge` where it does not hold.

    >>> peak = Monoid(lift=lambda x: abs(x), combine=torch.maximum, identity=0.0)
    >>> prims.reduce(peak, torch.tensor([1.0, -3.0]), dims=(0,))
    tensor(3.)
    """

    combine: Callable[[Any, Any], Any] | None = None
    identity: Any = None
    lift: Callable[..., Any] | None = None
    finish: Callable[[Any], Any] | None = None
    _: KW_ONLY
    merge: Callable[[Any], Any] | None = None
    derivative: Callable[[Any, Any, Any], Any] | None = None
    shortcut: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if (self.combine is None) == (self.merge is None) or self.identity is None:
            raise refusal(TypeError, "a Monoid takes an identity, and one of combine and merge")
        for name in FUNCTION_PARTS:
            if (part := getattr(self, name)) is not None and not callable(part):
                raise refusal(TypeError, f"a Monoid's {name} is a function, but got {part!r}")
        numbers = leaves(self.identity)
        if not numbers or not all([isinstance(x, _NUMBERS) for x in numbers]):
            raise refusal(
                TypeError,
                "a Monoid's identity is a Python number or a tuple of them, "
                f"but got {self.identity!r}",
            )

    @staticmethod
    def checked(monoid: Any) -> "Monoid":
        if not isinstance(monoid, Monoid):
            raise refusal(
                TypeError,
                f"expected a Monoid, but got a {type(monoid).__name__}; "
                "wrap a function of two states as prims.Monoid(combine, identity)",
            )
        return monoid

    def replace(self, **parts: Any) -> "Monoid":
        """A Monoid like this one, with the given parts in place of its own.

        >>> mean_of_two = Monoid(torch.add, 0).replace(finish=lambda total: total / 2)
        >>> prims.reduce(mean_of_two, torch.tensor([1.0, 4.0]), dims=(0,))
        tensor(2.5000)
        """
        own = {name: getattr(self, name) for name in ("identity", *FUNCTION_PARTS)}
        if "merge" in parts or "combine" in parts:
            own["shortcut"] = None
        return Monoid(**{**own, **parts})

    def only(self, keep: Callable[..., Scalar], extra_operands: int = 0) -> "Monoid":
        """This Monoid over just the elements for which `keep(*elements)` holds.

        `keep` may read `extra_operands` more, such as a mask, which follow the others.

        >>> gains = Monoid(torch.add, 0).only(lambda x: x > 0)
        >>> prims.reduce(gains, torch.tensor([1, -2, 4]), dims=(0,))
        tensor(5)
        """
        # Guards follow a closure of ours to the functions in it, and not into `self`.
        own_lift, own_derivative = self.lift, self.derivative

        def lift(*elements: Scalar) -> Any:
            own, kept = elements[: len(elements) - extra_operands], keep(*elements)
            state = leaves(own if own_lift is None else own_lift(*own))
            return [
                where(kept, part, neutral_part(neutral, result_dtype(part)))
                for part, neutral in zip(state, leaves(self.identity), strict=True)
            ]

        def derivative(elements: Any, state: Any, cotangents: Any) -> Any:
            assert own_derivative is not None
            elements = leaves(elements)
            own = one_or_tuple(elements[: len(elements) - extra_operands])
            shares = leaves(own_derivative(own, state, cotangents))
            return [where(keep(*elements), share, 0) for share in shares] + [0] * extra_operands

        return self.replace(lift=lift, derivative=None if own_derivative is None else derivative)

    def trace(self, operands: tuple[torch.dtype, ...]) -> Traced:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import trace_monoid

            return trace_monoid(self, operands)
        if not (traced := self._kept(operands)):
            identity = nest(self.identity, leaves(self.identity))  # with tuples for lists
            guards = guards_of([identity, *(getattr(self, name) for name in FUNCTION_PARTS)])
            traced = MonoidTracer(self, operands).trace()
            self._traces[operands] = traced, guards
        return traced
