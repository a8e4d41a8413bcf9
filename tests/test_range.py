"""Sums and products in which a block or a vector lane leaves the range, and no prefix does."""

import math

import numpy as np
import pytest
import torch
from triton_harness import on_triton

from primrefs import prims, refs

FLOATS = [torch.float32, torch.float64]
LENGTH = 140_000  # which a C++ scan splits into parts


def repeat_pattern(pattern, dtype, length):
    return torch.tensor(pattern, dtype=dtype).repeat(length // len(pattern))


def get_large_power(dtype):
    """Return a power of two whose square overflows `dtype`, and whose reciprocal is normal."""
    return 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 4)


def list_factor_rows(dtype, length):
    large = get_large_power(dtype)
    rising, falling = (repeat_pattern([x], dtype, length) for x in (2.0, 0.5))
    rising[0] = 0
    interrupted = rising.clone()
    interrupted[-5] = math.inf
    return [
        rising,
        -rising,
        falling,
        interrupted,
        repeat_pattern([1, 1 / large, large, -large, 1 / large], dtype, length),
        repeat_pattern([1, large, 1 / large, 1 / large, large], dtype, length),
        repeat_pattern([large, 1 / large], dtype, length),
    ]


def list_term_rows(dtype, length):
    top, tiny = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    large = 2.0 ** (math.frexp(top)[1] - 1)
    return [
        repeat_pattern([0, -large, large, large, -large], dtype, length),
        repeat_pattern([large, -large], dtype, length),
        repeat_pattern([tiny * torch.finfo(dtype).eps, 0], dtype, length),
    ]


def assert_matches_sequential(function, accumulate, rows, device="cpu"):
    """Compare a scan or its last value with NumPy's sequential float64 one, inner and outer."""
    x = torch.stack(rows)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(accumulate(x.double().numpy(), 1)).to(x.dtype)
    for actual in (function(x.to(device), 1), function(x.t().contiguous().to(device), 0).t()):
        prefixes = expected if actual.ndim == 2 else expected[:, -1]
        torch.testing.assert_close(actual.cpu(), prefixes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["cumprod", "prod"])
def test_products(path, name, dtype):
    length = LENGTH if path == "kernels" else 3000
    assert_matches_sequential(getattr(refs, name), np.cumprod, list_factor_rows(dtype, length))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cumsum(path, dtype):
    assert_matches_sequential(refs.cumsum, np.cumsum, list_term_rows(dtype, LENGTH))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_sum_kernel(kernels, dtype):
    for function in (refs.sum, refs.nansum):
        assert_matches_sequential(function, np.cumsum, list_term_rows(dtype, 10_000))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_a_portable_sum_of_widened_parts(portable, dtype):
    x = torch.tensor([2.0**127, -(2.0**127)] * 64, dtype=dtype)
    assert refs.sum(x) == 0


@on_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_triton_kernels(device, dtype):
    factors = list_factor_rows(dtype, 1500)
    assert_matches_sequential(refs.cumprod, np.cumprod, factors, device)
    assert_matches_sequential(refs.prod, np.cumprod, factors, device)
    assert_matches_sequential(refs.cumsum, np.cumsum, list_term_rows(dtype, 1500), device)


def test_complex_products(path):
    large = get_large_power(torch.float64)
    x = repeat_pattern([1, 1j / large, large, 1j * large, 1 / large], torch.complex128, 200)
    torch.testing.assert_close(refs.cumprod(x, 0), x.cumprod(0), rtol=0, atol=0)
    assert refs.prod(x) == 1


def test_a_product_returns_from_outside_the_range(path):
    x = torch.tensor([2.0**900] * 3 + [2.0**-900] * 6 + [2.0**900] * 3, dtype=torch.float64)
    assert refs.cumprod(x, 0)[[2, 5, 8, 11]].tolist() == [math.inf, 1, 0, 1]
    assert refs.prod(x) == 1


def test_a_subnormal_partial_product_loses_no_digits(path):
    x = torch.ones(4096, dtype=torch.float64)
    x[[0, 64, 128, 192]] = torch.tensor([1e-160, 1e-160, 1e160, 1e160], dtype=torch.float64)
    assert refs.prod(x).item() == pytest.approx(1, rel=1e-15)


def test_the_numpy_functions():
    x = repeat_pattern(
        [1, 2.0**-1000, math.nan, 2.0**1000, 2.0**1000, 2.0**-1000], torch.float64, 60
    )
    np.testing.assert_array_equal(refs.numpy.nancumprod(x), np.nancumprod(x.numpy()))
    assert refs.numpy.nanprod(x) == 1
    assert refs.numpy.prod([2.0**1000, 2.0**1000], initial=2.0**-1000) == 2.0**1000
    terms = repeat_pattern([0, -1e308, 1e308, 1e308, -1e308, math.nan], torch.float64, 60)
    np.testing.assert_array_equal(refs.numpy.nancumsum(terms), np.nancumsum(terms.numpy()))


GRADIENT_ROWS = {
    "after a zero": [3.0, 0.0] + [2.0**300] * 10,
    "a block overflows": [1, 2.0**-600, 2.0**600, 2.0**400, 2.0**-400] * 4,
    "the suffix overflows": [2.0**-300] * 3 + [2.0**300] * 5,
    "the prefix overflows": [2.0**300] * 5 + [2.0**-300] * 3,
}


@pytest.mark.parametrize("name", GRADIENT_ROWS)
def test_derivatives_of_products(name):
    x = torch.tensor(GRADIENT_ROWS[name], dtype=torch.float64)
    exponents, others = x.log2().expand(len(x), -1), ~torch.eye(len(x), dtype=torch.bool)
    expected = exponents.where(others, 0).cumsum(1).exp2().triu().t()
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(refs.prod)(x), expected[-1], rtol=1e-12, atol=0)
        actual = jacobian(lambda y: refs.cumprod(y, 0))(x)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_of_an_exclusive_reversed_product(dtype):
    x = torch.randn(5, dtype=dtype).index_fill(0, torch.tensor(2), 0).requires_grad_()
    product = prims.Monoid(torch.mul, 1)
    assert torch.autograd.gradcheck(
        lambda y: prims.scan(product, y, 0, reverse=True, exclusive=True), x, check_forward_ad=True
    )


def test_the_gradient_of_cumsum():
    cotangent = list_term_rows(torch.float64, 100)[0]
    x = torch.zeros_like(cotangent, requires_grad=True)
    (actual,) = torch.autograd.grad(refs.cumsum(x, 0), x, cotangent)
    assert actual.equal(cotangent.flip(0).cumsum(0).flip(0))


def test_a_complex_exponential_of_magnitude_zero(path):
    x = torch.tensor([1 + 1j, complex(-math.inf, math.inf), 2 + 1j])
    expected = torch.tensor([1, 1, math.log(math.e + math.e**2)]) + 1j
    torch.testing.assert_close(refs.logcumsumexp(x, 0), expected)
    torch.testing.assert_close(refs.logsumexp(x, 0), expected[-1])
