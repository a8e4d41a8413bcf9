"""The private dispatcher and autograd APIs that prims need, so that a torch release breaks here."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..meta import dtypes

_C: Any = torch._C
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_transforms = _C._are_functorch_transforms_active
_jit_tracing = _C._is_tracing
_is_wrapper = _C._functorch.is_functorch_wrapped_tensor
_grad_enabled = torch.is_grad_enabled
_keys = _C._dispatch_keys
in_transform = _transforms
is_profiling = _C._autograd._profiler_enabled
record_function = _C._profiler._RecordFunctionFast
in_autocast = _C._is_any_autocast_enabled
outside_autocast = _C._DisableAutocast
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # (shape, strides, dtype), with no dispatch

# Tensors whose memory is not simply their values: lazy ones, wrappers and other layouts.
_INDIRECT = """Conjugate Negative ZeroTensor Batched FuncTorchBatched FuncTorchGradWrapper
    Functionalize Sparse SparseCsr NestedTensor"""
_INDIRECT_BITS = sum(
    _C.DispatchKeySet(_C._dispatch_key_parse(key)).raw_repr() for key in _INDIRECT.split()
)


def has_autocast_kernel(overload: Any, device_type: str) -> bool:
    key = _C._parse_dispatch_key(f"Autocast{device_type.upper()}")
    is_tensor_op = key is not None and _C._dispatch_has_kernel(overload.name())
    return is_tensor_op and overload.has_kernel_for_dispatch_key(key)


# Enters a dual level and exits it. No bytecode runs in between, so no other thread sees the level.
_probe_dual_level = map(_C._exit_dual_level, iter(_C._enter_dual_level, None)).__next__


def in_forward_mode() -> bool:
    """Return whether a dual level is active. Dynamo's graphs enter one without `forward_ad`."""
    if forward_ad._current_level >= 0:
        return True
    try:
        _probe_dual_level()
    except RuntimeError:  # dual levels do not nest
        return True
    return False


def is_plain_call(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing is watching, so that the dispatcher (10 microseconds) can be skipped."""
    for x in tensors:
        if (
            x.is_meta
            or (x.requires_grad and _grad_enabled())
            or _keys(x).raw_repr() & _INDIRECT_BITS
        ):
            return False
    return not (
        _dispatch_modes()
        or _function_modes()
        or _transforms()
        or _jit_tracing()
        or in_forward_mode()
    )


def has_values(x: Any) -> bool:
    """Whether Python can read the elements of `x` without disturbing a trace or a transform."""
    x = getattr(x, "local", x)  # of an operand that is sharded
    if type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    return not (_is_wrapper(x) or _dispatch_modes() or _jit_tracing())


# Redispatches past this level of autograd, while outer `torch.func` levels still record.
below_autograd = _C._AutoDispatchBelowADInplaceOrView


def unbatch_legacy(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    """Make the innermost batch dim of the older vmap a leading dim, and say how to undo that.

    `is_grads_batched=True` and `jacobian(vectorize=True)` still use it.
    """

    def innermost_level(x: Tensor) -> int:
        level = 0
        while _C._functorch.is_legacy_batchedtensor(x):
            level += 1
            x = torch._remove_batch_dim(x, level, 1, 0)
        return level

    batched = max(tensors, key=innermost_level)
    level = innermost_level(batched)
    size = len(torch._remove_batch_dim(batched, level, 1, 0))
    stacked = [torch._remove_batch_dim(x, level, size, 0) for x in tensors]
    return stacked, lambda result: torch._add_batch_dim(result, 0, level)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors, and other holders outside Python, share `storage`."""
    return _C._storage_Use_Count(storage._cdata)


class Call(Protocol):
    """One call of an op, with its derivatives."""

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]: ...
    def residuals(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Any]: ...
    def constant_results(self) -> Sequence[int]: ...
    def vjp(self, saved: Any, cotangents: Any, wanted: Any) -> Sequence[Any]: ...
    def jvp(self, operands: Any, tangents: Any) -> Sequence[Any]: ...


class _Recorded(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:  # pyright: ignore
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), below_autograd():
            results = call.run(operands)
        ctx.call, ctx.constants = call, {*call.constant_results()}
        ctx.constants |= {i for i, x in enumerate(results) if not dtypes.is_inexact(x.dtype)}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[index] for index in ctx.constants))
        ctx.save_for_backward(*call.residuals(operands, results))
        if in_forward_mode():
            ctx.save_for_forward(*operands)
            ctx.zeros = [functools.partial(torch.zeros_like, x.detach()) for x in results]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:  # pyright: ignore
        # A compiler sends zeros where eager sends nothing.
        given = [None if index in ctx.constants else g for index, g in enumerate(cotangents)]
        if all(g is None for g in given):
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.call.vjp(ctx.saved_tensors, given, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:  # pyright: ignore
        # Left off, as torch leaves it here, forward mode would give an outer jvp zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            pushed = ctx.call.jvp(primals, tangents)
        return tuple(
            None if index in ctx.constants else ctx.zeros[index]() if tangent is None else tangent
            for index, tangent in enumerate(pushed)
        )


def record(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    """Run a call and put it in the autograd graph, from inside an Autograd kernel.

    The public routes give silent zeros: `register_autograd` under jvp, a Function under export.
    """
    with enable_single_level_autograd_function():
        return list(_Recorded.apply(call, *operands))  # pyright: ignore
