"""Result buffers. The page faults of a fresh large one cost several times what filling it does.

So the latest large results are remembered, and the storage of one that nothing uses any more is
given to the next result of its size. A fresh one asks for huge pages, as NumPy's arrays do.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ....meta import TensorMeta
from ...torch_private import empty_on_cpu, storage_users

_SMALLEST = 4 << 20
MOST_REMEMBERED_BYTES = int(os.environ.get("PRIMREFS_REUSE_BYTES", 2**30))
_reuses = ContextVar("reuses", default=True)

_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_libc: Any = _HUGE_PAGES and ctypes.CDLL(None)


class _Buffer:
    def __init__(self, size: int) -> None:
        self.size, self.storage = size, torch.UntypedStorage(size, device="cpu")
        self._own_holders = self._holders()
        if _HUGE_PAGES is not None:
            start = self.storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _HUGE_PAGES)

    def _holders(self) -> tuple[int, int]:
        return storage_users(self.storage), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self._holders() == self._own_holders

    def is_as_new(self) -> bool:
        """A user may have resized it, shared it, or fixed it in place for NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()


# Oldest first. Threads share it without a lock: a buffer belongs to the one that removes it.
_remembered: collections.deque[_Buffer] = collections.deque()


def _take_idle(size: int | None = None) -> _Buffer | None:
    for buffer in reversed(_remembered.copy()):
        if size in (None, buffer.size):
            with contextlib.suppress(ValueError):
                _remembered.remove(buffer)
                if buffer.is_idle():
                    return buffer
                _remembered.append(buffer)
    return None


def _fresh(size: int) -> _Buffer:
    """What we hold grows only when none of it is idle."""
    owed = size
    while owed > 0 and (idle := _take_idle()):
        owed -= idle.size
        del idle
    return _Buffer(size)


@contextlib.contextmanager
def reusing(reuses: bool) -> Iterator[None]:
    """Whether the allocators made inside the block reuse buffers."""
    token = _reuses.set(reuses)
    try:
        yield
    finally:
        _reuses.reset(token)


def is_reused(like: TensorMeta) -> bool:
    return like.numel() * like.dtype.itemsize >= _SMALLEST and _reuses.get()


def allocator(like: TensorMeta) -> Callable[[], torch.Tensor]:
    """Makes uninitialised tensors. `like` has no gaps."""
    if is_reused(like):
        return functools.partial(_allocate_large, like, like.numel() * like.dtype.itemsize)
    return functools.partial(empty_on_cpu, like.shape, like.strides, like.dtype)


def _allocate_large(like: TensorMeta, size: int) -> torch.Tensor:
    buffer = _take_idle(size)
    if buffer is None or not buffer.is_as_new():
        buffer = _fresh(size)
    result = empty_on_cpu((0,), (1,), like.dtype)
    result.set_(buffer.storage, 0, like.shape, like.strides)
    _remembered.append(buffer)
    with contextlib.suppress(IndexError):
        while sum(buffer.size for buffer in _remembered.copy()) > MOST_REMEMBERED_BYTES:
            _remembered.popleft()
    return result
