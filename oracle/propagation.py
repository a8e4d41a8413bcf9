"""Scalar expressions over arrays, with the error that each step may pass on and add.

A step is allowed its rounding on the size of its operands, not of its result. So a kernel may
compute the exact answer for inputs that are a few roundings off, which is what stable means.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..meta import dtypes
from ..prims.scalar.expr import NUMPY_TYPES, Expr, walk
from ..prims.scalar.table import FOLDS, OPS
from .arithmetic import Array, rounded
from .bounded import EXACT, Bounded, Complex, Model, Truth, roundoff, underflow

# Roundoffs allowed to a step: one ulp to arithmetic, and two to a library function.
_ARITHMETIC, _FUNCTION = 2, 4


class Merge(NamedTuple):
    """Says that an expression joins states. Its comparisons are then guards, on either side of
    which it means the same, so they carry no doubt.
    """

    steps: float  # how many of a kernel's steps each op stands for
    shifts: float  # and each surrogate
    fold: Callable[[Expr, Bounded], Bounded] | None = None


def _through_log(size: Array, error: Array) -> Array:
    return -np.log1p(-np.minimum(error / size, 1))


def _through_exp(a: Bounded) -> Array:
    return np.exp(rounded(a.value) + a.error) * -np.expm1(-a.error)


def _through_mul(r: Bounded, a: Bounded, b: Bounded) -> Array:
    if a.is_exact or b.is_exact:
        return a.size * b.error if a.is_exact else b.size * a.error
    return (a.size + a.error) * b.error + b.size * a.error


def _through_div(r: Bounded, a: Bounded, b: Bounded) -> Array:
    return (a.error + r.size * b.error) / np.maximum(np.abs(rounded(b.value)) - b.error, 0)


def _through_pow(r: Bounded, a: Bounded, b: Bounded) -> Array:
    logarithm = np.abs(np.log(np.where(a.size > 0, a.size, 1)))
    relative = np.expm1(b.size * _through_log(a.size, a.error) + logarithm * b.error)
    near_zero = np.where(b.finite > 0, (a.size + a.error) ** b.finite, np.inf)
    return np.where(a.is_finite | np.isfinite(a.value), np.fmin(r.size * relative, near_zero), 0)


def _through_rem(r: Bounded, a: Bounded, b: Bounded) -> Array:
    error = a.error + a.size / b.size * b.error
    return np.where(np.minimum(r.size, b.size - r.size) < error, b.size, error)


def _through_steps(step: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda r, a: step(a.finite + a.error) - step(a.finite - a.error)


# The most by which the operands' errors can move a result: `(result, *operands)` to the error.
_PASSED_ON: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("neg", "abs", "sin", "cos", "tanh"), lambda r, a: a.error),
    **dict.fromkeys(("add", "sub"), lambda r, a, b: a.error + b.error),
    **dict.fromkeys(("max", "min"), lambda r, a, b: np.maximum(within(r, a), within(r, b))),
    **dict.fromkeys(("exp", "expm1"), lambda r, a: _through_exp(a)),
    "mul": _through_mul,
    "div": _through_div,
    "pow": _through_pow,
    "rem": _through_rem,
    "log": lambda r, a: _through_log(a.size, a.error),
    "log1p": lambda r, a: _through_log(1 + a.finite, a.error),
    "sqrt": lambda r, a: np.fmin(a.error / r.size, np.sqrt(a.error)),
    "erf": lambda r, a: 1.13 * a.error,
    "atan2": lambda r, a, b: 2 * _through_log(np.hypot(a.size, b.size), a.error + b.error),
    "floor": _through_steps(np.floor),
    "round": _through_steps(np.rint),
    "copysign": lambda r, a, b: a.error + 2 * a.size * (b.size < b.error),
    "binade": lambda r, a: EXACT,  # only ever a scale, which cancels
}

# What a step's own rounding is relative to, in roundoffs.
_ADDED: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("add", "sub"), lambda r, a, b: _ARITHMETIC * (a.size + b.size)),
    **dict.fromkeys(("mul", "div"), lambda r, a, b: _ARITHMETIC * r.size),
    **dict.fromkeys(("sqrt", "log1p", "atan2"), lambda r, *_: _FUNCTION * r.size),
    **dict.fromkeys(("exp", "expm1"), lambda r, a: _FUNCTION * r.size * (1 + a.size)),
    **dict.fromkeys(("log", "tanh", "erf"), lambda r, a: _FUNCTION * (1 + r.size)),
    **dict.fromkeys(("sin", "cos"), lambda r, a: _FUNCTION * (1 + a.size)),
    "pow": lambda r, a, b: _FUNCTION * r.size * (1 + np.abs(np.log(r.size + (r.size == 0)))),
}


def within(extreme: Bounded, x: Bounded) -> Array:
    """How far `x` could move a maximum or minimum: one that is far from it cannot."""
    gap = np.abs(rounded(extreme.value) - rounded(x.value))
    return np.where(gap <= 2 * x.error, x.error, np.where(np.isfinite(x.error), 0, np.inf))


def _rounding(node: Expr, model: Model, merge: Merge | None) -> float:
    steps = 1 if merge is None else merge.shifts if node.op == "surrogate" else merge.steps
    return steps * max(roundoff(model.held_in(node.dtype)), model.least_roundoff)


def _is_exact_rank(node: Expr, result: Bounded) -> bool:
    """Half or a quarter of a count is exact, so there is no doubt where a median lies."""
    if node.op not in ("add", "sub", "mul", "div"):
        return False
    if not any(x.op == "cast" and x.args[0].dtype == torch.int64 for x in walk([node])):
        return False
    quarters = 4 * result.size
    return bool(np.all((quarters == np.rint(quarters)) & (quarters < 2**24)))


def _table_op(node: Expr, args: Sequence[Bounded], model: Model, merge: Merge | None) -> Bounded:
    value = model.arithmetic.call(node.op, *(x.value for x in args))
    is_real = node.dtype.is_floating_point
    result = Bounded(model.arithmetic.real(value) if is_real else np.asarray(value))
    # A value is compared with itself to find NaN.
    is_guard = OPS[node.op].compares and (merge or args[0] is args[1])
    if is_guard or all(x.is_exact for x in args):
        error = EXACT
    elif OPS[node.op].compares:
        a, b = args
        doubt = a.error + b.error
        error = 1.0 * ((np.abs(rounded(a.value) - rounded(b.value)) <= doubt) & (doubt > 0))
    elif node.op in _PASSED_ON:
        error = _PASSED_ON[node.op](result, *args)
    else:  # on bits, where any doubt is total
        error = np.where(
            sum(x.error for x in args) > 0, 1 if node.dtype == torch.bool else np.inf, 0
        )
    if is_real and node.op in _ADDED and not (error is EXACT and _is_exact_rank(node, result)):
        error = error + _ADDED[node.op](result, *args) * _rounding(node, model, merge)
        if node.op in ("exp", "pow"):
            error += underflow(model.held_in(node.dtype))
    return _settled(result, error, args)


def _settled(result: Bounded, error: Array, args: Sequence[Bounded]) -> Bounded:
    """A new `result`, given its `error`. An infinity or a NaN is exact, if `args` have bounds."""
    if error is not EXACT and not result.is_finite:
        error = np.where(np.isfinite(result.value), error, 0 * sum(x.error for x in args))
    result.error = error
    return result


def _where(condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    value = np.where(condition.value, a.value, b.value)
    if condition.is_exact and a.is_exact and b.is_exact:
        return Bounded(value)
    error = np.where(condition.value, a.error, b.error)
    if not condition.is_exact and condition.error.any():
        either = np.maximum(a.error, b.error) + np.abs(a.finite - b.finite)
        error = np.where(condition.error > 0, either, error)
    return Bounded(value, error)


def cast(x: Bounded, source: torch.dtype, target: torch.dtype, model: Model) -> Bounded:
    """A kernel may round at a cast between floats, or keep the digits: the truth keeps them."""
    if not target.is_floating_point:
        if not source.is_floating_point:
            return Bounded(x.value.astype(NUMPY_TYPES[target]), x.error, x.places)
        whole, (low, high) = np.trunc(rounded(x.value)), dtypes.value_range(target)
        doubt = np.trunc(x.finite + x.error) - np.trunc(x.finite - x.error)
        is_defined = (low <= whole) & (whole <= high)
        return Bounded(whole.astype(NUMPY_TYPES[target]), np.where(is_defined, doubt, np.inf))
    if source.is_floating_point and target.itemsize > source.itemsize:
        return x
    x = Bounded(model.arithmetic.real(x.value), x.error)
    if target == torch.float64:
        target = model.accumulator
    digits = np.frexp(x.finite)[0] / roundoff(target)
    is_held = (digits == np.rint(digits)) & (x.error == 0)
    if source.is_floating_point:
        is_held &= (x.size >= torch.finfo(target).tiny) | (x.size == 0)
    else:  # float64 has itself rounded the larger integers
        is_held &= x.size < 2.0**53
    if x.is_exact and is_held.all():
        return x
    lost = roundoff(target) * (x.size + x.error) + underflow(target)
    return x.with_error(np.where(is_held, 0, x.error + lost))


def _restated(
    node: Expr, value: Bounded, plain: Bounded, model: Model, merge: Merge | None
) -> Bounded:
    """A surrogate is a guarded formula and the plain one, which may differ by a constant. The
    plain one tells what is passed on, and a kernel may round on the size of either.
    """
    if node.args[1].is_const() or value is plain:
        return value
    rounding = _ARITHMETIC * _rounding(node, model, merge)
    error = plain.error + rounding * (value.size + plain.size)
    return _settled(Bounded(value.value), error, [plain])


def _added_to_one(nodes: Sequence[Expr]) -> set[Expr]:
    """The exponentials of sigmoids. A backward pass may know one only from the rounded sigmoid."""
    sums = [x for x in nodes if x.op == "add" and any(term.is_const(1) for term in x.args)]
    return {term for x in sums for term in x.args if term.op == "exp"}


def evaluate(
    roots: Sequence[Expr],
    leaves: Mapping[Expr, Truth],
    model: Model,
    merge: Merge | None = None,
) -> list[Truth]:
    """The values of `roots`, which are left broadcast."""
    known = dict(leaves)
    nodes = walk(roots, known.__contains__)
    last_reader = {operand: node for node in nodes for operand in node.args}
    absorbed = _added_to_one(nodes) if model.least_roundoff else ()
    for node in (node for node in nodes if node not in leaves):
        args = [known[operand] for operand in node.args]
        match node.op:
            case "const" if node.dtype.is_floating_point:
                known[node] = Bounded(model.arithmetic.real(node.value))
            case "const":
                known[node] = Bounded(np.asarray(node.value, NUMPY_TYPES[node.dtype]))
            case "cast":
                known[node] = cast(args[0], node.args[0].dtype, node.dtype, model)
            case "where":
                known[node] = _where(*args)
            case "gate":
                is_open = Bounded(args[0].value != 0, (args[0].size < args[0].error) * 1.0)
                known[node] = _where(is_open, args[1], Bounded(model.arithmetic.real(0)))
            case "surrogate":
                known[node] = _restated(node, args[0], args[1], model, merge)
            case "real" | "imag":
                known[node] = getattr(args[0], node.op)
            case "complex":
                known[node] = Complex(*args)
            case op if op in FOLDS:
                assert merge and merge.fold
                known[node] = merge.fold(node, args[0])
            case _:
                known[node] = _table_op(node, args, model, merge)
        if node in absorbed:
            known[node].error += _FUNCTION * _rounding(node, model, merge)
        for operand in set(node.args).difference(roots):
            if last_reader[operand] is node:
                del known[operand]
    return [known[root] for root in roots]
