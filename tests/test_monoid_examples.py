"""The examples of user-defined Monoids, each against a plain loop or a library routine."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from primrefs import prims


def example(name, run_name=None):
    path = Path(__file__).parent.parent / "examples" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path), run_name=run_name))


@pytest.mark.parametrize("name", ["discounted_returns", "skew_kurtosis", "lu", "non_local_means"])
def test_runs_as_a_script(name, capsys, portable):
    example(name, "__main__")
    assert capsys.readouterr().out


def test_discounted_returns(path):
    reward = torch.randn(3, 50, dtype=torch.float64, requires_grad=True)
    done = torch.rand(3, 50) < 0.1
    future, expected = 0, []
    for t in reversed(range(50)):
        future = reward[:, t] + torch.where(done[:, t], 0, 0.9 * future + 0 * reward[:, t])
        expected.insert(0, future)
    expected = torch.stack(expected, 1)
    actual = example("discounted_returns").discounted_returns(reward, done, 0.9)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), reward) for y in (actual, expected)))


def test_skew_and_kurtosis(path):
    module = example("skew_kurtosis")
    x = torch.empty(1000, 3, dtype=torch.float64).exponential_() + 1e6
    z = (x - x.mean(0)) / x.std(0, correction=0)
    expected = (z**3).mean(0), (z**4).mean(0) - 3
    assert_close(module.skew_kurtosis(x), expected)
    assert_close(module.streamed_skew_kurtosis(x.split([0, 1, 333, 666])), expected)
    assert prims.check_laws(module.SHAPE)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_lu(dtype):
    a = torch.randn(4, 6, 6, dtype=dtype)
    a[1, :, 2] = 0
    a[2, 0, 0] = 0
    order, lower, upper = example("lu").lu(a)
    assert_close(lower @ upper, a.take_along_dim(order[..., None], -2))
    assert (lower.abs() <= 1).all()
    if not dtype.is_complex:  # LAPACK ranks complex pivots by |re| + |im|
        assert_close((lower, upper), tuple(torch.linalg.lu(a)[1:]))


def test_non_local_means(path):
    image = torch.rand(6, 7, dtype=torch.float64)
    padded, expected = np.pad(image.numpy(), 3, mode="reflect"), np.empty((6, 7))
    for y, x in np.ndindex(6, 7):
        own = padded[y + 2 : y + 5, x + 2 : x + 5]
        places = itertools.product(range(y, y + 5), range(x, x + 5))
        patches = np.array([padded[i : i + 3, j : j + 3] for i, j in places])
        weights = np.exp(-((patches - own) ** 2).mean((1, 2)) / (2 * 0.2**2))
        expected[y, x] = np.average(patches[:, 1, 1], weights=weights)
    actual = example("non_local_means").denoise(image, 0.2, patch=1, search=2)
    assert_close(actual, torch.from_numpy(expected))
