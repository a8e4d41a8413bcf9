"""The scalar language under Dynamo, which steps through a user's function and guards all it reads.

Dynamo never sees an expression. It sees keys, which are constants, and each function of the
language is folded at trace time from the keys of its arguments to the key of its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...meta import refusal
from .expr import Expr
from .value import OPAQUE, Scalar, foreign

_EXPRS: dict[str, Expr] = {}  # never emptied: a graph break may leave a key in the user's hands
_ERRORS = {kind.__name__: kind for kind in (TypeError, ValueError, NotImplementedError)}
_untraced: Callable[[Any], Any] = cast(Any, torch.compiler.disable)


class Staged(Scalar):
    """A Scalar that Dynamo can make."""

    def __init__(self, key: str, dtype: torch.dtype) -> None:
        self.key, self.known_dtype = key, dtype

    @property
    def expr(self) -> Expr:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _EXPRS[self.key]

    @property
    def dtype(self) -> torch.dtype:
        return self.known_dtype


@_untraced
def _key(x: Scalar) -> str:
    key = str(id(x.expr))
    _EXPRS[key] = x.expr
    return key


def encode(value: Any) -> tuple[Any, ...]:
    """Nested tuples of constants. A symbolic number is fixed at its value, under a guard."""
    if isinstance(value, Scalar):
        return "scalar", value.key if isinstance(value, Staged) else _key(value), value.dtype
    if isinstance(value, (tuple, list)):
        return "tuple", tuple([encode(item) for item in value])
    if isinstance(value, (int, float)):
        return "constant", guard_scalar(value)
    if value is None or isinstance(value, (complex, str, torch.dtype)):
        return "constant", value
    raise foreign(value)


def decode(code: tuple[Any, ...]) -> Any:
    if code[0] == "scalar":
        return Staged(code[1], code[2])
    return tuple([decode(item) for item in code[1]]) if code[0] == "tuple" else code[1]


def at_trace_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have Dynamo run a pure function of Scalars and constants, and keep only its result."""

    @_untraced  # for after a graph break, when it is called in earnest
    def encoded(args: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            return encode(function(*decode(args)))
        except tuple(_ERRORS.values()) as error:  # else Dynamo would call it a fault of its own
            kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
            return "error", kind, str(error)

    def foldable(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return encoded(args)

    # Not `assume_constant_result`, which would leave each result among the user's globals.
    substitute = torch.compiler.substitute_in_graph(foldable, can_constant_fold_through=True)
    substitute(lambda args: encoded(args))

    @functools.wraps(function)
    def folded(*args: Any) -> Any:
        code = foldable(encode(args))
        if code[0] == "error":
            raise refusal(_ERRORS[code[1]], code[2])
        return decode(code)

    return folded


@at_trace_time
def call(name: str, args: Sequence[Any], keywords: Sequence[tuple[str, Any]]) -> Any:
    return OPAQUE[name](*args, **dict(keywords))
