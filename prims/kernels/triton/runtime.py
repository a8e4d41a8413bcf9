"""Compiles the launches of a `KernelProgram`, and runs them on the current CUDA stream."""

import contextlib
import functools
import hashlib
import importlib
import linecache
from collections.abc import Callable, Sequence
from subprocess import CalledProcessError
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from ....meta import dtypes
from ..cache import cache_directory, store
from .program import Buffer, Kernel, KernelProgram, Launch, LibraryKernel

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.backends.compiler import GPUTarget
    from triton.backends.driver import GPUDriver
    from triton.compiler import CompiledKernel

# No contraction, so that `x * y` rounds alike in every pass. Subnormals are kept; integers wrap.
# `debug` only enables `tl.device_assert`.
COMPILE_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "debug": True} | (
    {} if torch.version.hip else {"enable_reflect_ftz": False}
)

_FLOAT_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def get_unavailable_reason() -> str | None:
    try:
        from triton import knobs
    except ImportError as error:
        return f"it could not import Triton ({error}); install the one that your torch asks for"
    if knobs.runtime.interpret:
        return "Triton's interpreter has no libdevice; unset TRITON_INTERPRET"
    return _get_launcher_unavailable_reason() if torch.cuda.is_available() else None


def _get_launcher_unavailable_reason() -> str | None:
    """Triton's driver builds a C extension when first used, unless its cache has that."""
    from triton.runtime import driver

    try:
        _ = driver.active
    except (RuntimeError, OSError, ImportError, AssertionError, CalledProcessError) as error:
        return f"Triton could not build its launcher ({error}); install a C compiler, or set CC"
    return None


@functools.cache
def load_module(source: str) -> ModuleType:
    """Return the module that `source` defines.

    The file in the cache directory serves profilers and tracebacks; it is never executed.
    """
    name = f"primrefs_{hashlib.sha256(source.encode()).hexdigest()[:40]}"
    path = cache_directory() / f"{name}.py"
    with contextlib.suppress(OSError):
        if not path.exists():
            store(source.encode(), path)
    # Triton reads a kernel's text through `inspect`, which consults `linecache` first.
    linecache.cache[str(path)] = (len(source), None, source.splitlines(keepends=True), str(path))
    module = ModuleType(name)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def load_kernel(kernel: Kernel) -> "JITFunction":
    if isinstance(kernel, LibraryKernel):
        return getattr(importlib.import_module(kernel.module), kernel.name)
    return getattr(load_module(kernel.source), kernel.name)


def _get_argument_type(program: KernelProgram, argument: Buffer | int) -> str:
    if not isinstance(argument, Buffer):
        return "i32" if -(2**31) <= argument < 2**31 else "i64"
    dtype = program.get_pointer_dtype(argument)
    if dtype in dtypes.FLOATS:
        return f"*{_FLOAT_NAMES[dtype]}"
    return (
        "*i1" if dtype == torch.bool else f"*{'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"
    )


def get_signature(program: KernelProgram, launch: Launch) -> dict[str, str]:
    """Return the Triton type of each parameter of the kernel of `launch`."""
    types = {name: _get_argument_type(program, x) for name, x in launch.arguments.items()}
    return types | dict.fromkeys(launch.constants, "constexpr")


@functools.lru_cache(maxsize=4096)
def _compile_kernel(
    kernel: Kernel,
    signature: tuple[tuple[str, str], ...],
    constants: tuple[tuple[str, int], ...],
    num_warps: int,
    target: "GPUTarget",
    device_index: int | None,  # a CompiledKernel is loaded on one device
) -> "CompiledKernel":
    import triton

    source = triton.compiler.ASTSource(load_kernel(kernel), dict(signature), dict(constants))
    return triton.compile(source, target, {"num_warps": num_warps, **COMPILE_OPTIONS})


def compile_launch(
    program: KernelProgram, launch: Launch, target: "GPUTarget", device_index: int | None = None
) -> "CompiledKernel":
    """Compile one launch of `program` for `target`. It needs no device."""
    signature = tuple(get_signature(program, launch).items())
    constants = tuple(launch.constants.items())
    return _compile_kernel(
        launch.kernel, signature, constants, launch.num_warps, target, device_index
    )


def allocate_buffers(program: KernelProgram, device: torch.device) -> list[Tensor]:
    """Return the results of `program`, followed by its temporaries."""
    buffers = [
        torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device)
        for x in program.results
    ]
    for element_count, dtype, is_zeroed in program.temporaries:
        allocate = torch.zeros if is_zeroed else torch.empty
        buffers.append(allocate(element_count, dtype=dtype, device=device))
    return buffers


class _BoundLaunch(NamedTuple):
    run: Callable[..., None]
    arguments: list[Buffer | int]
    pointers: list[tuple[int, int]]  # the argument index and the buffer index of each


class CompiledProgram:
    """Launches cached binaries directly, without the argument analysis of `JITFunction.run`."""

    def __init__(self, program: KernelProgram) -> None:
        from triton.runtime import driver

        self._program, self._device = program, program.operands[0].device
        gpu_driver = cast("GPUDriver", driver.active)
        self._get_stream = gpu_driver.get_current_stream
        self._launches: list[_BoundLaunch] = []
        with torch.cuda.device(self._device):
            self._device_index = torch.cuda.current_device()
            target = cast("GPUTarget", gpu_driver.get_current_target())
            for launch in program.launches:
                binary = compile_launch(program, launch, target, self._device_index)
                arguments = [*launch.arguments.values(), *launch.constants.values()]
                pointers = [(i, x.index) for i, x in enumerate(arguments) if isinstance(x, Buffer)]
                run = binary[launch.program_count, 1, 1]
                self._launches.append(_BoundLaunch(run, arguments, pointers))

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        if torch.cuda.current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                return self(operands)
        buffers = allocate_buffers(self._program, self._device)
        addresses = [x.data_ptr() for x in (*operands, *buffers)]
        stream = self._get_stream(self._device_index)
        for run, arguments, pointers in self._launches:
            arguments = arguments.copy()
            for argument_index, buffer_index in pointers:
                arguments[argument_index] = addresses[buffer_index]
            run(*arguments, stream=stream)
        return buffers[: len(self._program.results)]
