import functools
import math
import subprocess
import sys
from pathlib import Path

import mutants
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from primrefs import oracle

X = torch.linspace(-1, 1, 400).reshape(4, 100)
SHORT = {100: range(300)}
KINKED = {4: range(30), 100: range(1, 60)}


def kinds(report):
    return [finding.kind for finding in report.findings]


def row_sum(x):
    return x.sum(-1)


def scored(kernels):
    """Every fourth kernel by default, and the rest in the slow run."""
    return [
        pytest.param(kernel, id=str(kernel), marks=[pytest.mark.slow] * bool(place % 4))
        for place, kernel in enumerate(kernels)
    ]


@pytest.mark.parametrize("kernel", scored(mutants.SOUND))
def test_a_sound_kernel_passes(kernel):
    report = kernel.check()
    assert report.ok, report


@pytest.mark.parametrize("kernel", scored(mutants.BROKEN))
def test_a_broken_kernel_is_caught_and_its_reproduction_runs(kernel):
    report = kernel.check()
    assert not report.ok
    finding = report.findings[0]
    *setup, shown = finding.reproduction.splitlines()
    names = {"torch": torch, "oracle": oracle, "candidate": kernel, "examples": [kernel.example()]}
    exec("\n".join(setup), names)
    torch.testing.assert_close(names["x"], finding.inputs[0], rtol=0, atol=0, equal_nan=True)
    if finding.index is not None:
        assert eval(shown, names).item() == pytest.approx(finding.got, nan_ok=True)


def test_a_finding_is_shrunk_and_printed():
    report = oracle.check(lambda x: x[:, :2].sum(-1), row_sum, X.int())
    assert_expected_inline(
        str(report),
        """\
The kernel does not conform: 1 finding(s) in 106 cases.

value: the right value is 1, but the kernel gave 0; the allowance is 0
    x = torch.tensor([[0, 0, 1]], dtype=torch.int32)
    candidate(x)[0]""",
    )


def test_each_kind_of_finding():
    def raising(x):
        raise ValueError("no")

    def mutating(x):
        return x.mul_(2).sum(-1) / 2

    expected = {
        raising: "exception",
        mutating: "mutation",
        mutants.jittered: "nondeterminism",
        (lambda x: x.sum(-1).double()): "dtype",
        (lambda x: None): "dtype",
        (lambda x: x.sum()): "shape",
        (lambda x: (row_sum(x), x)): "shape",
        (lambda x: x.nansum(-1)): "not finite",
    }
    example = X.clone()
    for candidate, kind in expected.items():
        assert kinds(oracle.check(candidate, row_sum, example, sizes=SHORT))[0] == kind
    assert torch.equal(example, X)
    accepting = oracle.check(lambda x: mutants.peak(x)[:, 0], lambda x: x.amax(-1), X, sizes=SHORT)
    assert kinds(accepting) == ["missing error"]


def test_overflow_at_extreme_magnitudes_is_mild():
    def check(**options):
        naive = lambda x: (x * x).sum(-1).sqrt()  # noqa: E731
        return oracle.check(naive, lambda x: x.norm(dim=-1), X, sizes=SHORT, **options)

    assert check().ok and kinds(check()) == ["range"]
    assert not check(strict=True).ok


def test_a_mild_finding_does_not_repeat_a_grave_one():
    assert kinds(oracle.check(lambda x: -row_sum(x.abs()), row_sum, X, values=(0, 1e30))) == [
        "value"
    ]


def youngs_cramer(x):
    """The update divides a squared difference, so a last infinity gives inf and not NaN."""
    counts = torch.arange(2, max(x.shape[1], 1) + 1)
    steps = (counts * x[:, 1:] - x.cumsum(1)[:, 1:]).square() / (counts * (counts - 1))
    return steps.sum(1) / len(counts)


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (youngs_cramer, lambda x: x.var(1)),
        (lambda x: mutants.online_softmax(x.T).T, lambda x: x.softmax(0)),
    ],
)
def test_the_limit_at_an_infinity_is_mild(candidate, reference):
    report = oracle.check(candidate, reference, X, sizes=SHORT | {4: range(300)})
    assert report.ok and "limit" in kinds(report)


def test_opposite_infinities_have_no_limit():
    def cancelling(x):
        return row_sum(x).where(~(x.isposinf().any(-1) & x.isneginf().any(-1)), math.inf)

    assert kinds(oracle.check(cancelling, row_sum, X, sizes=SHORT)) == ["not finite"]


def test_assert_conforms():
    oracle.assert_conforms(row_sum, row_sum, X, sizes=SHORT)
    with pytest.raises(AssertionError, match="the right value is"):
        oracle.assert_conforms(lambda x: x.mean(-1), row_sum, X, sizes=SHORT)


def seen(reference, *examples, **options):
    calls = []

    def recording(*tensors):
        calls.append(tensors)
        return reference(*tensors)

    oracle.assert_conforms(recording, reference, *examples, **options)
    return calls


