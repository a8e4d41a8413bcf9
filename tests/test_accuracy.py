"""Each kind of fault, swept across ops, dtypes, layouts and paths, against exact answers."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import exact
import pytest
import torch
from exact import mp
from outcomes import as_tuple

from primrefs import refs

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEXES = [torch.complex64, torch.complex128]
ULPS = 16


def largest(values):
    return max(map(abs, values))


class Statistic(NamedTuple):
    call: Callable  # of a matrix and a dim
    formula: Callable
    scale: Callable = lambda row: 0  # what rounding errors are relative to, beside the result
    takes_complex: bool = True
    least_slope: Callable = lambda row: 0  # the same for derivatives, beside the largest of them
    ulps: float = ULPS


def norm(order, ulps=ULPS):
    return Statistic(
        lambda x, dim: refs.linalg.vector_norm(x, order, dim),
        lambda x: exact.norm(x, order),
        ulps=ulps,
    )


def normalizing(call, formula, eps, centred):
    def gain(row):
        return 1 / mp.sqrt((exact.var(row, 0) if centred else exact.norm(row, 2) ** 2) + eps)

    return Statistic(
        lambda x, dim: call(x.movedim(dim, 1), eps).movedim(1, dim),
        lambda x: formula(x, eps),
        lambda x: largest(formula(x, eps)),
        False,
        gain,
    )


def layer_norm(x, eps):
    return refs.layer_norm(x, x.shape[1:], eps=eps)


def rms_norm(x, eps):
    return refs.rms_norm(x, x.shape[1:], eps=eps)


def group_norm(x, eps):
    return refs.group_norm(x, 1, eps=eps)


def one(row):
    return 1


STATISTICS = {
    "mean": Statistic(refs.mean, exact.mean, largest),
    "nanmean": Statistic(refs.nanmean, exact.mean, largest, False),
    "var": Statistic(refs.var, exact.var),
    "std": Statistic(refs.std, lambda x: mp.sqrt(exact.var(x))),
    "var_mean": Statistic(lambda x, dim: refs.var_mean(x, dim)[1], exact.mean, largest),
    "std_mean": Statistic(lambda x, dim: refs.std_mean(x, dim)[0], lambda x: mp.sqrt(exact.var(x))),
    **{f"norm{order}": norm(order) for order in (1, 2, 3, -1, -2, 0.5, -0.5, 40)},
    "norm0.3": norm(0.3, ulps=1024),  # 0.3 - 1 is rounded, and multiplies a log of up to 1,000
    "dist": Statistic(
        lambda x, dim: torch.stack(
            [refs.dist(row, row.new_zeros(())) for row in x.unbind(1 - dim)]
        ),
        lambda x: exact.norm(x, 2),
    ),
    "logsumexp": Statistic(refs.logsumexp, exact.logsumexp, one, False),
    "logcumsumexp": Statistic(refs.logcumsumexp, exact.running(exact.logsumexp), one, False),
    "softmax": Statistic(refs.softmax, exact.softmax, one, False, one),
    "log_softmax": Statistic(refs.log_softmax, exact.log_softmax, one, False, one),
    "layer_norm": normalizing(layer_norm, exact.layer_norm, 1e-5, True),
    "layer_norm_no_eps": normalizing(layer_norm, exact.layer_norm, 0, True),
    "group_norm": normalizing(group_norm, exact.layer_norm, 1e-5, True),
    "rms_norm": normalizing(rms_norm, exact.rms_norm, 1e-5, False),
    "rms_norm_no_eps": normalizing(rms_norm, exact.rms_norm, 0, False),
}


@functools.cache
def hard_rows(dtype):
    """Rows of three, by the kind of fault that they provoke."""
    info = torch.finfo(dtype)
    big, small, eps = info.max, info.tiny, info.eps

    def scaled(unit):
        return [0.25 * unit, -0.75 * unit, 0.5 * unit]

    rows = {
        "plain": scaled(3),
        "overflow of squares": scaled(big**0.65),
        "overflow of sums": [0.5 * big, 0.75 * big, 0.625 * big],
        "overflow of differences": [0.75 * big, -0.75 * big, -0.5 * big],
        "underflow of squares": scaled(small**0.65),
        "underflow": scaled(8 * small),
        "subnormal": scaled(64 * small * eps),
        "offset": [1 / eps, 1 / eps + 1, 1 / eps + 3],
        "huge offset": [-(big**0.7) * (1 + k * eps) for k in (0, 2, 6)],
        "tiny offset": [small**0.7 * (1 + k * eps) for k in (0, 2, 6)],
        "wide range": [big**0.7, 1, -(small**0.7)],
    }
    made = {kind: torch.tensor(row, dtype=torch.float64) for kind, row in rows.items()}
    if dtype.is_complex:
        made = {kind: torch.complex(row, row.roll(1)) for kind, row in made.items()}
    return {kind: row.to(dtype) for kind, row in made.items()}


@functools.cache
def answers(name, dtype, kind):
    statistic, row = STATISTICS[name], exact.numbers(hard_rows(dtype)[kind])
    return (
        exact.values(statistic.formula, row),
        statistic.scale(row),
        exact.jacobian(statistic.formula, row),
        statistic.least_slope(row),
    )


def faults_of(name, dtype, dim):
    statistic, rows, info = STATISTICS[name], hard_rows(dtype), torch.finfo(dtype)
    if dtype.is_complex and name.startswith("norm") and name != "norm2":
        # These start from each abs(z), which must be a normal number: see docs/semantics.md.
        rows = {k: z for k, z in rows.items() if info.tiny <= z.abs().max() <= info.max}
    x = torch.stack(list(rows.values()), 1 - dim).requires_grad_()
    result = statistic.call(x, dim)
    results = result.movedim(dim, 1) if result.ndim == 2 else result[:, None]

    def check(what, got, right, scales):
        for ours, truth, scale in zip(exact.numbers(got), right, scales, strict=True):
            if not exact.is_rounding_of(ours, truth, scale, dtype, statistic.ulps):
                return [f"{what}: {got.tolist()} is not {[mp.nstr(v, 8) for v in right]}"]
        return []

    for got, kind in zip(results, rows, strict=True):
        right, scale, _, _ = answers(name, dtype, kind)
        yield from check(kind, got, right, [abs(v) + scale for v in right])
    for size in (1, 0.25 * info.max, 64 * info.tiny):
        weights = torch.tensor([1, -0.5, 0.25][: results.shape[1]], dtype=torch.float64)
        cotangent = (size * weights).to(results.dtype)
        (gradient,) = torch.autograd.grad(results, x, cotangent.expand_as(results), True)
        for got, kind in zip(gradient.movedim(dim, 1), rows, strict=True):
            _, _, jacobian, least_slope = answers(name, dtype, kind)
            right = [mp.fdot(slopes, exact.numbers(cotangent)) for slopes in jacobian]
            scale = size * max(least_slope, *map(largest, jacobian))
            if max(scale, scale / size) < info.max:  # else some derivative is past the range
                yield from check(f"{kind}, cotangent {size:.0e}", got, right, [scale] * len(right))


def each_statistic(dtypes):
    cases = [
        pytest.param(name, dtype, id=f"{name}-{dtype}")
        for name, statistic in STATISTICS.items()
        for dtype in dtypes
        if statistic.takes_complex or not dtype.is_complex
    ]
    return pytest.mark.parametrize(("name", "dtype"), cases)


@each_statistic(FLOATS + COMPLEXES)
def test_values_and_gradients_at_the_ends_of_the_range(name, dtype, portable):
    assert not [fault for dim in (0, 1) for fault in faults_of(name, dtype, dim)]


@pytest.mark.slow
@each_statistic(FLOATS + COMPLEXES)
def test_the_same_by_kernels(name, dtype, kernels):
    assert not [fault for dim in (0, 1) for fault in faults_of(name, dtype, dim)]


@pytest.mark.parametrize(("name", "dtype"), [("std", torch.float32), ("norm2", torch.float64)])
def test_some_of_the_same_by_kernels(name, dtype, kernels):
    assert not list(faults_of(name, dtype, 1))


LONG = {  # of n elements, which alternate between a and b
    "sum": (refs.sum, lambda a, b, n: (a + b) * n / 2),
    "nanmean": (refs.nanmean, lambda a, b, n: (a + b) / 2),
    "var": (refs.var, lambda a, b, n: (a - b) ** 2 / 4 * n / (n - 1)),
    "cumsum": (lambda x, dim: refs.cumsum(x, dim).select(dim, -1), lambda a, b, n: (a + b) * n / 2),
    "logsumexp": (refs.logsumexp, lambda a, b, n: exact.logsumexp([a, b]) + mp.log(n / 2)),
    "logcumsumexp": (
        lambda x, dim: refs.logcumsumexp(x, dim).select(dim, -1),
        lambda a, b, n: exact.logsumexp([a, b]) + mp.log(n / 2),
    ),
    "softmax": (
        lambda x, dim: refs.softmax(x, dim).select(dim, 0),
        lambda a, b, n: exact.softmax([a, b])[0] * 2 / n,
    ),
    "norm2": (norm(2).call, lambda a, b, n: exact.norm([a, b], 2) * mp.sqrt(n / 2)),
    "norm3": (norm(3).call, lambda a, b, n: exact.norm([a, b], 3) * mp.cbrt(n / 2)),
}


def check_long_rows(name, dtype, length):
    call, formula = LONG[name]
    for pair in ([0.3, 0.3], [100.1, 100.7]):
        pair = torch.tensor(pair, dtype=dtype)
        right = formula(*exact.numbers(pair), mp.mpf(length))
        row = pair.repeat(length // 2)
        for x, dim in ((row[None], 1), (torch.stack([row, row], 1), 0)):
            for got in exact.numbers(call(x, dim)):
                assert exact.is_rounding_of(got, right, abs(right), dtype, 2 * ULPS), (got, right)


@pytest.mark.parametrize("name", LONG)
def test_errors_do_not_grow_with_length(name, path):
    check_long_rows(name, torch.float32, 200_002)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", LONG)
def test_errors_do_not_grow_with_great_length(name, dtype, path):
    check_long_rows(name, dtype, 3_000_002)


SPECIAL = [-math.inf, -2.0, -0.0, 0.0, 2.0, 3.0, math.inf, math.nan]
ALONG_A_DIM = """sum nansum prod mean nanmean amax max min argmax argmin var std logsumexp
    logcumsumexp softmax log_softmax cumsum cumprod cummax cummin all count_nonzero"""
CALLS = {
    **{n: lambda ops, x, n=n: getattr(ops, n)(x, dim=1) for n in ALONG_A_DIM.split()},
    # Eager's aminmax has no derivative on torch 2.11.
    "aminmax": lambda ops, x: ops.aminmax(x, dim=1) if ops is refs else (x.amin(1), x.amax(1)),
    **{
        f"norm{p}": lambda ops, x, p=p: ops.linalg.vector_norm(x, p, 1)
        for p in (1, 2, 3, 0.5, -1, -0.5, math.inf, -math.inf)
    },
}


def check_special_values(name, dtype):
    x = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 3).requires_grad_()
    reference = x.detach().double().requires_grad_()
    results = as_tuple(CALLS[name](refs, x)), as_tuple(CALLS[name](torch, reference))
    for got, eager in zip(*results, strict=True):
        torch.testing.assert_close(got, eager.to(got.dtype), equal_nan=True)
        assert torch.equal(got[eager == 0].signbit(), eager[eager == 0].signbit())
        if not (got.requires_grad and eager.requires_grad):
            continue
        weights = torch.tensor([1, 0.5, 2]) if got.ndim == 2 else torch.ones(())
        ours, theirs, unused = (
            torch.autograd.grad(y, source, w.to(y.dtype).expand_as(y), retain_graph=True)[0]
            for y, source, w in (
                (got, x, weights),
                (eager, reference, weights),
                (got, x, 0 * weights),
            )
        )
        defined = ~theirs.isnan() & ~eager.isnan().reshape(len(x), -1).any(1, keepdim=True)
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            ours[defined], theirs[defined].to(dtype), rtol=tolerance, atol=tolerance
        )
        assert not unused.any(), "a result that was not used sent back a gradient"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_ties_zeros_infinities_and_nan_follow_eager(name, dtype, portable):
    check_special_values(name, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_special_values_by_kernels(name, dtype, kernels):
    check_special_values(name, dtype)


@pytest.mark.parametrize("gap", [20, 80])
def test_a_dominant_term_does_not_swallow_the_others(gap, path):
    x, right = torch.tensor([-gap, 0.0, -gap]), pytest.approx(2 * math.exp(-gap), rel=1e-6, abs=0)
    assert refs.logsumexp(x, 0).item() == right
    assert refs.logcumsumexp(x, 0)[2].item() == right
    assert -refs.log_softmax(x, 0)[1].item() == right


def test_a_huge_slope_meets_a_small_cotangent():
    x = torch.tensor([2e38, -2e38], requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(refs.var(x) / 8, x)[0], x / 4)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "var", "norm2"])
def test_nan_reaches_the_gradient(name):
    """Loss scaling finds an overflow by looking at the gradients."""
    x = torch.tensor([[1.0, math.nan]], requires_grad=True)
    CALLS[name](refs, x).sum().backward()
    assert x.grad.isnan().any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_product_gradients_need_no_division(dtype, portable):
    info = torch.finfo(dtype)
    small, big = 2.0 ** int(0.7 * math.log2(info.tiny)), 2.0 ** int(0.7 * math.log2(info.max))
    for row in ([small, small, 4], [big, big, 0.25], [0, 3, 5], [0, 3, 0], [2, small, 0]):
        x = torch.tensor(row, dtype=dtype, requires_grad=True)
        others = [row[1] * row[2], row[0] * row[2], row[0] * row[1]]
        right = torch.tensor(others, dtype=torch.float64).to(dtype)
        for product in (refs.prod(x), refs.cumprod(x, 0)[-1]):
            assert torch.equal(torch.autograd.grad(product, x)[0], right), row
