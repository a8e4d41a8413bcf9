"""Python numbers as arguments of the scalar language, against eager: values, dtypes and errors."""

import math

import pytest
import torch
from outcomes import IS_OLDER_TORCH, attempt

from primrefs import prims

pytestmark = pytest.mark.skipif(IS_OLDER_TORCH, reason="range checks differ between releases")

NUMBERS = [True, 2, 256, 300, -1, -300, 2**31 + 6, -(2**62), 2.5, 1e39, math.inf, math.nan]
CALLS = {
    "clamp_min": lambda x, number: x.clamp_min(number),
    "clamp_max": lambda x, number: x.clamp_max(number),
    "clamp": lambda x, number: x.clamp(1, number),
    "clamp with a float bound": lambda x, number: x.clamp(number, 5.5),
    "lt": lambda x, number: x < number,
    "eq": lambda x, number: x == number,
    "where": lambda x, number: torch.where(x != 0, x, number),
    "masked_fill": lambda x, number: x.masked_fill(x != 0, number),
    "full_like": lambda x, number: torch.full_like(x, number),
    "pow": lambda x, number: x**number,
    "add": lambda x, number: x.add(x, alpha=number),
    "add of a float": lambda x, number: x.float().add(x, alpha=number),
    "add of a number": lambda x, number: x.add(number, alpha=2),
    "sub of a float": lambda x, number: x.double().sub(x, alpha=number),
    "addcmul": lambda x, number: x.addcmul(x, x, value=number),
    "addcmul of a float": lambda x, number: x.float().addcmul(x, x, value=number),
    "nan_to_num": lambda x, number: (x / 0).nan_to_num(number, number, number),
}


def assert_matches_eager(function, x):
    expected, actual = attempt(function, x), attempt(prims.map, function, x)
    if isinstance(expected, Exception):
        assert type(actual) is type(expected), (expected, actual)
    else:
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.float32], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_number_outside_the_dtype(name, dtype):
    x = torch.tensor([0, 1, 7, 100, -3]).to(dtype)
    for number in NUMBERS:
        assert_matches_eager(lambda element, number=number: CALLS[name](element, number), x)


@pytest.mark.parametrize("alpha", [True, False, 0, 2, -1, 2.5])
def test_alpha_does_not_promote_bools(alpha):
    assert_matches_eager(lambda x: x.add(~x, alpha=alpha), torch.tensor([False, True]))


def test_half_precision_is_rounded_once():
    x = torch.tensor([0, 40000], dtype=torch.float16)
    assert prims.map(lambda a: a.sub(a, alpha=2), x).tolist() == [0, -40000]
    assert prims.map(lambda a: a.addcmul(a, a, value=-1 / 40000), x).tolist() == [0, 0]
    assert prims.map(lambda a: a.lerp(a, 1e5), x).tolist() == [0, 40000]
