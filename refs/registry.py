"""The `@ref` decorator, which gives a plain function torch's calling conventions."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from ..meta import blame, refusal
from ..prims.prim import check_operand, is_dtensor
from ..prims.torch_private import in_autocast
from .autocast import upcast
from .out import Out, aimed_at, write_out
from .spellings import RESPELLED_KEYWORDS, respelled


@dataclass(frozen=True)
class Ref:
    name: str  # under `refs`, and for public ones under `torch` too
    function: Callable[..., Any]
    aten: Sequence[Any]  # the ATen overload packets that it defines, by matching argument names


REFS: dict[str, Ref] = {}


def publish[F: Callable[..., Any]](
    name: str, body: F, run: Callable[..., Any], aten: Sequence[Any] = ()
) -> F:
    """A function like `body` that calls `run(args, kwargs)`. Its errors name it, and it is one
    node of a `torch.compile` graph.
    """

    @functools.wraps(body)
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import call_in_graph  # importing Dynamo takes a second

            return call_in_graph(name, args, kwargs)
        try:
            if any(map(is_dtensor, (*args, *kwargs.values()))):
                from ..prims.sharding.dtensor import over_shards

                return over_shards(run, args, kwargs)
            return run(args, kwargs)
        except Exception as error:
            blame(error, name)
            raise

    REFS[name] = Ref(name, function, aten)
    return cast(F, function)


def ref(
    *aten_names: str, name: str | None = None, out: Out | None = Out.EXACT
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of prims as the definition of some ATen ops.

    It gains `out=` by the rule `out`, errors that name it, and a place in `torch.compile` graphs.
    docs/contributing.md has an example.
    """

    def register[F: Callable[..., Any]](body: F) -> F:
        signature = inspect.signature(body)
        names = [p.name for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        keepdim_at = names.index("keepdim") if "keepdim" in names else sys.maxsize
        plain_count = len(set(names) - {"out", "dtype"})

        def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            if not (0 < len(args) <= plain_count and RESPELLED_KEYWORDS.isdisjoint(kwargs)):
                args, kwargs = respelled(names, args, kwargs)
            input, *rest = args
            check_operand(input)
            keepdim = args[keepdim_at] if keepdim_at < len(args) else kwargs.get("keepdim", False)
            if type(keepdim) is not bool:
                raise refusal(TypeError, f"keepdim must be True or False, but got {keepdim!r}")
            target = kwargs.pop("out", None) if out else None
            if out is not None and target is not None:
                aimed = aimed_at(target, out, input, kwargs)
                return write_out(body(aimed, *rest, **kwargs), target, out, input)
            if in_autocast() and kwargs.get("dtype") is None:
                input, *rest = [upcast(x, packets) for x in (input, *rest)]
                kwargs = {key: upcast(x, packets) for key, x in kwargs.items()}
            return body(input, *rest, **kwargs)

        packets = [getattr(torch.ops.aten, op) for op in aten_names if hasattr(torch.ops.aten, op)]
        function = publish(name or body.__name__, body, run, packets)
        if out and "out" not in names:
            keyword = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters = [*signature.parameters.values(), keyword]
            cast(Any, function).__signature__ = signature.replace(parameters=parameters)
        return function

    return register
