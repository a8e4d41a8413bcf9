"""An `axis` that names a dimension of a mesh, as a positional axis of the ranks' joined inputs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...meta import refusal
from ...prims.prim import is_dtensor
from ...prims.sharding import named
from ...prims.tracing import leaves
from .operands import as_operand
from .pipeline import Axis, aligned, as_mask, resolve_axes, weights_for


def _per_element(given: dict[str, Any], a: torch.Tensor, axis: Axis) -> dict[str, torch.Tensor]:
    """The arguments that give a value to each element of `a`, in its shape."""
    found = {"where": as_mask(given.get("where"), a)}
    if given.get("weights") is not None:
        found["weights"] = weights_for(given["weights"], a, axis)
    if not isinstance(given.get("mean"), (int, float, type(None))):
        found["mean"] = aligned(given["mean"], a, "mean")
    return {name: x for name, x in found.items() if x is not None}


def across_ranks(body: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(body).bind(*args, **kwargs)
    given, first = call.arguments, next(iter(call.arguments))
    axes = named.resolve([axis for axis in leaves(given["axis"]) if type(axis) is str])
    positional = tuple(axis for axis in leaves(given["axis"]) if type(axis) is not str)
    a = as_operand(given[first])
    if not isinstance(a, torch.Tensor) or is_dtensor(a):
        raise refusal(
            TypeError, f"axis {given['axis']!r} is for plain local tensors; name dims by number"
        )
    if given.get("include_initial") and not positional:
        raise refusal(ValueError, "include_initial needs a positional axis to lengthen; add one")
    dims = tuple(sorted(resolve_axes(positional, a.ndim)))
    operands = {first: a, **_per_element(given, a, positional)}
    if not positional:  # each rank is one element along a new last dim
        dims, operands = (a.ndim,), {name: x[..., None] for name, x in operands.items()}
    given.update(zip(operands, named.joined(list(operands.values()), dims, axes), strict=True))
    given["axis"] = dims[0] if len(dims) == 1 else dims
    is_scan = "keepdims" not in call.signature.parameters

    def own(result: Any) -> torch.Tensor:
        local = named.own_part(result, axes)
        return local.squeeze(-1) if not positional and (is_scan or given.get("keepdims")) else local

    results = body(*call.args, **call.kwargs)
    return tuple(map(own, results)) if isinstance(results, tuple) else own(results)
