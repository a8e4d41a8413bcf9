"""The private Inductor and dispatcher APIs that the backend needs, so a release breaks here."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch import partitioners
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config, custom_graph_pass, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table as stock_decompositions
from torch._inductor.ir import TensorBox
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import profiler
from torch.utils._config_module import _UNSET_SENTINEL
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["stable_topological_sort", "stock_decompositions"]

type GraphPass = Callable[[torch.fx.Graph], None]

_Key: Any = torch._C.DispatchKey
_COMPOSITE = _Key.CompositeImplicitAutograd

_REAL_TYPES = (torch.Tensor, torch.nn.Parameter)
TRACED_TYPES = (*_REAL_TYPES, FakeTensor, FunctionalTensor)
# Earlier, its CPU code widens a value that it has just rounded to half by taking the unrounded one.
KEEPS_HALF_ROUNDING = torch.__version__ >= "2.14"
# Earlier, leaving a `config.patch` sets the option to its default as a user would.
_PATCH_RESTORES_UNSET = torch.__version__ >= "2.16"
_SLOTS_TAKE_LISTS = hasattr(custom_graph_pass, "get_custom_graph_passes")
current_compile = TracingContext.try_get
fake_mode_of: Callable[..., Any] = detect_fake_mode


def settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Inductor's config patches for these arguments of `torch.compile`, checked as stock does."""
    return torch._TorchCompileInductorWrapper(mode, dict(options or {}), None).config


def is_set_globally(name: str) -> bool:
    """Return whether the user has set the option `name` in Inductor's config or environment."""
    entry = config._config[name]  # pyright: ignore
    if getattr(config, name) != entry.default or f"TORCHINDUCTOR_{name.upper()}" in os.environ:
        return True
    return _PATCH_RESTORES_UNSET and entry.user_override.get() is not _UNSET_SENTINEL


class _Pass(CustomGraphPass):
    """One step of ours. Where a slot takes only one pass, it also runs the user's."""

    def __init__(self, step: GraphPass, key: str, user_passes: Sequence[GraphPass] = ()) -> None:
        self.step, self.key, self.user_passes = step, key, user_passes

    def __call__(self, graph: torch.fx.Graph) -> None:
        for step in (self.step, *self.user_passes):
            step(graph)

    def uuid(self) -> str | None:
        keys = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.user_passes]
        return None if None in keys else repr((self.key, keys))  # None turns the cache off


def add_pass(patches: dict[str, Any], slot: str, step: GraphPass, key: str) -> None:
    """Run `step` in one of Inductor's slots, ahead of the user's. `key` joins the cache key."""
    existing = patches.get(slot, getattr(config, slot)) or []
    user_passes = existing if isinstance(existing, (list, tuple)) else [existing]
    if _SLOTS_TAKE_LISTS:
        patches[slot] = [_Pass(step, key), *user_passes]
    else:
        patches[slot] = _Pass(step, key, user_passes)


def _compile_inner(*args: Any, **kwargs: Any) -> Any:
    kwargs.pop("get_decomp_fn", None)  # it cannot be hashed, so it would turn the cache off
    return torch._inductor.compile_fx.compile_fx_inner(*args, **kwargs)


def compile_fx(
    graph: Any, inputs: Any, patches: dict[str, Any], table: dict[Any, Any], name: str | None
) -> Any:
    naming: dict[str, Any] = (
        {"compile_region_name": name} if name else {}
    )  # torch 2.11 has no names
    return torch._inductor.compile_fx.compile_fx(
        graph, inputs, _compile_inner, config_patches=patches, decompositions=table, **naming
    )


def lower_as_realized(op: Any) -> None:
    """Lower the identity `op` to its operand, which is then computed once, into a buffer."""

    def realize(x: TensorBox, *_: object) -> TensorBox:
        x.realize()
        return x

    lowering.register_lowering(op, type_promotion_kind=None)(realize)


def guard_on_dual_level() -> None:
    """Make Dynamo compile the frame again when it is called inside, or outside, a dual level."""
    if current_compile() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def is_lazy(x: torch.Tensor) -> bool:
    """Whether Inductor would misread its memory: a negative view, or zeros that have none."""
    return x.is_neg() or x._is_zerotensor()


def short_circuit(op: Any, kernel: Callable[..., Any]) -> None:
    """Let compiled code skip the dispatcher for one of our ops, as it does for its own kernels.

    The profiler records an op in the dispatcher, so a profiled call does not skip it.
    """
    dispatched = op._op

    def call(operands: Sequence[torch.Tensor], *texts: str) -> Any:
        is_plain = type(operands[0]) in _REAL_TYPES and not any(map(is_lazy, operands))
        if is_plain and not profiler._is_profiler_enabled:
            return kernel(operands, *texts)
        return dispatched(operands, *texts)

    op._op = call


def is_derivative(node: torch.fx.Node) -> bool:
    """Of a node of a joint graph."""
    return node.meta.get("partitioner_tag") == "is_backward"


@contextlib.contextmanager
def partition_as_fusible(ops: Sequence[Any]) -> Iterator[None]:
    """Tell the partitioner that `ops` fuse with pointwise ops, but may not be recomputed."""
    get_op_types = partitioners.get_default_op_list

    def get_extended_op_types() -> partitioners.OpTypes:
        op_types = get_op_types()
        op_types.fusible_ops.update(op.overloadpacket for op in ops)
        return op_types

    partitioners.get_default_op_list = get_extended_op_types
    try:
        yield
    finally:
        partitioners.get_default_op_list = get_op_types


def prefer_recomputing(node: torch.fx.Node) -> None:
    if not is_derivative(node) and "recompute" not in node.meta:
        node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)


def forbid_recomputing(node: torch.fx.Node) -> None:
    if not is_derivative(node):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def get_checkpoint(node: torch.fx.Node) -> int | None:
    """Return the id of the checkpoint that recomputes `node` in backward, or None."""
    return node.meta.get("ac_graph_id", 0) if partitioners.must_recompute(node) else None


def find_nested_region_calls(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(_COMPOSITE)


@contextlib.contextmanager
def overriding(op: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """Under the Python dispatcher, try `kernel` above autograd. It may give NotImplemented."""
    before, registered = dict(op.py_kernels), _COMPOSITE if is_composite(op) else _Key.Autograd

    def kernel_at(key: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if (result := kernel(*args, **kwargs)) is not NotImplemented:
                return result
            stock = before.get(key) or before.get(_Key.Autograd) or before.get(_COMPOSITE)
            return stock(*args, **kwargs) if stock else op._op_dk(registered, *args, **kwargs)

        return run

    # A composite op is expanded without autograd too, as in inference mode.
    keys = [_Key.AutogradCPU, _Key.AutogradCUDA, *[_COMPOSITE] * is_composite(op)]
    op.py_kernels.update({key: kernel_at(key) for key in keys})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        for key in keys:
            del op.py_kernels[key]
        op.py_kernels.update(before)
        op._dispatch_cache.clear()
