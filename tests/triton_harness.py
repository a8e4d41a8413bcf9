"""Runs a test's Triton kernels in the interpreter and on a GPU, or captures their programs.

@on_triton
def test_sum(device):
    assert_matches_portable(lambda x: refs.sum(x, 1), torch.randn(5, 300, device=device))

def test_sum_has_one_launch():
    (program,) = capture_programs(lambda: refs.sum(torch.empty(512, 4096), 1))
    assert len(program.launches) == 1
"""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from unittest import mock

import pytest
import torch

from primrefs.meta import dtypes
from primrefs.prims import prim
from primrefs.prims.kernels import backends
from primrefs.prims.kernels.triton import BACKEND, TritonBackend, runtime
from primrefs.prims.kernels.triton.program import Buffer

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)
needs_gpu = pytest.mark.gpu  # conftest.py skips these tests without a GPU
_DEVICES = [pytest.param("cpu", id="interpreter"), pytest.param("cuda", marks=needs_gpu)]


class InterpreterBackend(TritonBackend):
    """Runs programs on CPU tensors, in a process that has loaded `triton_interpreter`."""

    def compile(self, program):
        def run(operands):
            outputs = runtime.allocate_buffers(program, operands[0].device)
            buffers = [
                torch.view_as_real(x) if x.is_complex() else x for x in (*operands, *outputs)
            ]
            for launch in program.launches:
                arguments = [
                    buffers[x.index] if isinstance(x, Buffer) else x
                    for x in launch.arguments.values()
                ]
                kernel = runtime.load_kernel(launch.kernel)
                kernel[(launch.program_count,)](*arguments, **launch.constants)
            return outputs[: len(program.results)]

        return run


@contextlib.contextmanager
def use_backends(**by_device_type):
    """Send every direct call to the given backend, or with None to the portable path."""
    prim.forget_plans()
    try:
        with (
            mock.patch.dict(backends.OVERRIDES, by_device_type),
            mock.patch.object(backends, "MIN_ELEMENTS", 1),
        ):
            yield
    finally:
        prim.forget_plans()


def override_config(**changes):
    """Inside an `on_triton` test or `capture_programs`, change fields of the TritonConfig."""
    return use_backends(
        **{
            device_type: replace(backend, config=replace(backend.config, **changes))
            for device_type, backend in backends.OVERRIDES.items()
        }
    )


def _forget_monoids():
    """They are cached by device, which here is the CPU either way."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("primrefs.refs.", "primrefs.prims.recurrence")):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()


@contextlib.contextmanager
def _emulate_gpu(cpu_backend):
    """Refs pick the accumulators that they would on a GPU, and run on Triton."""
    widest = dtypes.widest_dtype
    on_gpu = mock.patch.object(dtypes, "widest_dtype", lambda d, _: widest(d, torch.device("cuda")))
    costly_fallback = mock.patch("primrefs.refs.pipeline.has_costly_fallback", lambda _: True)
    _forget_monoids()
    try:
        with on_gpu, costly_fallback, use_backends(cpu=cpu_backend, cuda=BACKEND):
            yield
    finally:
        _forget_monoids()


def _start_interpreter():
    torch.set_num_threads(1)
    importlib.import_module("triton_interpreter").install()


@functools.cache
def _interpreter():
    """A process of its own, since Triton reads TRITON_INTERPRET once, on import."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool.submit(int).result()
    return pool


def _run(module, name, arguments):
    torch.manual_seed(0)
    with _emulate_gpu(InterpreterBackend()):
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def on_triton(test):
    """Run a test that takes `device` in the interpreter and on a GPU. Its arguments must pickle."""

    @functools.wraps(test)
    def run(**arguments):
        call = test.__module__, test.__name__, arguments
        if arguments["device"] == "cuda":
            return _run(*call)
        try:
            return _interpreter().submit(_run, *call).result()
        except BrokenProcessPool:
            _interpreter.cache_clear()
            raise

    return needs_triton(pytest.mark.parametrize("device", _DEVICES)(run))


def assert_matches_portable(function, *operands, **tolerances):
    actual = function(*operands)
    with use_backends(cpu=None, cuda=None):
        expected = function(*operands)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True, **tolerances)


def capture_programs(call):
    """Return the KernelPrograms that `call()` launches on CPU tensors. None is executed."""
    programs = []

    class CapturingBackend(TritonBackend):
        def compile(self, program):
            def run(operands):
                programs.append(program)
                outputs = runtime.allocate_buffers(program, operands[0].device)
                return outputs[: len(program.results)]

            return run

    with _emulate_gpu(CapturingBackend()):
        call()
    return programs
