"""Records the kernels of a compiled function, and compares it with eager in float64."""

from typing import NamedTuple

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

from primrefs.compiler.fused import FUSED, FUSED_SCAN, decode_text
from primrefs.prims.kernels.fused_reduction import read_fused_reduction

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 3e-5, torch.float64: 1e-10}


class KernelSummary(NamedTuple):
    """The counts of a call's operands, stages and outputs."""

    operands: int
    stages: int
    rows: int
    elements: int
    columns: int


class KernelRecorder(CustomGraphPass):
    """A post-grad pass that summarizes each fused reduction, map and scan."""

    def __init__(self):
        self.kernels = []

    def __call__(self, graph):
        for node in graph.nodes:
            if node.target is FUSED:
                fused = read_fused_reduction(decode_text(node.args[1]))
                columns = fused.columns.finish.results if fused.columns else ()
                parts = fused.stages, fused.rows.results, fused.elements.results, columns
                self.kernels.append(KernelSummary(len(node.args[0]), *map(len, parts)))
            elif node.target is FUSED_SCAN:
                self.kernels.append(KernelSummary(len(node.args[0]), 1, 0, len(node.users), 0))

    def uuid(self):
        return None


def apply_llama_norm(x, weight):
    hidden = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def compile_with_primrefs(function, **options):
    return torch.compile(function, backend="primrefs", fullgraph=True, **options)


def make_cotangent(output):
    """The values are exact in every float dtype."""
    indices = torch.arange(output.numel(), device=output.device).view(output.shape)
    return ((indices * 7919 % 31 - 14) / 16).to(output.dtype)


def run_with_gradients(function, inputs):
    """Return the outputs, followed by the gradient of each input that requires one."""
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    differentiable = [y for y in outputs if y.requires_grad]
    if not differentiable:
        return outputs
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(differentiable, leaves, [*map(make_cotangent, differentiable)])
    return [*(y.detach() for y in outputs), *gradients]


def assert_matches_float64(compiled, function, inputs):
    """The tolerance is that of the narrowest input, relative to each result's largest element."""
    wide_inputs = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in inputs)
    results = run_with_gradients(compiled, inputs), run_with_gradients(function, wide_inputs)
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        if not expected.is_floating_point():
            torch.testing.assert_close(actual, expected)
            continue
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            actual.double(),
            expected.double(),
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda message, index=index: f"result {index}: {message}",
        )
