"""Every reduction and scan of refs.numpy against NumPy, over drawn combinations of arguments."""

# ruff: noqa: SIM905

import inspect
import math
import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from outcomes import seeds

from primrefs import meta, refs

EXACT = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
INEXACT = ["float16", "float32", "float64", "complex64", "complex128"]
DTYPES = EXACT + INEXACT + ["float32", "float64"] * 2

WITH_NAN_FORMS = "sum prod max min mean var std argmax argmin cumsum cumprod".split()
NAMES = [
    *WITH_NAN_FORMS,
    *(f"nan{name}" for name in WITH_NAN_FORMS),
    *"amax amin all any average ptp count_nonzero cumulative_sum cumulative_prod".split(),
    *(f"bitwise_{op}_reduce" for op in ("and", "or", "xor")),
]


def original(name):
    if not name.startswith("bitwise"):
        return getattr(np, name)

    def reduce(a, axis=None, dtype=None, out=None, keepdims=False, initial=None, where=True):
        start = {} if initial is None else {"initial": initial}
        ufunc = getattr(np, name.removesuffix("_reduce"))
        return ufunc.reduce(a, axis, dtype, out, keepdims, where=where, **start)

    return reduce


def array(random, shape, dtype):
    """Small values, so that NumPy's own arithmetic is near exact, and few, so that they tie."""
    pool = [0, 1, 1, 2, 3] + [-1, -2] * (dtype[0] in "ifc")
    if dtype in INEXACT:
        specials = [[], [], [math.nan] * 4, [math.nan] * 100, [math.nan, math.inf, -math.inf]]
        pool += [0.5, -1.5, *random.choice(specials[:4] if "complex" in dtype else specials)]
    values = np.array([random.choice(pool) for _ in range(math.prod(shape))])
    if "complex" in dtype:
        values = values + [1j * random.choice([0, 1, -1]) for _ in values]
    return values.astype(dtype).reshape(shape)


def draw_axis(random, ndim, takes_tuple):
    dims = [d - random.choice([0, ndim]) for d in random.sample(range(ndim), ndim)]
    tuples = [tuple(dims[: random.randint(0, ndim)])] * takes_tuple
    return random.choice([None, *(dims[:2] or [0, -1]), *tuples])


def draw_options(random, a, axis):
    def broadcastable(dtype, skipped=0):
        return array(random, [random.choice([n, n, 1]) for n in a.shape[skipped:]], dtype)

    along = [a.shape[d] for d in as_tuple(axis) if a.ndim and d is not None]
    return {
        "keepdims": True,
        "include_initial": True,
        "returned": True,
        "dtype": np.dtype(random.choice(DTYPES[a.dtype == bool :])),
        "initial": random.choice([0, 2, 2, -1, 1.5, 300, True, math.inf, math.nan]),
        "where": random.choice([broadcastable("bool", n) for n in (0, 0, 1)] + [np.array(False)]),
        "ddof": random.choice([0, 1, 1, 2, 0.5, 5]),
        "correction": random.choice([0, 1, 1.5]),
        "mean": broadcastable("float32"),
        "weights": array(random, random.choice([a.shape, along]), random.choice(DTYPES)),
    }


def draw_mistake(random, name, a, result):
    axes = [max(a.ndim, 1), -a.ndim - 2, 1.0] + [(0, -a.ndim), (a.ndim,)] * (
        not re.search("arg|cum", name)
    )
    out_dtype = np.float64 if "std" in name else result.dtype  # no root goes into an integer
    checks_out = a.size > 1 and ("cum" not in name or min(a.shape) > 1)
    return random.choice(
        [
            *({"axis": axis} for axis in axes),
            {"where": np.ones((5,), bool)},
            {"where": np.ones((1, 1, *a.shape), bool)},
            {"where": np.ones(a.shape, np.int8)},
            {"weights": np.ones((5,))},
            # NumPy's scans do not check `out` against a dim with under two elements.
            {"out": np.zeros((*result.shape[:-1], 77), out_dtype)} if checks_out else {},
        ]
    )


def draw_call(random, name):
    shape = tuple(random.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(random.randint(0, 3)))
    a = array(random, shape, random.choice(DTYPES))
    kwargs = {"axis": draw_axis(random, a.ndim, not re.search("arg|cum", name))}
    accepted = inspect.signature(original(name)).parameters
    chance = {"weights": 0.8, "dtype": 0.25, "correction": 0.15, "mean": 0.25}
    for key, value in draw_options(random, a, kwargs["axis"]).items():
        if key in accepted and random.random() < chance.get(key, 0.4):
            kwargs[key] = value
    result = outcome(original(name), a, kwargs)
    if not isinstance(result, Exception):
        result = np.asarray(as_tuple(result)[0])
        if random.random() < 0.2:
            mistake = draw_mistake(random, name, a, result)
            kwargs |= mistake if mistake.keys() <= accepted.keys() else {}
        elif "out" in accepted and random.random() < 0.3:
            kwargs["out"] = np.zeros(result.shape, random.choice([result.dtype, *DTYPES[7:]]))
    return a, kwargs