def test_equal_sizes_stay_tied():
    calls = seen(lambda x, w: (x * w).sum(-1), X, X[0])
    assert all(x.shape[1] == len(w) for x, w in calls)
    lengths = {len(w) for _, w in calls}
    assert {0, 1, 1023, 1024, 1025} <= lengths and max(lengths) > 2**18


def test_pins_and_bounds_hold():
    pins = {4: 2, 100: range(16, 257, 16)}
    for (x,) in seen(row_sum, X.half(), sizes=pins, values=(0.1, 0.3), strided=False):
        assert x.shape[0] == 2 and x.shape[1] in pins[100] and x.is_contiguous()
        assert x.double().min() >= 0.1 and x.double().max() <= 0.3


def test_a_size_that_the_reference_fixes_is_pinned():
    calls = seen(torch.nn.LayerNorm(100), X)
    assert {x.shape[1] for (x,) in calls} == {100} and len({len(x) for (x,) in calls}) > 5


def test_class_indices_stay_in_range():
    calls = seen(F.cross_entropy, X, torch.arange(4), sizes={100: range(1, 300)})
    assert max(len(target) for _, target in calls) > 4000
    assert any(x.shape[1] > 200 and x.shape[1] - 1 in target for x, target in calls)


def test_indices_that_the_reference_clamps_leave_the_range():
    def clamping(x, places):
        return x.gather(1, places.clamp(0, x.shape[1] - 1)[:, None])

    def trusting(x, places):
        return x.gather(1, places[:, None] % x.shape[1])

    places = torch.arange(4)
    assert not oracle.check(trusting, clamping, X, places, sizes={100: range(1, 300)}).ok


def test_a_size_that_the_reference_cuts_into_blocks_stays_a_multiple():
    calls = seen(lambda x: x.unflatten(1, (-1, 20)).amax(-1), X, sizes={4: 2})
    assert max(x.shape[1] for (x,) in calls) > 2**16


def test_the_seed_alone_decides_the_inputs():
    state = torch.get_rng_state()
    first, again, other = (seen(row_sum, X, sizes=SHORT, seed=seed)[2][0] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_open_ties_accept_any_answer_but_no_repeat():
    def from_the_end(x):
        values, indices = x.flip(-1).topk(2)
        return values, x.shape[-1] - 1 - indices

    def repeating(x):
        values, indices = x.topk(2)
        return values, indices.where(values != values[:, :1], indices[:, :1])

    assert oracle.check(from_the_end, lambda x: x.topk(2), X, sizes=SHORT).ok
    assert kinds(oracle.check(repeating, lambda x: x.topk(2), X, sizes=SHORT)) == ["index"]


def test_what_an_open_index_picks_is_open():
    def reference(x, y):
        return y.gather(-1, x.topk(2).indices)

    assert oracle.check(reference, reference, X, X, sizes=SHORT).ok
    assert not oracle.check(lambda x, y: reference(-x, y), reference, X, X, sizes=SHORT).ok


def test_a_stable_sort_has_one_answer():
    def unstable(x):
        return x.shape[-1] - 1 - x.flip(-1).argsort(stable=True)

    assert oracle.check(unstable, lambda x: x.argsort(), X, sizes=SHORT).ok
    assert not oracle.check(unstable, lambda x: x.argsort(stable=True), X, sizes=SHORT).ok


@pytest.mark.parametrize(
    "function",
    [lambda x: (x * 0.1).argmax(-1), lambda x: (x > x.mean(-1, keepdim=True)).sum(-1)],
)
def test_integers_that_hang_on_a_rounding_may_go_either_way(function):
    oracle.assert_conforms(function, function, X.bfloat16(), sizes=SHORT)
    assert not oracle.check(lambda x: function(-x), function, X.bfloat16(), sizes=SHORT).ok


def test_a_limit_on_the_chain_finds_drift():
    assert oracle.check(mutants.sequential, row_sum, X).ok
    assert kinds(oracle.check(mutants.sequential, row_sum, X, chain=1024)) == ["value"]
    assert oracle.check(mutants.pairwise, row_sum, X, chain=1024).ok


def test_gradients():
    def reference(x):
        return x.softmax(-1)

    def detached_total(x):
        weights = (x - mutants.peak(x).detach()).exp()
        return weights / weights.sum(-1, keepdim=True).detach()

    assert oracle.check(reference, reference, X, sizes=SHORT, grad=True).ok
    assert oracle.check(detached_total, reference, X, sizes=SHORT).ok
    finding = oracle.check(detached_total, reference, X, sizes=SHORT, grad=True).findings[0]
    *setup, shown = finding.reproduction.splitlines()
    names = {"torch": torch, "oracle": oracle, "candidate": detached_total}
    exec("\n".join(setup), names)
    assert (finding.kind, finding.got) == ("gradient", eval(shown, names).item())


def largest(x):
    return x.amax(-1)


def earliest_running_maxima(x):
    return torch.stack([x[:, : end + 1].max(-1).values for end in range(x.shape[1])], 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (lambda x: F.hardtanh(x).sum(-1), lambda x: x.clamp(-1, 1).sum(-1)),
        (lambda x: x.where(x >= 0, -x).sum(-1), lambda x: x.norm(1, -1)),
        (lambda x: x.max(-1).values, largest),
        (largest, lambda x: x.max(-1).values),
        (lambda x: functools.reduce(torch.maximum, x.unbind(-1)), largest),
        (lambda x: x.flip(-1).topk(3).values, lambda x: x.topk(3).values),
        (earliest_running_maxima, lambda x: x.cummax(-1).values),
    ],
    ids=["a bound", "a zero", "one takes all", "even shares", "halving shares", "ranks", "a scan"],
)
def test_any_subgradient_at_a_kink_is_valid(candidate, reference, dtype):
    oracle.assert_conforms(candidate, reference, X.to(dtype), sizes=KINKED, grad=True)


