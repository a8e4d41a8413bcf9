"""A ref called under `torch.compile` is one node of Dynamo's graph, traced to prims afterwards."""

from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..prims.dynamo import graph_node
from ..prims.sharding import scope
from .registry import REFS
from .spellings import with_torch_dtype


@graph_node
def call_ref(name: str, *args: Any, **kwargs: Any) -> Any:
    return REFS[name].function(*args, **kwargs)


@graph_node
def call_ref_within(axes: scope.Scope, name: str, *args: Any, **kwargs: Any) -> Any:
    with scope.within(axes):
        return call_ref(name, *args, **kwargs)


def _fixed(value: Any) -> Any:
    """Symbolic numbers at their values, under guards."""
    if type(value) in (tuple, list):
        return type(value)([_fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def call_in_graph(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # A graph cannot hold a Python type, such as the `complex` of `dtype=complex`.
    args = [with_torch_dtype(value) for value in args]
    kwargs = {key: with_torch_dtype(value) for key, value in kwargs.items()}
    if name.startswith("numpy."):  # its numbers are data, or part of a Monoid, and never sizes
        args, kwargs = _fixed(args), {key: _fixed(value) for key, value in kwargs.items()}
        if scope.current.scope:
            return call_ref_within(_fixed(scope.current.scope), name, *args, **kwargs)
    return call_ref(name, *args, **kwargs)
