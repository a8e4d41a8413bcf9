"""The torch front's order statistics, against eager."""

import functools
import itertools
import math

import pytest
import sympy
import torch
from outcomes import attempt, describe
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import compiler, meta, refs

nan, inf = math.nan, math.inf
assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)

# Each takes a namespace, a tensor and a dim.
CALLS = {
    "median": lambda f, x, dim: f.median(x, dim),
    "median, keepdim": lambda f, x, dim: f.median(x, dim, True),
    "median of all": lambda f, x, _: f.median(x),
    "nanmedian": lambda f, x, dim: f.nanmedian(x, dim=dim),
    "nanmedian of all": lambda f, x, _: f.nanmedian(x),
    "kthvalue": lambda f, x, dim: f.kthvalue(x, 1, dim),
    "kthvalue, keepdim": lambda f, x, dim: f.kthvalue(x, 3, dim, keepdim=True),
    "mode": lambda f, x, dim: f.mode(x, dim),
    "mode, keepdim": lambda f, x, dim: f.mode(x, dim, True),
    "topk": lambda f, x, dim: f.topk(x, 2, dim),
    "topk, smallest": lambda f, x, dim: f.topk(x, 1, dim, largest=False),
    "topk, none": lambda f, x, dim: f.topk(x, 0, dim),
    "quantile": lambda f, x, dim: f.quantile(x, 0.3, dim),
    "quantile of all": lambda f, x, _: f.quantile(x, 0.3, keepdim=True),
    "nanquantile": lambda f, x, dim: f.nanquantile(x, 0.875, dim, True, interpolation="lower"),
}


def outcome(call, *args):
    return describe(attempt(call, *args))


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", CALLS)
def test_shapes_dtypes_and_errors(name):
    shapes = [(), (0,), (3,), (0, 3), (3, 0), (1, 1), (4, 1, 3)]
    kinds = [torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.uint32, torch.cfloat]
    for shape, dtype, dim in itertools.product(shapes, kinds, (0, -1, 2, -4)):
        x = torch.zeros(shape[::-1], dtype=dtype).permute([*reversed(range(len(shape)))])
        expected = outcome(CALLS[name], torch, x, dim)
        if "median of all" in name and not x.numel() and not meta.dtypes.is_inexact(dtype):
            expected = describe(RuntimeError())
        for operand in (x, x.to("meta"), meta.TensorMeta.of(x)):
            assert outcome(CALLS[name], refs, operand, dim) == expected, (operand, dim)


@pytest.mark.parametrize("name", CALLS)
def test_values_indices_and_gradients(path, name):
    x = torch.randn(4, 41, 5).transpose(0, 2).requires_grad_()
    for dim in (0, 1, -1):
        actual, expected = (CALLS[name](f, x, dim) for f in (refs, torch))
        torch.testing.assert_close(actual, expected)
        weights = torch.randn_like(values_of(actual))
        gradients = [torch.autograd.grad(values_of(y), x, weights) for y in (actual, expected)]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", [name for name in CALLS if "mode" not in name])
def test_values_with_ties_and_nans(path, name):
    x = torch.randint(4, (30, 6)).float().masked_fill(torch.rand(30, 6) < 0.15, nan)
    x[0] = nan
    for dim in (0, 1):
        actual, expected = (CALLS[name](f, x, dim) for f in (refs, torch))
        torch.testing.assert_close(values_of(actual), values_of(expected), equal_nan=True)
        if isinstance(actual, tuple):
            kept = actual if actual[0].ndim == 2 else [y.unsqueeze(dim) for y in actual]
            assert_same(x.gather(dim, kept[1]), kept[0])


@pytest.mark.parametrize("name", ["median", "median of all", "nanmedian of all", "quantile"])
@pytest.mark.parametrize("row", [[2, 1, 2, 2, 3, 2], [1, nan, 1, nan, 3], [nan, nan]], ids=str)
def test_gradients_at_ties_are_eagers(name, row):
    actual, expected = (
        torch.func.grad(lambda x, f=f: values_of(CALLS[name](f, x, 0)))(torch.tensor(row).float())
        for f in (refs, torch)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["median of all", "nanmedian", "topk", "mode", "quantile"])
def test_higher_and_forward_derivatives(name):
    def function(x):
        return values_of(CALLS[name](refs, x, 0))

    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)
    batch = torch.randn(3, 4, 2)
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([*map(function, batch)]))


