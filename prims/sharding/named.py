"""Plain local tensors as the shards of one, for a reduction over named axes."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ...meta import Dims, other_dims, refusal, sizes
from ..torch_private import in_transform
from . import exchange
from .layout import Axes, Axis, Cut, axes_of, one_each, own_rank, rank_count, replaced, whole
from .moving import Counted
from .scope import current
from .sharded import Sharded


def resolve(names: Sequence[str]) -> Axes:
    """The axes with these names, in the mesh's order."""
    scope = dict(current.scope)
    for name in names:
        if not scope:
            raise refusal(
                ValueError,
                f"axis {name!r} is a name, but no mesh is in scope; "
                "call inside `with prims.named_axes(mesh):`",
            )
        if name not in scope:
            raise refusal(
                ValueError, f"axis {name!r} is not a mesh dimension; use one of {list(scope)}"
            )
        if names.count(name) > 1:
            raise refusal(ValueError, f"duplicate value {name!r} in axis; list each axis once")
    return tuple(Axis(*axis) for name, axis in scope.items() if name in names)


def _as_rows(x: Tensor, dims: Dims) -> Tensor:
    """All of `dims` moved into the first of them, which leaves the others of size 1."""
    first, kept = dims[0], other_dims(dims, x.ndim)
    shape = [1 if dim in dims else int(size) for dim, size in enumerate(x.shape)]
    shape[first] = sizes.product(x.shape[dim] for dim in dims)
    return x.permute(*kept[:first], *dims, *kept[first:]).reshape(shape)


def _cut(rows: Tensor, dim: int, axes: Axes) -> Cut:
    """Tell the other ranks how long these rows are, and check that they agree on the rest."""
    length, rest = rows.shape[dim], [n for index, n in enumerate(rows.shape) if index != dim]
    digest = zlib.crc32(repr((rest, rows.dtype)).encode())
    facts = torch.stack([rows.new_full((), n, dtype=torch.int64) for n in (length, digest)])
    lengths, digests = exchange.from_all([facts], axes)[0].unbind(1)
    if type(lengths) is not Tensor:  # a graph is being traced
        size = Counted(integer=True, nonnegative=True)
        size.value = lengths.sum()
        return Cut(axes, size, None, lengths[: own_rank(axes)].sum(), length)
    if (digests != digest).any():
        raise refusal(
            ValueError,
            f"the ranks' inputs differ in dtype, or in the shape that is not reduced: here "
            f"{rows.dtype} and {tuple(rest)}; only the sizes of reduced axes may differ",
        )
    return Cut.of(axes, lengths.tolist())


def joined(tensors: Sequence[Tensor], dims: Dims, axes: Axes) -> list[Sharded]:
    """Same-shaped tensors, each with the ranks' elements along `dims` end to end in `dims[0]`."""
    if in_transform():
        raise refusal(
            NotImplementedError, "named axes do not work under torch.func; use torch.autograd"
        )
    rows = [_as_rows(x, dims) for x in tensors]
    layout = replaced(tuple(map(whole, rows[0].shape)), dims[0], (_cut(rows[0], dims[0], axes),))
    return [Sharded(x, layout) for x in rows]


def own_part(x: Sharded, axes: Axes) -> Tensor:
    """This rank's part of a result. If it has it all, that is a copy, so cotangents add up."""
    if any(map(axes_of, x.layout)):
        return x.to(x.layout).local
    copies = Sharded(x.local[None], (whole(rank_count(axes)), *x.layout))
    return copies.to((one_each(axes), *x.layout)).local[0].clone()
