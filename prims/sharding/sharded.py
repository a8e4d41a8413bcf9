"""Sharded: the operand that prims see in place of a tensor that lies on several ranks.

Autograd sees only the local tensors. The cotangent of one is the same part of the whole cotangent,
so what every rank holds alike has a cotangent that every rank holds alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...meta import Dims, Size, dense_strides, reduced_shape, sizes
from ..movement import reshape
from ..reducing import total
from . import exchange
from .layout import Dim, Layout, axes_of, common, length_of, replaced, size_of, whole


class Sharded:
    """This rank's part of a tensor. Along a dim that was broadcast, `local` has one element."""

    def __init__(self, local: Tensor, layout: Layout, limit: Size | None = None) -> None:
        self.local, self.layout = local, layout
        self.limit = limit  # for the values of an iota, a number above them all
        self.shape = tuple(size_of(dim) for dim in layout)
        self.ndim, self.dtype, self.device = len(layout), local.dtype, local.device

    @staticmethod
    def of(x: "Sharded | Tensor") -> "Sharded":
        """A plain tensor is taken to be the same on every rank."""
        return x if isinstance(x, Sharded) else Sharded(x, tuple(map(whole, x.shape)))

    @property
    def requires_grad(self) -> bool:
        return self.local.requires_grad

    def numel(self) -> Size:
        return sizes.product(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        """Not the local strides: refs choose by these, and every rank must choose alike."""
        return dense_strides(self.shape) if dim is None else dense_strides(self.shape)[dim]

    def is_contiguous(self) -> bool:
        return True

    def detach(self) -> "Sharded":
        return Sharded(self.local.detach(), self.layout)

    def flatten(self) -> "Sharded":
        return reshape(self, (self.numel(),))

    def tolist(self) -> Any:
        return self.whole_along(range(self.ndim)).local.tolist()

    def any(self) -> bool:
        """The same on every rank, so that they all refuse a value that one of them holds."""
        found = self.to(self.layout).local.count_nonzero()[None]
        return bool(exchange.summed(found, axes_of(sum(self.layout, ()))))

    @property
    def repeated(self) -> Dims:
        """The dims that were broadcast, and are not yet filled in."""
        return tuple(
            index
            for index, dim in enumerate(self.layout)
            if not axes_of(dim)
            and sizes.known(self.local.shape[index], "==", 1)
            and not sizes.known(self.shape[index], "==", 1)
        )

    def to(self, layout: Layout) -> "Sharded":
        """The same tensor in `layout`, with nothing left broadcast."""
        if layout == self.layout and not self.repeated:
            return self
        return Sharded(_Redistribute.apply(self.local, self.layout, layout), layout)  # pyright: ignore

    def whole_along(self, dims: Sequence[int]) -> "Sharded":
        layout = [whole(size_of(dim)) if i in dims else dim for i, dim in enumerate(self.layout)]
        return self.to(tuple(layout))


def aligned(operands: Sequence[Sharded]) -> list[Sharded]:
    """Same-shaped operands, all cut alike."""
    layout = common([x.layout for x in operands])
    return [x.to(layout) for x in operands]


def aligned_beside(operands: Sequence[Sharded], index: int) -> list[Sharded]:
    """Operands that are cut alike but for dim `index`, along which each keeps its own cuts."""
    taken = {axis for x in operands for axis in axes_of(x.layout[index])}

    def beside(x: Sharded) -> Layout:
        free = [d if taken.isdisjoint(axes_of(d)) else whole(size_of(d)) for d in x.layout]
        return replaced(tuple(free), index, whole(1))

    layout = common([beside(x) for x in operands])
    return [x.to(replaced(layout, index, x.layout[index])) for x in operands]


def _joined(x: Tensor, index: int, dim: Dim) -> Tensor:
    x = x.reshape(*x.shape[:index], *(cut.length for cut in dim), *x.shape[index + 1 :])
    for offset, cut in enumerate(dim):
        x = exchange.joined(x, index + offset, cut) if cut.axes else x
    return x.flatten(index, index + len(dim) - 1)


def _own_part(x: Tensor, index: int, dim: Dim) -> Tensor:
    x = x.reshape(*x.shape[:index], *(cut.size for cut in dim), *x.shape[index + 1 :])
    for offset, cut in enumerate(dim):
        x = x.narrow(index + offset, cut.start, cut.length)
    return x.flatten(index, index + len(dim) - 1)


def _is_recut(old: Dim, new: Dim) -> bool:
    """Whether the dim stays on its one axis, and only the borders between ranks move."""
    return len(old) == len(new) == len(axes_of(old)) == 1 and axes_of(old) == axes_of(new)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Layout, target: Layout) -> Tensor:
        ctx.source, ctx.target, ctx.repeated = source, target, Sharded(x, source).repeated
        changes = [
            (index, old, new)
            for index, (old, new) in enumerate(zip(source, target, strict=True))
            if old != new and index not in ctx.repeated
        ]
        # All that is gathered comes first, since an axis may leave one dim for another.
        for index, old, new in changes:
            if _is_recut(old, new):
                x = exchange.dealt(x, index, old[0], new[0])
            elif axes_of(old):
                x = _joined(x, index, old)
        for index, old, new in changes:
            if axes_of(new) and not _is_recut(old, new):
                x = _own_part(x, index, new)
        return x.expand([length_of(dim) for dim in target])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:  # pyright: ignore
        share, repeated = Sharded(cotangent, ctx.target), ctx.repeated
        share = reshape(total(share, repeated), reduced_shape(share.shape, repeated, keepdim=True))
        compact = [whole(1) if i in repeated else dim for i, dim in enumerate(ctx.source)]
        return share.to(tuple(compact)).local, None, None
