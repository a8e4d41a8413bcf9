"""A few programs of the fuzz in fuzz.py, and proof that it would see a fault."""

import collections
import uuid

import fuzz
import pytest
import torch

from primrefs.compiler.loops import Loops


@pytest.mark.parametrize("seed", [4, 6, 9])
def test_program(seed):
    program, tally = fuzz.generate(seed), collections.Counter()
    assert fuzz.findings(program, tally) == [], str(program)
    assert list(tally) == ["tensors"]


def make_program(result, **settings):
    inputs = [
        fuzz.Input("normal", (9, 9), torch.float32, "padded", 0),
        fuzz.Input("counts", (9,), torch.uint8, "contiguous", 1),
    ]
    defaults = {"mode": "no_grad", "dynamic": False, "always_kernels": True, "overwrites": False}
    return fuzz.Program(f"def program(x0, x1): return [{result}]", inputs, **defaults | settings)


@pytest.mark.parametrize(
    ("settings", "tensor_count"),
    [
        ({"transform": "jvp"}, 2),
        ({"transform": "vmap", "batch_dim": -1}, 2),
        ({"transform": "grad", "mode": "gradients"}, 2),
        ({"transform": "checkpoint", "mode": "gradients"}, 2),
    ],
    ids=["jvp", "vmap", "grad", "checkpoint"],
)
def test_transform(settings, tensor_count):
    tally = collections.Counter()
    assert fuzz.findings(make_program("(x0 * x1).mean(1)", **settings), tally) == []
    assert tally == {"tensors": tensor_count}


def test_a_fusion_that_ignores_a_transpose_is_found(monkeypatch):
    place_view_input = Loops.place_view_input

    def ignore_permutation(loops, node, placement):
        is_permutation = node.target is torch.ops.aten.permute.default
        return placement if is_permutation else place_view_input(loops, node, placement)

    monkeypatch.setattr(Loops, "place_view_input", ignore_permutation)
    program = make_program("(x0.mT + x0).sum(1)")
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        (finding,) = fuzz.findings(program, collections.Counter())
    assert finding.startswith("tensor 0")
