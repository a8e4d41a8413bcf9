"""Dimension arguments: from what users write to the canonical form that prims take."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import refusal
from .sizes import Shape, Size

type Dims = tuple[int, ...]
type DimsLike = int | Sequence[int] | None


def canonical_dim(dim: Any, ndim: int) -> int:
    """`dim` counted from the front. As in torch, a 0-d tensor takes 0 and -1."""
    if type(dim) is not int:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise refusal(TypeError, f"dim must be an int, but got {dim!r}")
        dim = operator.index(dim)
    span = ndim or 1
    if not -span <= dim < span:
        raise refusal(
            IndexError,
            f"Dimension out of range (expected to be in range of [{-span}, {span - 1}], "
            f"but got {dim})",
        )
    return dim % span


def canonical_dims(dims: DimsLike, ndim: int) -> Dims:
    """The sorted dims of a torch reduction, where None and () both mean all of them."""
    if dims is None:
        return tuple(range(ndim))
    listed = dims if isinstance(dims, (tuple, list)) else (dims,)
    seen: list[int] = []
    for given in listed:
        dim = canonical_dim(given, ndim)
        if dim in seen:
            raise refusal(
                RuntimeError, f"dim {dim} appears multiple times in the list of dims; list it once"
            )
        seen.append(dim)
    return tuple(sorted(seen)) if seen and ndim else tuple(range(ndim))


def is_empty_list(dims: DimsLike) -> bool:
    return isinstance(dims, (tuple, list)) and not dims


def each_dim(dims: DimsLike, ndim: int) -> Iterator[int]:
    """`canonical_dims` one at a time and as given, so that checks of each fail in eager's order."""
    if dims is None or is_empty_list(dims) or not ndim:
        yield from canonical_dims(dims, ndim)
    else:
        for dim in dims if isinstance(dims, (tuple, list)) else (dims,):
            yield canonical_dim(dim, ndim)


def check_canonical(dims: Sequence[int], ndim: int) -> None:
    """Prims are strict: dims are distinct, ascending and counted from the front."""
    previous = -1
    for dim in dims:
        if not 0 <= dim < ndim:
            raise refusal(
                IndexError, f"dim {dim} is not in [0, {ndim}); prims count dims from the front"
            )
        if dim <= previous:
            raise refusal(ValueError, f"dims {tuple(dims)} must be distinct and ascending")
        previous = dim


def other_dims(dims: Sequence[int], ndim: int) -> Dims:
    return tuple([dim for dim in range(ndim) if dim not in dims])


def reduced_shape(shape: Sequence[Size], dims: Sequence[int], keepdim: bool = False) -> Shape:
    if keepdim:
        return tuple([1 if dim in dims else size for dim, size in enumerate(shape)])
    return tuple([size for dim, size in enumerate(shape) if dim not in dims])


def inverse_permutation(permutation: Sequence[int]) -> Dims:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
