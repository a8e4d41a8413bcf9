"""The NumPy front's medians and quantiles, against NumPy."""

import math
import warnings

import numpy as np
import pytest
import sympy
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from primrefs import meta, refs

nan, inf = math.nan, math.inf
METHODS = [
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation"),
    *("interpolated_inverted_cdf", "hazen", "weibull", "linear", "median_unbiased"),
    *("normal_unbiased", "lower", "higher", "midpoint", "nearest"),
]
QUANTILES = ["quantile", "percentile", "nanquantile", "nanpercentile"]
REAL = ["float32", "float64", "float16", "int16", "int64", "uint8", "uint64", "bool"]


@st.composite
def arrays(draw, dtypes):
    shape = draw(st.lists(st.sampled_from([4, 5, 11, 1, 2, 0]), max_size=3))
    dtype, rng = (
        np.dtype(draw(st.sampled_from(dtypes))),
        np.random.default_rng(draw(st.integers(0))),
    )
    a = np.array(rng.integers(0, draw(st.sampled_from([100, 3])), shape))
    if dtype.kind == "c":
        a = a + 1j * rng.integers(0, 9, shape)
    if dtype.kind in "fc":
        a = np.where(rng.random(shape) < draw(st.sampled_from([0, 0.1, 0.7, 1])), nan, a / 4 - 5)
    return np.asarray(a, dtype)


def axes(ndim):
    some = st.permutations(range(ndim)).flatmap(
        lambda order: st.integers(0, ndim).map(lambda count: tuple(order[:count]))
    )
    return st.one_of(st.none(), st.integers(-ndim - 1, ndim), some)


def outcome(function, *args, **kwargs):
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(function(*args, **kwargs))
    except Exception as error:
        return error


def agree(name, a, *args, **kwargs):
    expected = outcome(getattr(np, name), a, *args, **kwargs)
    # NumPy trips over its own reshape when an empty array has several axes to merge.
    assume("cannot reshape array of size 0" not in str(expected))
    actual = outcome(getattr(refs.numpy, name), torch.from_numpy(a), *args, **kwargs)
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected), (actual, expected)
        return
    assert actual.shape == expected.shape
    if not np.isnan(expected).any() or name.endswith("median"):
        assert actual.dtype == expected.dtype  # NumPy's depends on which slices are NaN
    if a.dtype.kind == "c":
        actual, expected = (np.where(np.isnan(x), nan, x) for x in (actual, expected))
    # NumPy finds ranks and gaps in the precision of its arguments, and values span 100 at most.
    floats = [x.dtype for x in (a, expected, *map(np.asarray, args)) if x.dtype.kind in "fc"]
    eps = max([np.finfo(dtype).eps for dtype in floats], default=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=400 * eps if eps < 1e-4 else 0.03)


def check_medians(data):
    a = data.draw(arrays([*REAL, "complex64"]))
    name = data.draw(st.sampled_from(["median", "nanmedian"]))
    axis = data.draw(axes(a.ndim))
    assume(a.ndim or axis is None)
    agree(name, a, axis=axis, keepdims=data.draw(st.booleans()))


def check_quantiles(data):
    a = data.draw(arrays([*REAL, "complex64"]))
    name = data.draw(st.sampled_from(QUANTILES))
    whole = 100 if "percentile" in name else 1
    share = st.sampled_from([0.5, 0.7, 0.1, 0.25, 0.0, 1.0, 0.375, 1 / 3]).map(lambda q: q * whole)
    listed = st.lists(share, min_size=1, max_size=3)
    q = data.draw(
        share
        | listed
        | listed.map(np.float32)
        | listed.map(lambda row: [row, row])
        | st.sampled_from([0, whole, -0.5, 101.0, nan])
    )
    options = {"axis": data.draw(axes(a.ndim)), "keepdims": data.draw(st.booleans())}
    # NumPy's nan forms put a dim of a matrix `q` in the wrong place after merging axes.
    assume(not ("nan" in name and np.ndim(q) == 2 and isinstance(options["axis"], tuple)))
    if data.draw(st.integers(0, 3)) or not a.size:
        options["method"] = data.draw(st.sampled_from(METHODS))
    else:
        weights = np.random.default_rng(0).integers(data.draw(st.integers(0, 1)), 5, a.shape)
        options |= {"method": "inverted_cdf", "weights": weights}
    agree(name, a, q, **options)


@pytest.mark.parametrize("check", [check_medians, check_quantiles])
@pytest.mark.parametrize("examples", [400, pytest.param(3000, marks=pytest.mark.slow)])
def test_agrees_with_numpy(check, examples):
    settings(max_examples=examples)(given(st.data())(check))()


@pytest.mark.parametrize("method", METHODS)
def test_each_method_at_every_step(method):
    for length in (1, 2, 10, 11):
        a = np.random.default_rng(length).normal(size=length)
        for q in (np.arange(41) / 40, np.arange(41, dtype=np.float32) / 40):
            actual = refs.numpy.quantile(a, q, method=method)
            expected = np.quantile(a, q, method=method)
            np.testing.assert_allclose(actual, expected, atol=50 * np.finfo(q.dtype).eps)


