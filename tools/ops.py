"""What a word on the command line stands for: an op, a user's function, a shape or a dtype."""

import ast
import functools
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
import typer

from ..meta import Shape, TensorMeta, dtypes
from ..oracle.space import USER_ERRORS
from ..refs.registry import REFS

# A value, given the input, for each parameter that some ref cannot do without.
_REQUIRED: dict[str, Callable[[Any], Any]] = {
    "k": lambda x: 2,
    "q": lambda x: 0.3,
    "eps": lambda x: 1e-5,
    "normalized_shape": lambda x: x.shape[-1:],
    "N": lambda x: x.shape[0],
    "C": lambda x: x.shape[1],
    "HxW": lambda x: math.prod(x.shape[2:]),
    **dict.fromkeys(("weight", "bias"), lambda x: None),
    **dict.fromkeys(("num_groups", "group"), lambda x: 1),
}
_TENSORS = ("other", "x2")

_MAX_ELEMENTS = 2**59  # so that the bytes of a complex128 tensor fit in int64
# A lower bound for the oracle, which holds several float64 arrays for each input.
_CHECK_BYTES_PER_ELEMENT = 32


@dataclass(frozen=True)
class Op:
    """A ref, called along one dim with plain arguments."""

    name: str
    dim: int = -1
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(REFS[self.name].function).parameters

    @property
    def arity(self) -> int:
        return 1 + sum(name in self.parameters for name in _TENSORS)

    @property
    def in_torch(self) -> Callable[..., Any] | None:
        found = functools.reduce(
            lambda at, name: getattr(at, name, None), self.name.split("."), torch
        )
        return found if callable(found) else None

    def calling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which has the signature of the ref, as a function of tensors alone."""
        given = {name: self.dim for name in ("dim", "axis") if name in self.parameters}
        given |= self.arguments
        filled = {
            name: _REQUIRED[name]
            for name, parameter in self.parameters.items()
            if parameter.default is parameter.empty and name in _REQUIRED and name not in given
        }

        def call(x: Any, *others: Any) -> Any:
            return function(x, *others, **given, **{name: of(x) for name, of in filled.items()})

        return call

    @property
    def reference(self) -> Callable[..., Any]:
        return self.calling(REFS[self.name].function)


def reductions() -> list[str]:
    """Every ref that torch has by the same name, then the reductions of the NumPy front."""
    public = sorted(name for name in REFS if "._" not in name)
    of_numpy = [name for name in public if "axis" in Op(name).parameters]
    return [name for name in public if Op(name).in_torch] + of_numpy


def named_op(word: str, dim: int, arguments: Sequence[str]) -> Op:
    names = [name for name in (word, f"linalg.{word}") if name in REFS]
    if not names:
        listed = ", ".join(reductions())
        raise typer.BadParameter(f"there is no op {word!r}; use module:function or one of {listed}")
    return Op(names[0], dim, dict(map(_argument, arguments)))


def _argument(word: str) -> tuple[str, Any]:
    name, equals, text = word.partition("=")
    if not (equals and name.isidentifier()):
        raise typer.BadParameter(f"cannot read the argument {word!r}; write it as name=value")
    if isinstance(dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype):
        return name, dtype
    try:
        return name, float(text) if text.lstrip("-") == "inf" else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return name, text


def imported(word: str) -> Callable[..., Any]:
    """The function that `module:function` names. The module may lie in the current directory."""
    module, _, path = word.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except USER_ERRORS as error:  # the module's own code runs, and may raise anything
        reason = f"{type(error).__name__}: {error}"
        raise typer.BadParameter(
            f"cannot import {word!r}, which should be module:function, with no .py; {reason}"
        ) from None
    if not callable(found):
        raise typer.BadParameter(f"{word!r} is a {type(found).__name__}; name a function")
    return found


def _arity(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin has no signature
        return 1
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) or 1


def function_of(word: str, dim: int, arguments: Sequence[str]) -> tuple[Callable[..., Any], int]:
    """An op or a user's function, and how many tensors it takes unless told otherwise."""
    if ":" in word:
        function = functools.partial(imported(word), **dict(map(_argument, arguments)))
        return function, _arity(function)
    op = named_op(word, dim, arguments)
    return op.reference, op.arity


def dtype_of(word: str) -> torch.dtype:
    dtype = getattr(torch, word.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or dtype not in dtypes.STANDARD:
        listed = ", ".join(sorted(map(dtypes.dtype_name, dtypes.STANDARD)))
        raise typer.BadParameter(f"there is no dtype {word!r}; use one of {listed}")
    return dtype


def _multiply_sizes(shape: Shape) -> int:
    """Return the product of the known sizes but 0: an empty input may have a large result."""
    return math.prod(size for size in shape if isinstance(size, int) and size)


def shape_of(word: str, *, symbolic: bool) -> Shape:
    """`8,1000`, or with symbols `B,T,768`."""

    def size(part: str) -> Any:
        if part.isdecimal():
            return int(part) if len(part.lstrip("0")) < 20 else _MAX_ELEMENTS
        if symbolic and part.isidentifier():
            return sympy.Symbol(part, integer=True, nonnegative=True)
        remedy = "numbers or names, as in B,T,768" if symbolic else "numbers, as in 8,1000"
        raise typer.BadParameter(f"cannot read the shape {word!r}; write {remedy}")

    shape = tuple(size(part.strip()) for part in word.split(",")) if word else ()
    if _multiply_sizes(shape) >= _MAX_ELEMENTS:
        raise typer.BadParameter(
            f"the shape {word!r} is too large; its sizes must multiply to less than 2**59"
        )
    return shape


def check_fits_in_memory(metas: Sequence[TensorMeta]) -> None:
    """Raise unless this machine has the memory for the oracle to check inputs like `metas`."""
    required_bytes = _CHECK_BYTES_PER_ELEMENT * sum(_multiply_sizes(x.shape) for x in metas)
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > physical_bytes:
        raise typer.BadParameter(
            f"--shape is too large: checking it takes at least {required_bytes / 2**30:,.0f} GiB, "
            f"and this machine has {physical_bytes / 2**30:,.0f} GiB"
        )


def metas_of(
    shapes: Sequence[str], arity: int, dtype: torch.dtype, device: str, *, symbolic: bool
) -> list[TensorMeta]:
    """One for each `shape` or `shape:dtype`. A lone shape serves every argument."""
    metas = []
    for word in list(shapes) * arity if len(shapes) == 1 else shapes:
        shape, _, own = word.partition(":")
        sizes = shape_of(shape, symbolic=symbolic)
        metas.append(TensorMeta(sizes, dtype_of(own) if own else dtype, device=device))
    return metas
