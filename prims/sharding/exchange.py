"""What the ranks send one another. Tensors go as bytes, so any dtypes can share a message."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import Axes, Cut, own_rank, rank_count
from .torch_private import all_gather, all_reduce, all_to_all


def _as_bytes(x: Tensor) -> Tensor:
    flat = x.resolve_conj().resolve_neg().flatten()
    flat = flat.to(torch.uint8) if x.dtype == torch.bool else flat
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data != 0 if dtype == torch.bool else data.view(dtype)


def from_all(parts: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """Every rank's `parts` along a new first dim, in rank order. One round for each axis."""
    count = rank_count(axes)
    # Widest first, so that each part starts at a multiple of its own width.
    order = sorted((i for i, x in enumerate(parts) if x.numel()), key=lambda i: -parts[i].itemsize)
    results = [x.expand(count, *x.shape) for x in parts]
    if not order:
        return results
    pieces = [_as_bytes(parts[i]) for i in order]
    padding = -sum(x.shape[0] for x in pieces) % parts[order[0]].itemsize
    data = torch.cat([*pieces, pieces[0].new_zeros(padding)])[None]
    for axis in reversed(axes):
        data = all_gather(data, axis.size, axis.group)
    start = 0
    for i, piece in zip(order, pieces, strict=True):
        x = parts[i]
        values = _from_bytes(data, x.dtype).narrow(1, start // x.itemsize, x.numel())
        results[i] = values.reshape(count, *x.shape)
        start += piece.shape[0]
    return results


def summed(counts: Tensor, axes: Axes) -> Tensor:
    """The sum over ranks of integers, which is the same in any order."""
    for axis in axes:
        counts = all_reduce(counts, "sum", axis.group)
    return counts


def joined(x: Tensor, dim: int, cut: Cut) -> Tensor:
    """All of a dim that is `cut`."""
    rows = x.movedim(dim, 0)
    padding = rows.new_zeros(max(cut.lengths) - cut.length, *rows.shape[1:])
    (padded,) = from_all([torch.cat([rows, padding])], cut.axes)
    return torch.cat([padded[rank, :n] for rank, n in enumerate(cut.lengths)]).movedim(0, dim)


def dealt(x: Tensor, dim: int, old: Cut, new: Cut) -> Tensor:
    """A dim cut anew over the same one axis. Only the elements that change ranks travel."""
    (axis,), rank, rows = old.axes, own_rank(old.axes), x.movedim(dim, 0)
    row_bytes = rows.shape[1:].numel() * x.itemsize
    if not row_bytes:
        return rows.new_empty(new.length, *rows.shape[1:]).movedim(0, dim)

    def shared(mine: range, theirs: Sequence[range]) -> list[int]:
        overlaps = (range(max(mine.start, r.start), min(mine.stop, r.stop)) for r in theirs)
        return [len(overlap) * row_bytes for overlap in overlaps]

    sent, received = shared(old.runs[rank], new.runs), shared(new.runs[rank], old.runs)
    data = all_to_all(_as_bytes(rows), received, sent, axis.group)
    return _from_bytes(data, x.dtype).reshape(new.length, *rows.shape[1:]).movedim(0, dim)
