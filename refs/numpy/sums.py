"""Sums and products, whole and running."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import prims
from ...meta import TensorLike, dtypes, refusal
from ...prims import Monoid
from ...prims.indexing import resized
from ...prims.tracing import leaves, nest
from ..pipeline import broadcast_to
from ..sums import make_prod_monoid, running_product, running_total, skipping_nan, summing
from .operands import as_operand, constant
from .pipeline import ArrayLike, Axis, Join, Slices, broadcast_initial, working_dtype
from .promotion import total_dtype
from .registry import numpy_ref, renamed

MakeMonoid = Callable[[torch.dtype, torch.device], Monoid]


def _summing(dtype: torch.dtype, _: torch.device) -> Monoid:
    return summing(dtype)


@functools.cache
def _expose_state(monoid: Monoid) -> Monoid:
    return monoid.replace(finish=leaves)


@functools.cache
def _make_initial_combiner(monoid: Monoid) -> prims.Elementwise:
    """Return the map from `initial` and the components of a state of `monoid` to the result."""
    lift, combine, finish = monoid.lift, monoid.combine, monoid.finish
    assert lift and combine and finish
    return prims.Elementwise(
        lambda initial, *state: finish(combine(lift(initial), nest(monoid.identity, state)))
    )


def _total(name: str, summary: str, whole: MakeMonoid, join: Join, shown: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: ArrayLike = True,
    ) -> TensorLike:
        slices = Slices.of(a, axis, keepdims, where)
        dtype = working_dtype(slices.a, dtype, out, total_dtype)
        monoid = whole(dtype, slices.a.device)
        of_input = skipping_nan(monoid) if "nan" in name else monoid
        if initial is None or not dtypes.is_inexact(dtype):
            return slices.fold(of_input, join, dtype, initial)
        # The state may be out of range, or have more digits, until `initial` is combined with it.
        state = slices.reduce(_expose_state(of_input))
        start = broadcast_initial(initial, dtype, state[0])
        return prims.map(_make_initial_combiner(monoid), start, *state)

    doc = f"""The {summary} over `axis`, as `numpy.{name}`.

    >>> refs.numpy.{name}(torch.tensor([2.0, 3.0, 4.0, math.nan]), where=[1, 0, 1, 1])
    tensor({shown})
    """
    return numpy_ref(renamed(function, name, doc))


sum = _total("sum", "sum", _summing, operator.add, "nan")
prod = _total("prod", "product", make_prod_monoid, operator.mul, "nan")
nansum = _total("nansum", "sum of what is not NaN", _summing, operator.add, "6.")
nanprod = _total("nanprod", "product of what is not NaN", make_prod_monoid, operator.mul, "8.")


def _running(name: str, summary: str, running: MakeMonoid, shown: str) -> Any:
    def function(
        a: ArrayLike,
        axis: int | None = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        *,
        where: ArrayLike = True,
    ) -> TensorLike:
        if isinstance(axis, (tuple, list)):
            raise refusal(TypeError, f"axis must be one int or None, but got {axis!r}")
        slices = Slices.of(a, axis, False, where)
        monoid = running(working_dtype(slices.a, dtype, out, total_dtype), slices.a.device)
        return slices.scan(skipping_nan(monoid) if "nan" in name else monoid)

    doc = f"""The running {summary} along `axis`, as `numpy.{name}`.

    >>> refs.numpy.{name}(torch.tensor([2.0, 3.0, math.nan]))
    tensor([{shown}])
    """
    return numpy_ref(renamed(function, name, doc))


cumsum = _running("cumsum", "sum", running_total, "2., 5., nan")
cumprod = _running("cumprod", "product", running_product, "2., 6., nan")
nancumsum = _running("nancumsum", "sum of what is not NaN", running_total, "2., 5., 5.")
nancumprod = _running("nancumprod", "product of what is not NaN", running_product, "2., 6., 6.")


def _cumulative(name: str, summary: str, running: MakeMonoid, identity: int, shown: str) -> Any:
    def function(
        x: ArrayLike,
        /,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: TensorLike | None = None,
        include_initial: bool = False,
        where: ArrayLike = True,
    ) -> TensorLike:
        x = as_operand(x)
        slices = Slices.of(x if x.ndim else prims.reshape(x, (1,)), axis, False, where)
        if len(slices.dims) != 1:
            raise refusal(ValueError, f"axis is {axis} for {x.ndim} dimensions; pass one axis")
        dtype = working_dtype(slices.a, dtype, out, total_dtype)
        result = slices.scan(running(dtype, slices.a.device))
        if not include_initial:
            return result
        (dim,) = slices.dims
        first = broadcast_to(constant(identity, dtype, result), resized(result.shape, dim, 1))
        return prims.concatenate([first, result], dim)

    doc = f"""The running {summary} along `axis`, as `numpy.{name}`.

    >>> refs.numpy.{name}([2, 3], include_initial=True)
    tensor([{shown}])
    """
    return numpy_ref(renamed(function, name, doc))


cumulative_sum = _cumulative("cumulative_sum", "sum", running_total, 0, "0, 2, 5")
cumulative_prod = _cumulative("cumulative_prod", "product", running_product, 1, "1, 2, 6")
