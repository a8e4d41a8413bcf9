import pytest
import torch
from hypothesis import settings

from primrefs.prims import prim
from primrefs.prims.kernels import backends

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _with_kernels_from(monkeypatch, elements):
    monkeypatch.setattr(backends, "MIN_ELEMENTS", elements)
    prim.forget_plans()
    yield
    prim.forget_plans()


@pytest.fixture
def kernels(monkeypatch):
    """Every direct call runs a generated kernel, however small."""
    yield from _with_kernels_from(monkeypatch, 1)


@pytest.fixture
def portable(monkeypatch):
    """No direct call runs a generated kernel, however large."""
    yield from _with_kernels_from(monkeypatch, 2**62)


@pytest.fixture(params=["portable", "kernels"])
def path(request):
    request.getfixturevalue(request.param)
    return request.param
