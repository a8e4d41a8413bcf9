"""Rewrites a scatter of one value a row, such as the gradient of a gather, as pointwise ops.

Its sum over a row is then that value, so the backward of a cross entropy is a single map.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..meta import other_dims, sizes
from ..prims import portable
from ..prims.scalar.expr import POSITION, const, substitute, walk
from . import inductor_private, nodes, replacement
from .gpu_config import is_on_gpu
from .loops import Loops
from .monoid_rewrites import find_gpu_reductions
from .nodes import aten, value
from .region import Region

NLL_BACKWARDS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_MEAN = 1  # ATen's code for that `reduction`


def decompose_nll_backward(
    default: Callable[..., Tensor],
    grad_output: Tensor,
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """As in eager, the other classes get 0 even if `grad_output` is not finite."""
    if log_probabilities.ndim < 2 or not is_on_gpu(log_probabilities):
        options = reduction, ignore_index, total_weight
        return default(grad_output, log_probabilities, target, weight, *options)
    is_counted = target != ignore_index
    classes = torch.where(is_counted, target, 0).long()
    gradient = -(grad_output / total_weight if reduction == _MEAN else grad_output)
    gradient = torch.where(
        is_counted, gradient if weight is None else gradient * weight[classes], 0
    )
    zeros = log_probabilities.new_zeros(log_probabilities.shape)
    return zeros.scatter_add(1, classes.unsqueeze(1), gradient.unsqueeze(1))


def _match_one_hot(scatter: Node) -> tuple[int, Node, Node] | None:
    """Return the dim, the index and the source, if `scatter` adds one value a row to zeros."""
    arguments: Any = scatter.args
    base, dim, index, source = arguments
    result, base = value(scatter), nodes.viewed(base)
    if not (result.ndim and is_on_gpu(result) and base.target is aten.full.default):
        return None
    dim %= result.ndim
    row_shape = [1 if i == dim else size for i, size in enumerate(result.shape)]
    has_row_shape = all(
        x.ndim == result.ndim and all(map(sizes.known, x.shape, ["=="] * x.ndim, row_shape))
        for x in (value(index), value(source))
    )
    is_zero = not isinstance(base.args[1], Node) and base.args[1] == 0
    is_float = result.dtype.is_floating_point
    return (dim, index, source) if has_row_shape and is_zero and is_float else None


def _replace_row_sum(reduce: Node, scatter: Node, dim: int, source: Node) -> None:
    """Replace `reduce`, if it sums a function of `scatter` alone that maps 0 to 0."""
    reduction = nodes.reduction_of(reduce).pruned()
    if nodes.get_dims(reduce) != (dim,) or set(reduction.plain_folds or [None]) != {"fold_add"}:
        return
    loops = Loops.from_node(reduce.all_input_nodes[0], (dim,), splits_dims=False)
    region = Region(loops, [scatter])
    lifted = reduction.lift(*(term.expr for term in region.operand_terms(reduce)))
    operands = region.operands_of(lifted)
    identity = loops.place(loops.shape, loops.all_dims)
    if [region.sources[x] for x in operands] != [(scatter, identity)] or POSITION in walk(lifted):
        return
    if not all(x.is_const(0) for x in substitute(lifted, {x: const(0, x.dtype) for x in operands})):
        return

    def finish_rows(values: Tensor) -> list[Tensor]:
        values = values.squeeze(dim)
        results = portable.evaluator(operands, reduction.finish(*lifted), values.device)([values])
        return [x.expand_as(values) for x in results]

    replacement.replace_results(reduce, replacement.insert_traced(reduce, finish_rows, [source]))


def _replace_by_comparison(scatter: Node, dim: int, index: Node, source: Node) -> None:
    def select_source(zeros: Tensor, index: Tensor, source: Tensor) -> list[Tensor]:
        positions = torch.arange(zeros.shape[dim], device=index.device)
        for other_dim in other_dims((dim,), index.ndim):
            positions = positions.unsqueeze(other_dim)
        return [torch.where(positions == index, source, 0)]

    operands = [scatter.all_input_nodes[0], index, source]
    (result,) = replacement.insert_traced(scatter, select_source, operands)
    scatter.replace_all_uses_with(result)
    scatter.graph.erase_node(scatter)


def rewrite_one_hot_scatters(graph: Graph) -> None:
    """Only those among the derivatives, since forward has checked their indices."""
    for scatter in graph.find_nodes(op="call_function", target=aten.scatter_add.default):
        if not (inductor_private.is_derivative(scatter) and (match := _match_one_hot(scatter))):
            continue
        dim, index, source = match
        for reduce in find_gpu_reductions(graph):
            if reduce > scatter:
                _replace_row_sum(reduce, scatter, dim, source)
        _replace_by_comparison(scatter, dim, index, source)
