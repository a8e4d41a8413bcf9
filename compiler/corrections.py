"""Rewrites the pointwise calls for which Inductor's code does not give eager's result."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..meta import dtypes
from ..prims.scalar import FUNCTIONS, Scalar
from ..prims.scalar.expr import arg
from .nodes import aten, value
from .overloads import CAST, get_arguments, get_overloads
from .replacement import insert_call
from .schema_private import OpOverload


def _pass_alpha_by_keyword(
    overload: OpOverload, input: Tensor, other: complex, alpha: complex = 1
) -> Tensor:
    return overload(input, other, alpha=alpha)


def _unroll_foreach(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], others: object, **options: complex
) -> list[Tensor] | NotImplementedType:
    """Make one call for each integer or bool tensor, so that `_CORRECTIONS` applies to it."""
    if all(dtypes.is_inexact(x.dtype) for x in inputs):
        return NotImplemented
    operands = others if isinstance(others, Sequence) else [others] * len(inputs)
    return [function(x, y, **options) for x, y in zip(inputs, operands, strict=True)]


DECOMPOSITIONS = {
    # Inductor takes no positional `alpha`, though these schemas have one.
    aten.add.Scalar: functools.partial(_pass_alpha_by_keyword, aten.add.Tensor),
    aten.sub.Scalar: functools.partial(_pass_alpha_by_keyword, aten.sub.Tensor),
    **{
        overload: functools.partial(_unroll_foreach, function)
        for function, packet_names, overload_names in [
            (torch.add, "_foreach_add", "List Tensor"),
            (torch.clamp_min, "_foreach_clamp_min _foreach_maximum", "Scalar ScalarList"),
            (torch.clamp_max, "_foreach_clamp_max _foreach_minimum", "Scalar ScalarList"),
        ]
        for overload in get_overloads(packet_names, overload_names)
    },
}


def _compute_in_dtype(node: Node, dtype: torch.dtype) -> Node:
    input, *others = get_arguments(node).values()
    widened = insert_call(node.graph, CAST, input, dtype)
    result = insert_call(node.graph, node.target, widened, *others)
    return insert_call(node.graph, CAST, result, value(node).dtype)


def _correct_clamp(node: Node) -> Node | None:
    """Inductor wraps a bound into an integer dtype. Eager ignores a bound that excludes nothing."""
    dtype, (_, (name, bound)) = value(node).dtype, get_arguments(node).items()
    if dtype not in dtypes.INTEGERS - {torch.int64}:
        return None
    if not isinstance(bound, Node):
        low, high = dtypes.value_range(dtype)
        if low <= bound <= high:
            return None
        FUNCTIONS["clamp"](Scalar(arg(0, dtype)), **{name: bound})  # raises if it excludes all
    return _compute_in_dtype(node, torch.int64)


def _correct_bool_add(node: Node) -> Node | None:
    """Inductor promotes `alpha * other` to int64, and stores that into the buffer of bools."""
    graph, result, (input, other, alpha) = node.graph, value(node), get_arguments(node).values()
    if result.dtype != torch.bool or alpha == 1:
        return None
    if not (isinstance(other, Node) and isinstance(value(other), Tensor)):
        options = {"dtype": torch.bool, "device": result.device}
        other = insert_call(graph, aten.full.default, [], other, **options)
    scaled = insert_call(graph, CAST, insert_call(graph, aten.mul.Tensor, other, alpha), torch.bool)
    return insert_call(graph, aten.logical_or.default, input, scaled)


def _is_added_to_one(node: Node) -> bool:
    return node.target is aten.add.Tensor and get_arguments(node)["other"] == 1


def _correct_erf(node: Node) -> Node | None:
    """On the CPU, Inductor's float32 erf has an absolute error of 2e-7, so it is 0 near 0.

    That is a rounding error in the `1 + erf(x)` of GELU, which keeps the faster code.
    """
    result = value(node)
    if result.device.type != "cpu" or result.dtype == torch.float64:
        return None
    return (
        None if all(map(_is_added_to_one, node.users)) else _compute_in_dtype(node, torch.float64)
    )


_CORRECTIONS: dict[OpOverload, Callable[[Node], Node | None]] = {
    aten.clamp_min.default: _correct_clamp,
    aten.clamp_max.default: _correct_clamp,
    aten.add.Tensor: _correct_bool_add,
    aten.erf.default: _correct_erf,
}


def correct_miscompiled_nodes(graph: Graph) -> None:
    """`graph` is decomposed, so `clamp` and `hardtanh` are `clamp_min` and `clamp_max`."""
    for overload, correct in _CORRECTIONS.items():
        for node in graph.find_nodes(op="call_function", target=overload):
            if not isinstance(value(node), Tensor):
                continue
            with graph.inserting_before(node):
                corrected = correct(node)
            if corrected is not None:
                node.replace_all_uses_with(corrected)
                graph.erase_node(node)