def outcome(function, a, kwargs):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(a, **kwargs)
        except (TypeError, ValueError, OverflowError, ZeroDivisionError) as error:
            return error


def converted(kwargs, convert):
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}


def error_kind(error):
    """NumPy's private subclasses of TypeError count as that."""
    return TypeError if isinstance(error, TypeError) else type(error)


def has_defined_values(name, a, kwargs):
    """False where NumPy's values are accidents of its casts, and only shapes and dtypes count."""
    targets = {np.result_type(kwargs[key]).kind for key in ("out", "dtype") if key in kwargs}
    has_inf = np.isinf(a).any() or kwargs.get("initial") == math.inf
    if "c" in {a.dtype.kind, *targets} and (has_inf or (targets and "ddof" in kwargs)):
        return False  # which parts of a complex infinity turn NaN
    if re.search("mean|var|std", name):  # each step rounded to an integer, or to a real
        drops_imag = "mean" not in name and a.dtype.kind == "c" and "dtype" in kwargs
        return targets <= {"f", "c"} and not drops_imag
    if "out" in kwargs and np.result_type(a, kwargs["out"]).kind in "fc" and targets & {"i", "u"}:
        return False  # a float that the integer may not hold
    if a.dtype.kind in "fc" and targets & {"i", "u"}:
        return np.isfinite(a).all() and targets == {"i"}
    if name.startswith("bitwise") and "out" in kwargs:
        return targets <= {"i", "u", "b"}  # the identity passes through the float
    return not (name.startswith("nanarg") and has_inf)  # NaN is replaced by an infinity


def check(name, a, kwargs):
    ours = getattr(refs.numpy, name)
    expected = outcome(original(name), a, converted(kwargs, np.copy))
    tensors = converted(kwargs, torch.tensor)
    actual = outcome(ours, torch.tensor(a), tensors)
    if isinstance(expected, ZeroDivisionError) and not a.size and not isinstance(actual, Exception):
        assert as_tuple(actual)[0].numel() == 0  # NumPy divides by the size of the result
        return
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        faults = single_faults(name, a, kwargs) | {error_kind(expected)}
        assert isinstance(expected, Exception), actual
        assert error_kind(actual) in faults, (actual, expected)
        assert str(actual).startswith(f"numpy.{name}(): ")
        assert "out" not in kwargs or not tensors["out"].to(torch.bool).any()
        return
    assert "out" not in kwargs or actual is tensors["out"]
    shapes = ours(meta.TensorMeta.of(torch.tensor(a)), **converted(kwargs, as_meta))
    for got, shaped, wanted in zip(*map(as_tuple, (actual, shapes, expected)), strict=True):
        got, wanted = got.numpy(), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert (shaped.shape, shaped.dtype) == (got.shape, torch.from_numpy(got).dtype)
        if has_defined_values(name, a, kwargs):
            assert_same_values(got, wanted, [a.dtype, kwargs.get("dtype", a.dtype)])


def single_faults(name, a, kwargs):
    """A call that is wrong in two ways may be refused for either."""
    fewer = [{k: v for k, v in kwargs.items() if k != dropped} for dropped in kwargs]
    alone = [{k: v} for k, v in kwargs.items()]
    results = [outcome(original(name), a, converted(each, np.copy)) for each in fewer + alone]
    return {error_kind(result) for result in results if isinstance(result, Exception)}


def as_meta(array):
    return meta.TensorMeta.of(torch.tensor(array))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same_values(got, wanted, computed_in):
    if wanted.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, wanted)
        return
    eps = max(np.finfo(d).eps for d in [wanted.dtype, *computed_in] if d.kind in "fc")
    if wanted.dtype.kind == "c":  # which part a NaN lands in is not specified
        got, wanted = (np.where(np.isnan(z), np.nan, z) for z in (got, wanted))
    np.testing.assert_allclose(got, wanted, rtol=8 * eps, atol=8 * eps)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=150)
@given(random=seeds(150))
def test_agrees_with_numpy(name, random):
    check(name, *draw_call(random, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=3000)
@given(random=st.randoms(use_true_random=True))
def test_agrees_with_numpy_at_length(name, random):
    check(name, *draw_call(random, name))
