"""Makes each inexact value that is compared with its own maximum have one evaluation.

Two kernels may round `exp(x)` differently, and then `y == y.amax()` holds nowhere. The derivatives
of maxima, infinity norms, medians and sums of exponentials all make such a comparison. So all
readers of `y` read it through `PIN`, an identity that the partitioner cannot recompute and that
Inductor cannot inline. Exact ops after it may be recomputed freely.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..meta import sizes
from ..prims.prim import LIBRARY
from ..prims.reduction import Reduction
from ..prims.scalar.expr import Expr, walk
from ..prims.scalar.table import FOLDS
from . import inductor_private, nodes
from .nodes import aten, value

EXTREMES = ("fold_max", "fold_min")
_ROUNDED_OPS = {
    *("div", "pow", "sqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "erf", "atan2"),
}
_IS_PINNED = "primrefs_is_pinned"
_UNROLLED_REDUCTIONS = (aten.sum, aten.prod, aten.mean)  # Inductor inlines short ones

# With `is_shared=False` it only marks the operand of a maximum, which may have no other reader.
LIBRARY.define("pin(Tensor a, bool is_shared) -> Tensor", tags=(torch.Tag.flexible_layout,))
PIN = torch.ops.primrefs.pin.default
LIBRARY.impl(PIN, lambda a, _: a.clone(), "CompositeExplicitAutograd")
LIBRARY.impl(PIN, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(PIN, lambda a, _: torch.empty_like(a), lib=LIBRARY)
inductor_private.lower_as_realized(PIN)


def picks_an_element(reduction: Reduction) -> bool:
    """Whether its state may hold one of the elements, as a maximum does, to be compared again."""
    if reduction.merge is None:
        return True
    extremes = [x for x in walk(reduction.folded) if x.op in EXTREMES]
    return any(x.dtype.is_floating_point and x.args[0].op != "binade" for x in extremes)


def compares_rounded_value(roots: Sequence[Expr]) -> bool:
    """Return whether `roots` take the maximum of an inexact value, or compare one with a state.

    Such a value is inside a prim, out of reach of `PIN`, so one compiler must evaluate each copy.
    """
    rounded: set[Expr] = set()
    for node in walk(roots):
        inputs = () if node.op in FOLDS else node.args[:1] if node.op == "surrogate" else node.args
        if node.op in _ROUNDED_OPS or (node.dtype != torch.bool and rounded.intersection(inputs)):
            rounded.add(node)
        is_tie_test = node.op == "eq" and any(x.op in ("arg", *FOLDS) for x in node.args)
        if (is_tie_test or node.op in EXTREMES) and rounded.intersection(node.args):
            return True
    return False


def is_pinned(node: Node) -> bool:
    """Return whether a kernel that computes `node` must also write it for its other readers."""
    return _IS_PINNED in node.meta


def _list_picking_calls(graph: Graph) -> list[Node]:
    """Return the calls that pick among elements. A lowered one reads a `PIN` instead."""
    return [
        *nodes.find_calls(graph, "kth", "sort"),
        *(
            node
            for node in nodes.find_calls(graph, "reduce", "scan")
            if picks_an_element(nodes.reduction_of(node))
        ),
        *inductor_private.find_nested_region_calls(graph),  # each is partitioned apart
    ]


def _is_recomputable(node: Node) -> bool:
    """Return whether Inductor could evaluate `node` inside each of its readers."""
    is_unrolled = getattr(node.target, "overloadpacket", None) in _UNROLLED_REDUCTIONS
    is_lazy = nodes.is_view(node) or nodes.is_inlined(node) or is_unrolled
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_lazy and not is_random and isinstance(value(node), Tensor)


def _find_duplicates(graph: Graph) -> dict[Node, list[Node]]:
    """Return, for each recomputable node, all nodes that have its expression, in graph order."""
    by_expression: dict[str, list[Node]] = {}
    duplicates: dict[Node, list[Node]] = {}
    for node in filter(_is_recomputable, graph.nodes):
        arguments = map_arg((node.args, node.kwargs), lambda x: duplicates.get(x, [x])[0])
        duplicates[node] = by_expression.setdefault(f"{node.target}{arguments}", [])
        duplicates[node].append(node)
    return duplicates


def _find_inexact_sources(
    operand: Node, is_shared: bool, duplicates: dict[Node, list[Node]]
) -> Iterator[Node]:
    """Yield the last inexact nodes before `operand`, if they or their results have two readers."""
    pending, seen = [(operand, is_shared)], set[tuple[Node, bool]]()
    while pending:
        node, is_shared = pending.pop()
        if node not in duplicates or (node, is_shared) in seen:
            continue
        seen.add((node, is_shared))
        is_shared = is_shared or sum(len(x.users) for x in duplicates[node]) > 1
        if nodes.is_exact(node) or not value(node).is_floating_point():
            pending += [(x, is_shared) for x in node.all_input_nodes]
        elif is_shared:
            yield node


def _is_returned(user: Node) -> bool:
    return user.op == "output" or (nodes.is_view(user) and any(map(_is_returned, user.users)))


def _remove_pins(graph: Graph) -> dict[Node, list[Node]]:
    """Remove every `PIN`. Return the nodes that need one, each with the calls that pick from it."""
    roots: list[tuple[Node, Node, bool]] = []
    for pin in graph.find_nodes(op="call_function", target=PIN):
        operand, is_shared = pin.all_input_nodes[0], bool(pin.args[1])
        roots += [(reader, operand, is_shared) for reader in pin.replace_all_uses_with(operand)]
        graph.erase_node(pin)
    for call in _list_picking_calls(graph):
        roots += [(call, operand, False) for operand in call.all_input_nodes]
    duplicates = _find_duplicates(graph) if roots else {}
    found: dict[Node, list[Node]] = {}
    for reader, operand, is_shared in roots:
        for source in _find_inexact_sources(operand, is_shared, duplicates):
            found.setdefault(duplicates[source][0], []).append(reader)
    for first in found:
        for other in duplicates[first][1:]:  # equal outputs stay distinct tensors
            other.replace_all_uses_with(first, lambda user: not _is_returned(user))
    return found


def _insert_pin(node: Node) -> Node:
    with node.graph.inserting_after(node):
        pin = node.graph.call_function(PIN, (node, True))
    pin.meta.update(node.meta)
    node.replace_all_uses_with(pin, lambda user: user is not pin)
    return pin


def _list_row_values(readers: Iterable[Node], element_count: int) -> set[Node]:
    """Return `readers`, and the checkpointed nodes after them of under `element_count` elements."""
    found, pending = set(readers), list(readers)
    while pending:
        for user in pending.pop().users.keys() - found:
            x = value(user)
            is_row_value = isinstance(x, Tensor) and sizes.hint(x.numel()) < element_count
            if is_row_value and inductor_private.get_checkpoint(user) is not None:
                found.add(user)
                pending.append(user)
    return found


def pin_joint_graph(joint: Graph) -> None:
    """A checkpoint recomputes a pinned value only if it recomputes all that was picked from it."""
    for node, readers in _remove_pins(joint).items():
        row_values = _list_row_values(readers, sizes.hint(value(node).numel()))
        forward = [x for x in row_values if not inductor_private.is_derivative(x)]
        checkpoints = set(map(inductor_private.get_checkpoint, (node, *forward)))
        pin = _insert_pin(node)
        if len(checkpoints) > 1 or checkpoints == {None}:
            inductor_private.forbid_recomputing(pin)


@contextlib.contextmanager
def fusing_through_pins(graph: Graph) -> Iterator[None]:
    """Inside, `is_pinned` stands for `PIN`. After, what is left to Inductor has a `PIN` again."""
    for node in _remove_pins(graph):
        node.meta[_IS_PINNED] = True
    yield
    for node in dict.fromkeys([*_remove_pins(graph), *filter(is_pinned, graph.nodes)]):
        _insert_pin(node)
