"""Every function of the scalar language against eager and NumPy, at special values too."""

# ruff: noqa: SIM905

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from primrefs import prims
from primrefs.prims.scalar import FUNCTIONS, surrogate

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEXES = [torch.complex64, torch.complex128]


def unary(names, home=torch):
    return {name: lambda a, b, f=f: f(a) for name, f in binary(names, home).items()}


def binary(names, home=torch):
    return {name: getattr(home, name) for name in names.split()}


ANY_DTYPE = {
    **unary("isnan isinf isfinite logical_not clone zeros_like ones_like conj_physical detach"),
    **binary("add mul eq ne logical_and logical_or logical_xor"),
    "where": lambda a, b: torch.where(a == b, a, b),
    "masked_fill": lambda a, b: a.masked_fill(a == b, 1),
    "full_like": lambda a, b: torch.full_like(a, 1),
    "real": lambda a, b: torch.real(a),
}
NUMERIC = {**unary("neg positive abs square sgn"), **binary("sub")}
ORDERED = {
    **unary("signbit isposinf isneginf"),
    **binary("maximum minimum fmax fmin lt le gt ge"),
}
REAL = {
    **unary("floor ceil trunc round relu"),
    **binary("clamp_min clamp_max"),
    "clamp": lambda a, b: torch.clamp(a, 1, 5),
}
BITS = {**unary("bitwise_not"), **binary("bitwise_and bitwise_or bitwise_xor")}
ANALYTIC = {
    **unary("exp log sqrt rsqrt reciprocal sin cos tan sinc log2 log10 exp2 nan_to_num"),
    **binary("true_divide div"),
    "addcmul": lambda a, b: torch.addcmul(a, b, b, value=2),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b),
    "angle": lambda a, b: torch.angle(torch.where(a == 0, 0, a)),  # torch versions differ at -0.0
    "cube": lambda a, b: a**3,
}
FLOATING = {
    **unary("expm1 log1p tanh erf sinh cosh asin acos atan asinh acosh atanh sigmoid logit frac"),
    **unary("softplus logsigmoid silu gelu leaky_relu", F),
    **binary("pow atan2 copysign hypot logaddexp xlogy"),
    **binary("xlog1py", torch.special),
    "gelu_tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "lerp": lambda a, b: torch.lerp(a, b, 0.75),
    "div_trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}
ON_COMPLEX = {
    "pow": lambda a, b: torch.where(b == 0, 1, a**b),  # eager makes 0 ** 0 NaN
    "imag": lambda a, b: torch.imag(a),
    "complex": lambda a, b: torch.complex(a.imag, b.real),
}

# Eager raises, traps or lacks the dtype for these, so NumPy is the standard: (ours, NumPy's).
DIVIDING = {
    "floor_divide": (torch.floor_divide, np.floor_divide),
    "remainder": (torch.remainder, np.remainder),
    "fmod": (torch.fmod, np.fmod),
    "divmod": (lambda a, b: divmod(a, b)[1], np.remainder),
}
INTEGRAL = {
    "lshift": (torch.bitwise_left_shift, np.left_shift),
    "rshift": (torch.bitwise_right_shift, np.right_shift),
    "pow": (lambda a, b: torch.where(b < 0, 0, a**b), lambda a, b: (b >= 0) * a ** b.clip(0)),
    "add": (torch.add, np.add),
    "sub": (torch.sub, np.subtract),
    "mul": (torch.mul, np.multiply),
    "neg": (lambda a, b: -a, lambda a, b: -a),
    "abs": (lambda a, b: abs(a), lambda a, b: abs(a)),
    "sign": (lambda a, b: a.sign(), lambda a, b: np.sign(a)),
    "invert": (lambda a, b: ~a, lambda a, b: ~a),
    "maximum": (torch.maximum, np.maximum),
    "minimum": (torch.minimum, np.minimum),
    "float": (lambda a, b: a.double(), lambda a, b: a.astype(np.float64)),
    "div_trunc": (
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: (a - np.fmod(a, b)) // b,
    ),
}
COMPARING = {
    "lt": (torch.lt, np.less),
    "le": (torch.le, np.less_equal),
    "gt": (torch.gt, np.greater),
    "ge": (torch.ge, np.greater_equal),
    "eq": (torch.eq, np.equal),
    "ne": (torch.ne, np.not_equal),
}


def values_of(dtype, special=True):
    if dtype == torch.bool:
        return [False, True]
    if dtype.is_complex:
        parts = [0.0, 0.25, -1.5, 3.0] + [math.inf, -math.inf, math.nan] * special
        return [complex(*pair) for pair in itertools.product(parts, parts)]
    if not dtype.is_floating_point:
        low, high, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).bits
        near = [0, 1, 2, 3, 7, bits - 1, bits, 64, 65, -1, -2, -7, low, low + 1, high - 1, high]
        return sorted({n for n in [*near, high // 2, high // 2 + 1] if low <= n <= high})
    info = torch.finfo(dtype)
    sizes = [0.0, 1e-3, 0.1, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 8.0, 30.0]
    sizes += [info.tiny, info.max, math.inf] * special
    return [*sizes, *(-size for size in sizes), *[math.nan] * special]


def all_pairs(dtype, special=True):
    pairs = itertools.product(values_of(dtype, special), repeat=2)
    return [torch.tensor(column, dtype=dtype) for column in zip(*pairs, strict=True)]


def in_one_map(functions, a, b):
    results = prims.map(lambda a, b: [f(a, b) for f in functions.values()], a, b)
    return dict(zip(functions, results, strict=True))


def mismatches(a, b, actual, expected, ulps, floor=0.0):
    """The first few places that differ. Zeros must agree in sign where the result is exact."""
    assert actual.dtype == expected.dtype
    if not (actual.is_floating_point() or actual.is_complex()):
        wrong = torch.from_numpy(actual.numpy() != expected.numpy())
    else:
        info = torch.finfo(actual.dtype)
        x, y = (
            t.to(torch.complex128 if t.is_complex() else torch.double) for t in (actual, expected)
        )
        rtol = ulps * info.eps
        wrong = ~torch.isclose(x, y, rtol, max(rtol * floor, info.tiny * bool(ulps)), True)
        if not ulps:
            wrong |= (y == 0) & (x.real.signbit() != y.real.signbit())
    places = wrong.nonzero().flatten().tolist()[:4]
    return [tuple(t[i].item() for t in (a, b, actual, expected)) for i in places]


def table_for(dtype):
    if dtype == torch.bool:
        return ANY_DTYPE | ORDERED | BITS
    if dtype in INTEGERS:
        return ANY_DTYPE | NUMERIC | ORDERED | REAL | BITS
    if dtype in FLOATS:
        return ANY_DTYPE | NUMERIC | ORDERED | REAL | ANALYTIC | FLOATING
    return ANY_DTYPE | NUMERIC | ANALYTIC | ON_COMPLEX


# Absolute error is what counts for these: eager itself cancels, or rounds pi into a zero.
CANCELLING = {"sinc", "gelu", "gelu_tanh", "logaddexp", "addcmul", "addcdiv", "lerp", "logit"}
# At the ends of the range these overflow on the way, in eager or in any short formula.
MODERATE = {"sinc", "addcmul", "addcdiv", "lerp", "gelu", "gelu_tanh", "div_trunc"}


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_agrees_with_eager(dtype, path):
    compare_with_eager(dtype)


@pytest.mark.parametrize("dtype", COMPLEXES, ids=str)
@pytest.mark.parametrize("on", ["portable", pytest.param("kernels", marks=pytest.mark.slow)])
def test_agrees_with_eager_on_complex_numbers(dtype, on, request):
    request.getfixturevalue(on)
    compare_with_eager(dtype)


def compare_with_eager(dtype):
    table, found = table_for(dtype), {}
    for special in [False] if dtype.is_complex else [False, True]:
        a, b = all_pairs(dtype, special)
        wide = torch.complex128 if dtype.is_complex else torch.double if dtype in FLOATS else dtype
        for name, actual in in_one_map(table, a, b).items():
            if special and name in MODERATE:
                continue
            plain = table[name](a, b)
            inputs = (a, b) if name in ("nan_to_num", "div_trunc") else (a.to(wide), b.to(wide))
            expected = table[name](*inputs).to(plain.dtype)
            if dtype.is_complex:  # at a pole, only that the result is not finite is agreed on
                poles = ~(expected.isfinite() | actual.isfinite())
                actual, expected = actual.masked_fill(poles, 0), expected.masked_fill(poles, 0)
            ulps = 16 if dtype.is_complex else 4 if dtype.itemsize > 2 else 1
            if wrong := mismatches(a, b, actual, expected, ulps, name in CANCELLING):
                found[name] = wrong
    assert not found


@pytest.mark.parametrize(
    "dtype", [*INTEGERS, *WIDE_UNSIGNED, torch.float16, *FLOATS[2:], *COMPLEXES], ids=str
)
def test_agrees_exactly_with_numpy(dtype, path):
    table = COMPARING if dtype.is_complex else COMPARING | DIVIDING
    table = table if dtype in FLOATS + COMPLEXES else table | INTEGRAL
    a, b = all_pairs(dtype)
    found = {}
    for name, actual in in_one_map({name: f for name, (f, _) in table.items()}, a, b).items():
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(table[name][1](a.numpy(), b.numpy()))
        if wrong := mismatches(a, b, actual, expected, ulps=0):
            found[name] = wrong
    assert not found


def test_every_function_is_compared_above(monkeypatch):
    tables = [*map(table_for, [torch.int32, torch.float32, torch.complex64]), DIVIDING, INTEGRAL]
    dtypes = [torch.int32, torch.float32, torch.complex64, torch.int32, torch.int32]
    functions, called = set(FUNCTIONS.values()), set()
    for name, function in dict(FUNCTIONS).items():
        spy = lambda *a, f=function, **k: called.add(f) or f(*a, **k)  # noqa: E731
        monkeypatch.setitem(FUNCTIONS, name, spy)
    for table, dtype in zip(tables, dtypes, strict=True):
        for entry in table.values():
            prims.Elementwise(entry[0] if isinstance(entry, tuple) else entry).trace((dtype, dtype))
    assert {function.__name__ for function in functions - called} == set()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_agree_with_eager(dtype):
    table = table_for(dtype) | ({} if dtype.is_complex else binary("remainder fmod"))
    points = [-2.3, -0.6, 0.0, 0.45, 1.7] if dtype.is_floating_point else [-1.3 + 0.4j, 0.2 - 0.1j]
    a, b = torch.cartesian_prod(*[torch.tensor(points, dtype=dtype)] * 2).unbind(1)
    a, b = a.clone().requires_grad_(), (b + 0.11).requires_grad_()
    found = {}
    for name, function in table.items():
        if dtype.is_complex and name == "nan_to_num":
            continue  # eager has no derivative for it
        expected, actual = function(a, b), prims.map(function, a, b)
        if not expected.requires_grad:
            continue
        cotangent = torch.randn_like(expected)
        ours, eagers = (
            torch.autograd.grad(y, (a, b), cotangent, materialize_grads=True)
            for y in (actual, expected)
        )
        for x, y in zip(ours, eagers, strict=True):
            defined = expected.isfinite() & y.isfinite()
            if not torch.allclose(x[defined], y[defined], rtol=1e-9, atol=1e-12):
                found[name] = x, y
    assert not found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sinc_has_its_derivatives_at_and_near_zero(dtype):
    x = torch.tensor([0.0, -0.0, 1e-30, -1e-9], dtype=dtype, requires_grad=True)
    y = prims.map(torch.sinc, x)
    for order in range(1, 5):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        even = order + order % 2
        leading = (-1) ** (even // 2) * math.pi**even / (even + 1)
        torch.testing.assert_close(y, leading * x ** (order % 2), rtol=1e-5, atol=0)


def test_integers_become_floats_in_inexact_functions():
    table = {name: (ANALYTIC | FLOATING)[name] for name in "exp sin sinc sinh atan2 div".split()}
    a, b = torch.arange(1, 5), torch.arange(4, 0, -1)
    for name, actual in in_one_map(table, a, b).items():
        torch.testing.assert_close(actual, table[name](a, b))


def test_log2_is_exact_at_powers_of_two():
    exponents = torch.arange(-126.0, 128.0)
    assert torch.equal(prims.map(torch.log2, 2**exponents), exponents)


def test_surrogate_lends_its_derivative():
    x = torch.tensor([0.3, 1.8], requires_grad=True)
    y = prims.map(lambda x: surrogate(x.round(), x * x), x)
    assert y.tolist() == [0.0, 2.0]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


def test_numpy_numbers_and_ufuncs_are_taken():
    x = torch.tensor([1.0, 4.0])
    assert prims.map(lambda x: np.float32(2) * np.sqrt(x) - np.int64(1), x).tolist() == [1, 3]
