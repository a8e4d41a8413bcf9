"""The elementwise functions of refs.numpy against NumPy: promotion, values and errors."""

# ruff: noqa: SIM905

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from outcomes import seeds

from primrefs import meta, refs

front = refs.numpy

UNARY = "logical_not signbit isinf isposinf isneginf sinc".split()
BINARY = """add multiply remainder mod fmod floor_divide divmod power left_shift right_shift equal
not_equal less less_equal greater greater_equal logical_and logical_or logical_xor""".split()
DTYPES = """bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64
complex128""".split()
NUMBERS = [True, 0, 2, -1, 3, 70, 300, 2**40, 0.5, -2.0, math.inf, 1 + 1j]


def draw_operand(random, shape):
    dtype = np.dtype(random.choice(DTYPES))
    pool = [0, 1, 2, 3, 7, 64, 65]
    if dtype.kind in "iu":
        pool += [np.iinfo(dtype).min, np.iinfo(dtype).max] + [-1, -7] * (dtype.kind == "i")
    elif dtype.kind == "f":
        pool += [-0.0, -1, -2.5, 0.5, math.inf, -math.inf, math.nan]
    elif dtype.kind == "c":
        pool = [1, 2, -1, 1 + 1j, 1 - 1j, 0.5j]
    return np.array([random.choice(pool) for _ in range(math.prod(shape))], dtype).reshape(shape)


def outcome(function, *args, **kwargs):
    try:
        with np.errstate(all="ignore"):
            results = function(*args, **kwargs)
    except (TypeError, ValueError, OverflowError) as error:
        return TypeError if isinstance(error, TypeError) else type(error)
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


def check(name, random):
    operands = [draw_operand(random, random.choice([(3, 1), (4,), (4,), ()]))]
    if name in BINARY:
        other = draw_operand(random, random.choice([(4,), (4,), (4,), (), (2,)]))
        operands.insert(random.randint(0, 1), random.choice([other, random.choice(NUMBERS)]))
    tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    actual, expected = (
        outcome(getattr(front, name), *tensors),
        outcome(getattr(np, name), *operands),
    )
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected, operands
        return
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), operands
        if name not in ("power", "sinc") or wanted.dtype.kind in "iu":
            np.testing.assert_array_equal(got, wanted, err_msg=str(operands))
        elif wanted.dtype.kind == "f":
            eps = np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(
                got, wanted, 2 * eps, eps * (name == "sinc"), True, str(operands)
            )
        elif all(np.all(np.abs(x) < 8) for x in operands):  # large phases are ill-conditioned
            eps = np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, 32 * eps, eps, True, str(operands))


@pytest.mark.parametrize("name", UNARY + BINARY)
@settings(max_examples=100)
@given(random=seeds(100))
def test_agrees_with_numpy(name, random):
    check(name, random)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_never_traps(dtype, path):
    low = torch.iinfo(dtype).min
    a, b = (torch.tensor(values * 20, dtype=dtype) for values in ([5, low], [0, -1]))
    quotient, rest = front.divmod(a, b)
    assert (quotient.tolist(), rest.tolist()) == ([0, low] * 20, [0, 0] * 20)


def test_integer_powers_are_exact_for_any_exponent():
    exponents = [0, 39, 64, 65, 1000, 2**62 + 1]
    expected = [pow(3, n, 2**64) for n in exponents]
    assert front.power(np.uint64(3), np.array(exponents, np.uint64)).tolist() == expected
    assert [front.power(np.uint64(3), n).item() for n in exponents] == expected


def test_integers_are_compared_exactly():
    top, signed = np.array([2**63], np.uint64), np.array([2**63 - 1, -1])
    assert front.greater(top, signed).tolist() == front.less(signed, 2**70).tolist() == [True] * 2
    assert front.equal(top, signed).tolist() == [False] * 2


def test_out_where_and_dtype():
    out = torch.full((2, 3), 9.0)
    assert front.add([1, 2, 3], 1, out, where=[True, False, True]) is out
    assert out.tolist() == [[2, 9, 4]] * 2
    assert front.add([1, 2], 1, where=[False, True]).tolist() == [0, 3]
    assert front.multiply(np.int8(100), 3, dtype=np.int16) == 300
    pair = torch.zeros(2), torch.zeros(2)
    front.divmod([7, 9], 4, out=pair, where=[True, False])
    assert [x.tolist() for x in pair] == [[1, 0], [3, 0]]


def test_every_form_of_out():
    first, second = torch.zeros(2), torch.zeros(2)
    assert front.add([1, 2], 1, out=(first,)) is first
    assert front.add([1, 2], 1, out=(None,)).tolist() == first.tolist() == [2, 3]
    assert front.add(1, 2, out=...) == 3
    front.divmod([7, 9], 4, first, second)
    assert (first.tolist(), second.tolist()) == ([1, 2], [3, 1])
    quotient, remainder = front.divmod([7, 9], 5, out=(None, second))
    assert (quotient.tolist(), remainder is second, second.tolist()) == ([1, 1], True, [2, 4])


def test_where_takes_part_in_broadcasting():
    assert front.add([1, 2], 1, where=[[True], [False]]).tolist() == [[2, 3], [0, 0]]


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda out: front.add([0.5, 1], 1, out=(out, out)), TypeError),
        (lambda out: front.add([1, 2], 1, out=out, where=[[True], [False]]), ValueError),
        (lambda out: front.divmod([1, 2], 1, out, out=(out, None)), TypeError),
        (lambda out: front.add([0.5, 1], 1, out=out), TypeError),
        (lambda out: front.add([0.5, 1], 1, dtype=int), TypeError),
        (lambda out: front.add([[1, 2]], 1, out=out), ValueError),
        (lambda out: front.divmod([1, 2], 1, out=out), TypeError),
        (lambda out: front.divmod([[1, 2]], 1, out=(torch.zeros(1, 2), out)), ValueError),
        (lambda out: front.power(2, [1, -1], out=out), ValueError),
    ],
)
def test_a_refused_call_leaves_out_alone(call, kind):
    out = torch.full((2,), 9)
    with pytest.raises(kind, match=r"^numpy\.\w+\(\): "):
        call(out)
    assert out.tolist() == [9, 9]


def test_gradients():
    def function(a, b):
        return (
            front.remainder(a, b),
            front.fmod(a, b),
            front.power(b, a),
            front.sinc(a) + front.power(a, 2),
        )

    a = torch.tensor([-3.3, 0.0, 2.7], dtype=torch.float64, requires_grad=True)
    b = torch.tensor(1.2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda a, b: function(a + 0.1, b), (a, b))
    assert torch.autograd.gradgradcheck(front.sinc, a)


def test_on_shapes_alone():
    x = meta.TensorMeta((2, 1), torch.uint8)
    assert front.power(x, [1, 2, 3]) == meta.TensorMeta((2, 3), torch.int64)
    assert front.less(x, 0.5) == meta.TensorMeta((2, 1), torch.bool)
