"""Reads the schema of an ATen overload, which torch exposes only privately."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload

__all__ = ["OpOverload", "bind_arguments"]


def bind_arguments(
    overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of the call by its schema name, in schema order, defaults included."""
    parameters = overload._schema.arguments
    return {
        x.name: args[index] if index < len(args) else kwargs.get(x.name, x.default_value)
        for index, x in enumerate(parameters)
    }
