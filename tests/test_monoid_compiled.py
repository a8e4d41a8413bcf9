"""Prims, users' Monoids and refs.numpy called inside `torch.compile(fullgraph=True)`."""

import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

from primrefs import prims, refs
from primrefs.prims import Monoid, scalar

POWER = 2
DECAY = Monoid(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
POWER_SUM = Monoid(operator.add, 0.0, lambda x: x**POWER)


class Top(NamedTuple):
    value: float
    count: int


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def model(a, b):
    peak = Monoid(lift=lambda x: abs(x), combine=torch.maximum, identity=0.0)
    _, returns = prims.scan(DECAY, (a, b), dim=1, reverse=True)
    squashed = prims.map(lambda x, y: torch.where(x > y, x.tanh(), F.softplus(y)), returns, a)
    return prims.reduce(peak, squashed, dims=(1,)), refs.numpy.nanvar(b, axis=0, where=a > 0.1)


@pytest.mark.parametrize("backend", ["inductor", "primrefs"])
def test_values_gradients_and_dynamic_shapes_from_one_graph(backend):
    function = compiled(model, backend, dynamic=True)
    for shape, stance in ((4, 7), "default"), ((5, 12), "fail_on_recompile"):
        inputs = [torch.rand(shape, requires_grad=True) for _ in range(2)]
        with torch.compiler.set_stance(stance):
            actual, expected = function(*inputs), model(*inputs)
        assert_close(actual, expected)
        totals = (first.sum() + second.sum() for first, second in (actual, expected))
        assert_close(*(torch.autograd.grad(total, inputs) for total in totals))


@pytest.mark.parametrize("backend", ["inductor", "primrefs"])
def test_the_cache_is_used_and_tells_monoids_apart(backend):
    def total(x, scale):
        monoid = Monoid(operator.add, 0, lambda x: x * scale)
        return refs.numpy.sum(prims.reduce(monoid, x, (0,)))

    x = torch.ones(2, 3)
    for scale, is_repeat in (2, False), (3, False), (2, True):
        torch.compiler.reset()
        counters.clear()
        assert compiled(total, backend)(x, scale) == 6 * scale
        assert not counters["aot_autograd"]["autograd_cache_bypass"]
        assert not counters["inductor"]["fxgraph_cache_bypass"]
        assert not is_repeat or counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_nothing_that_a_function_reads_goes_stale(dynamic, monkeypatch):
    layer, weights = torch.nn.Identity(), {"shift": 0}

    def function(x, scale):
        shifted = prims.map(lambda v: v * layer.gain + weights["shift"], x)
        inline = Monoid(operator.add, 0, lambda v: v * scale, lambda s: s / x.shape[0])
        return prims.reduce(POWER_SUM, shifted, (0,)), prims.reduce(inline, x, (0,))

    function = compiled(function, dynamic=dynamic)
    settings = {"power": 2, "gain": 1.5, "shift": 0, "scale": 0.5, "length": 3}
    for change in {}, {"power": 3}, {"gain": 2.5}, {"shift": 4}, {"scale": 0.25}, {"length": 5}:
        settings |= change
        power, layer.gain, weights["shift"], scale, length = settings.values()
        monkeypatch.setitem(globals(), "POWER", power)
        x = torch.rand(length)
        expected = ((x * layer.gain + weights["shift"]) ** power).sum(), (x * scale).mean()
        assert_close(function(x, scale), expected)


def test_every_part_of_a_monoid_is_traced():
    def merge(state):
        best = scalar.fold.max(state.value)
        return Top(best, scalar.fold.sum(torch.where(state.value == best, state.count, 0)))

    def function(x, mask):
        top = Monoid(
            lift=lambda v: Top(v, 1),
            merge=merge,
            identity=Top(-math.inf, 0),
            derivative=lambda v, state, g: torch.where(v == state.value, 10 * g.value, 0),
        )
        return prims.reduce(top.only(lambda _, keep: keep, extra_operands=1), (x, mask), (0,))

    x = torch.tensor([3.0, 9.0, 3.0, 1.0], dtype=torch.bfloat16, requires_grad=True)
    result = compiled(function)(x, x < 5)
    assert (result.value.dtype, result.value, result.count) == (torch.bfloat16, 3, 2)
    assert torch.autograd.grad(result.value, x)[0].tolist() == [10, 0, 10, 0]


def test_the_other_prims_are_traced():
    def function(x):
        rows, columns = x.shape
        flat = prims.reshape(prims.transpose(x, (1, 0)), (rows * columns,))
        index = prims.iota(x, columns, 1)
        picked = prims.scatter_add(prims.gather(flat, index, 0), index, 0, columns + 1)
        joined = prims.concatenate([picked, prims.slice(flat, 0, 1, rows)], 0)
        wide = prims.convert_element_type(prims.sort(joined, 0)[0], torch.float64)
        return prims.broadcast_in_dim(wide, (2, wide.shape[0]), (1,))

    x = torch.randn(3, 4, requires_grad=True)
    actual, expected = compiled(function, dynamic=True)(x), function(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_numpy_arguments_of_every_kind(dynamic):
    def function(x, initial, ddof):
        front, out = refs.numpy, torch.empty(x.shape[0], dtype=torch.float64)
        front.sum(x, 1, out=out, initial=initial)
        return (
            out,
            front.nanstd(x, (0, 1), ddof=ddof, dtype=np.float64, keepdims=True),
            front.max(x, 1, where=[True, False, True], initial=initial),
            front.average(x, 1, np.array([1.0, 2.0, 3.0]), returned=True),
            front.nanargmax(x),
            front.cumulative_sum(x, axis=0, dtype=float, include_initial=True),
            front.divmod(x, initial),
            front.power(x, ddof),
        )

    traced = compiled(function, dynamic=dynamic)
    for rows, *numbers in (2, 0.5, 1), (4, 1.5, 2):
        x = torch.randn(rows, 3)
        assert_close(traced(x, *numbers), function(x, *numbers))


def test_misuse_keeps_its_message():
    def function(x):
        return prims.reduce(Monoid(lambda p, q: p if p > q else q, 0), x, (0,))

    with pytest.raises(Exception, match="cannot branch on data"):
        compiled(function)(torch.ones(3))
    with pytest.raises(TypeError, match="cannot branch on data"):
        torch.compile(function, backend="eager")(torch.ones(3))


def test_a_graph_break_inside_a_monoid_is_only_slower():
    def lift(x):
        doubled = 2 * x
        torch._dynamo.graph_break()
        return torch.exp(doubled)

    def function(x):
        return prims.reduce(Monoid(operator.add, 0, lift), x, (0,))

    x = torch.randn(4)
    assert_close(torch.compile(function, backend="eager")(x), (2 * x).exp().sum())


def test_a_graph_break_at_a_ref_is_only_slower():
    def function(x):
        return refs.sum(x, 0, out=torch.empty(0))  # Dynamo cannot follow the resize

    x = torch.randn(3, 4)
    assert_close(torch.compile(function, backend="eager")(x), x.sum(0))
