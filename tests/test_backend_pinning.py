"""A value that is compared with its own maximum must have the same bits for every reader.

Inductor's scalar and vector `atan2` round differently, and rows of 3 elements get one of each.
"""

import math

import pytest
import torch
from backend_checks import assert_matches_float64, compile_with_primrefs, run_with_gradients
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from primrefs import prims, refs
from primrefs.compiler import lowering

LARGEST_ANGLE = prims.Monoid(
    lift=lambda x: torch.atan2(x, x * 0 + 0.7), merge=prims.scalar.fold.max, identity=-math.inf
)


def compute_angle(x):
    return torch.atan2(x, torch.full_like(x, 0.7))


def call_checkpointed(function, x, **options):
    return checkpoint(function, x, use_reentrant=False, **options)


def compute_largest_angle(x):
    return compute_angle(x).amax(1)


def save_row_values(ctx, op, *args, **kwargs):
    is_saved = op in (torch.ops.aten.amax.default, torch.ops.primrefs.reduce.default)
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


def make_selective_contexts():
    return create_selective_checkpoint_contexts(save_row_values)


largest_angle_in_region = torch.compiler.nested_compile_region(lambda y: y.amax(1))

PROGRAMS = {
    "extremes": [
        compute_largest_angle,
        lambda x: compute_angle(x).amin(1),
        lambda x: torch.linalg.vector_norm(compute_angle(x), math.inf, 1),
        lambda x: refs.numpy.nanmax(compute_angle(x), 1),
        lambda x: (compute_angle(x) + compute_angle(x * 2)).amax(1),
        lambda x: torch.cat([compute_angle(x), -x], 1).amax(1),
    ],
    "others": [
        lambda x: compute_angle(x).t().median(),
        lambda x: (compute_angle(x) * 1e12).logsumexp(1) / 1e12,
        lambda x: x * (compute_angle(x).abs() == compute_angle(x).abs().amax(1, keepdim=True)),
        lambda x: x * torch.func.grad(lambda y: compute_largest_angle(y).sum())(x.detach()),
        lambda x: prims.reduce(LARGEST_ANGLE, x, (1,)),
        lambda x: torch.linalg.vector_norm(torch.complex(x, x + 0.7), math.inf, 1),
    ],
    "subgraphs": [
        lambda x: call_checkpointed(compute_largest_angle, x),
        lambda x: call_checkpointed(compute_angle, x).amax(1),
        lambda x: call_checkpointed(torch.sin, call_checkpointed(compute_largest_angle, x)),
        lambda x: call_checkpointed(compute_largest_angle, x, context_fn=make_selective_contexts),
        lambda x: largest_angle_in_region(compute_angle(x)),
        lambda x: largest_angle_in_region(compute_angle(x)),  # one call alone is inlined
    ],
}


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "uses_kernels", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["inductor", "kernels"]
)
@pytest.mark.parametrize(
    "group",
    ["extremes", *(pytest.param(x, marks=pytest.mark.slow) for x in ("others", "subgraphs"))],
)
def test_comparisons_with_a_maximum_hold(group, uses_kernels, monkeypatch):
    if uses_kernels:
        monkeypatch.setattr(lowering, "SMALLEST_KERNEL", 0)
    programs = PROGRAMS[group]

    def function(*inputs):
        return [program(x) for program, x in zip(programs, inputs, strict=True)]

    inputs = [torch.linspace(0.2, 5, 123).view(41, 3).clone().requires_grad_() for _ in programs]
    assert_matches_float64(compile_with_primrefs(function), function, inputs)


def test_a_checkpoint_saves_only_its_input():
    def function(x):
        return call_checkpointed(lambda y: compute_angle(y).softmax(1), x)

    saved, x = [], torch.randn(8, 3, requires_grad=True)
    compiled = compile_with_primrefs(function)
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        compiled(x)
    assert [y.data_ptr() for y in saved] == [x.data_ptr()]


def test_equal_outputs_stay_distinct():
    def function(x):
        return compute_angle(x), compute_angle(x), compute_largest_angle(x)

    first, second, _ = run_with_gradients(compile_with_primrefs(function), [torch.randn(8, 3)])
    assert first.data_ptr() != second.data_ptr()
