"""The elementwise prims."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta import Size, TensorLike, TensorMeta, blame, dense_strides, memory_order, refusal
from . import kernels, portable
from .monoid import Elementwise
from .movement import filled_with_size
from .portable import Run
from .prim import Maybe, Prim, check_alike, check_operand, define
from .reduction import function_text, read_function
from .scalar import Expr, Function, Scalar
from .scalar.derivative import detached, pullback, pushforward
from .scalar.expr import arg, arguments, const, walk


@functools.lru_cache(maxsize=4096)
def _derivative(text: str, given: tuple[bool, ...], forward: bool) -> Function:
    """From the operands and the `given` tangents or cotangents, to the others."""
    function = read_function(text)
    seeds = arguments(function.params if forward else function.dtypes, len(function.params))
    present = [seed if is_given else None for seed, is_given in zip(seeds, given, strict=True)]
    if forward:
        results = pushforward(function.results, function.args, present)
    else:
        results = pullback(function.results, present, function.args)
    return Function.over(function.args + seeds, results)


def presence(tensors: Maybe) -> tuple[bool, ...]:
    return tuple(x is not None for x in tensors)


def only_wanted(results: Sequence[Expr], wanted: Sequence[bool]) -> list[Expr | None]:
    return [x if is_wanted else None for x, is_wanted in zip(results, wanted, strict=True)]


@define
class Map(Prim):
    schema = "map(Tensor[] operands, str function, bool contiguous) -> Tensor[]"

    def meta(self, operands: Maybe, text: str, contiguous: bool) -> list[TensorMeta]:
        function = read_function(text)
        check_alike(operands, function.params)
        like = operands[0]
        is_dense = contiguous or like.is_contiguous()
        strides = None if is_dense else dense_strides(like.shape, memory_order(*operands))
        return [TensorMeta(like.shape, dtype, strides, like.device) for dtype in function.dtypes]

    def portable(self, operands: Maybe, text: str, contiguous: bool) -> list[Tensor]:
        results = self.meta(operands, text, contiguous)
        return portable.plan_map(read_function(text), results)(operands)

    def plan(self, operands: Maybe, text: str, contiguous: bool) -> Run:
        function, results = read_function(text), self.meta(operands, text, contiguous)
        spec = kernels.FusedReductionSpec.from_map(function, operands, results)
        return kernels.compile_kernel(spec) or portable.plan_map(function, results)

    def batched(self, _: Size, *params: Any) -> tuple[Any, ...]:
        return params

    def residuals(self, operands: Maybe, results: Maybe, text: str, _: bool) -> Maybe:
        used = _derivative(text, (True,) * len(results), False).used
        return [x if index in used else None for index, x in enumerate(operands)]

    def constant_results(self, text: str, _: bool) -> list[int]:
        return detached(read_function(text).results)

    def vjp(self, _: Maybe, saved: Maybe, cotangents: Maybe, wanted: Maybe, *params: Any) -> Maybe:
        rule = _derivative(params[0], presence(cotangents), False)
        return evaluate(only_wanted(rule.results, wanted), bind(rule.args, [*saved, *cotangents]))

    def jvp(self, operands: Maybe, tangents: Maybe, text: str, _: bool) -> Maybe:
        rule = _derivative(text, presence(tangents), True)
        return evaluate(rule.results, bind(rule.args, [*operands, *tangents]))


@functools.cache
def _cast_text(source: torch.dtype, target: torch.dtype) -> str:
    return function_text(Function((source,), (Scalar(arg(0, source)).to(target).expr,)))


@define
class ConvertElementType(Prim):
    schema = "convert_element_type(Tensor a, ScalarType dtype) -> Tensor"

    def meta(self, operands: Maybe, dtype: torch.dtype) -> list[TensorMeta]:
        return Map.meta(operands, _cast_text(operands[0].dtype, dtype), False)

    def portable(self, operands: Maybe, dtype: torch.dtype) -> list[Tensor]:
        return Map.portable(operands, _cast_text(operands[0].dtype, dtype), False)

    def plan(self, operands: Maybe, dtype: torch.dtype) -> Run:
        return Map.plan(operands, _cast_text(operands[0].dtype, dtype), False)

    def batched(self, _: Size, dtype: torch.dtype) -> tuple[torch.dtype]:
        return (dtype,)

    def vjp(self, operands: Maybe, _: Maybe, cotangents: Maybe, *__: Any) -> Maybe:
        return self(cotangents, operands[0].dtype)


def operand_dtypes(operands: Sequence[TensorLike]) -> tuple[torch.dtype, ...]:
    if not operands:
        raise refusal(ValueError, "there are no operands; pass at least one tensor")
    for x in operands:
        check_operand(x)
    return tuple([x.dtype for x in operands])


def map(
    function: Callable[..., Any] | Elementwise, *operands: TensorLike, contiguous: bool = False
) -> Any:
    """`function` of the corresponding elements of same-shaped operands.

    The results are laid out like the operands, unless `contiguous`.

    >>> prims.map(lambda x, y: torch.where(x > y, x, 0), torch.arange(3), torch.ones(3)).tolist()
    [0, 0, 2]
    """
    try:
        elementwise = function if isinstance(function, Elementwise) else Elementwise(function)
        traced = elementwise.trace(operand_dtypes(operands))
    except Exception as error:
        blame(error, "prims.map")
        raise
    return traced.pack(Map(operands, traced.text, contiguous))


def convert_element_type(a: TensorLike, dtype: torch.dtype) -> TensorLike:
    """A copy of `a` in `dtype`.

    >>> prims.convert_element_type(torch.tensor([1.5]), torch.int8)
    tensor([1], dtype=torch.int8)
    """
    return ConvertElementType([a], dtype)[0]


def bind(leaves: Sequence[Expr], tensors: Maybe) -> dict[Expr, TensorLike]:
    return {leaf: x for leaf, x in zip(leaves, tensors, strict=True) if x is not None}


def leaves_of(roots: Sequence[Expr], bound: Mapping[Expr, TensorLike]) -> list[Expr]:
    """The bound nodes that `roots` read, in the order of `bound`. At least one, for its shape."""
    read = set(walk(roots, bound.__contains__))
    return [leaf for leaf in bound if leaf in read] or [next(iter(bound))]


@functools.lru_cache(maxsize=4096)
def _map_text(leaves: tuple[Expr, ...], roots: tuple[Expr, ...]) -> str:
    return function_text(Function.over(leaves, roots))


def evaluate(roots: Sequence[Expr | None], bound: Mapping[Expr, TensorLike]) -> list[Any]:
    """Expressions over same-shaped tensors, by one `map` at most. None stays None."""
    missing = tuple(dict.fromkeys(x for x in roots if x is not None and x not in bound))
    values: dict[Any, Any] = {None: None, **bound}
    if missing:
        leaves = leaves_of(missing, bound)
        results = Map([bound[leaf] for leaf in leaves], _map_text(tuple(leaves), missing), False)
        values.update(zip(missing, results, strict=True))
    return [values[root] for root in roots]


def zeros(like: TensorLike, shape: Sequence[Size], dtype: torch.dtype) -> TensorLike:
    return evaluate([const(0, dtype)], {arg(0, torch.int64): filled_with_size(like, shape, 0)})[0]
