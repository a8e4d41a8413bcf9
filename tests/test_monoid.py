"""Users' Monoids, called directly: values, derivatives, errors and the check of the laws."""

import math
import operator

import pytest
import torch
from expecttest import assert_expected_inline
from torch.testing import assert_close

from primrefs import prims, refs
from primrefs.prims import Monoid, scalar

ADD = Monoid(operator.add, 0)
DECAY = Monoid(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
SOFT_MAX = Monoid(torch.logaddexp, -math.inf)
X = torch.ones(3)


def test_reduce_and_scan_agree_with_eager(path):
    x = torch.randn(5, 37, 3)
    assert_close(prims.reduce(SOFT_MAX, x, (0, 1)), x.logsumexp((0, 1)))
    assert_close(prims.reduce(SOFT_MAX, x, (0, 1, 2)), x.logsumexp((0, 1, 2)))
    assert_close(prims.scan(SOFT_MAX, x, 1), x.logcumsumexp(1))


def test_derivatives_come_from_combine():
    a, b = (torch.randn(2, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def function(a, b):
        return *prims.scan(DECAY, (a, b), 1, reverse=True), prims.reduce(SOFT_MAX, a * b, (1,))

    assert torch.autograd.gradcheck(function, (a, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (a, b))


def test_a_given_derivative_replaces_that_of_combine():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    exact = SOFT_MAX.replace(
        finish=lambda state: (state, 2 * state),
        derivative=lambda x, state, g: (g[0] + 2 * g[1]) * (x - state).exp(),
    )
    assert torch.autograd.gradcheck(
        lambda x: prims.reduce(exact, x, (1,)), x, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: prims.reduce(exact, x, (1,)), x)

    def total(x):
        return prims.reduce(SOFT_MAX.replace(derivative=lambda x, state, g: 7 * g), x, (0, 1))

    assert_close(torch.func.grad(total)(x), torch.full_like(x, 7))
    assert torch.func.jvp(total, (x,), (torch.ones_like(x),))[1] == 70


def test_a_plain_function_is_traced_afresh_by_map():
    scale = 2

    def scaled(x):
        return x * scale

    before, scale = prims.map(scaled, X), 3
    assert (before[0], prims.map(scaled, X)[0]) == (2, 3)


def reducing(combine=operator.add, identity=0, **parts):
    return lambda: prims.reduce(Monoid(combine, identity, **parts), X, (0,))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (reducing(lambda p, q: p if p > q else q), TypeError, r"reduce\(\).*Write torch.where"),
        (reducing(max), TypeError, "torch.maximum and torch.minimum for max and min"),
        (reducing(lift=math.exp), TypeError, r"Write torch.exp\(x\)"),
        (reducing(lift=torch.lgamma), TypeError, "torch.lgamma is not in the.*log1p"),
        (reducing(lift=lambda x: x.sum()), AttributeError, ".sum is not in the scalar language"),
        (reducing(lift=lambda x: x * X), TypeError, "pass a tensor as one more operand"),
        (reducing(lift=lambda x: x.to("cpu")), TypeError, "takes a torch.dtype"),
        (reducing(lift=lambda x, y: x), TypeError, r"lift takes \(x, y\).*of the 1 operand"),
        (reducing(lambda p: p), TypeError, "make it take two states"),
        (reducing(lambda p, q: None), TypeError, "combine returned None"),
        (reducing(lambda p, q: (p, q)), ValueError, r"2 part\(s\) came from combine"),
        (reducing(lambda p, q: p[0] + q[0]), TypeError, "make the identity a tuple"),
        (reducing(derivative=lambda x, s, g: (g, g)), ValueError, "one for each operand"),
        (reducing(None, merge=lambda s: s), ValueError, "pass it through a fold"),
        (reducing(identity=torch.tensor(0.0)), TypeError, "identity is a Python number"),
        (reducing(identity=None), TypeError, "takes an identity"),
        (reducing(0.0), TypeError, "combine is a function"),
        (lambda: prims.reduce(torch.add, X, (0,)), TypeError, r"as prims.Monoid\(combine"),
        (lambda: prims.reduce(ADD, X, 0), TypeError, "pass a tuple of dims"),
        (lambda: prims.scan(ADD, X, -1), IndexError, "count dims from the front"),
        (lambda: prims.scan(DECAY, X, 0), ValueError, "came from the operands"),
        (lambda: prims.map(X, X), TypeError, "expected a function"),
        (lambda: prims.map(scalar.fold.sum, X), ValueError, "no fold or position"),
        (lambda: prims.check_laws(ADD, 3), TypeError, r"check_laws\(\): got 3"),
    ],
)
def test_misuse_says_what_to_write(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize(
    ("monoid", "operands"),
    [
        (ADD, [torch.int8]),
        (ADD, [torch.bfloat16]),
        (SOFT_MAX, [torch.float32]),
        (Monoid(operator.mul, 1), [torch.complex64]),
        (Monoid(operator.xor, False), [torch.bool]),
        (Monoid(torch.maximum, 0.0), [torch.tensor([0.5, 4.0])]),
        (
            refs.moments.dispersion(torch.float32, 1.0, True, True, torch.device("cpu")),
            [torch.float32],
        ),
        (refs.extremes.locating(refs.extremes.LARGEST), [torch.tensor([1, math.nan, -math.inf])]),
        (refs.numpy.extremes._locating(refs.extremes.SMALLEST, True), [torch.complex128]),
    ],
)
def test_lawful_monoids_pass(monoid, operands):
    laws = prims.check_laws(monoid, *operands)
    assert laws.ok, laws


def test_a_counterexample_is_printed():
    assert_expected_inline(
        str(prims.check_laws(Monoid(lambda p, q: (p + q) / 2, 0))),
        """\
identity fails for the elements a = -0.25:
  combine(identity, a) gives -0.125
  a gives -0.25
associativity fails for the elements a = 0.0, b = 0.0, c = -0.25:
  combine(combine(a, b), c) gives -0.125
  combine(a, combine(b, c)) gives -0.0625
commutativity holds""",
    )
    assert_expected_inline(
        str(prims.check_laws(DECAY, torch.float32, torch.float32)),
        """\
identity holds
associativity holds
commutativity fails for the elements a = (0.0, 0.0), b = (0.0, -0.25):
  combine(a, b) gives (0.0, -0.25)
  combine(b, a) gives (0.0, 0.0)
so it is fit for scan, but not for reduce""",
    )


def test_a_fault_that_only_ties_show_is_found():
    def either_tie(p, q):
        return torch.maximum(p[0], q[0]), torch.where(p[0] >= q[0], p[1], q[1])

    argmax = Monoid(either_tie, (-math.inf, 0), lambda x: (x, scalar.position()))
    laws = prims.check_laws(argmax)
    assert not laws
    assert laws.commutativity
    assert not (laws.identity or laws.associativity)


def test_a_fault_hidden_in_the_state_is_found():
    def averaged(p, q):
        return p[0] + q[0], (p[0] * p[1] + q[0] * q[1]) / (p[0] + q[0]).clamp(min=1)

    mean = Monoid(averaged, (0.0, 0.0), lambda x: (1.0, x), lambda state: state[1])
    assert prims.check_laws(mean)
    uncounted = mean.replace(combine=lambda p, q: ((p[0] + q[0]).clamp(max=2), averaged(p, q)[1]))
    assert prims.check_laws(uncounted).associativity


def test_the_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    prims.check_laws(ADD)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_shortcut_that_claims_too_much_breaks_a_law():
    def peak(holds):
        def shortcut(x):
            return holds(x), scalar.fold.max(x)

        return prims.Monoid(
            identity=0.0, merge=lambda x: scalar.fold.max(abs(x)), shortcut=shortcut
        )

    assert prims.check_laws(peak(lambda x: scalar.fold.min(x) >= 0)).shortcut is None
    laws = prims.check_laws(peak(lambda x: scalar.fold.max(x) >= 0))
    assert not laws.ok and "shortcut(a, b) gives" in laws.shortcut
