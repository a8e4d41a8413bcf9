"""What a user's functions read from outside themselves, so that a stale trace is never served.

A closure's variable, a global, or an attribute of either is guarded by identity. That is enough
if its value cannot change in place. If it can, as a dict can, no trace is trusted twice.
"""

import builtins
import dis
import enum
import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

_CONSTANTS = (NoneType, int, float, complex, str, enum.Enum, np.number, np.bool_, torch.dtype)
# Their functions are taken to keep no state, so our own Monoids have no guard to check.
_LIBRARIES = {"builtins", "math", "cmath", "_operator", "numpy", "torch", "primrefs"}
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "open", "__import__"}


class Guard(NamedTuple):
    read: Callable[[], Any]
    value: Any


class _Load(NamedTuple):
    """`name.attribute.attribute`, in a function to which `name` is not local."""

    is_global: bool
    name: str
    attributes: tuple[str, ...] = ()


class _Unguardable(Exception):
    """Something is read that could change unseen."""


def guards_of(values: Iterable[Any]) -> list[Guard]:
    """What must stay as it is for these functions and constants to go on meaning the same."""
    guards, seen, pending = [], {}, list(values)
    try:
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value  # held, so that its id is not used again
                found = [Guard(read, read()) for read in _readers(value)]
                guards += found
                pending += [*_contents(value), *(guard.value for guard in found)]
    except Exception:  # also of a name that is not bound, in a branch that may not be taken
        return [Guard(object, None)]  # which never holds
    return guards


def all_hold(guards: Iterable[Guard]) -> bool:
    try:
        return all(read() is value for read, value in guards)
    except Exception:  # tracing again will say what is missing
        return False


def _is_from_library(value: Any) -> bool:
    if isinstance(value, FunctionType):  # whose `__module__` may be that of a function it wraps
        module = value.__globals__.get("__name__")
    else:
        module = value.__module__ if isinstance(value, (BuiltinFunctionType, type)) else None
    return str(module).partition(".")[0] in _LIBRARIES


def _contents(value: Any) -> Iterable[Any]:
    """The values that `value` holds for good."""
    if _is_from_library(value):  # it may wrap a user's function, as `Monoid.only` does
        cells = getattr(value, "__closure__", None) or ()
        return [cell.cell_contents for cell in cells if callable(cell.cell_contents)]
    if isinstance(value, FunctionType):
        return *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, tuple):
        return type(value), *value
    if isinstance(value, type) and issubclass(value, tuple):
        return value.__bases__
    if isinstance(value, (*_CONSTANTS, np.ufunc)):
        return ()
    raise _Unguardable


def _readers(value: Any) -> list[Callable[[], Any]]:
    """How to read each variable of a user's function, or each method of their named tuple."""
    if not isinstance(value, (FunctionType, type)) or _is_from_library(value):
        return []
    if isinstance(value, type):
        own = vars(value).keys() - vars(Guard) - {*getattr(value, "_fields", ())}
        return [functools.partial(getattr, value, name) for name in own]
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))

    def read(load: _Load) -> Any:
        if load.is_global:
            variable = value.__globals__.get(load.name, vars(builtins).get(load.name))
        else:
            variable = cells[load.name].cell_contents
        return functools.reduce(getattr, load.attributes, variable)

    loads = [load for load in _loads(value.__code__) if load.is_global or load.name in cells]
    return [functools.partial(read, load) for load in loads]


@functools.lru_cache(maxsize=1024)
def _loads(code: CodeType) -> set[_Load]:
    loads: list[_Load] = []
    is_following = False
    for instruction in dis.get_instructions(code):
        kind, operand = instruction.opname, instruction.argval
        if is_following and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            loads[-1] = loads[-1]._replace(attributes=(*loads[-1].attributes, operand))
        elif is_following := kind in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loads.append(_Load(kind == "LOAD_GLOBAL", operand))
        elif kind in ("IMPORT_NAME", "LOAD_BUILD_CLASS"):
            raise _Unguardable
        elif isinstance(operand, CodeType):
            loads += _loads(operand)
    if any(load.name in _DYNAMIC_LOOKUPS for load in loads):
        raise _Unguardable
    return set(loads)
