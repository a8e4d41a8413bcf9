"""Every question about a size, which may be an int, a SymInt or a sympy expression.

On sympy sizes `T == 0` is silently False, and on SymInts it adds a guard, so ask here instead.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch.fx.experimental import symbolic_shapes

from .errors import refusal

type Size = Any  # int | torch.SymInt | sympy.Expr, which share no typed arithmetic
type Shape = tuple[Size, ...]

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le}
_constraints: ContextVar[list[sympy.Basic] | None] = ContextVar("constraints", default=None)
_UNKNOWN_SIZE_HINT = 1009


def as_size(value: Any, name: str) -> Size:
    """The argument `name` as a Size. A NumPy integer or a 0-d tensor becomes an int."""
    if type(value) is int or isinstance(value, (torch.SymInt, sympy.Basic)):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise refusal(TypeError, f"{name} must be an int, but got {value!r}")
    return operator.index(value)


@functools.lru_cache(maxsize=4096)
def _relate_symbols(left: Size, relation: str, right: Size) -> Any:
    fact = sympy.Rel(left, right, relation)
    return bool(fact) if fact in (sympy.true, sympy.false) else fact


def _relate(left: Size, relation: str, right: Size) -> Any:
    if isinstance(left, sympy.Basic) or isinstance(right, sympy.Basic):
        return _relate_symbols(left, relation, right)
    fact = _RELATIONS[relation](left, right)
    return fact if isinstance(fact, (bool, torch.SymBool)) else bool(fact)  # of NumPy integers


def known(left: Size, relation: str, right: Size) -> bool:
    """Whether the relation holds for every value of the symbols. Adds no guard."""
    if left is right:
        return relation != "!="
    if type(left) is torch.SymInt and type(right) is int:
        # What fails for the example value is not known, and comparing SymInts is slow.
        example = left.node.hint
        if type(example) is int and not _RELATIONS[relation](example, right):
            return False
    fact = _relate(left, relation, right)
    if isinstance(fact, torch.SymBool):
        return symbolic_shapes.statically_known_true(fact)
    return fact is True


def require(
    left: Size, relation: str, right: Size, kind: type[Exception], reason: Callable[[], str]
) -> None:
    """Refuse if the relation is false. If symbols leave it open, it becomes a constraint."""
    fact = relation != "!=" if left is right else _relate(left, relation, right)
    if fact is True:
        return
    if isinstance(fact, sympy.Rel):
        recorded = _constraints.get()
        if recorded is not None and fact not in recorded and fact.reversed not in recorded:
            recorded.append(fact)
    elif symbolic_shapes.guard_or_true(fact):
        torch._check(fact)
    else:
        raise refusal(kind, reason())


def require_same_shape(left: Sequence[Size], right: Sequence[Size], remedy: str) -> None:
    def reason() -> str:
        return f"shapes {tuple(left)} and {tuple(right)} differ; {remedy}"

    if len(left) != len(right):
        raise refusal(RuntimeError, reason())
    for a, b in zip(left, right, strict=True):
        if a is not b:
            require(a, "==", b, RuntimeError, reason)


@contextlib.contextmanager
def collect_constraints() -> Iterator[list[sympy.Basic]]:
    """Collect what `require` assumes of sympy sizes inside the block."""
    recorded: list[sympy.Basic] = []
    token = _constraints.set(recorded)
    try:
        yield recorded
    finally:
        _constraints.reset(token)


def is_empty(shape: Sequence[Size]) -> bool:
    """Whether the shape is known to hold no element."""
    return any(known(size, "==", 0) for size in shape)


def has_symbol(shape: Sequence[Size]) -> bool:
    """Whether a size is a sympy expression, which no real tensor can have."""
    return any([isinstance(size, sympy.Basic) for size in shape])


def without_ones(sizes: Iterable[Size]) -> list[Size]:
    """Arithmetic on symbols is slow, even with a 1."""
    return [size for size in sizes if type(size) is not int or size != 1]


def product(sizes: Iterable[Size]) -> Size:
    factors = without_ones(sizes)
    return functools.reduce(operator.mul, factors) if factors else 1


def at_least_one(size: Size) -> Size:
    """`max(size, 1)` for strides. A sympy size stands, as empty tensors' strides mean nothing."""
    if type(size) is int:
        return size or 1
    return torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else size


def smaller(left: Size, right: Size) -> Size:
    if isinstance(left, sympy.Basic) or isinstance(right, sympy.Basic):
        return sympy.Min(left, right)
    return torch.sym_min(left, right)


def hint(size: Size) -> int:
    """A typical value, for choices that change speed or layout and never a result."""
    if isinstance(size, torch.SymInt):
        if size.node.hint is not None:
            return int(size.node.hint)
        size = size.node.expr
    if isinstance(size, sympy.Basic):
        size = size.xreplace(dict.fromkeys(size.free_symbols, _UNKNOWN_SIZE_HINT))
    return int(size)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """NumPy's broadcasting. A symbolic size is not taken to be 1."""

    def reason() -> str:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        return f"shapes {listed} do not broadcast; each trailing size must match or be 1"

    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if known(result[dim], "==", 1):
                result[dim] = size
            elif not known(size, "==", 1):
                require(result[dim], "==", size, RuntimeError, reason)
    return tuple(result)
