"""Selects the kernel backend for a device, and decides which calls get a generated kernel."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from ..portable import Run
from .interface import KernelCompiler, KernelSpec, ToolchainError

# A direct call on fewer elements does not justify a build.
MIN_ELEMENTS = int(os.environ.get("PRIMREFS_KERNEL_MIN_ELEMENTS", 2**15))
_ignores_min_elements = ContextVar("ignores_min_elements", default=False)

# For each device type, the package that exports its `BACKEND`.
BACKEND_PACKAGES = {"cpu": "cpp", "cuda": "triton"}

# Backends that replace the default for a device type; None selects the eager rules. Launchers
# that are already cached do not see a change: call `prim.forget_plans` after one.
OVERRIDES: dict[str, KernelCompiler | None] = {}

# The device types whose backend has failed to build or load a kernel in this process.
_failed_device_types: set[str] = set()


def _warn_of_fallback(reason: str) -> None:
    warnings.warn(f"primrefs is taking its slower, portable path: {reason}", stacklevel=3)


@functools.cache
def _load_backend(package: str) -> KernelCompiler | None:
    backend: KernelCompiler = importlib.import_module(f".{package}", __package__).BACKEND
    if reason := backend.get_unavailable_reason():
        _warn_of_fallback(reason)
        return None
    return backend


def get_backend(device: torch.device) -> KernelCompiler | None:
    """Return the backend for `device`, or None if there is none or it cannot run here."""
    if device.type in OVERRIDES:
        return OVERRIDES[device.type]
    package = BACKEND_PACKAGES.get(device.type)
    return _load_backend(package) if package and device.type not in _failed_device_types else None


@contextlib.contextmanager
def ignore_min_elements() -> Iterator[None]:
    """Generate kernels at any size. Compiled code expects a build, and pays for it once."""
    token = _ignores_min_elements.set(True)
    try:
        yield
    finally:
        _ignores_min_elements.reset(token)


def compile_kernel(spec: KernelSpec) -> Run | None:
    """Return a launcher for `spec`, or None if the call should use the prim's eager rule."""
    first = spec.operands[0]
    if first.numel() < (1 if _ignores_min_elements.get() else max(MIN_ELEMENTS, 1)):
        return None
    backend = get_backend(first.device)
    try:
        return backend.compile_kernel(spec) if backend else None
    except ToolchainError as error:
        _failed_device_types.add(first.device.type)
        _warn_of_fallback(str(error))
        return None
