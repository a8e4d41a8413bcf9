"""The prims that cut, join and pick along one dim."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..meta import Shape, Size, TensorLike, TensorMeta, check_canonical, dtypes, refusal, sizes
from .mapping import zeros
from .prim import Maybe, Prim, define
from .torch_private import outside_autocast

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def resized(shape: Sequence[Size], dim: int, size: Size) -> Shape:
    check_canonical((dim,), len(shape))
    return (*shape[:dim], size, *shape[dim + 1 :])


def _check_index(index: TensorLike, shape: Sequence[Size]) -> None:
    dtypes.check_dtype(index.dtype, {torch.int64}, TypeError, "the index")
    sizes.require_same_shape(index.shape, shape, "broadcast the index with broadcast_in_dim")


@define
class Slice(Prim):
    schema = "slice(Tensor a, int dim, SymInt start, SymInt length) -> Tensor"
    is_view = True

    def meta(self, operands: Maybe, dim: int, start: Size, length: Size) -> list[TensorMeta]:
        (a,) = operands
        shape = resized(a.shape, dim, length)

        def reason() -> str:
            return f"{length} elements from {start} do not lie in dim {dim} of {tuple(a.shape)}"

        sizes.require(start, ">=", 0, IndexError, reason)
        sizes.require(length, ">=", 0, IndexError, reason)
        sizes.require(start + length, "<=", a.shape[dim], IndexError, reason)
        return [TensorMeta(shape, a.dtype, a.stride(), a.device)]

    def portable(self, operands: Maybe, dim: int, start: Size, length: Size) -> list[Tensor]:
        return [operands[0].narrow(dim, start, length)]

    def batched(self, _: Size, dim: int, start: Size, length: Size) -> tuple[Size, ...]:
        return dim + 1, start, length

    def vjp(self, operands: Maybe, _: Maybe, cotangents: Maybe, __: Maybe, *params: Size) -> Maybe:
        (a,), (g,), (dim, start, length) = operands, cotangents, params
        before, after = (
            zeros(g, resized(a.shape, dim, size), a.dtype)
            for size in (start, a.shape[dim] - start - length)
        )
        return [concatenate([before, g, after], dim)]


@define
class Concatenate(Prim):
    schema = "concatenate(Tensor[] operands, int dim) -> Tensor"

    def meta(self, operands: Maybe, dim: int) -> list[TensorMeta]:
        if not operands:
            raise refusal(ValueError, "there is nothing to join; pass at least one tensor")
        first = operands[0]
        for x in operands:
            dtypes.check_dtype(x.dtype, {first.dtype}, TypeError, "an operand")
            sizes.require_same_shape(
                resized(x.shape, dim, 1), resized(first.shape, dim, 1), f"only dim {dim} may"
            )
        shape = resized(first.shape, dim, sum(x.shape[dim] for x in operands))
        return [TensorMeta(shape, first.dtype, device=first.device)]

    def portable(self, operands: Maybe, dim: int) -> list[Tensor]:
        with outside_autocast():  # which would refuse the other half dtype
            return [torch.cat(list(operands), dim).contiguous()]

    def batched(self, _: Size, dim: int) -> tuple[int]:
        return (dim + 1,)

    def vjp(self, operands: Maybe, _: Maybe, cotangents: Maybe, wanted: Maybe, dim: int) -> Maybe:
        shares, start = [], 0
        for x, is_wanted in zip(operands, wanted, strict=True):
            shares.append(slice(cotangents[0], dim, start, x.shape[dim]) if is_wanted else None)
            start = start + x.shape[dim]
        return shares

    def jvp(self, operands: Maybe, tangents: Maybe, dim: int) -> Maybe:
        pairs = zip(operands, tangents, strict=True)
        return self([zeros(x, x.shape, x.dtype) if t is None else t for x, t in pairs], dim)


@define
class Gather(Prim):
    schema = "gather(Tensor a, Tensor index, int dim) -> Tensor"

    def meta(self, operands: Maybe, dim: int) -> list[TensorMeta]:
        a, index = operands
        check_canonical((dim,), index.ndim)
        _check_index(index, resized(a.shape, dim, index.shape[dim]))
        return [TensorMeta(index.shape, a.dtype, device=a.device)]

    def portable(self, operands: Maybe, dim: int) -> list[Tensor]:
        a, index = operands
        if a.dtype in _SIGNED:  # ATen moves only the signed kind
            return [a.view(_SIGNED[a.dtype]).gather(dim, index).view(a.dtype)]
        return [a.gather(dim, index)]

    def batched(self, _: Size, dim: int) -> tuple[int]:
        return (dim + 1,)

    def residuals(self, operands: Maybe, *_: object) -> Maybe:
        return operands[1:]

    def vjp(self, operands: Maybe, saved: Maybe, cotangents: Maybe, _: Maybe, dim: int) -> Maybe:
        return scatter_add(cotangents[0], saved[0], dim, operands[0].shape[dim]), None

    def jvp(self, operands: Maybe, tangents: Maybe, dim: int) -> Maybe:
        return self([tangents[0], operands[1]], dim)


@define
class ScatterAdd(Prim):
    schema = "scatter_add(Tensor a, Tensor index, int dim, SymInt size) -> Tensor"

    def meta(self, operands: Maybe, dim: int, size: Size) -> list[TensorMeta]:
        a, index = operands
        _check_index(index, a.shape)
        return [TensorMeta(resized(a.shape, dim, size), a.dtype, device=a.device)]

    def portable(self, operands: Maybe, dim: int, size: Size) -> list[Tensor]:
        a, index = operands
        wide = a.to(dtypes.computation_dtype(a.dtype))
        totals = wide.new_zeros(resized(a.shape, dim, size))
        if a.device.type == "cpu":
            return [totals.scatter_add(dim, index, wide).to(a.dtype)]
        # scatter_add uses atomics on a GPU, where an accumulating index_put sorts instead.
        places = [
            torch.arange(n, device=a.device).view(resized([1] * a.ndim, d, n))
            for d, n in enumerate(a.shape)
        ]
        places[dim] = index
        return [totals.index_put(tuple(places), wide, accumulate=True).to(a.dtype)]

    def batched(self, _: Size, dim: int, size: Size) -> tuple[int, Size]:
        return dim + 1, size

    def residuals(self, operands: Maybe, *_: object) -> Maybe:
        return operands[1:]

    def vjp(self, _: Maybe, saved: Maybe, cotangents: Maybe, __: Maybe, *params: Size) -> Maybe:
        return gather(cotangents[0], saved[0], params[0]), None

    def jvp(self, operands: Maybe, tangents: Maybe, dim: int, size: Size) -> Maybe:
        return self([tangents[0], operands[1]], dim, size)


def slice(a: TensorLike, dim: int, start: Size, length: Size) -> TensorLike:
    """`length` elements of `a` along `dim`, from `start`.

    >>> prims.slice(torch.arange(5), 0, 1, 2).tolist()
    [1, 2]
    """
    return Slice([a], dim, start, length)[0]


def concatenate(operands: Sequence[TensorLike], dim: int) -> TensorLike:
    """Tensors of one dtype, end to end along `dim`.

    >>> prims.concatenate([torch.arange(2), torch.arange(1)], 0).tolist()
    [0, 1, 0]
    """
    return Concatenate(operands, dim)[0]


def gather(a: TensorLike, index: TensorLike, dim: int) -> TensorLike:
    """The elements of `a` at `index` along `dim`. The other dims of the two agree.

    >>> prims.gather(torch.tensor([5, 6, 7]), torch.tensor([2, 0]), 0).tolist()
    [7, 5]
    """
    return Gather([a, index], dim)[0]


def scatter_add(a: TensorLike, index: TensorLike, dim: int, size: Size) -> TensorLike:
    """The transpose of `gather`: `a` added at `index` into `size` zeros, in a fixed order.

    >>> prims.scatter_add(torch.tensor([5, 6]), torch.tensor([2, 2]), 0, 3).tolist()
    [0, 0, 11]
    """
    return ScatterAdd([a, index], dim, size)[0]
