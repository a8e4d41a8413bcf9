"""Sends the reductions of one compile to the refs, and no others.

The table goes above autograd, so that gradients and composite ops are ours too, and below it, for
the reductions that ATen's own derivatives and decompositions use.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import traceback

from ..prims.prim import PRIMS, is_dtensor
from ..prims.scalar.expr import STORED
from . import attention, inductor_private, lowering, one_hot
from .table import Table, decompositions

_SOFTMAX_BACKWARD = torch.ops.aten._softmax_backward_data.default


def _is_ours(x: Any, takes_dtensors: bool) -> bool:
    """Sparse, nested and unknown kinds of tensor keep their own kernels."""
    if not isinstance(x, torch.Tensor):
        return True
    is_known = type(x) in inductor_private.TRACED_TYPES or (takes_dtensors and is_dtensor(x))
    return is_known and x.layout is torch.strided and not x.is_nested and x.dtype in STORED


class Interception:
    def __init__(self, takes_dtensors: bool = True) -> None:
        self._takes_dtensors = takes_dtensors
        self._refs = decompositions()
        self._context = inductor_private.current_compile()
        self._paused = False
        self._overrides = contextlib.ExitStack()

    def _applies(self, args: tuple[Any, ...]) -> bool:
        # Inductor traces its own patterns, once for the process, outside the compile's context.
        in_context = self._context in (None, inductor_private.current_compile())
        if self._paused or not in_context or attention.MARK in traceback.get_current_meta():
            return False
        return all(_is_ours(x, self._takes_dtensors) for x in args)

    def _ref(self, op: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._applies(args):
            return self._refs[op](*args, **kwargs)
        return stock(*args, **kwargs) if stock else NotImplemented

    def _without_refs(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_paused, self._paused = self._paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._paused = was_paused

    def table_below_autograd(self) -> Table:
        table = dict(inductor_private.stock_decompositions())
        for op in self._refs:
            if not op._schema.is_mutable:
                table[op] = functools.partial(self._ref, op, table.get(op))
        for prim in PRIMS.values():
            table[prim.op] = functools.partial(self._without_refs, lowering.lower, prim)
        # Only a softmax left to the attention patterns has this backward, which they match too.
        table[_SOFTMAX_BACKWARD] = functools.partial(self._without_refs, table[_SOFTMAX_BACKWARD])
        for op in one_hot.NLL_BACKWARDS:
            table[op] = functools.partial(one_hot.decompose_nll_backward, table[op])
        return table

    @contextlib.contextmanager
    def above_autograd(self) -> Iterator[None]:
        with self._overrides:
            for op in self._refs:
                kernel = functools.partial(self._ref, op, None)
                self._overrides.enter_context(inductor_private.overriding(op, kernel))
            yield

    def end(self) -> None:
        """Tracing is over. From here an `aten.sum` is what a prim was lowered to."""
        self._overrides.close()
