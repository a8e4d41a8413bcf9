"""For each node of a graph: who runs it under the backend, and the kernels of a direct call."""

from dataclasses import dataclass, field

from ..compiler import lowering
from ..compiler.graph import Node
from ..prims.kernels import FusedReductionSpec, KernelSpec, ScanSpec, backends, cpp, triton
from ..prims.kernels.triton.program import GeneratedKernel, KernelProgram
from ..prims.kernels.triton.static_cost import compute_program_costs
from ..prims.portable import Run
from ..prims.scalar import Function

type KernelDescription = dict[str, str | float | bool]


def placement(node: Node) -> str:
    return str(lowering.choose(node.prim, [x.meta for x in node.operands], node.params))


@dataclass
class _SpecRecorder:
    """A backend that compiles nothing, so it needs no device."""

    specs: list[KernelSpec] = field(default_factory=list)

    def get_unavailable_reason(self) -> None:
        return None

    def is_vectorized(self, function: Function) -> bool:
        return True

    def compile_kernel(self, spec: KernelSpec) -> Run:
        self.specs.append(spec)
        return lambda operands: []


def _list_specs(node: Node) -> list[KernelSpec]:
    """Return the specs that the node's prim asks its backend to compile."""
    operands, recorder = [x.meta for x in node.operands], _SpecRecorder()
    previous_overrides = dict(backends.OVERRIDES)
    backends.OVERRIDES[operands[0].device.type] = recorder
    try:
        with backends.ignore_min_elements():
            node.prim.plan(operands, *node.params)
    finally:
        backends.OVERRIDES.clear()
        backends.OVERRIDES.update(previous_overrides)
    return recorder.specs


def _generate_programs(node: Node) -> list[KernelProgram]:
    return [*filter(None, map(triton.BACKEND.generate_program, _list_specs(node)))]


def _generate_cpp(spec: KernelSpec) -> str:
    match spec:
        case FusedReductionSpec():
            return cpp.source_of_pipeline(spec.fused, spec.operands, spec.dims, spec.results)
        case ScanSpec():
            axis = spec.dim, spec.reverse, spec.exclusive
            return cpp.source_of_scan(spec.reduction, spec.operands, spec.results, *axis)
    return ""


def generate_source(node: Node) -> str:
    """Return the C++ or Triton that is generated for `node`, which omits library kernels."""
    if node.operands[0].meta.device.type == "cpu":
        return "\n\n".join(map(_generate_cpp, _list_specs(node)))
    kernels = [x.kernel for program in _generate_programs(node) for x in program.launches]
    return "\n\n".join(dict.fromkeys(x.source for x in kernels if isinstance(x, GeneratedKernel)))


def describe_kernels(node: Node) -> list[KernelDescription]:
    """Compile the node's Triton kernels for sm_90, and return their costs in launch order."""
    return [
        {
            "name": launch.kernel.name,
            "prim": node.prim.name,
            **cost._asdict(),
            "program_count": launch.program_count,
            "num_warps": launch.num_warps,
            "loaded_bytes": launch.loaded_bytes,
            "stored_bytes": launch.stored_bytes,
        }
        for program in _generate_programs(node)
        for launch, cost in zip(program.launches, compute_program_costs(program), strict=True)
    ]


def format_kernel(kernel: KernelDescription) -> str:
    return (
        "{name}: {program_count} programs of {num_warps} warps, {registers} registers, "
        "{spilled_bytes} spilled bytes; {scope}: {instructions_per_byte} instructions per byte, "
        "{barriers} barriers, {shuffles} shuffles"
    ).format(scope="main loop" if kernel["is_loop"] else "outside loops", **kernel)
