"""`kth` and `gather` along a dim that is cut. Rounds are fixed, so a compiler can trace them."""

import torch
from torch import Tensor

from ...meta import Size, dtypes, rank_outside
from ..indexing import gather as gather_locally
from ..indexing import resized
from ..ordering import kth as kth_locally
from ..ordering import sort
from ..prim import Prim
from . import exchange
from .layout import (
    Axes,
    Cut,
    axes_of,
    lengths_of,
    one_each,
    own_rank,
    places,
    rank_count,
    replaced,
)
from .moving import Operands, along_whole_rows
from .sharded import Sharded, aligned_beside

_DIGIT_BITS = 4  # of the answer, that one round of counting settles
_PROBES = 2**_DIGIT_BITS - 1
_INDEX_BYTES = 8


def _keys(x: Tensor) -> Tensor:
    """Signed integers of the same width, in the order that `sort` gives."""
    signed = dtypes.bits_dtype(x.dtype)
    least, most = torch.iinfo(signed).min, torch.iinfo(signed).max
    if x.dtype == torch.bool:
        return x.to(signed)
    bits = x.view(signed)
    if not x.dtype.is_floating_point:
        return bits if x.dtype.is_signed else bits ^ least
    magnitude = bits & most
    return torch.where(x.isnan(), most, torch.where(bits < 0, -magnitude, magnitude))


def _key_at(keys: Tensor, ranks: Tensor, axes: Axes) -> Tensor:
    """The key at each of `ranks` among all ranks' ascending `keys`, found a digit at a time."""
    found = torch.full_like(ranks, torch.iinfo(keys.dtype).min, dtype=keys.dtype)
    digits = torch.arange(1, _PROBES + 1, dtype=keys.dtype, device=keys.device)
    for shift in reversed(range(0, 8 * keys.itemsize, _DIGIT_BITS)):
        probes = found[..., None] ^ (digits << shift)
        below = exchange.summed(_count(keys, probes.flatten(-2)), axes).reshape(probes.shape)
        found = found ^ ((below <= ranks[..., None]).sum(-1).to(keys.dtype) << shift)
    return found


def _count(keys: Tensor, probes: Tensor, *, inclusive: bool = False) -> Tensor:
    if not keys.shape[-1]:
        return torch.zeros_like(probes, dtype=torch.int64)
    return torch.searchsorted(keys, probes.contiguous(), right=inclusive)


def _pick(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """`gather`, of anything where `index` is out of range, even from no elements."""
    if not x.shape[dim]:
        x = torch.cat([x, x.new_zeros(resized(x.shape, dim, 1))], dim)
    return gather_locally(x, index.clamp(0, x.shape[dim] - 1), dim)


def _from_owners(offered: Tensor, owner: Tensor, like: Sharded, axes: Axes) -> Sharded:
    """Of the elements that the ranks offer for each place of `like`, that of its `owner`."""
    offers = Sharded(offered[None], (one_each(axes), *like.layout)).whole_along([0])
    return Sharded(gather_locally(offers.local, owner[None], 0)[0], like.layout)


def _by_counting(
    a: Sharded, ranks: Sharded, dim: int, descending: bool, rank_bound: Size | None
) -> list[Sharded]:
    """Finds the key at each rank from counts alone, and then asks its owner for the element."""
    axes, wanted = axes_of(a.layout[dim]), ranks.local.movedim(dim, -1)
    # A traced row may have no known length. A rank past its end then finds no owner.
    is_out_of_range = wanted < 0 if rank_bound is None else (wanted < 0) | (wanted >= rank_bound)
    if type(wanted) is Tensor and (is_out_of_range | (wanted >= a.shape[dim])).any():
        raise rank_outside(a.shape[dim], rank_bound)
    keys = _keys(a.local.detach().resolve_neg().movedim(dim, -1))
    keys, order = sort(~keys if descending else keys, a.ndim - 1)
    key = _key_at(keys, wanted, axes)

    # Tied elements take their places in rank order.
    first, end = _count(keys, key), _count(keys, key, inclusive=True)
    below, ties = exchange.from_all([first, end - first], axes)
    passed = below.sum(0) + ties.cumsum(0)
    owner = torch.where(is_out_of_range, rank_count(axes), (passed <= wanted).sum(0))
    index = _pick(order, end + wanted - passed[own_rank(axes)], a.ndim - 1).movedim(-1, dim)
    return [
        _from_owners(_pick(x, index, dim), owner.movedim(-1, dim), ranks, axes)
        for x in (a.local, _places(a, dim))
    ]


def _along(vector: Tensor, a: Sharded, dim: int) -> Tensor:
    """`vector` in place of each of this rank's rows of `a`."""
    shape = resized(a.local.shape, dim, vector.shape[0])
    return vector.reshape(resized([1] * a.ndim, dim, vector.shape[0])).expand(shape)


def _places(a: Sharded, dim: int) -> Tensor:
    return _along(places(a.layout[dim], a.device), a, dim)


def _by_candidates(
    a: Sharded, ranks: Sharded, dim: int, descending: bool, rank_bound: Size | None, count: int
) -> list[Sharded]:
    """For `ranks` below `count`, which only each rank's first `count` elements can have."""
    cut = Cut.of(axes_of(a.layout[dim]), [min(n, count) for n in lengths_of(a.layout[dim])])
    first = _along(torch.arange(cut.length, device=a.device), a, dim)
    values, index = kth_locally(a.local, first, dim, descending=descending, rank_bound=cut.length)
    values, indices = (
        Sharded(x, replaced(a.layout, dim, (cut,))).whole_along([dim]).local
        for x in (values, gather_locally(_places(a, dim), index, dim))
    )
    values, index = kth_locally(
        values, ranks.local, dim, descending=descending, rank_bound=rank_bound
    )
    return [Sharded(x, ranks.layout) for x in (values, gather_locally(indices, index, dim))]


def kth(
    prim: Prim, operands: Operands, dim: int, descending: bool, rank_bound: Size | None = None
) -> list[Sharded]:
    """By whichever of the two ways sends fewer bytes."""
    a, ranks = operands
    if not axes_of(a.layout[dim]):
        return along_whole_rows(prim, operands, dim, descending, rank_bound)
    limit = ranks.limit if rank_bound is None else rank_bound
    a, ranks = aligned_beside([a, ranks.whole_along([dim])], dim)
    if all(cut.known_lengths is not None for cut in a.layout[dim]):
        longest = max(lengths_of(a.layout[dim]))
        count = min(longest if limit is None else limit, longest) if ranks.numel() else 0
        rounds = 8 * a.dtype.itemsize // _DIGIT_BITS
        counted = ranks.shape[dim] * rounds * _PROBES * _INDEX_BYTES
        if count * (a.dtype.itemsize + _INDEX_BYTES) <= counted:
            return _by_candidates(a, ranks, dim, descending, rank_bound, count)
    return _by_counting(a, ranks, dim, descending, rank_bound)


def gather(prim: Prim, operands: Operands, dim: int) -> list[Sharded]:
    """A few elements come from their owners. For many, it is cheaper to gather the rows."""
    a, index = operands
    cut, *others = a.layout[dim]
    if others or not cut.axes or index.shape[dim] >= max(cut.lengths):
        return along_whole_rows(prim, operands, dim)
    a, index = aligned_beside([a, index.whole_along([dim])], dim)
    owner = sum([index.local >= run.stop for run in cut.runs], (index.local < 0) * len(cut.runs))
    return [_from_owners(_pick(a.local, index.local - cut.start, dim), owner, index, cut.axes)]