@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantile_interpolations(name, interpolation):
    x = torch.randn(3, 9, 4, dtype=torch.float64).masked_fill(torch.rand(3, 9, 4) < 0.1, nan)
    q = torch.tensor([0.5, 0, 0.1875, 1, 0.77], dtype=torch.float64)
    for given, dim, keepdim in itertools.product((q, q[4], q[:0]), (None, 0, 1), (False, True)):
        actual, expected = (
            getattr(f, name)(x, given, dim, keepdim, interpolation=interpolation)
            for f in (refs, torch)
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert actual.squeeze().stride() == expected.squeeze().stride() or not actual.numel()


def test_quantile_is_differentiable_in_q():
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    q = torch.tensor([0.13, 0.9], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *a: refs.quantile(*a, 0), (x, q), check_forward_ad=True)


@pytest.mark.parametrize("q", [-0.1, 1.5, nan, torch.tensor([0.5, 1.01]), torch.tensor(nan)])
def test_quantile_refuses_q_out_of_range(q):
    with pytest.raises(RuntimeError, match=r"quantile\(\): q must be in the range \[0, 1\], but"):
        refs.quantile(torch.zeros(3), q)


def test_a_traced_quantile_refuses_q_out_of_range_when_it_runs():
    graph = make_fx(lambda x, q: refs.quantile(x, q))(torch.zeros(3), torch.tensor(0.5))
    with pytest.raises(RuntimeError, match=r"a quantile lies in \[0, 1\]"):
        graph(torch.zeros(3), torch.tensor(1.01))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("interpolation", ["linear", "midpoint"])
def test_quantile_does_not_overflow(dtype, interpolation):
    big = torch.finfo(dtype).max
    x = torch.tensor([[-big, big], [big, big]], dtype=dtype, requires_grad=True)
    result = refs.quantile(x, 0.5, 1, interpolation=interpolation)
    assert result.tolist() == [0, big]
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[0.5, 0.5]] * 2


def test_quantile_next_to_an_infinity_is_infinite():
    x = torch.tensor([[1, inf], [-inf, 1], [inf, inf], [-inf, inf]])
    expected = [[1, -inf, inf, -inf], [inf, -inf, inf, nan], [inf, -inf, inf, nan]]
    assert_same(refs.quantile(x, torch.tensor([0, 0.25, 0.75]), 1), torch.tensor(expected))


def test_quantile_finds_ranks_that_float32_cannot_hold(kernels):
    x = torch.zeros(2**24 + 2)
    x[5] = 1
    assert refs.quantile(x, 1.0).item() == 1
    assert refs.nanquantile(x, 0.25).item() == 0


@pytest.mark.parametrize("function", [refs.median, refs.nanmedian])
def test_the_median_of_no_integers_is_refused(function):
    assert function(torch.zeros(0)).isnan()
    with pytest.raises(RuntimeError, match="non-zero size"):
        function(torch.zeros(0, dtype=torch.int64))


def test_mode_counts_around_nans_and_counts_them_as_equal(path):
    x = torch.tensor([[7, nan, 3, 7], [nan, 1, nan, 2], [nan, 5, nan, 5], [0.0, 1, -0.0, 2]])
    values, indices = refs.mode(x)
    assert_same(values, torch.tensor([7, nan, 5, 0]))
    assert indices.tolist() == [3, 2, 3, 2]


def test_mode_of_integers(path):
    x = torch.randint(5, (70, 90))
    for dim in (0, 1):
        assert_same(refs.mode(x, dim).values, torch.mode(x, dim).values)


def test_ties_keep_their_order(path):
    x = torch.tensor([1.0, 0, 1, 1, 0, 1])
    assert refs.topk(x, 5).indices.tolist() == [0, 2, 3, 5, 1]
    assert refs.topk(x, 3, largest=False, sorted=False).indices.tolist() == [1, 4, 0]
    assert [refs.kthvalue(x, k).indices.item() for k in range(1, 7)] == [1, 4, 0, 2, 3, 5]
    assert refs.median(x, 0).indices.item() == 0
    assert refs.median(torch.tensor([1, nan, 2, nan]), 0).indices.item() == 1


def test_out():
    x = torch.randn(3, 5)
    out = torch.empty(0), torch.empty(0, dtype=torch.int64)
    assert refs.topk(x, 2, out=out).values is out[0]
    assert_same(out, tuple(torch.topk(x, 2)))
    with pytest.raises(RuntimeError, match="out has dtype float64"):
        refs.quantile(x, 0.5, out=torch.empty((), dtype=torch.float64))


def test_the_table_has_every_overload_but_no_sort():
    table, aten = compiler.decompositions(), torch.ops.aten
    for name in ("median", "nanmedian", "kthvalue", "mode", "topk", "quantile", "nanquantile"):
        packet = getattr(aten, name)
        overloads = [getattr(packet, o) for o in packet.overloads() if "name" not in o]
        assert set(overloads) <= set(table)
    assert not any(op.overloadpacket is aten.sort for op in table)


def test_sympy_sizes():
    B, T, K = sympy.symbols("B T K", integer=True, nonnegative=True)
    x = meta.TensorMeta((B, T), torch.float32)
    with meta.sizes.collect_constraints() as constraints:
        assert refs.median(x, 1).values.shape == (B,)
        assert refs.mode(x, 1, True).indices.shape == (B, 1)
        assert refs.topk(x, K).values.shape == (B, K)
    assert constraints == [T >= 1, K <= T]
    assert refs.quantile(x, meta.TensorMeta((K,), torch.float32), 0).shape == (K, T)


@pytest.mark.parametrize("name", ["median", "nanmedian of all", "topk", "mode", "quantile"])
def test_no_guard_on_a_dynamic_length(name):
    def function(x):
        result = values_of(CALLS[name](refs, x, 1))
        return result, *torch.autograd.grad(result, x, result)

    graph = make_fx(function, tracing_mode="symbolic")(torch.randn(3, 5, requires_grad=True))
    assert not graph.shape_env.get_nontrivial_guards()
    x = torch.randn(4, 12, requires_grad=True)
    torch.testing.assert_close(graph(x), function(x))
