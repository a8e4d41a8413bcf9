"""DTensors in and out of a prim or a ref. Importing this is slow, so the first DTensor does it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ...meta import dense_strides, refusal
from ..prim import INTERPRETERS, Prim
from ..tracing import leaves
from .layout import Axes, Axis, Cut, Layout, axes_of, length_of, whole
from .rules import interpret
from .scope import mesh_axes
from .sharded import Sharded


def _axes(mesh: DeviceMesh) -> Axes:
    return tuple(Axis(*axis) for axis in mesh_axes(mesh))


def _chunked(size: int, axes: Axes) -> Cut:
    """As DTensor cuts a dim: by `torch.chunk`, for one axis after another."""
    lengths = [size]
    for axis in axes:
        chunks = [(n, -(-n // axis.size)) for n in lengths]
        lengths = [max(min(step, n - i * step), 0) for n, step in chunks for i in range(axis.size)]
    return Cut.of(axes, lengths)


def _layout(shape: Sequence[Any], axes: Axes, placements: Sequence[Placement]) -> Layout:
    layout = []
    for dim, size in enumerate(shape):
        cutting = tuple(a for a, p in zip(axes, placements, strict=True) if p == Shard(dim))
        layout.append((_chunked(int(size), cutting),) if cutting else whole(size))
    return tuple(layout)


def _as_dtensor(x: Sharded, mesh: DeviceMesh) -> DTensor:
    axes = _axes(mesh)
    dims = {axis: index for index, dim in enumerate(x.layout) for axis in axes_of(dim)}
    placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in axes]
    local = x.to(_layout(x.shape, axes, placements)).local.contiguous()
    shape, strides = torch.Size(x.shape), dense_strides(x.shape)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local`, whose own backward cannot be differentiated in torch 2.11.

    A change to a DTensor in place leaves its local tensor's version alone, so the DTensor is saved.
    """

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[DTensor | None, None]:  # pyright: ignore
        if cotangent is None:
            return None, None
        (x,) = ctx.saved_tensors
        return _as_dtensor(Sharded(cotangent, ctx.layout), x.device_mesh), None


class _Argument(Sharded):
    """A DTensor as an operand. It may be an `out`, too."""

    def __init__(self, given: DTensor) -> None:
        mesh, self.given = given.device_mesh, given
        # A Partial has no elements until it is summed, and the rarer kinds of shard interleave.
        placements = [p if type(p) is Shard else Replicate() for p in given.placements]
        settled = (
            given if placements == [*given.placements] else given.redistribute(mesh, placements)
        )
        layout = _layout(given.shape, _axes(mesh), placements)
        local: Any = _ToLocal.apply(settled, layout)
        if list(local.shape) != (expected := [length_of(dim) for dim in layout]):
            raise refusal(
                ValueError,
                f"a DTensor of shape {tuple(given.shape)} should have a local shape of "
                f"{tuple(expected)} here, but has {tuple(local.shape)}; cut it as torch.chunk "
                "does, or reduce the local tensors inside prims.named_axes",
            )
        super().__init__(local, layout)

    def resize_(self, shape: Sequence[int]) -> None:
        raise refusal(
            RuntimeError,
            f"out is a DTensor of shape {self.shape}, which cannot be resized; "
            f"pass one of shape {tuple(shape)}",
        )

    def copy_(self, result: Sharded) -> Tensor:
        return self.given.copy_(_as_dtensor(result, self.given.device_mesh))


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (tuple, list)):
        return type(tree)([_mapped(function, branch) for branch in tree])
    return function(tree)


def _mesh_of(values: Sequence[Any]) -> DeviceMesh:
    mesh, *others = [x.device_mesh for x in leaves(values) if isinstance(x, DTensor)]
    for other in others:
        if other != mesh:
            raise refusal(ValueError, f"operands lie on {mesh} and on {other}; use one mesh")
    return mesh


def _entering(x: Any) -> Any:
    if isinstance(x, DTensor):
        return _Argument(x)
    # Broadcast as a plain tensor, its gradient would be gathered before it was summed.
    return Sharded.of(x) if isinstance(x, Tensor) and x.requires_grad else x


def over_shards(run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`run(args, kwargs)`, on DTensors. In between, shards may be cut as no DTensor can be."""
    mesh = _mesh_of([args, *kwargs.values()])
    if any(isinstance(x, Tensor) and not isinstance(x, DTensor) for x in leaves(kwargs.get("out"))):
        raise refusal(TypeError, "out is a plain tensor, but the result is a DTensor; pass one")
    if torch.compiler.is_compiling():
        from ..dynamo import key_graphs_by

        key_graphs_by(repr(mesh_axes(mesh)))
    results = run(_mapped(_entering, args), {k: _mapped(_entering, x) for k, x in kwargs.items()})
    # Backward may read a result, and would not notice a change that was made through its DTensor.
    may_be_saved = any(x.requires_grad for x in leaves(results))

    def leaving(x: Any) -> Any:
        if not isinstance(x, Sharded):
            return x
        return _as_dtensor(Sharded(x.local.clone(), x.layout) if may_be_saved else x, mesh)

    return _mapped(leaving, results)


def interpret_dtensors(prim: Prim, operands: Sequence[Any], params: tuple[Any, ...]) -> Any:
    return over_shards(lambda given, _: interpret(prim, given, params), operands, {})


INTERPRETERS[_Argument] = interpret