@pytest.mark.parametrize("slope", [-0.5, 1.25, 2])
def test_a_slope_at_a_bound_lies_between_those_beside_it(slope):
    def reference(x):
        return x.clamp(-1, 1).sum(-1)

    def candidate(x):
        slopes = (x.abs() < 1) + slope * (x.abs() == 1)
        return reference(x.detach()) + ((x - x.detach()) * slopes).sum(-1)

    assert kinds(oracle.check(candidate, reference, X, sizes=KINKED, grad=True)) == ["gradient"]


@pytest.mark.parametrize(
    "shares",
    [
        lambda tied: tied,
        lambda tied: tied * (tied.sum(-1, True) == 1),
        lambda tied: tied * (tied.cumsum(-1) == 1) / tied.sum(-1, True),
        lambda tied: tied * (1.5 * (tied.cumsum(-1) == 1) - 0.5 / tied.sum(-1, True)),
        lambda tied: tied / (tied.sum(-1, True) == 1),
    ],
    ids=["all to each", "nothing", "one share of many", "negative shares", "not finite"],
)
def test_a_wrong_gradient_at_a_kink_is_found(shares):
    def candidate(x):
        top = largest(x.detach())
        return top + ((x - x.detach()) * shares(x == top[:, None])).sum(-1)

    assert not oracle.check(candidate, largest, X, sizes=KINKED, grad=True).ok


def test_a_backward_pass_may_read_a_rounded_sigmoid():
    def gated(x):
        return x.sigmoid().mean(-1)

    oracle.assert_conforms(gated, gated, X, sizes=SHORT, grad=True)


def test_a_compiled_function_stays_compiled_at_every_shape():
    def backend(graph, _):
        return lambda x: [graph(x)[0] + (x.shape[-1] == 257)]

    compiled = torch.compile(lambda x: x.sum(-1), backend=backend, dynamic=False)
    assert not oracle.check(compiled, row_sum, X, sizes={4: 1, 100: range(258)}, strided=False).ok


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        ((row_sum, torch.linalg.det, X), {}, NotImplementedError, "det cannot be decomposed"),
        ((X, row_sum, X), {}, TypeError, "pass the function"),
        ((row_sum, row_sum), {}, TypeError, "no example"),
        ((row_sum, row_sum, X, 1), {}, TypeError, "must be a tensor, but got 1"),
        ((row_sum, row_sum, X.to("meta")), {}, ValueError, "holds data"),
        ((row_sum, row_sum, X), {"sizes": {7: 7}}, ValueError, "names 7"),
        ((row_sum, row_sum, X), {"sizes": {4: []}}, ValueError, "gives 4"),
        ((row_sum, row_sum, X), {"values": (1, 0)}, ValueError, r"\(low, high\)"),
        ((row_sum, row_sum, X), {"values": ("a", "b")}, ValueError, r"\(low, high\)"),
        ((row_sum, row_sum, X.int()), {"values": (0.2, 0.3)}, ValueError, "no integer"),
        ((row_sum, row_sum, X), {"sizes": [4, 100]}, TypeError, "give a dict"),
        ((row_sum, lambda x: x.view(400), X), {"sizes": {4: 3, 100: 7}}, ValueError, "no answer"),
        ((row_sum, lambda x: (), X), {}, ValueError, "returns no tensor"),
        ((row_sum, row_sum, X), {"chain": None}, ValueError, "chain"),
        ((row_sum, row_sum, X), {"chain": math.nan}, ValueError, "chain"),
        ((row_sum, row_sum, X.int()), {"grad": True}, ValueError, "grad=True"),
    ],
)
def test_bad_calls(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        oracle.check(*arguments, **options)


def test_the_triton_example():
    pytest.importorskip("triton")
    script = Path(__file__).parent.parent / "examples" / "check_triton_kernel.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "-torch.inf" in run.stdout and "Fixed: The kernel conforms" in run.stdout
