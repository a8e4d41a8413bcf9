"""The backend's GPU passes with no GPU: fused kernels run in Triton's interpreter."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    KernelRecorder,
    apply_llama_norm,
    assert_matches_float64,
    compile_with_primrefs,
)
from triton_harness import on_triton

from primrefs.compiler import gpu_config


def compile_and_record(function, inputs, **options):
    """Check `function` against eager. Return the KernelSummary of each of our calls, in order."""
    recorder = KernelRecorder()
    config = replace(gpu_config.CONFIG, min_elements=256, launch_bytes=0)
    torch.compiler.reset()
    with mock.patch.object(gpu_config, "CONFIG", config):
        passes = {"post_grad_custom_post_pass": recorder}
        assert_matches_float64(
            compile_with_primrefs(function, options=passes, **options), function, inputs
        )
    return recorder.kernels


def make_leaves(*shapes, device, dtype=torch.float32):
    return [torch.randn(x, device=device, dtype=dtype).requires_grad_() for x in shapes]


def apply_layer_norm_between_reshapes(x, weight, bias):
    hidden = (x * 2).view(3, 7, 40) + bias
    return F.layer_norm(hidden, (40,), weight).view(21, 40).sin()


# Each with the shapes of its inputs, and its kernels as (stages, elements, columns).
NORMS = {
    "layer": (
        lambda x, weight, bias: F.layer_norm(x, (40,), weight, bias),
        [(40, 40), (40,), (40,)],
        [(1, 1, 0), (1, 1, 2)],
    ),
    "rms": (
        lambda x, weight: F.rms_norm(x, (40,), weight),
        [(30, 40), (40,)],
        [(1, 1, 0), (1, 1, 1)],
    ),
    "llama": (apply_llama_norm, [(2, 15, 40), (40,)], [(1, 1, 0), (1, 1, 1)]),
    "reshaped": (
        apply_layer_norm_between_reshapes,
        [(21, 40), (40,), (40,)],
        [(1, 1, 0), (1, 1, 2)],
    ),
    "group": (
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
        [(2, 6, 33, 32), (6,), (6,)],
        [(1, 1, 0), (1, 0, 0), (0, 1, 0)],
    ),
}


@on_triton
@pytest.mark.parametrize("name", NORMS)
def test_norm_backward_computes_parameter_gradients_in_the_pass_over_the_rows(name, device):
    function, shapes, expected = NORMS[name]
    kernels = compile_and_record(function, make_leaves(*shapes, device=device))
    assert [(x.stages, x.elements, x.columns) for x in kernels] == expected


@on_triton
def test_column_that_the_rows_depend_on_is_not_fused(device):
    def function(x):
        return (x - x.mean(0)).sum(1)

    kernels = compile_and_record(function, [torch.randn(30, 40, device=device)])
    assert [(x.rows, x.columns) for x in kernels] == [(1, 0), (1, 0)]


@on_triton
@pytest.mark.parametrize("dynamic", [False, True])
def test_work_on_a_row_is_a_row_output(dynamic, device):
    def function(x, scale):
        return (x.var(0, keepdim=True) + 1).log() * scale.exp()

    inputs = [torch.randn(shape, device=device) for shape in [(70, 20), (1, 20)]]
    (kernel,) = compile_and_record(function, inputs, dynamic=dynamic)
    assert (kernel.operands, kernel.rows) == (2, 1)


@on_triton
def test_scan_takes_its_producers_and_a_unary_consumer(device):
    def function(x, y):
        return (x.t() * y + torch.arange(30, device=x.device)).cummax(1).values.abs().sqrt()

    inputs = [torch.randn(shape, device=device) for shape in [(30, 5), (5, 1)]]
    (kernel,) = compile_and_record(function, inputs)
    assert kernel.operands == 2


@on_triton
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy_has_one_reduction_and_one_map(reduction, device):
    def function(logits, targets, weight):
        return F.cross_entropy(logits, targets, weight, ignore_index=3, reduction=reduction)

    targets, weight = torch.arange(9, device=device), torch.rand(41, device=device)
    inputs = [*make_leaves((9, 41), device=device), targets, weight]
    kernels = compile_and_record(function, inputs)
    assert [(x.stages, x.elements) for x in kernels] == [(1, 0), (0, 1)]


@on_triton
@pytest.mark.parametrize("shape", [(6, 50), (6, 50, 1, 2)], ids=str)
def test_cross_entropy_with_gradients_and_logits_that_are_not_finite(shape, device):
    def function(logits, targets):
        return F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")

    def make_rows(values):
        rows = torch.tensor(values, device=device).view(-1, *[1] * (len(shape) - 2))
        return rows.expand(shape[:1] + shape[2:]).contiguous()

    logits = torch.randn(shape, device=device)
    logits[4:, 7] = -math.inf
    targets = make_rows([0, 49, -1, -1, 7, 8])
    cotangent = make_rows([math.inf, math.nan, math.inf, math.nan, 1.0, 0.0])
    torch.compiler.reset()
    with mock.patch.object(gpu_config, "CONFIG", replace(gpu_config.CONFIG, min_elements=256)):
        losses = [
            f(logits.requires_grad_(), targets) for f in (compile_with_primrefs(function), function)
        ]
        results = [(y, *torch.autograd.grad(y, logits, cotangent)) for y in losses]
    torch.testing.assert_close(*results, equal_nan=True)


@on_triton
def test_sum_of_a_one_hot_that_is_not_zero_elsewhere_stays_a_sum(device):
    def function(x, targets):
        shifted = x + (x * x).sum(1, keepdim=True)
        return shifted.gather(1, targets) + shifted.sum(1, keepdim=True)

    targets = torch.arange(9, device=device)[:, None]
    assert compile_and_record(function, [*make_leaves((9, 41), device=device), targets])


@on_triton
def test_reduction_of_a_gather_goes_back_to_inductor(device):
    table, indices = torch.randn(20, 40, device=device), torch.arange(30, device=device) % 20
    assert not compile_and_record(lambda x, i: x[i].sum(1), [table, indices])
    assert compile_and_record(lambda x: x.sum(1), [table])


@on_triton
def test_equal_row_outputs_do_not_alias(device):
    def function(x):
        variance = x.var(1)
        return variance, variance.clone()

    torch.compiler.reset()
    first, second = compile_with_primrefs(function)(torch.randn(30, 40, device=device))
    assert first.equal(second)
    assert first.data_ptr() != second.data_ptr()


@on_triton
def test_cross_entropy_with_symbolic_sizes(device):
    inputs = [*make_leaves((5, 1100), device=device), torch.arange(5, device=device)]
    kernels = compile_and_record(F.cross_entropy, inputs, dynamic=True)
    assert [(x.stages, x.elements) for x in kernels] == [(1, 0)]
