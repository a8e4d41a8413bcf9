"""Compiles a function for an H100 with no GPU, as far as the source of Inductor's wrapper.

Autograd needs a driver even for fake CUDA tensors, so the function is traced on CPU tensors. Its
forward and backward graphs move to CUDA before the post-grad passes.
"""

import ast
import contextlib
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from triton_harness import _emulate_gpu

from primrefs.prims.kernels.triton import BACKEND

_CUDA = torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


class _Compiled(Exception):
    """Raised in place of running the compiled function."""


def _raise_compiled(*_):
    raise _Compiled


def _move_to_cuda(x):
    if not isinstance(x, torch.Tensor):
        return x
    pairs = zip(x.shape, x.stride(), strict=True)
    span = x.storage_offset() + 1 + sum((size - 1) * stride for size, stride in pairs)
    storage = torch.empty(span, dtype=x.dtype, device=_CUDA)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def _compile_on_cuda(compile_graph):
    def run(graph, inputs, *args, **kwargs):
        with detect_fake_mode(inputs):
            inputs = [_move_to_cuda(x) for x in inputs]
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", _CUDA)
            node.args = tuple(_CUDA if isinstance(x, torch.device) else x for x in node.args)
        graph.recompile()
        return compile_graph(graph, inputs, *args, **kwargs)

    return run


@contextlib.contextmanager
def _mock_h100(generate, backend):
    replacements = {
        "torch._inductor.compile_fx.fx_codegen_and_compile": _compile_on_cuda(
            compile_fx.fx_codegen_and_compile
        ),
        "torch._inductor.compile_fx._check_triton_bf16_support": lambda _: None,
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda _: _H100,
        "torch.cuda.get_device_properties": lambda *_: _H100,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "",
        "torch._inductor.graph.GraphLowering.compile_to_module": generate,
        "torch._inductor.async_compile.AsyncCompile.use_process_pool": lambda *_: False,
        "primrefs.compiler.wrapper_private.evaluate_constant": lambda nodes: nodes[-1].meta["val"],
        "torch._inductor.graph.is_same_tensor": lambda *_: False,
        "primrefs.refs.normalization.follows_cpu": lambda _: False,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(_emulate_gpu(backend))
        stack.enter_context(
            mock.patch.dict("primrefs.prims.kernels.backends.OVERRIDES", cuda=backend)
        )
        stack.enter_context(config.patch(fx_graph_cache=False, compile_threads=1))
        stack.enter_context(
            torch._functorch.config.patch(
                enable_autograd_cache=False, force_non_lazy_backward_lowering=True
            )
        )
        stack.enter_context(contextlib.suppress(_Compiled))
        yield


class CompiledGraph(NamedTuple):
    lowering: GraphLowering
    wrapper: str


def compile_for_h100(function, inputs, backend="primrefs", kernel_backend=BACKEND, **options):
    """Return the forward graph, and the backward graph if an input requires a gradient."""
    graphs = []

    def generate(lowering):
        graphs.append(CompiledGraph(lowering, lowering.codegen()[0].value))
        return SimpleNamespace(call=_raise_compiled, key="", __file__="")

    torch.compiler.reset()
    with _mock_h100(generate, kernel_backend):
        options = {"dynamic": False, **options}
        torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    return graphs


def build_primrefs_kernels(wrapper):
    """Compile each of our kernels in `wrapper` as Inductor would. Return the CompileResults."""
    results = []
    pattern = r"async_compile\.triton\('(primrefs_\w+)', ('''.*?\n''')"
    for name, literal in re.findall(pattern, wrapper, re.DOTALL):
        kernel = getattr(PyCodeCache.load(ast.literal_eval(literal)), name)
        (kernel_config,) = kernel.configs
        with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
            results.append(kernel._precompile_config(kernel_config))
    return results
