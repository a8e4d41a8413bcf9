"""Which elements of a tensor each rank holds.

Every choice between collectives is made from a layout's axes, sizes and lengths, which all ranks
agree on. Only `rank`, `start` and `length` are a rank's own.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...meta import Shape, Size, refusal, sizes


class Axis(NamedTuple):
    """A dimension of a mesh."""

    group: str  # the name of its process group
    size: int
    rank: int


type Axes = tuple[Axis, ...]  # their ranks count in row-major order


def rank_count(axes: Axes) -> int:
    return math.prod(axis.size for axis in axes)


def own_rank(axes: Axes) -> int:
    return sum(axis.rank * rank_count(axes[i + 1 :]) for i, axis in enumerate(axes))


@dataclass(frozen=True)
class Cut:
    """`size` elements, dealt in consecutive runs to the ranks of `axes`."""

    axes: Axes
    size: Size
    known_lengths: tuple[Size, ...] | None  # None in a graph that learns them as it runs
    start: Any = field(compare=False)  # then a tensor
    length: Size = field(compare=False)

    @staticmethod
    def of(axes: Axes, lengths: Sequence[Size]) -> "Cut":
        rank = own_rank(axes)
        return Cut(axes, sum(lengths), tuple(lengths), sum(lengths[:rank]), lengths[rank])

    @property
    def lengths(self) -> tuple[Size, ...]:
        if self.known_lengths is None:
            raise refusal(
                NotImplementedError,
                "this call moves elements along a named axis, and a compiled graph does not know "
                "how many the other ranks hold; call it outside torch.compile, or use a DTensor",
            )
        return self.known_lengths

    @property
    def runs(self) -> list[range]:
        ends = itertools.accumulate(self.lengths, initial=0)
        return [range(start, end) for start, end in itertools.pairwise(ends)]


# A dim is the row-major product of its cuts. It has several only after a reshape.
type Dim = tuple[Cut, ...]
type Layout = tuple[Dim, ...]


def whole(size: Size) -> Dim:
    """A dim that every rank holds all of."""
    return (Cut((), size, (size,), 0, size),)


def one_each(axes: Axes) -> Dim:
    """A dim with one element on each rank."""
    return (Cut.of(axes, [1] * rank_count(axes)),)


def axes_of(dim: Dim) -> Axes:
    return tuple(axis for cut in dim for axis in cut.axes)


def size_of(dim: Dim) -> Size:
    return sizes.product(cut.size for cut in dim)


def length_of(dim: Dim) -> Size:
    """How much of the dim this rank holds. `size_of` is all of it."""
    return sizes.product(cut.length for cut in dim)


def lengths_of(dim: Dim) -> list[Size]:
    return [math.prod(each) for each in itertools.product(*(cut.lengths for cut in dim))]


def replaced(layout: Layout, index: int, dim: Dim) -> Layout:
    return (*layout[:index], dim, *layout[index + 1 :])


def places(dim: Dim, device: torch.device) -> torch.Tensor:
    """Where in the whole dim each of this rank's elements lies."""
    first, *rest = [torch.arange(cut.length, device=device) + cut.start for cut in dim]
    for cut, inner in zip(dim[1:], rest, strict=True):
        first = (first[:, None] * cut.size + inner).flatten()
    return first


def merged(dims: Sequence[Dim]) -> Dim:
    """Consecutive dims as one, in the fewest cuts."""
    cuts: list[Cut] = []
    for cut in itertools.chain(*dims):
        if not cut.axes and sizes.known(cut.size, "==", 1):
            continue
        if cuts and not cut.axes:
            cuts[-1] = Cut.of(cuts[-1].axes, [n * cut.size for n in cuts[-1].lengths])
        else:
            cuts.append(cut)
    return tuple(cuts) or whole(1)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements, at least one, in `shape`. None if some rank's would not make a box."""
    remaining, dims = list(merged(layout)), []
    for size in shape:
        cuts = []
        while size != 1:
            cut = remaining.pop(0)
            if size % cut.size:
                inner = cut.size // size
                if cut.size % size or any(n % inner for n in cut.lengths):
                    return None
                remaining[:0] = whole(inner)
                cut = Cut.of(cut.axes, [n // inner for n in cut.lengths])
            cuts.append(cut)
            size //= cut.size
        dims.append(merged([tuple(cuts)]))
    return None if axes_of(tuple(remaining)) else tuple(dims)


def common(layouts: Sequence[Layout]) -> Layout:
    """A layout for operands that meet. It keeps the cuts of the most divided of them."""
    chosen = tuple(whole(size_of(dim)) for dim in layouts[0])
    taken: set[Axis] = set()
    for layout in sorted(layouts, key=lambda layout: -sum(len(axes_of(dim)) for dim in layout)):
        for index, dim in enumerate(layout):
            if axes_of(dim) and not axes_of(chosen[index]) and taken.isdisjoint(axes_of(dim)):
                chosen = replaced(chosen, index, dim)
                taken.update(axes_of(dim))
    return chosen
