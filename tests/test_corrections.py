"""Pointwise calls that stock Inductor miscompiles, at sizes that get none of our kernels."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import compile_with_primrefs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_integers():
    return [torch.arange(-128, 128).to(x) for x in (torch.uint8, torch.int8, torch.int32)]


def clamp_out_of_range(unsigned, signed, wide):
    return [
        unsigned.clamp(max=256),
        unsigned.clamp_min(-3),
        unsigned.clamp(7, 300),
        F.hardtanh(signed, -200, 200),
        signed.clamp(-5, 128).sum(),
        wide.clamp(-(2**40), 2**32 + 3),
        *torch._foreach_clamp_max([unsigned, signed], 256),
        *torch._foreach_maximum([unsigned, signed], [-3, -200]),
    ]


def test_integer_clamp_ignores_a_bound_that_excludes_nothing():
    inputs = make_integers()
    expected = clamp_out_of_range(*(x.long() for x in inputs))
    actual = compile_with_primrefs(clamp_out_of_range)(*inputs)
    torch.testing.assert_close(actual, expected, check_dtype=False)
    assert [x.dtype for x in actual[:4]] == [torch.uint8] * 3 + [torch.int8]


def test_integer_clamp_with_a_symbolic_bound():
    compiled = compile_with_primrefs(lambda x, bound: x.clamp(max=bound), dynamic=True)
    x = torch.arange(256).to(torch.uint8)
    for bound in (100, 300):
        assert compiled(x, bound).equal(x.long().clamp(max=bound))


def test_integer_clamp_rejects_a_bound_that_excludes_everything():
    with pytest.raises(RuntimeError, match=r"min=300|overflow"):
        compile_with_primrefs(lambda x: x.clamp(min=300))(torch.ones(5, dtype=torch.uint8))


def add_bools(a, b):
    return [
        a.add(b, alpha=2),
        a.add(b, alpha=0),
        a.add(b[:1], alpha=-256),
        a.add(True, alpha=False),
        *torch._foreach_add([a, b], [b, a], alpha=2),
        torch.ops.aten.add.Scalar(a, True, 0),
    ]


def test_add_of_bools_with_alpha():
    a, b = torch.rand(2, 100_000).lt(0.5).unbind()
    actual = compile_with_primrefs(add_bools)(a, b)
    for result, expected in zip(actual, add_bools(a, b), strict=True):
        assert result.view(torch.uint8).equal(expected.view(torch.uint8))


def test_calls_in_a_subgraph_are_corrected():
    def correct_branch(x, mask):
        return x.clamp(max=256), mask.add(x > 200, alpha=2)

    def function(x, mask):
        return torch.cond(mask.any(), correct_branch, lambda x, mask: (x + 1, ~mask), (x, mask))

    x, mask = torch.arange(256).to(torch.uint8), torch.arange(256) % 3 == 0
    torch.testing.assert_close(compile_with_primrefs(function)(x, mask), (x, mask | (x > 200)))


def test_erf_is_accurate_near_zero():
    x = torch.logspace(-30, 0, 64)
    torch.testing.assert_close(compile_with_primrefs(torch.erf)(x), x.erf(), rtol=2e-7, atol=0)
