"""The other ways in which torch lets an argument be written."""

from collections.abc import Sequence
from typing import Any

import torch

from ..meta import refusal

_KEYWORDS = {
    **dict.fromkeys(("x", "a", "x1"), "input"),
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}
RESPELLED_KEYWORDS = frozenset({*_KEYWORDS, "dtype"})
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def with_torch_dtype(value: Any) -> Any:
    """A Python number type as its dtype, and anything else as it is."""
    return _DTYPES.get(value, value) if isinstance(value, type) else value


def respelled(
    parameters: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The same call, with torch's own keywords, the input by position, and `out` and `dtype` not.

    `parameters` are the names of those that may be given by position.
    """
    given = [*kwargs.items()]
    while 0 < len(args) <= len(parameters) and parameters[len(args) - 1] in ("out", "dtype"):
        given.append((parameters[len(args) - 1], args[-1]))
        args = args[:-1]
    kwargs = {}
    for spelling, value in given:
        if (keyword := _KEYWORDS.get(spelling, spelling)) in kwargs:
            first = next(name for name, _ in given if _KEYWORDS.get(name, name) == keyword)
            raise refusal(TypeError, f"got both {first} and {spelling}; pass one")
        kwargs[keyword] = value
    if "dtype" in kwargs:
        kwargs["dtype"] = with_torch_dtype(kwargs["dtype"])
    if not args and "input" not in kwargs:
        raise refusal(TypeError, "got no input; pass a tensor first")
    return args or [kwargs.pop("input")], kwargs
