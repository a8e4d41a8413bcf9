"""`torch.compile(model, backend="primrefs")`: Inductor, with reductions by our refs and kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..meta.sources import source_hash
from ..prims.kernels import backends
from ..prims.torch_private import in_forward_mode
from . import (
    attention,
    corrections,
    fusion,
    gpu_config,
    inductor_private,
    lowering,
    nodes,
    one_hot,
    pinning,
    row_values,
    saving,
    shards,
    subgraphs,
    triton_wrapper,
)
from .interception import Interception

# Otherwise Inductor skips half-precision roundings, and `x == x.amax()` can be false everywhere.
_DEFAULTS = {"emulate_precision_casts": True}
# Inductor writes out a shared value that reads over 4 tensors, a row's statistics included.
_GPU_DEFAULTS = _DEFAULTS | {"realize_reads_threshold": 8}


def _make_cache_key(graph: torch.fx.GraphModule, devices: set[torch.device]) -> str:
    """Inductor's caches do not see the table, so the passes carry all that decides our output."""
    with_kernels = sorted({x.type for x in devices if backends.get_backend(x) is not None})
    parts = source_hash(), lowering.SMALLEST_KERNEL, shards.rank_key(graph), with_kernels
    return f"{parts} {gpu_config.get_cache_key()}"


def _fuse(graph: torch.fx.Graph) -> None:
    with pinning.fusing_through_pins(graph):
        fusion.fuse(graph)


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The backend. `mode`, `options` and `name` are as for Inductor."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    inductor_private.guard_on_dual_level()  # since Inductor would drop the tangent of an input
    if in_forward_mode() or any(map(inductor_private.is_lazy, tensors)):
        return graph.forward
    tensors += subgraphs.list_example_tensors(graph)
    is_for_gpu = any(map(gpu_config.is_on_gpu, tensors))
    interception = Interception(takes_dtensors=not shards.relies_on_placements(graph))

    def before_partitioning(joint: torch.fx.Graph) -> None:
        interception.end()
        pinning.pin_joint_graph(joint)
        saving.recompute_from_rows(joint)
        if is_for_gpu:
            one_hot.rewrite_one_hot_scatters(joint)
            row_values.merge_row_values(joint)

    key = _make_cache_key(graph, {x.device for x in tensors if x.ndim})
    defaults = _GPU_DEFAULTS if is_for_gpu else _DEFAULTS
    patches = {x: defaults[x] for x in defaults if not inductor_private.is_set_globally(x)}
    patches |= inductor_private.settings(mode, options)
    inductor_private.add_pass(patches, "joint_custom_pre_pass", before_partitioning, key)
    inductor_private.add_pass(patches, "post_grad_custom_post_pass", _fuse, key)
    triton_wrapper.register_lowerings()
    attention.mark_attention(graph)
    table = interception.table_below_autograd() | corrections.DECOMPOSITIONS
    fusible_ops = [nodes.REDUCE, nodes.SCAN] if is_for_gpu else []
    with interception.above_autograd(), inductor_private.partition_as_fusible(fusible_ops):
        return inductor_private.compile_fx(graph, inputs, patches, table, name)
