"""Lowers the calls of our ops to Triton launches in Inductor's wrapper.

The launches then share Inductor's static launcher, buffer reuse, CUDA graphs and C++ wrapper. A
call with symbolic sizes, complex dtypes or an operand of unknown alignment stays a Python op.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ..meta import TensorLike, TensorMeta, dense_strides, memory_order
from ..prims.kernels.fused_reduction import read_fused_reduction
from ..prims.kernels.interface import FusedReductionSpec, KernelSpec
from ..prims.kernels.layout import footprint
from ..prims.kernels.triton import runtime
from ..prims.kernels.triton.config import VECTOR_BYTES
from ..prims.kernels.triton.program import Buffer, Kernel, KernelProgram, Launch, LibraryKernel
from . import gpu_config, nodes, wrapper_private
from .fused import FUSED, SPEC_FACTORIES, decode_text
from .nodes import value
from .wrapper_private import KernelDefinition, TensorBox


def _get_main_order(operands: Sequence[TensorMeta]) -> tuple[int, ...]:
    return memory_order(*sorted(operands, key=footprint, reverse=True))


def _follow_operand_layout(spec: FusedReductionSpec, traced: FusedReductionSpec) -> KernelSpec:
    """If Inductor changed the operands' memory order, as for a convolution, change the outputs'."""
    traced_order, order = _get_main_order(traced.operands), _get_main_order(spec.operands)
    results, start = list(spec.results), len(spec.fused.rows.results)
    for index in range(start, start + len(spec.fused.elements.results)):
        x = results[index]
        if order != traced_order and x.strides == dense_strides(x.shape, traced_order):
            results[index] = TensorMeta(x.shape, x.dtype, dense_strides(x.shape, order), x.device)
    return replace(spec, results=tuple(results))


def _generate_program(
    op: Any, operands: Sequence[TensorBox], traced: Sequence[TensorLike], texts: Sequence[str]
) -> KernelProgram | None:
    layouts = [wrapper_private.get_static_layout(x) for x in operands]
    known = [layout for layout in layouts if layout is not None]
    if len(known) < len(layouts) or not all(meta.numel() for meta, _ in known):
        return None
    spec = SPEC_FACTORIES[op]([meta for meta, _ in known], *texts)
    if spec is None or any(x.dtype.is_complex for x in (*spec.operands, *spec.results)):
        return None
    backend = gpu_config.get_triton_backend(spec.operands[0].device)
    if backend is None or not all(x.numel() for x in spec.results):
        return None
    if isinstance(spec, FusedReductionSpec) and all(map(nodes.has_static_layout, traced)):
        traced_spec = SPEC_FACTORIES[op](traced, *texts)
        assert isinstance(traced_spec, FusedReductionSpec)
        spec = _follow_operand_layout(spec, traced_spec)
    misalignments = tuple(offset * meta.dtype.itemsize % VECTOR_BYTES for meta, offset in known)
    return backend.generate_program(replace(spec, misalignments=misalignments))


def _get_standalone_source(kernel: Kernel) -> str:
    """Return a module for `kernel` that Inductor's workers can load without primrefs."""
    if isinstance(kernel, LibraryKernel):
        return wrapper_private.collect_source(runtime.load_kernel(kernel))
    return kernel.source


def _define_kernel(program: KernelProgram, launch: Launch) -> KernelDefinition:
    """The name identifies the binary, since Inductor's C++ wrapper caches binaries by name."""
    function_name, source = launch.kernel.name, _get_standalone_source(launch.kernel)
    signature, constants = runtime.get_signature(program, launch), dict(launch.constants)
    key = repr((function_name, source, signature, constants, launch.num_warps))
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    name = f"primrefs_{function_name.removeprefix('primrefs_')}_{digest}"
    options = runtime.COMPILE_OPTIONS
    return KernelDefinition(
        name, source, function_name, signature, constants, launch.num_warps, options
    )


def emit_program(program: KernelProgram, operands: Sequence[TensorBox]) -> list[TensorBox]:
    """Add the buffers and the launches of `program` to the current graph. Return its results."""
    device = program.operands[0].device
    results = [wrapper_private.allocate(x) for x in program.results]
    temporaries = [
        wrapper_private.allocate(TensorMeta((count,), dtype, None, device), is_zeroed)
        for count, dtype, is_zeroed in program.temporaries
    ]
    buffers = [*operands, *results, *temporaries]
    for launch in program.launches:
        values = launch.arguments.values()
        indices = dict.fromkeys(x.index for x in values if isinstance(x, Buffer))
        wrapper_private.TritonLaunch(
            _define_kernel(program, launch),
            [buffers[x.index] if isinstance(x, Buffer) else x for x in values],
            [buffers[index] for index in indices if index >= len(operands)],
            launch.program_count,
        )
    return results


def _fold_constant(node: Node, operand: TensorBox) -> TensorBox:
    """Return a small constant, such as the ranks of a top-k, as a tensor that needs no launch."""
    ancestors = nodes.list_constant_ancestors(node, gpu_config.CONFIG.max_constant_elements)
    return wrapper_private.add_constant(ancestors) if ancestors else operand


def _lower_call(
    op: Any, call_op: Callable[..., list[TensorBox]], operands: Sequence[TensorBox], *texts: str
) -> list[TensorBox]:
    operand_nodes: Any = wrapper_private.get_current_node().args[0]
    traced, decoded = [*map(value, operand_nodes)], [*map(decode_text, texts)]
    if traced[0].is_cpu or not gpu_config.is_on_gpu(traced[0]):
        return call_op(operands, *texts)
    operands = [*map(_fold_constant, operand_nodes, operands)]
    if op is FUSED and read_fused_reduction(decoded[0]).columns:  # which not every layout supports
        operands = [*map(wrapper_private.require_strides, operands, (x.stride() for x in traced))]
    operands = [wrapper_private.realize(x) for x in operands]
    program = _generate_program(op, operands, traced, decoded)
    return emit_program(program, operands) if program else call_op(operands, *texts)


@functools.cache
def register_lowerings() -> None:
    """Only our own ops get a lowering, so a stock compile is unaffected."""
    for op in SPEC_FACTORIES:
        wrapper_private.register_lowering(op, functools.partial(_lower_call, op))