def test_large_slices_with_nans(path):
    rng = np.random.default_rng(0)
    a = np.where(rng.random((40, 3, 700)) < 0.1, nan, rng.normal(size=(40, 3, 700)))
    for axis in (0, 2, (0, 2)):
        actual = refs.numpy.nanquantile(a, [0.9, 0.2], axis)
        np.testing.assert_allclose(actual, np.nanquantile(a, [0.9, 0.2], axis), atol=1e-14)


@pytest.mark.parametrize("name", ["median", "nanmedian", "quantile", "nanquantile"])
@pytest.mark.parametrize("weighted", [False, True])
def test_where_is_like_deleting_elements(name, weighted):
    rng = np.random.default_rng(1)
    a = np.where(rng.random((30, 6)) < 0.15, nan, rng.normal(size=(30, 6)))
    mask, weights = rng.random((30, 6)) < 0.6, rng.random((30, 6))
    mask[0] = False

    def call(front, picked, **more):
        if "median" in name:
            return getattr(front, name)(a[picked], -1, **more)
        if weighted:
            more |= {"weights": weights[picked], "method": "inverted_cdf"}
        return getattr(front, name)(a[picked], 0.3, -1, **more)

    expected = [outcome(call, np, (i, row)) if row.any() else nan for i, row in enumerate(mask)]
    weights[~mask] = nan
    np.testing.assert_allclose(call(refs.numpy, ..., where=mask), expected, atol=1e-15)


def test_what_is_masked_out_reaches_no_gradient():
    x = torch.tensor([[1, nan, 3, inf, 8, 9], [nan, inf, 0, 0, 0, 0]], requires_grad=True)
    mask = torch.tensor([[1, 0, 1, 0, 1, 1], [0] * 6]).bool()
    refs.numpy.median(x, 1, where=mask).sum().backward()
    assert x.grad.tolist() == [[0, 0, 0.5, 0, 0.5, 0], [0] * 6]


def test_weights_along_an_axis_and_their_errors():
    a, options = np.arange(12.0).reshape(3, 4) % 5, {"axis": 1, "method": "inverted_cdf"}
    actual = refs.numpy.quantile(a, [0, 0.5, 1], weights=[0, 1, 3, 0], **options)
    np.testing.assert_equal(
        actual.numpy(), np.quantile(a, [0, 0.5, 1], weights=[0, 1, 3, 0], **options)
    )
    for weights in ([1, 2], [1, -1, 1, 1], [0, 0, 0, 0], [1, nan, 1, 1], [1, inf, 1, 1]):
        with pytest.raises(ValueError, match=r"numpy.quantile\(\): .*weights"):
            refs.numpy.quantile(a, 0.5, weights=weights, **options)
    with pytest.raises(ValueError, match="takes no weights"):
        refs.numpy.quantile(a, 0.5, weights=a)


def test_the_median_does_not_overflow():
    assert refs.numpy.median(torch.tensor([60000, 50016], dtype=torch.float16)).item() == 55008
    assert refs.numpy.quantile(torch.tensor([-100, 100], dtype=torch.int8), 0.75).item() == 50


def test_infinite_neighbours_give_the_infinity():
    assert refs.numpy.quantile([1, inf], [0, 0.75]).tolist() == [1, inf]


def test_where_makes_integers_float64():
    a = torch.tensor([[3, 1], [5, 7]])
    result = refs.numpy.quantile(a, 0.5, 1, method="lower", where=[[True], [False]])
    torch.testing.assert_close(result, torch.tensor([1, nan]).double(), equal_nan=True)


def test_the_dims_of_q_come_first_after_axes_are_merged():
    assert refs.numpy.nanquantile(torch.zeros(2, 3, 4), [[0.5] * 5], (0, 1)).shape == (1, 5, 4)


def test_out_and_symbolic_sizes():
    out = torch.empty(2, dtype=torch.float64)
    assert refs.numpy.median(torch.tensor([[1, 2], [4, 4]]), 1, out) is out
    assert out.tolist() == [1.5, 4]
    B, T = sympy.symbols("B T", integer=True, nonnegative=True)
    x = meta.TensorMeta((B, 3, T), torch.bfloat16)
    assert refs.numpy.nanpercentile(x, [5, 95], (0, 2), keepdims=True).shape == (2, 1, 3, 1)
    assert refs.numpy.median(x, 1).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["median", "nanmedian"])
def test_a_median_has_the_bits_of_numpy(name, dtype):
    info = np.finfo(dtype)
    pairs = np.random.default_rng(0).normal(size=(500, 2)).astype(dtype)
    pairs[0] = -2 / info.eps, 2 / info.eps + 2
    pairs[1] = info.smallest_subnormal, 5 * info.smallest_subnormal
    actual = getattr(refs.numpy, name)(torch.from_numpy(pairs), 1)
    np.testing.assert_array_equal(actual, np.median(pairs, 1))
    assert getattr(refs.numpy, name)(torch.from_numpy(np.full(2, info.max))) == info.max.item()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("method", METHODS)
def test_a_quantile_has_the_bits_of_numpy(method, dtype):
    a = (100 * np.random.default_rng(0).normal(size=(100, 6))).astype(dtype)
    for q in (0.1, 1 / 3, 0.5, 0.77):
        actual = refs.numpy.quantile(torch.from_numpy(a), q, 1, method=method)
        np.testing.assert_array_equal(actual, np.quantile(a, q, 1, method=method))
