"""Scalar: what a traced Python function computes on. It behaves like a 0-d tensor."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...meta import dtypes, refusal
from . import expr as ex

# Elementwise functions by their torch names. They serve as torch calls, methods and operators.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
OPAQUE: dict[str, Callable[..., Any]] = {}


_CASTS = {
    "bool": torch.bool,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def opaque[F: Callable[..., Any]](function: F) -> F:
    """Mark a pure function of Scalars and constants, which Dynamo is to run and not step into."""
    name = f"{function.__module__}.{function.__name__}"
    OPAQUE[name] = function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .staging import call  # importing Dynamo takes a second

            return call(name, args, list(kwargs.items()))
        return function(*args, **kwargs)

    return cast(F, wrapper)


def elementwise(*aliases: str) -> Callable[[Callable[..., Any]], Callable[..., "Scalar"]]:
    """Offer a function to traced code, under its own name and `aliases`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        function = opaque(function)
        FUNCTIONS.update(dict.fromkeys((function.__name__, *aliases), function))
        return function

    return register


def _unknown(name: str) -> str:
    return (
        f"{name} is not in the scalar language; write it with operators, torch.where and these "
        f"elementwise torch functions: {', '.join(sorted(FUNCTIONS))}"
    )


def _operator(name: str) -> Callable[..., "Scalar"]:
    return lambda *operands: FUNCTIONS[name](*operands)


def _reflected(name: str) -> Callable[..., "Scalar"]:
    return lambda right, left: FUNCTIONS[name](left, right)


