"""A function of the scalar language as one `map`, with torch's broadcasting and promotion."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .. import prims
from ..meta import TensorLike, TensorMeta, dtypes
from ..prims.movement import filled_with_size
from ..prims.prim import INTERPRETERS
from ..prims.scalar import FUNCTIONS, Scalar, as_scalar, log
from ..prims.scalar.value import result_dtype
from ..refs.pipeline import broadcast_together

_OF_SIZES: dict[Any, Callable[..., Any]] = {
    sympy.Add: lambda *terms: functools.reduce(operator.add, terms),
    sympy.Mul: lambda *factors: functools.reduce(operator.mul, factors),
    sympy.Max: lambda *xs: functools.reduce(FUNCTIONS["maximum"], xs),
    sympy.Min: lambda *xs: functools.reduce(FUNCTIONS["minimum"], xs),
    sympy.Pow: operator.pow,
    sympy.Mod: operator.mod,
    sympy.floor: FUNCTIONS["floor"],
    sympy.log: log,
}


def is_traced(x: Any) -> bool:
    return type(x) in INTERPRETERS


def _size_tensor(like: TensorLike, size: Any) -> Any:
    """An expression of sympy sizes as a 0-d tensor, which is promoted as a number is."""
    if size.is_number:
        return int(size) if size.is_integer else float(size)
    if size.is_integer or size.is_Symbol:
        return filled_with_size(like, (), size)
    if size.func not in _OF_SIZES:
        raise NotImplementedError(f"{size.func} of a size cannot be decomposed into prims")
    parts = [_size_tensor(like, part) for part in size.args]
    return pointwise(_OF_SIZES[size.func], *(x.double() if is_traced(x) else x for x in parts))


def _promoted(arguments: list[Any], from_sizes: list[bool]) -> torch.dtype:
    """torch's promotion: tensors with dims first, then 0-d tensors, then numbers."""
    ranked: list[list[torch.dtype]] = [[], [], []]
    for x, is_size in zip(arguments, from_sizes, strict=True):
        if is_traced(x) and not is_size:
            ranked[not x.ndim].append(x.dtype)
        elif is_traced(x):
            ranked[2].append(torch.float32 if x.dtype.is_floating_point else x.dtype)
        elif isinstance(x, (int, float, complex)):
            ranked[2].append(result_dtype(x))
    strongest = (functools.reduce(torch.promote_types, rank) for rank in ranked if rank)
    return functools.reduce(_unless_of_higher_kind, strongest)


def _unless_of_higher_kind(strong: torch.dtype, weak: torch.dtype) -> torch.dtype:
    return dtypes.promoted(TensorMeta((1,), strong), TensorMeta((), weak))


def pointwise(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TensorLike:
    """A function of Scalars on tensors, numbers and sizes, broadcast and promoted as torch does."""
    given = [*args, *kwargs.values()]
    like = next(filter(is_traced, given))
    from_sizes = [isinstance(x, sympy.Basic) for x in given]
    given = [_size_tensor(like, x) if isinstance(x, sympy.Basic) else x for x in given]
    tensors = {place: x for place, x in enumerate(given) if is_traced(x)}
    common = _promoted(given, from_sizes)

    def call(scalars: tuple[Scalar, ...], dtype: torch.dtype) -> Any:
        arguments = list(given)
        for place, x in zip(tensors, scalars, strict=True):
            arguments[place] = x if x.dtype == torch.bool else x.to(dtype)
        named = dict(zip(kwargs, arguments[len(args) :], strict=True))
        return function(*arguments[: len(args)], **named)

    def element(*scalars: Scalar) -> Any:
        result = call(scalars, common)
        if result.dtype == common and common in dtypes.HALVES:  # rounded once, at the end
            return as_scalar(call(scalars, torch.float32), common)
        return result

    return prims.map(element, *broadcast_together(*tensors.values()))
