"""The `@numpy_ref` decorator, which gives a plain function NumPy's calling conventions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...meta import TensorLike, refusal, sizes
from ...meta.dtypes import dtype_name
from ...prims.prim import check_operand
from ...prims.tracing import leaves
from ..out import Out, write_out
from ..registry import publish
from .named import across_ranks
from .operands import cast


def _check_shape(result: TensorLike, out: TensorLike) -> None:
    def reason() -> str:
        return f"out has shape {tuple(out.shape)}; pass one of shape {tuple(result.shape)}"

    if out.ndim != result.ndim:
        raise refusal(ValueError, reason())
    for size, needed in zip(out.shape, result.shape, strict=True):
        sizes.require(size, "==", needed, ValueError, reason)


def store(results: Sequence[TensorLike], targets: Sequence[TensorLike | None]) -> list[TensorLike]:
    """Cast each result into its target, if it has one. A target is never resized."""
    pairs = [(x, target) for x, target in zip(results, targets, strict=True) if target is not None]
    for result, target in pairs:
        _check_shape(result, target)
    values, outs = tuple(cast(x, target.dtype) for x, target in pairs), [x for _, x in pairs]
    stored = iter(write_out(values, outs, Out.EXACT) if pairs else ())
    return [
        x if target is None else next(stored) for x, target in zip(results, targets, strict=True)
    ]


def check_same_kind(dtype: torch.dtype, out: TensorLike | None) -> None:
    """For the functions whose result is not cast down to a lower kind."""
    if out is not None and not torch.can_cast(dtype, out.dtype):
        raise refusal(
            TypeError,
            f"out has dtype {dtype_name(out.dtype)}, but the result is {dtype_name(dtype)}; "
            "pass an out of that kind",
        )


def numpy_ref[F: Callable[..., Any]](body: F) -> F:
    """Register `refs.numpy.<name>`, with errors that name it and a place in compiled graphs.

    If `body` has an `out` parameter, its result is cast and stored there. It need not read it.
    """
    places = {name: place for place, name in enumerate(inspect.signature(body).parameters)}

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def given(name: str) -> Any:
            return (
                args[places[name]] if places.get(name, len(args)) < len(args) else kwargs.get(name)
            )

        if (out := given("out")) is not None:
            check_operand(out)
        is_named = str in map(type, leaves(given("axis")))
        result = across_ranks(body, args, kwargs) if is_named else body(*args, **kwargs)
        return result if out is None else store([result], [out])[0]

    return publish(f"numpy.{body.__name__}", body, run)


def renamed[F: Callable[..., Any]](function: F, name: str, doc: str) -> F:
    """A function that a factory made, under its public name."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
