"""Exported programs, and the expression text that they carry."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from outcomes import IS_OLDER_TORCH
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import compiler, refs
from primrefs.prims.scalar import text as texts

TABLE = compiler.decompositions()


class Statistics(torch.nn.Module):
    def __init__(self, ops=torch):
        super().__init__()
        self.ops = ops

    def forward(self, x):
        ops = self.ops
        return (
            *(getattr(ops, name)(x, 1) for name in ("sum", "prod", "nanmean", "var", "logsumexp")),
            *(getattr(ops, name)(x, 0) for name in ("softmax", "cumsum", "logcumsumexp", "amax")),
            *(getattr(ops, name)(x, 1)[0] for name in ("max", "cummin", "median", "mode")),
            ops.std_mean(x, (0, 1), keepdim=True)[0],
            ops.linalg.vector_norm(x, 3, 0),
            ops.topk(x, 2)[0],
            x if IS_OLDER_TORCH else ops.quantile(x, 0.3, 1),  # which needed static sizes
            ops.layer_norm(x, x.shape[1:]),
            ops.rms_norm(x, x.shape[1:]),
            ops.group_norm(x[..., None], 1),
            ops.argmin(x),
            ops.any(x > 0, 1),
        )


def export(module, *, strict=False):
    shapes = [{0: Dim("rows", min=2), 1: Dim("columns", min=3, max=10**6)}]
    x = torch.randn(4, 6, dtype=torch.float64)
    return torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict)


@pytest.fixture(scope="module")
def program():
    return export(Statistics()).run_decompositions(TABLE)


def aten_reductions(graph):
    ops = [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    return [op for op in ops if op in TABLE or torch.Tag.reduction in op.tags]


def assert_is_eager(function, shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    for got, expected in zip(function(x), Statistics()(x), strict=True):
        torch.testing.assert_close(got, expected)
        if expected.requires_grad:
            weights = torch.randn_like(got)
            gradients = (torch.autograd.grad(y, x, weights, True) for y in (got, expected))
            torch.testing.assert_close(*gradients)


def test_no_aten_reduction_is_left(program):
    assert not aten_reductions(program.graph)


@pytest.mark.parametrize("shape", [(4, 6), (7, 3)])
def test_dynamic_dims_and_gradients_survive(program, shape):
    assert_is_eager(program.module(), shape)


def test_direct_calls_of_refs_export_as_prims():
    program = export(Statistics(refs))
    assert not aten_reductions(program.graph)
    assert_is_eager(program.module(), (5, 8))


def test_make_fx_keeps_sizes_symbolic():
    x = torch.randn(4, 6, dtype=torch.float64)
    graph_module = make_fx(Statistics(), TABLE, tracing_mode="symbolic")(x)
    assert not aten_reductions(graph_module.graph)
    assert_is_eager(graph_module, (5, 8))


def test_the_table_joins_torchs_default_one():
    class Loss(torch.nn.Module):
        def forward(self, x):
            return F.cross_entropy(F.normalize(x), x.argmax(1))

    program = export(Loss()).run_decompositions({**torch.export.default_decompositions(), **TABLE})
    assert not aten_reductions(program.graph)
    x = torch.randn(3, 9, dtype=torch.float64)
    torch.testing.assert_close(program.module()(x), Loss()(x))


LOADER = """
import sys, torch, primrefs.prims
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), expected)
"""


def test_a_saved_program_runs_in_a_new_process(program, tmp_path):
    x = torch.randn(9, 5, dtype=torch.float64)
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((x, Statistics()(x)), tmp_path / "data.pt")
    command = [sys.executable, "-c", LOADER, "program.pt2", "data.pt"]
    subprocess.run(command, cwd=tmp_path, check=True)


# Saved programs hold text like this. It must stay readable, and keep its meaning.
FROZEN_MAP = (
    "v1 map(f16,i64) t0=cast(a0,f32); t1=lt(a1,0:i64); t2=mul(t0,-2.5:f32); "
    "t3=where(t1,t2,inf:f32); -> t3,t1"
)
FROZEN_MERGE = (
    "v1 lift(f32) -> a0,position | identity() -> -inf:f32,9223372036854775807:i64 | "
    "finish(f32,i64) -> a1 | merge(f32,i64) t0=fold_max(a0); t1=eq(a0,t0); "
    "t2=where(t1,a1,9223372036854775807:i64); t3=fold_min(t2); -> t0,t3"
)
FROZEN_COMBINE = (
    "v1 lift(f32) -> a0 | identity() -> 0.0:f32 | finish(f32) -> a0 | "
    "combine(f32,f32) t0=add(a0,a1); -> t0"
)


def test_version_1_text_keeps_its_meaning():
    ops, x = torch.ops.primrefs, torch.tensor([1.0, 4.0, 4.0])
    scaled, negative = ops.map([x.half(), torch.tensor([-1, 0, -1])], FROZEN_MAP, False)
    assert (scaled.tolist(), negative.tolist()) == ([-2.5, torch.inf, -10], [True, False, True])
    assert ops.reduce([x], FROZEN_MERGE, [0])[0].item() == 1
    assert ops.scan([x], FROZEN_COMBINE, 0, True, False)[0].tolist() == [9, 8, 4]


MALFORMED = {
    "": "format version ''",
    "v2 map(f32) -> a0": "format version 'v2'",
    "v1 map(f32) -> a1": "cannot read 'a1'",
    "v1 map(f33) -> a0": "unknown dtype",
    "v1 map(f32) t0=exec(a0); -> t0": "no scalar op exec",
    "v1 map(f32) t0=neg(t0); -> t0": "cannot read 't0'",
    "v1 map(f32) t0=neg(a0); t0=abs(a0); -> t0": "defined twice",
    "v1 map(f32) t0=add(a0,1:i64); -> t0": r"no scalar op add\(float32, int64\)",
    "v1 map(f32) t0=fold_add(a0); -> t0": "cannot use a fold",
    "v1 map(f32) -> print(1)": "cannot read",
    "v1 map(f32) -> a0 | map(f32) -> a0": "appears twice",
    "v1 map(f32) -> ": "arguments and results",
    "v1 map(f32) " + "t0=neg(" * 30_000 + "-> t0": "cannot read",
    "v1 map(f32) -> a0" + " " * texts.MAX_LENGTH: "past the limit",
}


@pytest.mark.parametrize("text", MALFORMED, ids=lambda text: text[:40])
def test_malformed_text_is_refused(text):
    with pytest.raises(ValueError, match=MALFORMED[text]) as refusal:
        torch.ops.primrefs.map([torch.ones(2)], text, False)
    assert len(str(refusal.value)) < 300


@given(st.data())
def test_damaged_text_runs_or_is_refused(data):
    start = data.draw(st.integers(0, len(FROZEN_MERGE)))
    words = ["", "a0", "t0", "f64", "c64", "nan", "1e999", "position", ",", " | ", "(", ":", "é"]
    end = start + data.draw(st.integers(0, 8))
    text = FROZEN_MERGE[:start] + data.draw(st.sampled_from(words)) + FROZEN_MERGE[end:]
    try:
        results = torch.ops.primrefs.reduce([torch.ones(2, 3)], text, [1])
    except (ValueError, TypeError) as error:
        assert "expression text" in str(error) or "takes operands" in str(error)
    else:
        assert all(result.shape == (2,) for result in results)


def test_a_deep_expression_needs_no_recursion():
    steps = "".join(f"t{n + 1}=add(t{n},a0); " for n in range(3000))
    text = f"v1 map(f32) t0=abs(a0); {steps}-> t3000"
    assert torch.ops.primrefs.map([torch.ones(1)], text, False)[0].item() == 3001
