"""The private Inductor APIs that put a Triton launch into the generated wrapper.

Inductor's node for user-defined kernels drops compile options on torch 2.11, and compiles each
kernel once more to find which arguments it writes. `TritonLaunch` does neither.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.codegen.wrapper import (
    PythonWrapperCodegen,
    user_defined_triton_kernel_transitive_closure_source_code,
)
from torch._inductor.ir import TensorBox
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..meta import TensorMeta

if TYPE_CHECKING:
    from triton import JITFunction

__all__ = ["TensorBox"]

_TRITON_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_INDUCTOR_IMPORTS = """\
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
"""


class KernelDefinition(NamedTuple):
    name: str  # in the wrapper
    source: str  # of a module
    function_name: str  # in `source`
    signature: Mapping[str, str]
    constants: Mapping[str, int | bool]
    num_warps: int
    options: Mapping[str, bool]  # of `triton.compile`


def register_lowering(op: Any, lower: Callable[..., list[TensorBox]]) -> None:
    """`lower` takes the lowering that calls `op` from the wrapper, then the arguments of `op`."""
    lowering.make_fallback(op, warn=False)
    lowering.lowerings[op] = functools.partial(lower, lowering.lowerings[op])


def get_current_node() -> Node:
    return V.graph.current_node


def collect_source(kernel: "JITFunction") -> str:
    """Return a module with `kernel`, and the functions and constants that it uses."""
    closure = user_defined_triton_kernel_transitive_closure_source_code(kernel)
    return f"{_TRITON_IMPORTS}\n@triton.jit\n{closure}"


def evaluate_constant(ancestors: Sequence[Node]) -> torch.Tensor:
    """Run `ancestors`, which have no other inputs, on real tensors. Return the last one's value."""
    values: dict[Node, torch.Tensor] = {}
    with _disable_current_modes():
        for node in ancestors:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = cast(Any, node.target)(*args, **kwargs)
    return values[ancestors[-1]]


def add_constant(ancestors: Sequence[Node]) -> TensorBox:
    """Return the value of the last of `ancestors` as a constant of the current graph."""
    constant = evaluate_constant(ancestors)
    with _disable_current_modes():
        distinct = tuple(slice(None) if stride else slice(1) for stride in constant.stride())
        buffer = V.graph.add_tensor_constant(constant[distinct].clone())
    return _box(lowering.expand(buffer, constant.shape))


def require_strides(x: TensorBox, strides: Sequence[int]) -> TensorBox:
    return _box(ir.ExternKernel.require_exact_strides(x, strides))


def _box(x: ir.IRNode) -> TensorBox:
    return x if isinstance(x, TensorBox) else TensorBox(x)


def realize(x: TensorBox) -> TensorBox:
    """Return `x` as a buffer, or as a strided view of one."""
    return _box(ir.ExternKernel.realize_input(x))


def get_static_layout(x: TensorBox) -> tuple[TensorMeta, int] | None:
    """Fix the layout of a realized tensor. Return it with its element offset from an aligned
    address, or None if either is unknown until run time.
    """
    storage, layout = ir.as_storage_and_layout(x)
    name, dtype = storage.get_name(), x.get_dtype()
    fields = map(sympy.sympify, (layout.offset, *layout.size, *layout.stride))
    fields = [V.graph.sizevars.simplify(n) for n in fields]
    if not all(n.is_Integer for n in fields):
        return None
    # A view with another dtype is made at run time, and its offset may count either's elements.
    if dtype != V.graph.get_dtype(name) and layout.offset:
        return None
    if is_unaligned_buffer(TensorArg(name, name, dtype)):
        return None
    (offset, *numbers), ndim = map(int, fields), len(layout.size)
    return TensorMeta(numbers[:ndim], dtype, numbers[ndim:], x.get_device_or_error()), offset


