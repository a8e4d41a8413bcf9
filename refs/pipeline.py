"""The steps that every ref shares on its way to the strict prims."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from .. import prims
from ..meta import Dims, Size, TensorLike, canonical_dim, dtypes, reduced_shape, sizes


def reduce(monoid: prims.Monoid, operands: Any, dims: Dims, keepdim: bool) -> Any:
    """`prims.reduce` of a tensor or a sequence of them, with `keepdim`."""
    results = prims.reduce(monoid, operands, dims)
    if not (keepdim and dims):
        return results
    like = operands[0] if isinstance(operands, (tuple, list)) else operands
    return reshape_all(results, reduced_shape(like.shape, dims, keepdim=True))


def scan(monoid: prims.Monoid, x: TensorLike, dim: int) -> Any:
    """`prims.scan`, along a dim as users write it, and of a 0-d tensor too."""
    dim = canonical_dim(dim, x.ndim)
    if x.ndim:
        return prims.scan(monoid, x, dim)
    return reshape_all(prims.scan(monoid, prims.reshape(x, (1,)), 0), ())


def reshape_all(results: Any, shape: Sequence[Size]) -> Any:
    if isinstance(results, tuple):
        return tuple([prims.reshape(result, shape) for result in results])
    return prims.reshape(results, shape)


def one_dim(dim: int, ndim: int) -> Dims:
    """The dims of an op that takes exactly one."""
    dim = canonical_dim(dim, ndim)
    return (dim,) if ndim else ()


def require_elements(x: TensorLike, dims: Iterable[int], kind: type[Exception]) -> None:
    """A reduction with no identity needs something to reduce."""
    for dim in dims:
        sizes.require(
            x.shape[dim],
            ">=",
            1,
            kind,
            lambda dim=dim: (
                f"Expected reduction dim {dim} to have non-zero size, but the shape is "
                f"{tuple(x.shape)} and the operation has no identity; reduce a dim with elements"
            ),
        )


def chosen_dtype(x: TensorLike, dtype: torch.dtype | None) -> torch.dtype:
    return x.dtype if dtype is None else dtype


def follows_cpu(x: TensorLike) -> bool:
    """Whether `x` gets the CPU's dtypes and layouts, where eager's differ by device."""
    return x.device.type in ("cpu", "meta")


def has_costly_fallback(device: torch.device) -> bool:
    """Return whether a shortcut should spend a fold to stay valid on blocks of zeros.

    Where a shortcut is invalid, a CPU kernel redoes one block from the L1 cache, but a GPU kernel
    reloads all the rows of a program.
    """
    return device.type != "cpu"


def require_kernel(
    dtype: torch.dtype,
    allowed: Collection[torch.dtype],
    work: Sequence[Size],
    role: str = "the input",
) -> None:
    """Eager misses a kernel for `dtype` only if the shape `work` gives it something to do."""
    if dtype not in allowed and not (isinstance(dtype, torch.dtype) and sizes.is_empty(work)):
        dtypes.check_dtype(dtype, allowed, role=role)


def broadcast_to(x: TensorLike, shape: Sequence[Size]) -> TensorLike:
    """NumPy's broadcasting: dims line up from the end."""
    if x.ndim == len(shape) and all(map(sizes.known, x.shape, ["=="] * x.ndim, shape)):
        return x
    return prims.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def broadcast_together(*operands: TensorLike) -> list[TensorLike]:
    shape = sizes.broadcast_shapes(*(x.shape for x in operands))
    return [broadcast_to(x, shape) for x in operands]


def for_several_readers(x: TensorLike) -> TensorLike:
    """`x`, such that the gradients of several prims that read it cancel before they are rounded."""
    if x.dtype in dtypes.HALVES and x.requires_grad and torch.is_grad_enabled():
        return prims.convert_element_type(x, torch.float32)
    return x
