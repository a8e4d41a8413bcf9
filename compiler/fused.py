"""The ops by which compiled code calls our kernels.

They are made after autograd and export are done with a graph, so they have no derivative and are
never saved in programs. `fused` runs a FusedReduction and `fused_scan` a scan, on operands as they
lie in memory; `wiring` says how the loops run over them. `planned` runs one prim, by a kernel at
any size.
"""

import functools
import json
import string
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..meta import Dims, Size, TensorLike, TensorMeta, dense_strides, reduced_shape, sizes
from ..prims.kernels import FusedReductionSpec, ScanSpec, SelectSpec, backends
from ..prims.kernels.fused_reduction import read_fused_reduction
from ..prims.kernels.interface import KernelSpec
from ..prims.portable import Run
from ..prims.prim import LIBRARY, PRIMS, empty, signature_of
from ..prims.reduction import read_reduction
from .inductor_private import short_circuit
from .loops import Placement
from .unfused import run_unfused

# Inductor's C++ wrapper pastes a string argument into a literal without escaping it.
_UNESCAPED = " " + "".join(c for c in string.punctuation if c not in "%\"'\\")


def encode_text(text: str) -> str:
    """Return `text` as a string argument of these ops."""
    return urllib.parse.quote(text, safe=_UNESCAPED)


decode_text = urllib.parse.unquote


class Wiring(NamedTuple):
    shape: Sequence[int | None]  # of the loops. None for a symbolic size, which an operand gives.
    dims: Dims  # the reduced ones
    placements: Sequence[Placement]  # of the operands
    orders: Sequence[Dims]  # the memory order of each output that has one value an element
    reuses_memory: bool

    @property
    def text(self) -> str:
        return json.dumps(self)

    def broadcast_operands(self, operands: Sequence[TensorLike]) -> tuple[TensorMeta, ...]:
        """Return the operands as the loops index them."""
        shape: list[Size] = list(self.shape)
        strides = [[0] * len(shape) for _ in operands]
        for x, placement, own in zip(operands, self.placements, strides, strict=True):
            for dims, size, stride in zip(placement, x.shape, x.stride(), strict=True):
                if len(dims) == 1:
                    shape[dims[0]] = size
                for index, dim in enumerate(dims):
                    own[dim] = sizes.product([stride, *(shape[d] for d in dims[index + 1 :])])
        pairs = zip(operands, strides, strict=True)
        return tuple(TensorMeta(shape, x.dtype, own, x.device) for x, own in pairs)


def make_fused_spec(
    operands: Sequence[TensorLike], fused_text: str, wiring_text: str
) -> FusedReductionSpec:
    fused, wiring = read_fused_reduction(fused_text), Wiring(*json.loads(wiring_text))
    operands, dims = wiring.broadcast_operands(operands), tuple(wiring.dims)
    shape, device = operands[0].shape, operands[0].device
    results = [TensorMeta(reduced_shape(shape, dims), x, None, device) for x in fused.rows.dtypes]
    for dtype, order in zip(fused.elements.dtypes, wiring.orders, strict=True):
        results.append(TensorMeta(shape, dtype, dense_strides(shape, order), device))
    for dtype in fused.columns.finish.dtypes if fused.columns else ():
        results.append(TensorMeta([shape[dim] for dim in dims], dtype, None, device))
    return FusedReductionSpec(operands, tuple(results), fused, dims, wiring.reuses_memory)


def make_scan_spec(
    operands: Sequence[TensorLike], monoid_text: str, wiring_text: str, flags_text: str
) -> ScanSpec:
    """`flags_text` is the JSON of `reverse` and `exclusive`."""
    wiring = Wiring(*json.loads(wiring_text))
    operands, (reverse, exclusive) = wiring.broadcast_operands(operands), json.loads(flags_text)
    axis = wiring.dims[0], reverse, exclusive
    results = PRIMS["scan"].meta(operands, monoid_text, *axis)
    return ScanSpec(operands, tuple(results), read_reduction(monoid_text), *axis)


def _describe_prim(operands: Sequence[TensorLike], name: str, params: str) -> list[TensorMeta]:
    return PRIMS[name].meta(operands, *json.loads(params))


def make_prim_spec(operands: Sequence[TensorMeta], name: str, params: str) -> KernelSpec | None:
    """Return the spec of a `planned` call that is one kernel on its own operands, or else None."""
    if name != "kth":
        return None
    results = _describe_prim(operands, name, params)
    return SelectSpec(tuple(operands), tuple(results), *json.loads(params))


def _plan_prim(operands: Sequence[TensorMeta], name: str, params: str) -> Run:
    return PRIMS[name].plan(operands, *json.loads(params))


def _define(
    schema: str, plan: Callable[..., Run], describe: Callable[..., Sequence[TensorMeta]]
) -> Any:
    @functools.lru_cache(maxsize=4096)
    def cached_plan(signature: tuple[Any, ...], *texts: str) -> Run:
        with backends.ignore_min_elements():
            return plan([TensorMeta(*fields) for fields in signature], *map(decode_text, texts))

    def run(operands: Sequence[Tensor], *texts: str) -> list[Tensor]:
        return cached_plan(signature_of(operands), *texts)(operands)

    def run_fake(operands: Sequence[Tensor], *texts: str) -> list[Tensor]:
        return [empty(result) for result in describe(operands, *map(decode_text, texts))]

    name = LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
    op = getattr(torch.ops.primrefs, name).default
    LIBRARY.impl(op, run, "CompositeExplicitAutograd")
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, run_fake, lib=LIBRARY)
    short_circuit(op, run)
    return op


def _define_from_spec(schema: str, make_spec: Callable[..., FusedReductionSpec | ScanSpec]) -> Any:
    def plan(operands: Sequence[TensorMeta], *texts: str) -> Run:
        spec = make_spec(operands, *texts)
        # A launcher reads only the operands' addresses.
        return backends.compile_kernel(spec) or functools.partial(run_unfused, spec)

    return _define(schema, plan, lambda *args: make_spec(*args).results)


FUSED = _define_from_spec(
    "fused(Tensor[] operands, str pipeline, str wiring) -> Tensor[]", make_fused_spec
)
FUSED_SCAN = _define_from_spec(
    "fused_scan(Tensor[] operands, str monoid, str wiring, str flags) -> Tensor[]", make_scan_spec
)
PLANNED = _define(
    "planned(Tensor[] operands, str prim, str params) -> Tensor[]", _plan_prim, _describe_prim
)

# For each op, the function from its operands and decoded strings to its KernelSpec.
SPEC_FACTORIES: dict[Any, Callable[..., KernelSpec | None]] = {
    FUSED: make_fused_spec,
    FUSED_SCAN: make_scan_spec,
    PLANNED: make_prim_spec,
}
