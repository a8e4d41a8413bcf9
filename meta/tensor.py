"""TensorMeta: all that is known of a tensor but its data."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .dims import Dims
from .dtypes import dtype_name
from .errors import refusal
from .sizes import Shape, Size, as_size, at_least_one, hint, known, product

_CPU = torch.device("cpu")

# A Tensor, a TensorMeta or another operand of prims: .shape, .ndim, .dtype, .device, .stride()
type TensorLike = Any


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with dims laid out outermost first in `order`."""
    strides: list[Size] = [1] * len(shape)
    inside_out = reversed(range(len(shape)) if order is None else order)
    for inner, dim in itertools.pairwise(inside_out):
        strides[dim] = product((strides[inner], at_least_one(shape[inner])))
    return tuple(strides)


def memory_order(*tensors: TensorLike) -> Dims:
    """The dims of same-shaped tensors from outermost to innermost. Earlier tensors decide."""
    shape = [hint(size) for size in tensors[0].shape]
    layouts = [[hint(stride) for stride in tensor.stride()] for tensor in tensors]

    def is_outside(dim: int, other: int) -> bool | None:
        for strides in layouts:
            if strides[dim] and strides[other]:  # a broadcast dim has no place in memory
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] != shape[other]:
                    return shape[dim] > shape[other]
        return None

    order: list[int] = []
    for dim in range(len(shape)):
        place = len(order)
        for candidate in reversed(range(len(order))):
            outside = is_outside(dim, order[candidate])
            if outside is False:
                break
            if outside:
                place = candidate
        order.insert(place, dim)
    return tuple(order)


def _checked_size(given: Any) -> Size:
    size = as_size(given, "a size of a TensorMeta, if not a symbol,")
    if type(size) is int and size < 0:
        raise refusal(
            ValueError, f"TensorMeta got the size {size}; use a non-negative int or a symbol"
        )
    return size


class TensorMeta:
    """A tensor's shape, dtype, strides and device. Sizes are ints, SymInts or sympy expressions.

    >>> TensorMeta((2, 3), torch.int8).stride()
    (3, 1)
    """

    __slots__ = ("_strides", "device", "dtype", "shape")
    requires_grad = False

    def __init__(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        strides: Sequence[Size] | None = None,
        device: torch.device | str = _CPU,
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.device = torch.device(device) if isinstance(device, str) else device
        self._strides = None if strides is None else tuple(strides)
        if not isinstance(dtype, torch.dtype):
            raise refusal(TypeError, f"TensorMeta takes a torch.dtype, but got {dtype!r}")
        for size in self.shape:
            if type(size) is not int or size < 0:
                self.shape = tuple(map(_checked_size, self.shape))
                break
        if self._strides is not None and len(self._strides) != len(self.shape):
            raise refusal(
                ValueError, f"TensorMeta got strides {strides} for shape {shape}; give one a dim"
            )

    @staticmethod
    def of(tensor: TensorLike) -> "TensorMeta":
        """The description of `tensor`.

        >>> TensorMeta.of(torch.ones(2, 3).t())
        TensorMeta((3, 2), float32, strides=(1, 3))
        """
        return TensorMeta(tensor.shape, tensor.dtype, tensor.stride(), tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        if self._strides is None:  # lazily: products of sympy sizes are slow
            self._strides = dense_strides(self.shape)
        return self._strides

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return product(self.shape)

    def is_contiguous(self) -> bool:
        return self._strides is None or all(
            known(size, "==", 1) or known(stride, "==", dense)
            for size, stride, dense in zip(
                self.shape, self._strides, dense_strides(self.shape), strict=True
            )
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorMeta) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def _fields(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.strides, self.device

    def __repr__(self) -> str:
        strides = "" if self.is_contiguous() else f", strides={self.strides}"
        device = "" if self.device == _CPU else f", device='{self.device}'"
        return f"TensorMeta({self.shape}, {dtype_name(self.dtype)}{strides}{device})"
