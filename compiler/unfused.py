"""Runs a fused call as separate prims, where its kernel could not be built or loaded."""

from collections.abc import Sequence

from torch import Tensor

from ..meta import other_dims
from ..prims.kernels import FusedReductionSpec, ScanSpec
from ..prims.mapping import evaluate
from ..prims.movement import positions, spread
from ..prims.prim import PRIMS, empty
from ..prims.scalar.expr import POSITION


def _run_fused_reduction(spec: FusedReductionSpec, operands: list[Tensor]) -> list[Tensor]:
    fused, shape, dims = spec.fused, operands[0].shape, spec.dims
    known = list(operands)
    for stage in fused.stages:
        known += [spread(x, shape, dims) for x in PRIMS["reduce"](known, stage.text, dims)]
    bound = dict(zip(fused.elements.args, known, strict=True))
    bound[POSITION] = positions(operands[0], shape, dims)
    first_element = tuple(0 if dim in dims else slice(None) for dim in range(len(shape)))
    results = evaluate(fused.rows.results, {arg: x[first_element] for arg, x in bound.items()})
    results += evaluate(fused.elements.results, bound)
    if fused.columns:
        results += PRIMS["reduce"](known, fused.columns.text, other_dims(dims, len(shape)))
    return results


def run_unfused(spec: FusedReductionSpec | ScanSpec, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return what the kernel of `spec` would, with the same strides."""
    pairs = zip(operands, spec.operands, strict=True)
    views = [x.detach().as_strided(like.shape, like.strides) for x, like in pairs]
    if isinstance(spec, ScanSpec):
        values = PRIMS["scan"](views, spec.reduction.text, spec.dim, spec.reverse, spec.exclusive)
    else:
        values = _run_fused_reduction(spec, views)
    return [empty(like).copy_(x) for like, x in zip(spec.results, values, strict=True)]