def allocate(like: TensorMeta, is_zeroed: bool = False) -> TensorBox:
    """A zeroed buffer is contiguous."""
    options = {"dtype": like.dtype, "device": like.device}
    if not like.ndim:  # Inductor would launch a kernel to fill it
        return lowering.view(allocate(TensorMeta((1,), like.dtype, None, like.device)), [])
    if not is_zeroed:
        return lowering.empty_strided(like.shape, like.strides, **options)
    zeros = realize(lowering.full(like.shape, 0, **options))
    ir.as_storage_and_layout(zeros)
    return zeros


class TritonLaunch(ir.ExternKernel):
    """Constructing one appends it to the current graph. It may read and write `outputs`."""

    def __init__(
        self,
        definition: KernelDefinition,
        arguments: Sequence[TensorBox | int],
        outputs: Sequence[TensorBox],
        program_count: int,
    ) -> None:
        unwrapped = [
            self.unwrap_storage_for_input(x) if isinstance(x, TensorBox) else x for x in arguments
        ]
        inputs = [x for x in unwrapped if isinstance(x, ir.IRNode)]
        layout = ir.NoneLayout(device=inputs[0].get_device())
        super().__init__(None, layout, inputs)
        self.definition, self.arguments, self.program_count = definition, unwrapped, program_count
        self.mutation_outputs = [ir.MutationOutput(layout, x, self) for x in outputs]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def _get_metadata(self) -> tuple[Any, Any]:
        """Return Inductor's `triton_meta` and `inductor_meta`."""
        definition = self.definition
        triton_meta = {
            "signature": dict(definition.signature),
            "device": DeviceProperties.create(self.get_device()),
            "constants": dict(definition.constants),
            "configs": [{}],  # no specialization on the arguments
            "enable_fp_fusion": definition.options.get("enable_fp_fusion", True),
            "disable_ftz": not definition.options.get("enable_reflect_ftz", True),
        }
        inductor_meta = {
            **FixedGrid.setup_grid_as_args(),
            **TritonKernel.inductor_meta_common(),
            "kernel_name": definition.name,
            "declared_constexpr_names": list(definition.constants),
            "assert_indirect_indexing": False,  # it would turn on Triton's debug mode
            "coordinate_descent_tuning": False,
        }
        return triton_meta, inductor_meta

    def _generate_module(self, triton_meta: dict[str, Any], inductor_meta: dict[str, Any]) -> str:
        """Return the kernel's module, with an entry point that has one fixed config."""
        definition = self.definition
        header = f"@triton.jit\ndef {definition.function_name}("
        before, found, after = definition.source.partition(header)
        if not found:
            raise ValueError(f"expected {header!r} in the source of {definition.name}")
        decorator = (
            f"@triton_heuristics.fixed_config(\n"
            f"    config={ {'num_warps': definition.num_warps}!r},\n"
            f"    filename=__file__,\n"
            f"    triton_meta={triton_meta!r},\n"
            f"    inductor_meta={inductor_meta!r},\n"
            f")\n"
        )
        return f"{before}{_INDUCTOR_IMPORTS}\n{decorator}@triton.jit\ndef {definition.name}({after}"

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        name, device = self.definition.name, self.get_device_or_error()
        triton_meta, inductor_meta = self._get_metadata()
        module = self._generate_module(triton_meta, inductor_meta)
        if module not in wrapper.src_to_kernel:
            wrapper.src_to_kernel[module] = name
            literal = module.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
            body = (
                f"async_compile.triton({name!r}, '''\n{literal}\n''', device_str='{device.type}')"
            )
            wrapper.define_kernel(name, body)
        grid = [sympy.Integer(n) for n in (self.program_count, 1, 1)]
        raw_args = [*self.arguments, *grid]
        keys = [key for key in self.definition.signature if key not in self.definition.constants]
        wrapper.generate_kernel_call(
            name,
            [x.codegen_reference() if isinstance(x, ir.IRNode) else x for x in raw_args],
            arg_types=[x.get_dtype() if isinstance(x, ir.IRNode) else type(x) for x in raw_args],
            raw_args=raw_args,
            raw_keys=[*keys, *[""] * len(grid)],
            triton_meta=triton_meta,
            inductor_meta=inductor_meta,
            triton=True,
            device=device,
        )
