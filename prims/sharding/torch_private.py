"""Collectives that find their group by name, and keep their order in a compiled graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

_functional: Any = torch.ops._c10d_functional


class _Collective:
    """One of torch's functional collectives, waited for. Its result has `rows(*args)` rows.

    Ranks with different shards compile different graphs, and each could drop a collective or move
    it from backward to forward, and hang the others. So it is traced as an op with a side effect.
    """

    def __init__(self, name: str, parameters: str, rows: Callable[..., int]) -> None:
        self._name = name
        schema = f"(Tensor x, {parameters}, str group) -> Tensor"
        self._op = torch.library.custom_op(
            f"primrefs_sharding::{name}", self._run, mutates_args=(), schema=schema
        )
        self._op.register_fake(lambda x, *args: x.new_empty(rows(x, *args), *x.shape[1:]))
        self._op.register_effect(EffectType.ORDERED)

    def _run(self, x: Tensor, *args: Any) -> Tensor:
        return _functional.wait_tensor(getattr(_functional, self._name)(x.contiguous(), *args))

    def __call__(self, x: Tensor, *args: Any) -> Tensor:
        if type(x) is Tensor:
            return self._run(x, *args)
        _lower_as_collective(self._name)
        return self._op(x, *args)


@functools.cache
def _lower_as_collective(name: str) -> None:
    """Inductor's scheduler keeps the order of what it knows for collectives, and of no other op."""
    from torch._inductor.lowering import lowerings, register_lowering

    start, wait = getattr(_functional, name).default, _functional.wait_tensor.default
    ours = getattr(torch.ops.primrefs_sharding, name).default
    register = register_lowering(ours, type_promotion_kind=None)
    register(lambda *args: lowerings[wait](lowerings[start](*args)))


all_gather = _Collective("all_gather_into_tensor", "int size", lambda x, size, _: size * x.shape[0])
all_reduce = _Collective("all_reduce", "str how", lambda x, *_: x.shape[0])
all_to_all = _Collective(
    "all_to_all_single", "int[] received, int[] sent", lambda _, received, *__: sum(received)
)
