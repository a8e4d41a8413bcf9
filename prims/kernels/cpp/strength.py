"""Rewrites expressions into equal ones that are cheaper on CPU vectors."""

import math
from collections.abc import Sequence

import torch

from ....meta import dtypes
from ...scalar import Expr, Function, Scalar, as_scalar, exp, isinf, log, where
from ...scalar.expr import apply, cast, const, rebuild, rewrite
from ...scalar.legalize import legalize
from .vector import is_lanewise

_INT32_MAX = 2**31 - 1
_SMALL = 2**16  # no sum of a leaf's worth of these leaves int32


def _as_int32(node: Expr, limit: int, far: Expr | None = None) -> Expr | None:
    """An int64 `node` in int32, if it is within `limit`, or else is `far`, which saturates."""
    if node is far:
        return const(_INT32_MAX, torch.int32)
    if node.is_const():
        return cast(node, torch.int32) if abs(node.value) < limit else None
    if node.op == "cast" and not node.args[0].dtype.is_floating_point:
        low, high = dtypes.value_range(node.args[0].dtype)
        return cast(node.args[0], torch.int32) if max(-low - 1, high) <= limit else None
    if node.op != "where":
        return None
    chosen, other = (_as_int32(branch, limit, far) for branch in node.args[1:])
    return chosen and other and apply("where", node.args[0], chosen, other)


def _constant_power(base: Scalar, exponent: float) -> Scalar:
    """In float64 the logarithm has digits to spare, and both it and exp are vectorised."""
    size = exp(log(abs(base).to(torch.float64)) * exponent).to(base.dtype)
    if exponent % 1:
        return where((base < 0) & ~isinf(base), math.nan, size)
    return size.copysign(base) if exponent % 2 else size


def _expm1(x: Scalar) -> Scalar:
    series = as_scalar(1, x.dtype)
    for k in range(9 if x.dtype == torch.float32 else 17, 1, -1):
        series = 1 + series * (x * (1 / k))
    return where(abs(x) < 0.7, x * series, exp(x) - 1)


def _tanh(x: Scalar) -> Scalar:
    shrunk = _expm1(-2 * abs(x))
    return (shrunk / (shrunk + 2)).copysign(x)


def _log1p(x: Scalar) -> Scalar:
    """The second factor undoes the rounding of `1 + x`."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


_BY_EXP_AND_LOG = {"expm1": _expm1, "tanh": _tanh, "log1p": _log1p}


def _fits(x: Expr, half: torch.dtype) -> bool:
    """Whether every value of the float32 `x` is one of `half` already."""
    if x.is_const():
        return cast(cast(x, half), x.dtype) is x
    if x.op == "cast":
        return x.args[0].dtype in (half, torch.bool)
    is_masking = x.op == "mul" and any(
        y.op == "cast" and y.args[0].dtype == torch.bool for y in x.args
    )
    picks = is_masking or x.op in ("abs", "neg", "max", "min", "where")
    return picks and all(_fits(y, half) for y in x.args if y.dtype == x.dtype)


def _cheaper(node: Expr, args: list[Expr]) -> Expr:
    if node.op == "cast" and args[0].op == "cast" and args[0].dtype in dtypes.HALVES:
        (unrounded,) = args[0].args
        if unrounded.dtype == torch.float32 and _fits(unrounded, args[0].dtype):
            return cast(unrounded, node.dtype)
    if node.op in _BY_EXP_AND_LOG:
        return _BY_EXP_AND_LOG[node.op](Scalar(args[0])).expr
    if node.op == "pow" and node.dtype == torch.float32 and args[1].is_const():
        exponent = args[1].value
        if exponent and math.isfinite(exponent):
            return _constant_power(Scalar(args[0]), exponent).expr
    return rebuild(node, args)


def prepared(roots: Sequence[Expr]) -> list[Expr]:
    """`roots`, ready to print."""
    return rewrite(legalize(roots), _cheaper)


def is_vectorised(function: Function) -> bool:
    return not any(map(is_lanewise, prepared_function(function).nodes))


def prepared_function(function: Function) -> Function:
    return Function(function.params, tuple(prepared(function.results)))


def leaf_folds(roots: Sequence[Expr], length: Expr, position: Expr | None) -> list[Expr]:
    """Folds over a short run of `length` elements, whose counts and `position` fit in int32."""
    last = const(2**63 - 1, torch.int64)

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if node.op == "fold_add" and args[0].is_const():
            return apply("mul", args[0], cast(length, node.dtype))
        if node.op == "fold_add" and node.dtype == torch.int64:
            narrow = _as_int32(args[0], _SMALL)
            return cast(apply(node.op, narrow), node.dtype) if narrow else rebuild(node, args)
        if node.op == "fold_min" and position and _picks(args[0], {position, last}):
            narrow = _as_int32(args[0], _INT32_MAX, last)
            assert narrow is not None
            first = Scalar(apply(node.op, narrow))
            return where(first == _INT32_MAX, Scalar(last), first).expr
        return rebuild(node, args)

    return rewrite(roots, rule)


def _picks(node: Expr, among: set[Expr]) -> bool:
    return node in among or (node.op == "where" and all(_picks(x, among) for x in node.args[1:]))
