"""The prims that only re-index one tensor, and `iota`."""

from collections.abc import Sequence

import torch

from ..meta import (
    Dims,
    Shape,
    Size,
    TensorLike,
    TensorMeta,
    check_canonical,
    inverse_permutation,
    other_dims,
    refusal,
    sizes,
)
from .prim import Maybe, Prim, define


def shifted(dims: Sequence[int]) -> Dims:
    """The same dims, behind a new leading one."""
    return tuple(dim + 1 for dim in dims)


@define
class BroadcastInDim(Prim):
    schema = "broadcast_in_dim(Tensor a, SymInt[] shape, int[] dims) -> Tensor"
    is_view = True

    def meta(self, operands: Maybe, shape: Shape, dims: Dims) -> list[TensorMeta]:
        (a,) = operands
        check_canonical(dims, len(shape))
        if len(dims) != a.ndim:
            raise refusal(ValueError, f"dims {dims} must place each dim of shape {tuple(a.shape)}")
        strides: list[Size] = [0] * len(shape)
        for dim, size, stride in zip(dims, a.shape, a.stride(), strict=True):
            if not sizes.known(size, "==", 1):
                sizes.require_same_shape([size], [shape[dim]], "only a size of 1 broadcasts")
                strides[dim] = stride
        return [TensorMeta(shape, a.dtype, strides, a.device)]

    def portable(self, operands: Maybe, shape: Shape, dims: Dims) -> list[torch.Tensor]:
        (a,) = operands
        for dim in other_dims(dims, len(shape)):
            a = a.unsqueeze(dim)
        return [a.expand(shape)]

    def batched(self, size: Size, shape: Shape, dims: Dims) -> tuple[Shape, Dims]:
        return (size, *shape), (0, *shifted(dims))

    def vjp(
        self, operands: Maybe, _: Maybe, cotangents: Maybe, __: Maybe, shape: Shape, dims: Dims
    ) -> Maybe:
        from .reducing import total  # a cycle: the derivative of each is the other

        (a,) = operands
        kept = [d for d, size in zip(dims, a.shape, strict=True) if not sizes.known(size, "==", 1)]
        return [reshape(total(cotangents[0], other_dims(kept, len(shape))), a.shape)]


@define
class Reshape(Prim):
    schema = "reshape(Tensor a, SymInt[] shape) -> Tensor"
    is_view = True

    def meta(self, operands: Maybe, shape: Shape) -> list[TensorMeta]:
        (a,) = operands
        result = TensorMeta(shape, a.dtype, device=a.device)
        before, after = sizes.without_ones(a.shape), sizes.without_ones(shape)
        if list(map(id, before)) != list(map(id, after)):
            sizes.require(
                sizes.product(before),
                "==",
                sizes.product(after),
                RuntimeError,
                lambda: f"shape {shape} does not hold the elements of shape {tuple(a.shape)}",
            )
        return [result]

    def portable(self, operands: Maybe, shape: Shape) -> list[torch.Tensor]:
        return [operands[0].reshape(shape)]

    def batched(self, size: Size, shape: Shape) -> tuple[Shape]:
        return ((size, *shape),)

    def vjp(self, operands: Maybe, _: Maybe, cotangents: Maybe, __: Maybe, shape: Shape) -> Maybe:
        return [reshape(cotangents[0], operands[0].shape)]


@define
class Transpose(Prim):
    schema = "transpose(Tensor a, int[] permutation) -> Tensor"
    is_view = True

    def meta(self, operands: Maybe, permutation: Dims) -> list[TensorMeta]:
        (a,) = operands
        if sorted(permutation) != list(range(a.ndim)):
            raise refusal(ValueError, f"{permutation} must list each of {a.ndim} dims once")
        shape, strides = ([values[dim] for dim in permutation] for values in (a.shape, a.stride()))
        return [TensorMeta(shape, a.dtype, strides, a.device)]

    def portable(self, operands: Maybe, permutation: Dims) -> list[torch.Tensor]:
        return [operands[0].permute(permutation)]

    def batched(self, _: Size, permutation: Dims) -> tuple[Dims]:
        return ((0, *shifted(permutation)),)

    def vjp(self, _: Maybe, __: Maybe, cotangents: Maybe, ___: Maybe, permutation: Dims) -> Maybe:
        return [transpose(cotangents[0], inverse_permutation(permutation))]


@define
class Iota(Prim):
    schema = "iota(Tensor like, SymInt length, SymInt start) -> Tensor"

    def meta(self, operands: Maybe, length: Size, start: Size) -> list[TensorMeta]:
        return [TensorMeta((length,), torch.int64, device=operands[0].device)]

    def portable(self, operands: Maybe, length: Size, start: Size) -> list[torch.Tensor]:
        return [torch.arange(length, device=operands[0].device) + start]

    def jvp(self, *_: object) -> Maybe:
        return [None]

    def _run_batched(self, _: object, __: object, *args: object) -> tuple[torch.Tensor, None]:
        return self.op(*args), None  # the same for the whole batch

    def _run_legacy_batched(self, operands: Maybe, params: tuple[Size, ...]) -> Maybe:
        return self.portable(operands, *params)


def broadcast_in_dim(a: TensorLike, shape: Sequence[Size], dims: Sequence[int]) -> TensorLike:
    """`a` repeated to fill `shape`, in which its own dims are `dims`.

    >>> prims.broadcast_in_dim(torch.tensor([1, 2]), (2, 3), (0,)).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    if isinstance(a, torch.Tensor) and sizes.has_symbol(shape):  # a weight beside a TensorMeta
        a = TensorMeta.of(a)
    return BroadcastInDim([a], tuple(shape), tuple(dims))[0]


def reshape(a: TensorLike, shape: Sequence[Size]) -> TensorLike:
    """The elements of `a`, in row-major order, in `shape`. No size is -1.

    >>> prims.reshape(torch.arange(4), (2, 2)).tolist()
    [[0, 1], [2, 3]]
    """
    return Reshape([a], tuple(shape))[0]


def transpose(a: TensorLike, permutation: Sequence[int]) -> TensorLike:
    """Dim `i` of the result is dim `permutation[i]` of `a`.

    >>> prims.transpose(torch.zeros(2, 3, 4), (2, 0, 1)).shape
    torch.Size([4, 2, 3])
    """
    return Transpose([a], tuple(permutation))[0]


def iota(like: TensorLike, length: Size, start: Size = 0) -> TensorLike:
    """`length` consecutive int64 values from `start`, on the device of `like`.

    >>> prims.iota(torch.zeros(()), 3, start=5).tolist()
    [5, 6, 7]
    """
    return Iota([like], length, start)[0]


def spread(value: TensorLike, shape: Sequence[Size], dims: Sequence[int]) -> TensorLike:
    """Undo the shape of a reduction over `dims`: `value` repeated along them, to fill `shape`."""
    return broadcast_in_dim(value, shape, other_dims(dims, len(shape))) if dims else value


def positions(like: TensorLike, shape: Sequence[Size], dims: Sequence[int]) -> TensorLike:
    """For each element of `shape`, its row-major place among `dims`."""
    extents = [shape[dim] for dim in dims]
    places = iota(like, sizes.product(extents))
    return broadcast_in_dim(places if len(dims) == 1 else reshape(places, extents), shape, dims)


def filled_with_size(like: TensorLike, shape: Sequence[Size], size: Size) -> TensorLike:
    """An int64 tensor of `shape` that holds `size`, which may be symbolic."""
    return broadcast_in_dim(reshape(iota(like, 1, size), ()), shape, ())
