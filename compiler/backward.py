"""The graph of a graph's gradients, by the prims' own derivative rules."""

from collections.abc import Sequence
from typing import Any

from .. import prims
from ..meta import dtypes
from ..prims.mapping import zeros
from .graph import Graph, Node, Value
from .tracing import Tracer, trace

_ADD = prims.Elementwise(lambda a, b: a + b)


def _as_recorded(node: Node, operands: list[Any]) -> Sequence[Any]:
    params, hidden = node.prim.recording(*node.params)
    results = node.prim(operands, *params)
    return results[: len(results) - hidden]


def backward(graph: Graph) -> Graph:
    """From the inputs of `graph` and a cotangent for each floating result, to the gradient of each
    floating input.
    """
    seeded = [i for i, x in enumerate(graph.outputs) if dtypes.is_inexact(x.dtype)]

    def gradients(*tracers: Tracer) -> list[Any]:
        inputs, seeds = tracers[: len(graph.inputs)], tracers[len(graph.inputs) :]
        nodes = inputs[0].nodes
        results = graph.interpret(inputs, _as_recorded, inputs[0].holding)
        totals: dict[Value, Any] = {}

        def send(value: Value, share: Any) -> None:
            if share is not None and dtypes.is_inexact(value.meta.dtype):
                totals[value] = prims.map(_ADD, totals[value], share) if value in totals else share

        for index, seed in zip(seeded, seeds, strict=True):
            send(results[index].value, seed)
        for node in nodes[::-1]:
            prim, metas = node.prim, [x.meta for x in node.operands]
            fixed = prim.constant_results(*node.params)
            given = [None if i in fixed else totals.get(x) for i, x in enumerate(node.results)]
            wanted = [dtypes.is_inexact(x.dtype) for x in metas]
            if any(wanted) and any(g is not None for g in given):
                operands = [Tracer(x, nodes) for x in node.operands]
                made = [Tracer(x, nodes) for x in node.results]
                saved = prim.residuals(operands, made, *node.params)
                shares = prim.vjp(metas, saved, given, wanted, *node.params)
                for value, share in zip(node.operands, shares, strict=True):
                    send(value, share)
        return [
            totals[x.value] if x.value in totals else zeros(x, x.shape, x.dtype)
            for x in inputs
            if dtypes.is_inexact(x.dtype)
        ]

    return trace(gradients, *(x.meta for x in graph.inputs), *(graph.outputs[i] for i in seeded))
