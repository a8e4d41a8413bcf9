"""Whether a Region is cheaper as our kernel, or as the ATen ops that Inductor would fuse.

A call of ours is a fusion barrier. On a GPU both sides are counted in bytes moved.
"""

from torch.fx import Node

from ..meta import TensorLike, dtypes, sizes
from ..prims.portable import is_aten_reducible
from ..prims.prim import PRIMS
from ..prims.scalar.expr import walk
from ..prims.scalar.function import stages
from . import gpu_config, lowering, nodes
from .growth import Outputs, count_bytes
from .kernel_calls import KernelCall
from .nodes import value
from .region import Member, Region

# The C library tends to map a buffer this large anew each time, at a page fault for each page.
FRESH_MEMORY_BYTES = 2**24


def is_fresh_memory(x: TensorLike) -> bool:
    """A narrow dtype counts as four bytes, since Inductor is slow to store a mask."""
    return sizes.hint(x.numel()) * max(x.dtype.itemsize, 4) >= FRESH_MEMORY_BYTES


def _count_passes(member: Member) -> int:
    return max(len(stages(member.reduction.pruned().folded)), 1)


def _is_inductor_cheaper_on_cpu(region: Region, outputs: Outputs) -> bool:
    """Whether Inductor could make and sum a large operand as it goes, where we cannot make it."""
    member, *others = region.members
    if outputs.elements or others or not is_aten_reducible(member.reduction.pruned()):
        return False
    like = value(member.node.all_input_nodes[0])
    if _count_passes(member) > 1 or like.dtype not in dtypes.ORDERED:
        return False
    return any(is_fresh_memory(value(x)) for x in region.unmade([]) if x not in region.barred)


def requires_kernel(reduce: Node) -> bool:
    operands, params = PRIMS["reduce"].split(reduce.args)
    return bool(lowering.get_kernel_requirement(PRIMS["reduce"], [*map(value, operands)], params))


def _list_unfused_consumers(region: Region) -> list[Node]:
    """Return the pointwise ops on the kernel's values that Inductor could put in the same loops."""
    items = {item for member in region.members for item in member.node.users}
    values, loops = (region.covered & region.dependents) | items, region.loops
    return [
        reader
        for reader in {reader for node in values for reader in nodes.list_readers(node)}
        if reader not in region.covered
        and nodes.is_writable(reader)
        and all(
            x not in region.dependents or nodes.viewed(x) in values for x in reader.all_input_nodes
        )
        and any(loops.place(value(reader).shape, x) for x in (loops.all_dims, loops.batch_dims))
    ]


def _count_barrier_cost(region: Region, operands: list[Node]) -> float:
    """Return the cost of the producers and the consumers that Inductor must launch apart."""
    launch_bytes, cost = gpu_config.CONFIG.launch_bytes, 0
    if producers := [nodes.viewed(x) for x in operands if nodes.is_inlined(x)]:
        cost += launch_bytes
        cost += sum(count_bytes(x) * (1 if nodes.is_materialized(x) else 2) for x in producers)
    if consumers := _list_unfused_consumers(region):
        cost += launch_bytes + max(map(count_bytes, consumers))
    return cost


def _count_extra_passes(region: Region, outputs: Outputs) -> float:
    """Return the passes over the rows that Inductor makes beyond the first."""
    member = region.members[0]
    like, dims = value(member.node.all_input_nodes[0]), nodes.get_dims(member.node)
    column_passes = bool(region.columns)
    if lowering.is_resident(like, dims):
        monoid_passes = max(map(_count_passes, region.members)) - 1
        return monoid_passes * gpu_config.CONFIG.resident_pass_cost + column_passes
    passes_before = {}  # each result
    for member in region.members:
        count = max(passes_before.get(x, 0) for x in walk(member.operands)) + _count_passes(member)
        passes_before |= dict.fromkeys(member.results, count)
    writes_in_last_pass = not region.dependents.isdisjoint(outputs.elements)
    return max(passes_before.values()) - 1 + writes_in_last_pass + column_passes


def is_inductor_cheaper(region: Region, outputs: Outputs, call: KernelCall | None) -> bool:
    if not region.loops.is_gpu:
        return _is_inductor_cheaper_on_cpu(region, outputs)
    if call is None or not call.has_kernel():
        return True
    if any(requires_kernel(member.node) for member in region.members):
        return False
    operands = region.operands(outputs.exprs)
    row_bytes = sum(count_bytes(x) for x, _ in region.full_sources(operands))
    if not row_bytes:  # its speed is that of the cache, for which Inductor tunes its tiles
        return all(_count_passes(member) == 1 for member in region.members)
    barrier_cost = _count_barrier_cost(region, [region.sources[x][0] for x in operands])
    extra_passes = _count_extra_passes(region, outputs) + gpu_config.CONFIG.instruction_cost
    # Inductor writes a producer in the pass that reduces it. Our kernel may load the row again.
    if outputs.elements and region.dependents.isdisjoint(outputs.elements):
        barrier_cost += row_bytes * max(call.count_loaded_bytes() // row_bytes - 1, 0)
    return barrier_cost > row_bytes * extra_passes
