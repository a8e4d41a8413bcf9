"""The truth itself, against exact rationals and mpmath."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from primrefs import compiler, oracle, prims
from primrefs.oracle import arithmetic, truth
from primrefs.tools import ops

ARITHMETICS = [arithmetic.beyond_float64(), arithmetic.DoubleWords()]


def truth_of(function, x):
    graph = compiler.trace(function, x)
    return truth.truth_of(graph, [x], truth.model_of(graph))[0]


def exactly(number):
    if np.iscomplexobj(number):
        return mpmath.mpf(number.real) + mpmath.mpf(number.imag)
    numerator, denominator = number.as_integer_ratio()
    return mpmath.mpf(numerator) / denominator


def variance(row):
    mean = sum(row) / len(row)
    return sum((x - mean) ** 2 for x in row) / (len(row) - 1)


@pytest.fixture(params=ARITHMETICS, ids=["native", "double words"])
def wide(request, monkeypatch):
    monkeypatch.setattr(truth, "beyond_float64", lambda: request.param)
    with mpmath.workprec(200):
        yield


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda x: x.sum(), sum),
        (lambda x: x.cumsum(0)[-2], lambda row: sum(row[:-1])),
        (lambda x: x.prod(), math.prod),
        (lambda x: x.var(), variance),
        (lambda x: x.std(), lambda row: mpmath.sqrt(variance(row))),
        (lambda x: x.norm(4), lambda row: mpmath.root(sum(x**4 for x in row), 4)),
        (lambda x: x.logsumexp(0), lambda row: mpmath.log(sum(map(mpmath.exp, row)))),
        (lambda x: x.logcumsumexp(0)[-1], lambda row: mpmath.log(sum(map(mpmath.exp, row)))),
    ],
)
def test_float64_is_judged_in_more_than_float64(wide, function, exact):
    x = 1 + torch.rand(37, dtype=torch.float64)
    got = exactly(truth_of(function, x).value[()])
    assert abs(got / exact([mpmath.mpf(v) for v in x.tolist()]) - 1) < 2**-59


@pytest.mark.parametrize("function", [lambda x: x.log_softmax(-1), lambda x: x.median(-1)])
def test_float64_kernels_are_judged_alike_in_either_arithmetic(wide, function):
    x, sizes = torch.rand(3, 20, dtype=torch.float64), {20: range(70)}
    oracle.assert_conforms(function, function, x, sizes=sizes)
    assert not oracle.check(lambda x: function(x.float().double()), function, x, sizes=sizes).ok


def test_a_users_monoid_is_evaluated_in_order():
    decay = prims.Monoid(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
    x = torch.rand(2, 11)
    got = truth_of(lambda x: prims.scan(decay, (x[0], x[1]), 0, reverse=True)[1], x)
    total, expected = Fraction(0), []
    for factor, term in reversed(x.T.tolist()):
        total = total * Fraction(factor) + Fraction(term)
        expected.insert(0, float(total))
    np.testing.assert_allclose(got.value, expected, rtol=1e-14)


def test_no_aten_op_computes_the_truth():
    called = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.add(op.__name__.partition(".")[0])
            return op(*args, **(kwargs or {}))

    x = torch.randn(3, 50)
    with Watching():
        truth_of(lambda x: x.softmax(1).cumsum(1).var(1) + x.median(1).values, x)
    assert called <= {"detach", "_to_copy", "promote_types"}


def test_the_allowance_follows_the_data():
    def allowance(x):
        return truth_of(torch.sum, x).error.item()

    length = 2**14
    assert allowance(torch.randint(-9, 9, (length,)).float()) == 0
    noise, constant = torch.randn(length), torch.full((length,), 0.8)
    assert 0 < allowance(noise) < allowance(constant) / 10
    assert allowance(noise * 1024) == pytest.approx(allowance(noise) * 1024)
    assert allowance(noise.double()) < allowance(noise) * 1e-8


@pytest.mark.parametrize("name", [name for name in ops.reductions() if "bitwise" not in name])
def test_no_refs_formula_makes_the_allowance_loose(name):
    """The input is inexact, so that a formula's guards and ties are in doubt."""
    op = ops.Op(name)
    tensors = [1 + torch.rand(3, 13) for _ in range(op.arity)]
    graph = compiler.trace(lambda x, *others: op.reference(x * 1.1, *others), *tensors)
    for result in truth.truth_of(graph, tensors, truth.model_of(graph)):
        assert result.places or np.all(result.error <= 2e-4 * result.size.max())


@pytest.mark.parametrize("name", [name for name in ops.reductions() if ops.Op(name).in_torch])
@pytest.mark.parametrize("pattern", ["not finite", "zeros"])
def test_special_rows_are_not_left_open(name, pattern):
    op = ops.Op(name)
    tensors = [oracle.sample(pattern, (14, 7), torch.float32), torch.ones(14, 7)][: op.arity]
    graph = compiler.trace(op.reference, *tensors)
    for result in truth.truth_of(graph, tensors, truth.model_of(graph)):
        assert result.places or np.isfinite(result.error).all()
