"""Compiles printed C++ into a shared library, and caches it on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..cache import cache_directory, store
from ..interface import ToolchainError

# No contraction: `x * y` must round the same way in every pass, as it does in eager.
_FLAGS = (
    "-std=c++17 -O2 -fPIC -fopenmp -fwrapv -fno-math-errno -fno-trapping-math -ffp-contract=off"
)
_DIGEST_BYTES = hashlib.sha256().digest_size
_PROBE = "#include <omp.h>\n#if !defined(__clang__) && __GNUC__ < 9\n#error needs GCC 9\n#endif\n"
_LINK_PROBE = '#include <omp.h>\nextern "C" int probe() { return omp_get_max_threads(); }\n'


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    macros: str  # the predefined ones, which name the compiler and the instruction set

    @property
    def vector_bytes(self) -> int:
        return 64 if "__AVX512BW__" in self.macros else 32 if "__AVX2__" in self.macros else 16


def _run(command: tuple[str, ...], source: str) -> str:
    done = subprocess.run(
        [*command, "-x", "c++", "-"], input=source, capture_output=True, text=True
    )
    if done.returncode:
        raise OSError(f"{shlex.join(command)} failed:\n{done.stderr[:4000]}")
    return done.stdout


@functools.cache
def toolchain() -> Toolchain:
    """Raises OSError if there is no usable compiler."""
    architecture = os.environ.get("PRIMREFS_CPU_ARCH", "native")
    command = (
        *shlex.split(os.environ.get("CXX", "g++")),
        *_FLAGS.split(),
        f"-march={architecture}",
    )
    macros = _run((*command, "-dM", "-E"), _PROBE)
    return Toolchain(command, "\n".join(sorted(macros.splitlines())))


def missing() -> str | None:
    try:
        toolchain()
    except OSError as error:
        return f"it found no C++ compiler with OpenMP ({error}); install g++, or set CXX"
    try:
        load(_LINK_PROBE)
    except ToolchainError as error:
        return str(error)
    return None


def _is_intact(binary: bytes) -> bool:
    """A library ends in its own digest, since loading a truncated one kills the process."""
    return hashlib.sha256(binary[:-_DIGEST_BYTES]).digest() == binary[-_DIGEST_BYTES:]


def _build_library(source: str, cached: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="primrefs") as scratch:
        built = Path(scratch) / cached.name
        _run((*toolchain().command, "-shared", "-o", str(built)), source)
        binary = built.read_bytes()
        store(binary + hashlib.sha256(binary).digest(), cached)
        return ctypes.CDLL(str(built))


@functools.cache
def load(source: str) -> ctypes.CDLL:
    """The library built from `source`. Calls into it release the GIL."""
    key = hashlib.sha256(repr((source, toolchain())).encode()).hexdigest()
    cached = cache_directory() / f"{key[:40]}.so"
    with contextlib.suppress(OSError):
        if _is_intact(cached.read_bytes()):
            return ctypes.CDLL(str(cached))
    try:
        return _build_library(source, cached)
    except OSError as error:
        raise ToolchainError(
            f"it could not build or load a C++ kernel ({error}); check CXX and its OpenMP library"
        ) from error
