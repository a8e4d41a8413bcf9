"""Generated Triton modules load whatever the state of the cache."""

import os
import sys

import pytest
import torch
from triton_harness import needs_triton, on_triton

from primrefs import prims
from primrefs.prims import prim
from primrefs.prims.kernels.triton import runtime


def run_exp(x):
    prim.forget_plans()
    runtime.load_module.cache_clear()
    runtime._compile_kernel.cache_clear()
    return prims.map(torch.exp, x)


@on_triton
@pytest.mark.parametrize("cache", ["empty", "damaged", "unwritable"])
def test_a_module_runs_whatever_the_cache_holds(device, cache, tmp_path):
    x = torch.randn(1024, device=device)
    if cache == "unwritable":
        (tmp_path / "cache").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIMREFS_CACHE_DIR", str(tmp_path / "cache"))
        run_exp(x)
        stored = list(tmp_path.glob("cache/*"))
        assert len(stored) == (cache != "unwritable")
        assert all("libdevice.exp" in path.read_text() for path in stored)
        if cache == "damaged":
            stored[0].write_text(stored[0].read_text()[:100])
        torch.testing.assert_close(run_exp(x), x.exp())


@needs_triton
def test_the_interpreter_stays_in_its_own_process():
    assert "TRITON_INTERPRET" not in os.environ
    assert runtime.get_unavailable_reason() is None


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "could not import Triton" in runtime.get_unavailable_reason()


@needs_triton
def test_a_missing_c_compiler_is_named(monkeypatch):
    class DriverWithoutCompiler:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("triton.runtime.driver", DriverWithoutCompiler())
    assert "install a C compiler" in runtime.get_unavailable_reason()