class Scalar:
    __slots__ = ("expr",)

    def __init__(self, expr: ex.Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> torch.dtype:
        return self.expr.dtype

    @property
    @opaque
    def real(self) -> "Scalar":
        return Scalar(ex.apply("real", self.expr)) if self.dtype.is_complex else self

    @property
    @opaque
    def imag(self) -> "Scalar":
        if self.dtype.is_complex:
            return Scalar(ex.apply("imag", self.expr))
        return as_scalar(0, self.dtype)

    @property
    def parts(self) -> tuple["Scalar", ...]:
        """The one or two real numbers that make this one."""
        return (self.real, self.imag) if self.dtype.is_complex else (self,)

    @opaque
    def to(self, dtype: torch.dtype) -> "Scalar":
        if not isinstance(dtype, torch.dtype):
            raise refusal(TypeError, f"a scalar's .to() takes a torch.dtype, but got {dtype!r}")
        if dtype == self.dtype:
            return self
        if dtype.is_complex:
            return from_parts(self.real.to(dtype.to_real()), self.imag.to(dtype.to_real()))
        if dtype == torch.bool:
            return self != 0
        return Scalar(ex.cast(self.real.expr, dtype))

    def type_as(self, other: "Scalar") -> "Scalar":
        return self.to(other.dtype)

    @opaque
    def widened(self) -> "Scalar":
        """The same value in the dtype that it is computed in."""
        return self.to(dtypes.computation_dtype(self.dtype))

    def where(self, condition: "Scalar", other: "ScalarLike") -> "Scalar":
        return FUNCTIONS["where"](condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "Scalar"]:
        if name in _CASTS:
            return functools.partial(self.to, _CASTS[name])
        if name in FUNCTIONS:
            return functools.partial(FUNCTIONS[name], self)
        raise refusal(AttributeError, _unknown(f".{name}"))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = f"{func.__name__}".strip("_").removeprefix("special_")  # Dynamo needs the f""
        if name not in FUNCTIONS:
            raise refusal(TypeError, _unknown(f"torch.{name}"))
        return FUNCTIONS[name](*args, **(kwargs or {}))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> Any:
        """A NumPy number to the left of an operator arrives here too."""
        if method != "__call__" or ufunc.__name__ not in FUNCTIONS:
            raise refusal(TypeError, _unknown(f"numpy.{ufunc.__name__}"))
        return FUNCTIONS[ufunc.__name__](*args)

    def __getitem__(self, _: Any) -> NoReturn:
        raise refusal(
            TypeError,
            "a scalar cannot be indexed or unpacked. For a state of several parts, make the "
            "identity a tuple, and have lift return one",
        )

    def __bool__(self) -> NoReturn:
        raise refusal(
            TypeError,
            "a scalar function cannot branch on data. Write torch.where(condition, a, b) for `if`, "
            "torch.maximum and torch.minimum for max and min, and & | ~ for and, or, not",
        )

    def __float__(self) -> NoReturn:
        raise refusal(
            TypeError,
            "a traced scalar has no Python value. Write torch.exp(x) for math.exp(x), "
            "and x.to(dtype) for float(x) or int(x)",
        )

    __int__ = __index__ = __float__
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("true_divide"), _reflected("true_divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __pos__, __round__, __divmod__ = map(_operator, ("positive", "round", "divmod"))
    # Python would fall back on the plain operators by itself, but Dynamo in torch 2.11 does not.
    __iadd__, __isub__, __imul__, __itruediv__ = __add__, __sub__, __mul__, __truediv__
    __lt__, __gt__ = _operator("lt"), _operator("gt")
    __le__, __ge__ = _operator("le"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")


type ScalarLike = Scalar | bool | int | float | complex


@opaque
def from_parts(*parts: Scalar) -> Scalar:
    """The inverse of `Scalar.parts`."""
    return parts[0] if len(parts) == 1 else apply("complex", *parts)


def apply(op: str, *operands: Scalar) -> Scalar:
    return Scalar(ex.apply(op, *(operand.expr for operand in operands)))


def foreign(value: Any) -> TypeError:
    return refusal(
        TypeError,
        f"a scalar function met a {type(value).__name__}; it can use its arguments and Python "
        "numbers, so pass a tensor as one more operand",
    )


def _number(value: Any) -> bool | int | float | complex:
    if isinstance(value, (bool, int, float, complex)):
        return value
    if isinstance(value, (torch.SymBool, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    if isinstance(value, torch.Tensor) or not hasattr(value, "item"):
        raise foreign(value)
    return value.item()


@opaque
def as_scalar(value: ScalarLike, dtype: torch.dtype) -> Scalar:
    if isinstance(value, Scalar):
        return value.to(dtype)
    return Scalar(ex.const(_number(value), dtype))


def check_representable(name: str, value: ScalarLike, dtype: torch.dtype) -> None:
    """Raise, as eager does, if the Python number `value` overflows `dtype`.

    An unsigned dtype also takes the negation of each of its values, which wraps.
    """
    if isinstance(value, Scalar) or dtype == torch.bool:
        return
    number = _number(value)
    if dtypes.is_inexact(dtype):
        limit = torch.finfo(dtype).max
        is_valid = not any(limit < abs(x) < math.inf for x in (number.real, number.imag))
    else:
        low, high = dtypes.value_range(dtype)
        is_valid = (low or -high * isinstance(number, int)) <= number.real <= high
    if not is_valid or (number.imag and not dtype.is_complex):
        raise refusal(
            RuntimeError,
            f"{name}={number} cannot be converted to {dtype} without overflow; "
            "cast the other operands to a wider dtype",
        )


@opaque
def result_dtype(*values: ScalarLike) -> torch.dtype:
    """torch's promotion: a Python number matters only if it is of a higher kind."""
    typed = [value.dtype for value in values if isinstance(value, Scalar)]
    dtype = functools.reduce(torch.promote_types, typed) if typed else torch.bool
    for number in (_number(value) for value in values if not isinstance(value, Scalar)):
        if isinstance(number, complex) and not dtype.is_complex:
            dtype = torch.promote_types(dtype, torch.complex64)
        elif isinstance(number, float) and not dtypes.is_inexact(dtype):
            dtype = torch.float32
        elif not isinstance(number, bool) and dtype == torch.bool:
            dtype = torch.int64
    return dtype
