"""The decomposition table: each ATen overload that a ref defines, bound to it by argument names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..refs.out import Out, write_out
from ..refs.registry import REFS

type Overload = Any  # torch._ops.OpOverload
type Table = dict[Overload, Callable[..., Any]]


def _bound(overload: Overload, function: Callable[..., Any]) -> Callable[..., Any] | None:
    """`function` with the calling convention of `overload`, if it has the same arguments."""
    parameters = list(inspect.signature(function).parameters)
    arguments = overload._schema.arguments
    outs = [argument.name for argument in arguments if argument.is_out]
    names = [parameters[0], *(argument.name for argument in arguments[1:] if not argument.is_out)]
    by_dim_name = any(a.name == "dim" and "str" in str(a.type) for a in arguments)
    if by_dim_name or not set(names) <= set(parameters):
        return None
    # The dispatcher leaves out trailing defaults, and the schema's may not be the function's.
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}

    @functools.wraps(function)
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        kwargs = defaults | dict(zip(names, args, strict=False)) | kwargs
        targets = tuple(kwargs.pop(name) for name in outs)
        out = targets[0] if len(targets) == 1 else targets
        if outs and "out" in parameters:
            kwargs["out"] = out
        results = function(kwargs.pop(names[0]), **kwargs)
        if outs and "out" not in parameters:  # ATen has an `out` that torch does not offer
            results = write_out(results, out, Out.EXACT)
        return tuple(results) if isinstance(results, tuple) else results

    return decomposition


def decompositions() -> Table:
    """`{ATen overload: ref}`, for `ExportedProgram.run_decompositions` and `make_fx`.

    >>> torch.ops.aten.var.correction in compiler.decompositions()
    True
    """
    table = {}
    for ref in REFS.values():
        for packet in ref.aten:
            for overload in (getattr(packet, name) for name in packet.overloads()):
                is_tensor_op = torch._C._dispatch_has_kernel(overload.name())  # not TorchScript's
                if is_tensor_op and (decomposition := _bound(overload, ref.function)):
                    table[overload] = decomposition
    return table
