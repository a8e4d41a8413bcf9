"""Prim: the rules that make a primitive, and how a call finds its way to one of them."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..meta import TensorLike, TensorMeta, blame, dense_strides, memory_order, refusal, sizes
from . import torch_private
from .portable import Run

type Maybe = Sequence[Any]  # tensors, with None for one that is zero or not needed
type Interpreter = Callable[["Prim", Sequence[Any], tuple[Any, ...]], Sequence[Any]]

PRIMS: dict[str, "Prim"] = {}

# How prims run on each type of operand that does not go through torch's dispatcher.
INTERPRETERS: dict[type, Interpreter] = {
    TensorMeta: lambda prim, operands, params: prim.meta(operands, *params)
}

LIBRARY = torch.library.Library("primrefs", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Prim:
    """A primitive. Its rules take a list of operands, then the other parameters of its schema."""

    schema: ClassVar[str]  # tensors first
    is_view: ClassVar[bool] = False  # `portable` may return a view of its operand

    def meta(self, operands: Sequence[TensorLike], /, *params: Any) -> list[TensorMeta]:
        """Check the call, and describe its results."""
        raise NotImplementedError

    def portable(self, operands: Sequence[Tensor], /, *params: Any) -> list[Tensor]:
        """The results by torch ops, on any device."""
        raise NotImplementedError

    def plan(self, operands: Sequence[TensorMeta], /, *params: Any) -> Run:
        """The fastest way to run on tensors like these. Plans are cached."""
        return lambda tensors: self.portable(tensors, *params)

    def batched(self, size: sizes.Size, /, *params: Any) -> tuple[Any, ...]:
        """The parameters for operands that have one more, leading dim of `size`."""
        raise NotImplementedError

    def recording(self, /, *params: Any) -> tuple[tuple[Any, ...], int]:
        """The parameters under autograd, and how many more results they give for `vjp` to use."""
        return params, 0

    def residuals(self, operands: Maybe, results: Maybe, /, *params: Any) -> Maybe:
        """What `vjp` needs saved."""
        return ()

    def constant_results(self, /, *params: Any) -> Sequence[int]:
        """The floating results that have no derivative."""
        return ()

    def vjp(
        self,
        operands: Sequence[TensorMeta],
        saved: Maybe,
        cotangents: Maybe,
        wanted: Sequence[bool],
        /,
        *params: Any,
    ) -> Maybe:
        """The operands' cotangents, computed by prims."""
        raise NotImplementedError

    def jvp(self, operands: Maybe, tangents: Maybe, /, *params: Any) -> Maybe:
        """The results' tangents, computed by prims. By default the prim is linear."""
        return self(tangents, *params)

    def __init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        self._takes_list = "(Tensor[] " in self.schema
        self._returns_list = self.schema.endswith("Tensor[]")
        self._tensor_count = len(re.findall(r"Tensor(?:\[\])? \w", self.schema))
        LIBRARY.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.primrefs, self.name).default
        LIBRARY.impl(self.name, self._as_kernel(self._run_unaliased), "CompositeExplicitAutograd")
        LIBRARY.impl(self.name, self._as_kernel(self._run_with_autograd), "Autograd")
        LIBRARY.impl(self.name, self._as_kernel(self._run_legacy_batched), "Batched")
        torch.library.register_fake(self.op, self._as_kernel(self._run_fake), lib=LIBRARY)
        torch.library.register_vmap(self.op, self._run_batched, lib=LIBRARY)

    def __call__(self, operands: Sequence[Any], *params: Any) -> Sequence[Any]:
        if torch.compiler.is_dynamo_compiling():
            from .dynamo import call_prim

            return call_prim(self.name, operands, params)
        try:
            is_plain = True
            for x in operands:
                if type(x) not in _PLAIN_TYPES:
                    is_plain = False
                    if interpreter := INTERPRETERS.get(type(x)):
                        return interpreter(self, operands, params)
                    if is_dtensor(x):
                        from .sharding.dtensor import interpret_dtensors

                        return interpret_dtensors(self, operands, params)
            if is_plain and torch_private.is_plain_call(operands):
                if torch_private.is_profiling():
                    with torch_private.record_function(self.op.name()):
                        return self._run(operands, params)
                return self._run(operands, params)
            for x in operands:
                check_operand(x)
            return self.dispatch(operands, params)
        except Exception as error:
            blame(error, f"prims.{self.name}")
            raise

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Any], tuple[Any, ...]]:
        """The operands and the parameters among the arguments of `op`."""
        count = self._tensor_count
        params = tuple(tuple(x) if isinstance(x, list) else x for x in args[count:])
        return args[0] if self._takes_list else args[:count], params

    def join(self, results: Sequence[Any]) -> Any:
        """Results as `op` returns them."""
        if self._returns_list:
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)

    def _as_kernel(self, rule: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        return lambda *args: self.join(rule(*self.split(args)))

    def dispatch(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> Sequence[Tensor]:
        tensors = [list(operands)] if self._takes_list else operands
        results = self.op(*tensors, *params)
        return [results] if isinstance(results, Tensor) else results

    def _run(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> list[Tensor]:
        return _cached_plan(self, signature_of(operands), params)(operands)

    def _op_meta(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> list[TensorMeta]:
        results = self.meta(operands, *params)
        return [_compact(result) for result in results] if self.is_view else results

    def _run_fake(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> list[Tensor]:
        return [empty(result) for result in self._op_meta(operands, params)]

    def _run_unaliased(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> list[Tensor]:
        """As a torch op, a prim returns no view: that keeps autograd and tracing safe."""
        results = self._run(operands, params)
        if not self.is_view:
            return results
        (copy,) = self._run_fake(operands, params)
        once = tuple(slice(None) if stride else slice(1) for stride in copy.stride())
        copy[once] = results[0][once]
        return [copy]

    def _run_with_autograd(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> Maybe:
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        if not (needs_grad or torch_private.in_forward_mode()):
            with torch_private.below_autograd():
                return self.dispatch(operands, params)
        params, hidden = self.recording(*params)
        call = _Call(self, [TensorMeta.of(x) for x in operands], params)
        results = torch_private.record(call, operands)
        return results[: len(results) - hidden]

    def _run_batched(self, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        operands, params = self.split(args)
        stacked = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, self.split(in_dims)[0], strict=True)
        ]
        results = self.dispatch(stacked, self.batched(info.batch_size, *params))
        return self.join(results), self.join([0] * len(results))

    def _run_legacy_batched(self, operands: Sequence[Tensor], params: tuple[Any, ...]) -> Maybe:
        stacked, rebatch = torch_private.unbatch_legacy(operands)
        return list(map(rebatch, self.dispatch(stacked, self.batched(len(stacked[0]), *params))))

    def __repr__(self) -> str:
        return f"prims.{self.name}"


@dataclass(frozen=True)
class _Call:
    """A prim's derivative rules, bound to one call. It holds no data."""

    prim: Prim
    operands: Sequence[TensorMeta]
    params: tuple[Any, ...]

    def run(self, operands: Maybe) -> Maybe:
        return self.prim.dispatch(operands, self.params)

    def residuals(self, operands: Maybe, results: Maybe) -> Maybe:
        return self.prim.residuals(operands, results, *self.params)

    def constant_results(self) -> Sequence[int]:
        return self.prim.constant_results(*self.params)

    def vjp(self, saved: Maybe, cotangents: Maybe, wanted: Sequence[bool]) -> Maybe:
        return self.prim.vjp(self.operands, saved, cotangents, wanted, *self.params)

    def jvp(self, operands: Maybe, tangents: Maybe) -> Maybe:
        return self.prim.jvp(operands, tangents, *self.params)


def define[P: Prim](kind: type[P]) -> P:
    """Class decorator: register `torch.ops.primrefs.<name>`, and stand for the prim itself."""
    prim = kind()
    PRIMS[prim.name] = prim
    return prim


def signature_of(operands: Sequence[Tensor]) -> tuple[Any, ...]:
    """The fields of each operand's TensorMeta, quick to hash: all that a plan depends on."""
    return tuple([(x.shape, x.dtype, x.stride(), x.device) for x in operands])


@functools.lru_cache(maxsize=4096)
def _cached_plan(prim: Prim, signature: tuple[Any, ...], params: tuple[Any, ...]) -> Run:
    operands = [TensorMeta(*fields) for fields in signature]
    prim.meta(operands, *params)
    return prim.plan(operands, *params)


forget_plans = _cached_plan.cache_clear


def is_dtensor(x: Any) -> bool:
    return type(x).__name__ == "DTensor"  # importing the class is slow


def is_operand(x: Any) -> bool:
    return isinstance(x, Tensor) or type(x) in INTERPRETERS


def check_operand(x: Any) -> None:
    if type(x) in INTERPRETERS:
        return
    if not isinstance(x, Tensor):
        raise refusal(TypeError, f"expected a tensor, but got {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise refusal(
            NotImplementedError,
            f"{kind} tensors are not supported; use .to_dense() or .to_padded_tensor() first",
        )


def check_alike(operands: Sequence[TensorLike], expected: Sequence[torch.dtype]) -> None:
    """Prims neither broadcast nor promote."""
    given = tuple([x.dtype for x in operands])
    if given != expected:
        raise refusal(TypeError, f"the function takes operands of {expected}, but got {given}")
    first = operands[0]
    for x in operands[1:]:
        sizes.require_same_shape(first.shape, x.shape, "broadcast them with broadcast_in_dim")
        if x.device != first.device:
            raise refusal(
                RuntimeError, f"operands are on {first.device} and {x.device}; move them to one"
            )


def empty(like: TensorMeta) -> Tensor:
    return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)


def _compact(view: TensorMeta) -> TensorMeta:
    """The layout of a copy: no gaps, and what is broadcast stays so."""
    spread = [sizes.known(stride, "==", 0) for stride in view.strides]
    held = [1 if flat else size for flat, size in zip(spread, view.shape, strict=True)]
    dense = dense_strides(held, memory_order(view))
    strides = [0 if flat else stride for flat, stride in zip(spread, dense, strict=True)]
    return TensorMeta(view.shape, view.dtype, strides, view.device)
