"""The launches and the bytes moved of a compiled function on an H100, counted with no GPU.

`python tests/cuda_costs.py [PATTERN]` prints them beside stock Inductor's, for the benchmark's
programs whose names match.
"""

import math
import re
import sys
from typing import NamedTuple
from unittest import mock

import torch
from mock_h100 import compile_for_h100
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from primrefs.compiler import triton_wrapper
from primrefs.tools.bench.gpu.programs import get_programs

# An access whose index is a loaded value is a gather or a scatter, and is left out.
_ACCESS = re.compile(r"tl\.(?:load|store|atomic_add)\((\w+) \+ \((?!(?:tl\.broadcast_to\()?tmp)")
# Inductor ends a mix-order reduction with ATen calls that it writes straight into the wrapper.
_WORKSPACE_CALL = re.compile(r"= workspace_\d+\[.*\.sum\(dim=0\).*")


class Launch(NamedTuple):
    name: str
    byte_count: int
    is_opaque: bool = False  # an ATen or Python op: one launch and one pass are lower bounds


class Cost(NamedTuple):
    launches: list[Launch]

    @property
    def byte_count(self):
        return sum(launch.byte_count for launch in self.launches)

    @property
    def is_lower_bound(self):
        return any(launch.is_opaque for launch in self.launches)

    def __str__(self):
        return f"{'≥ ' * self.is_lower_bound}{len(self.launches)} / {self.byte_count / 1e6:.1f}"


def _count_bytes(x):
    if not x.has_tensor_output():
        return 0
    layout = x.get_layout()
    sizes = (size for size, stride in zip(layout.size, layout.stride, strict=True) if stride)
    return int(math.prod(sizes)) * x.get_dtype().itemsize


def _count_kernel_bytes(source, kernel):
    """Each load or store in the text of one of Inductor's kernels goes once over its buffer."""
    arguments = kernel.args
    pointers = arguments.output_buffers | arguments.input_buffers
    pointers |= {k: getattr(x, "inner_name", None) for k, x in arguments.inplace_buffers.items()}
    byte_counts = {
        pointer: int(V.graph.get_numel(name)) * V.graph.get_dtype(name).itemsize
        for name, pointer in pointers.items()
        if isinstance(pointer, str)
    }
    workspace_bytes = sum(int(x.count) * x.dtype.itemsize for x in arguments.workspace_args)
    accessed = sum(byte_counts.get(pointer, 0) for pointer in _ACCESS.findall(source))
    return accessed + 2 * workspace_bytes  # which is written, and then read


def _list_extern_launches(graph):
    for scheduled in graph.lowering.scheduler.nodes:
        node = scheduled.node
        if isinstance(node, ir.ExternKernel) and node.op_overload:
            outputs = getattr(node, "outputs", None) or [node]
            tensors = [x for x in (*node.inputs, *outputs) if isinstance(x, ir.IRNode)]
            yield Launch(str(node.op_overload), sum(map(_count_bytes, tensors)), is_opaque=True)
    for _ in re.findall(r"workspace_\d+\.zero_\(\)", graph.wrapper):
        yield Launch("zeroing of a workspace", 0)
    for call in _WORKSPACE_CALL.findall(graph.wrapper):
        yield Launch("sum of a workspace", 0)
        yield from [Launch("cast of a workspace", 0)] * (".to(" in call)


def count_cost(backend, function, inputs):
    """Return the cost of forward, and of backward too if an input requires a gradient."""
    launches = []
    define_kernel, emit_program = TritonScheduling.define_kernel, triton_wrapper.emit_program

    def record_kernel(scheduling, source, node_schedule, kernel):
        name = define_kernel(scheduling, source, node_schedule, kernel)
        launches.append(Launch(name, _count_kernel_bytes(source, kernel)))
        return name

    def record_program(program, operands):
        for launch in program.launches:
            name = f"primrefs {launch.kernel.name} {program.operands[0].shape}"
            launches.append(Launch(name, launch.loaded_bytes + launch.stored_bytes))
        return emit_program(program, operands)

    with (
        mock.patch.object(TritonScheduling, "define_kernel", record_kernel),
        mock.patch.object(triton_wrapper, "emit_program", record_program),
    ):
        for graph in compile_for_h100(function, inputs, backend):
            with V.set_graph_handler(graph.lowering):
                launches += _list_extern_launches(graph)
    return Cost(launches)


def count_program_costs(name):
    """Return our cost and stock Inductor's, for a program of the GPU benchmark."""
    program = get_programs()[name]
    with mock.patch("torch.randn", torch.empty):  # no value is read, so no page is touched
        inputs = program.make_inputs("cpu")
    return [count_cost(backend, program.function, inputs) for backend in ("primrefs", "inductor")]


def main(pattern=""):
    print("| Launches / MB | primrefs | Inductor |\n|---|---|---|")
    for name in filter(re.compile(pattern).search, get_programs()):
        print("| `{}` | {} | {} |".format(name, *count_program_costs(name)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
