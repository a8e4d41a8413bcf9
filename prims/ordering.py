"""The prims that order a row. The order is stable, -0.0 ties with 0.0, and NaN is greatest."""

import torch
from torch import Tensor

from ..meta import (
    Size,
    TensorLike,
    TensorMeta,
    check_canonical,
    dtypes,
    rank_outside,
    refusal,
    sizes,
)
from . import kernels
from .indexing import Gather, gather, resized, scatter_add
from .portable import Run
from .prim import Maybe, Prim, define

SORTABLE = dtypes.ORDERED | dtypes.WIDE_UNSIGNED


class _Picking(Prim):
    """Picks elements of its first operand along a dim, and gives them with their indices."""

    def batched(self, _: Size, dim: int, *params: Size | bool | None) -> tuple[object, ...]:
        return dim + 1, *params

    def residuals(self, _: Maybe, results: Maybe, *__: object) -> Maybe:
        return results[1:]

    def vjp(
        self, operands: Maybe, saved: Maybe, cotangents: Maybe, _: Maybe, dim: int, *__: object
    ) -> Maybe:
        share = scatter_add(cotangents[0], saved[0], dim, operands[0].shape[dim])
        return share, *[None] * (len(operands) - 1)

    def jvp(self, operands: Maybe, tangents: Maybe, dim: int, *params: object) -> Maybe:
        return gather(tangents[0], self(operands, dim, *params)[1], dim), None


def _picked(a: TensorLike, like: TensorLike) -> list[TensorMeta]:
    dtypes.check_dtype(a.dtype, SORTABLE)
    return [TensorMeta(like.shape, dtype, device=a.device) for dtype in (a.dtype, torch.int64)]


@define
class Kth(_Picking):
    """The dispatcher omits a `rank_bound` of None, so every rule has that default."""

    schema = (
        "kth(Tensor a, Tensor ranks, int dim, bool descending, SymInt? rank_bound=None)"
        " -> (Tensor, Tensor)"
    )

    def meta(
        self, operands: Maybe, dim: int, _: bool, rank_bound: Size | None = None
    ) -> list[TensorMeta]:
        a, ranks = operands
        if rank_bound is not None:
            sizes.require(
                rank_bound,
                ">=",
                0,
                ValueError,
                lambda: f"expected rank_bound >= 0, but got {rank_bound}",
            )
        check_canonical((dim,), ranks.ndim)
        dtypes.check_dtype(ranks.dtype, {torch.int64}, TypeError, "ranks")
        expected = resized(a.shape, dim, ranks.shape[dim])
        sizes.require_same_shape(ranks.shape, expected, "broadcast ranks with broadcast_in_dim")
        if ranks.device != a.device:
            raise refusal(
                RuntimeError, f"ranks are on {ranks.device}, but the rows on {a.device}; move them"
            )
        return _picked(a, ranks)

    def portable(
        self, operands: Maybe, dim: int, descending: bool, rank_bound: Size | None = None
    ) -> list[Tensor]:
        a, ranks = operands
        order = a.sort(stable=True, dim=dim, descending=descending).indices
        if rank_bound is not None:
            order = order.narrow(dim, 0, sizes.smaller(rank_bound, a.shape[dim]))
        try:
            indices = order.gather(dim, ranks)
        except (RuntimeError, IndexError) as error:
            if "out of bounds" not in str(error) and order.shape[dim]:
                raise
            raise rank_outside(a.shape[dim], rank_bound) from error
        return [*Gather.portable([a, indices], dim), indices]

    def plan(
        self, operands: Maybe, dim: int, descending: bool, rank_bound: int | None = None
    ) -> Run:
        params = dim, descending, rank_bound
        spec = kernels.SelectSpec(tuple(operands), tuple(self.meta(operands, *params)), *params)
        return kernels.compile_kernel(spec) or super().plan(operands, *params)


@define
class Sort(_Picking):
    schema = "sort(Tensor a, int dim, bool descending) -> (Tensor, Tensor)"

    def meta(self, operands: Maybe, dim: int, _: bool) -> list[TensorMeta]:
        (a,) = operands
        check_canonical((dim,), a.ndim)
        return _picked(a, a)

    def portable(self, operands: Maybe, dim: int, descending: bool) -> list[Tensor]:
        return list(operands[0].contiguous().sort(stable=True, dim=dim, descending=descending))

    def plan(self, operands: Maybe, dim: int, descending: bool) -> Run:
        """Sorting is selecting every rank."""
        (a,), results = operands, self.meta(operands, dim, descending)
        ranks = TensorMeta(a.shape, torch.int64, resized([0] * a.ndim, dim, 1), a.device)
        kernel = kernels.compile_kernel(
            kernels.SelectSpec((a, ranks), (*results,), dim, descending)
        )
        if kernel is None:
            return super().plan(operands, dim, descending)

        def run(tensors: Maybe) -> list[Tensor]:
            every = torch.arange(a.shape[dim], device=a.device)
            return kernel([tensors[0], every.as_strided(ranks.shape, ranks.strides)])

        return run


def kth(
    a: TensorLike,
    ranks: TensorLike,
    dim: int,
    *,
    descending: bool = False,
    rank_bound: Size | None = None,
) -> tuple[TensorLike, TensorLike]:
    """The values and indices that `sort` would put at `ranks`, found without sorting.

    `ranks` is int64, counts from 0 and has the shape of `a` but for `dim`. With `rank_bound`,
    every rank must also be less than it, which lets a GPU run a top-k without reading the ranks.

    >>> prims.kth(torch.tensor([7, 3, 9, 3]), torch.tensor([1, 3]), 0)
    (tensor([3, 9]), tensor([3, 2]))
    """
    bound = () if rank_bound is None else (sizes.as_size(rank_bound, "rank_bound"),)
    values, indices = Kth([a, ranks], dim, descending, *bound)
    return values, indices


def sort(a: TensorLike, dim: int, *, descending: bool = False) -> tuple[TensorLike, TensorLike]:
    """`a` in order along `dim`, and where each value came from. Ties keep their order.

    >>> prims.sort(torch.tensor([3, 7, 3]), 0, descending=True)
    (tensor([7, 3, 3]), tensor([1, 0, 2]))
    """
    values, indices = Sort([a], dim, descending)
    return values, indices
