"""Typed scalar expressions. Equal ones are one object, and are simplified as they are built."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...meta import dtypes, refusal
from .table import COMPUTED, FLOATS, FOLDS, OPS

type Number = bool | int | float

STORED = dtypes.STANDARD | dtypes.WIDE_UNSIGNED | {torch.complex32}
NUMPY_TYPES: dict[torch.dtype, Any] = {
    dtype: np.dtype(dtypes.dtype_name(dtype)).type
    for dtype in STORED - {torch.bfloat16, torch.complex32}
}


class Expr:
    """A node: `op` on `args`. `value` is a constant's number or an argument's index."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")

    def __init__(self, op: str, args: tuple["Expr", ...], dtype: torch.dtype, value: Any) -> None:
        self.op, self.args, self.dtype, self.value = op, args, dtype, value

    def is_const(self, value: Number | None = None) -> bool:
        return self.op == "const" and (value is None or self.value == value)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def intern_node(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any = None) -> Expr:
    key = (op, args, dtype, repr(value))  # repr tells -0.0 from 0.0, and makes NaN equal NaN
    return _interned.setdefault(key, Expr(op, args, dtype, value))


def arg(index: int, dtype: torch.dtype) -> Expr:
    if dtype not in STORED:
        dtypes.check_dtype(dtype, STORED)
    return intern_node("arg", (), dtype, index)


def arguments(of_dtypes: Iterable[torch.dtype], start: int = 0) -> list[Expr]:
    return [arg(index, dtype) for index, dtype in enumerate(of_dtypes, start)]


# An element's row-major place among the reduced dims. Only a lift or a derivative reads it.
POSITION = intern_node("position", (), torch.int64)


def const(value: Any, dtype: torch.dtype) -> Expr:
    """`value` as `dtype` holds it: floats round and integers wrap."""
    if dtype.is_complex:
        part = dtype.to_real()
        return intern_node("complex", (const(value.real, part), const(value.imag, part)), dtype)
    if dtype == torch.bool:
        value = bool(value)
    elif dtype == torch.bfloat16:
        mantissa, exponent = math.frexp(value)
        bits = min(8, exponent + 133)  # fewer among the subnormals
        rounded = np.ldexp(np.rint(math.ldexp(mantissa, bits)), exponent - bits)
        value = const(rounded, torch.float32).value
    elif dtype.is_floating_point:
        with np.errstate(over="ignore"):
            value = float(NUMPY_TYPES[dtype](value))
    else:
        low, high = map(int, dtypes.value_range(dtype))
        value = (int(value) - low) % (high - low + 1) + low if math.isfinite(value) else low
    return intern_node("const", (), dtype, value)


def fold_identity(fold: str, dtype: torch.dtype) -> Expr:
    low, high = dtypes.value_range(dtype)
    return const({"mul": 1, "max": low, "min": high, "and": -1}.get(FOLDS[fold], 0), dtype)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow == torch.bool:
        return True
    if wide.is_floating_point:
        return wide.itemsize > narrow.itemsize
    (low, high), (least, most) = dtypes.value_range(wide), dtypes.value_range(narrow)
    return low <= least and most <= high


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    if x.dtype.is_complex or dtype.is_complex or dtype not in STORED:
        raise refusal(TypeError, f"cannot cast a scalar of {x.dtype} to {dtype}")
    if x.is_const():
        return const(x.value, dtype)
    if x.op == "cast" and _holds(x.dtype, x.args[0].dtype):
        return cast(x.args[0], dtype)
    return intern_node("cast", (x,), dtype)


def _result_dtype(op: str, args: Sequence[Expr]) -> torch.dtype:
    match op, [x.dtype for x in args]:
        case "where", [torch.bool, a, b] if a == b and a in COMPUTED:
            return a
        case "real" | "imag", [a] if a.is_complex:
            return a.to_real()
        case "complex", [a, b] if a == b and a in (torch.float16, *FLOATS):
            return a.to_complex()
        case _, [a] if op in FOLDS and a in OPS[FOLDS[op]].dtypes:
            return a
        case _, [a, *rest] if op in OPS and rest == [a] * (OPS[op].arity - 1):
            if a in OPS[op].dtypes:
                return torch.bool if OPS[op].compares else a
    given = ", ".join(dtypes.dtype_name(x.dtype) for x in args)
    raise refusal(TypeError, f"there is no scalar op {op}({given})")


def _simplified(op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Expr | None:
    """A simpler equal expression. Only the sign of `-0.0 + 0` is given up."""
    if op in OPS and all(x.is_const() for x in args):
        with np.errstate(all="ignore"):
            return const(OPS[op].numpy(*(NUMPY_TYPES[x.dtype](x.value) for x in args)), dtype)
    a, b = args[0], args[-1]
    if op in ("add", "mul", "max", "min", "and", "or", "xor"):
        neutral = fold_identity(f"fold_{op}", dtype)
        for this, other in ((a, b), (b, a)):
            if this is neutral or (op in ("max", "min", "and", "or") and this is other):
                return other
            if op in ("and", "or") and this.is_const() and dtype == torch.bool:
                return this
    match op:
        case "sub" if b.is_const(0):
            return a
        case "div" if b.is_const(1):
            return a
        case "neg" | "not" if a.op == op:
            return a.args[0]
        case "eq" | "ne" if a is b and not a.dtype.is_floating_point:
            return const(op == "eq", dtype)
        case "gate" if a.is_const():
            return b if a.value else const(0, dtype)
        case "gate" if b.is_const(0) or a is b:
            return b
        case "where" if a.is_const() or args[1] is b:
            return args[1] if a.value else b
        case "real" | "imag" if a.op == "complex":
            return a.args[op == "imag"]
        case "complex" if (a.op, b.op) == ("real", "imag") and a.args == b.args:
            return a.args[0]
        case _ if op in FOLDS and a is fold_identity(op, dtype):
            return a
    return None


def apply(op: str, *args: Expr) -> Expr:
    """The expression `op(*args)`. Strict: nothing is promoted."""
    dtype = _result_dtype(op, args)
    return _simplified(op, args, dtype) or intern_node(op, args, dtype)


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node` on other operands."""
    if tuple(args) == node.args:
        return node
    return cast(args[0], node.dtype) if node.op == "cast" else apply(node.op, *args)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Each node once, operands first, not looking below those that `stop`."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if node in done:
            continue
        if expanded or stop(node):
            done[node] = None
        else:
            pending.append((node, True))
            pending.extend((operand, False) for operand in reversed(node.args))
    return list(done)


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr, list[Expr]], Expr] = rebuild,
    known: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """Rebuild from the leaves up with `rule(node, new operands)`, swapping in what is `known`."""
    new = dict(known or {})
    for node in walk(roots, new.__contains__):
        if node not in new:
            new[node] = rule(node, [new[operand] for operand in node.args])
    return [new[root] for root in roots]


def substitute(roots: Sequence[Expr], known: Mapping[Expr, Expr]) -> list[Expr]:
    return rewrite(roots, known=known)
