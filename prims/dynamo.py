"""Prims called under `torch.compile`. Importing Dynamo takes a second, so this loads only then."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch._inductor.config

from ..meta.sources import source_hash
from .monoid import FUNCTION_PARTS, Monoid
from .prim import PRIMS
from .scalar.staging import at_trace_time
from .tracing import Traced, call_part, layout_of, leaves, map_text, nest, one_or_tuple, variables


def graph_node[F: Callable[..., Any]](function: F) -> F:
    """Make a call of `function` one node of Dynamo's graph, which is traced to prims afterwards."""
    # Without this entry, a graph that holds the call bypasses Inductor's cache.
    cacheable = torch._inductor.config.unsafe_marked_cacheable_functions
    cacheable[f"{function.__module__}.{function.__name__}"] = source_hash()
    # Where the graph breaks at the call, Dynamo would trace its body, which leads back to the call.
    untraced = torch.compiler.disable(function)

    @functools.wraps(function)
    def node(*args: Any, **kwargs: Any) -> Any:
        return untraced(*args, **kwargs)

    return cast(F, torch.compiler.allow_in_graph(node))


def key_graphs_by(fact: str) -> None:
    """Add to the cache key of graphs with our nodes something that their tracing depends on."""
    cacheable = torch._inductor.config.unsafe_marked_cacheable_functions
    cacheable[f"{__name__}.{key_graphs_by.__name__}"] = fact


@graph_node
def call_prim(name: str, operands: Sequence[Any], params: Sequence[Any]) -> list[Any]:
    params = [tuple(param) if isinstance(param, list) else param for param in params]
    return list(PRIMS[name](list(operands), *params))


_variables, _map_text = at_trace_time(variables), at_trace_time(map_text)


def trace_map(function: Callable[..., Any], operands: tuple[torch.dtype, ...]) -> Traced:
    results = call_part("the function", function, *_variables(operands))
    return Traced(_map_text(operands, leaves(results)), layout_of(results))


class _Unanswered(Exception):
    """The tracer has called a part of the Monoid that Dynamo has yet to step through."""


@at_trace_time
def _replay(
    parts: Sequence[str], identity: Any, operands: tuple[torch.dtype, ...], answers: Sequence[Any]
) -> tuple[str | None, Any]:
    """Trace a flat Monoid whose parts give `answers` in turn.

    Returns the next part that it calls and the arguments, or else None and the finished text.
    """
    remaining = list(answers)

    def stand_in(name: str) -> Callable[..., Any]:
        def part(*args: Any) -> Any:
            if not remaining:
                raise _Unanswered(name, args)
            return remaining.pop(0)

        return part

    try:
        monoid = Monoid(identity=identity, **{name: stand_in(name) for name in parts})
        return None, monoid.trace(operands).text
    except _Unanswered as call:
        return call.args


def trace_monoid(monoid: Monoid, operands: tuple[torch.dtype, ...]) -> Traced:
    """`monoid.trace`, with the calls of the user's functions, and nothing else, left to Dynamo."""
    parts = [name for name in FUNCTION_PARTS if getattr(monoid, name) is not None]
    identity, layout, answers = monoid.identity, monoid.identity, []
    while True:
        name, args = _replay(parts, leaves(identity), operands, answers)
        if name is None:
            return Traced(args, layout_of(layout))
        if name == "derivative":
            args = (
                one_or_tuple(leaves(args[0])),
                nest(identity, args[1]),
                nest(layout, leaves(args[2])),
            )
        elif name != "lift":
            args = [nest(identity, state) for state in args]
        answer = call_part(name, getattr(monoid, name), *args)
        if name == "finish":
            layout = answer
        answers.append(leaves(answer))
