"""Which prims stay as calls of our kernels, and how the others become ATen ops for Inductor."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..meta import Dims, Size, TensorLike, TensorMeta, dtypes, memory_order, sizes
from ..prims import portable
from ..prims.kernels import backends
from ..prims.prim import PRIMS, Prim
from ..prims.reduction import Reduction, read_function, read_reduction
from ..prims.scalar import Expr
from ..prims.scalar.expr import walk
from ..prims.scalar.function import stages
from . import gpu_config, nodes, pinning
from .inductor_private import KEEPS_HALF_ROUNDING

log = logging.getLogger("primrefs")

ALWAYS_OURS = ("scan", "kth", "sort")

# On the CPU, a call out of compiled code costs about as much as reducing this many elements.
SMALLEST_KERNEL = 2**16
# Up to these lengths, its CPU sums add no more terms in sequence than our kernels do.
_LONGEST_INNER_SUM, _LONGEST_OUTER_SUM = 128, 32


class Choice(NamedTuple):
    is_kernel: bool
    reason: str

    def __str__(self) -> str:
        return f"{'our kernel' if self.is_kernel else 'Inductor'}: {self.reason}"


def is_inner(like: TensorLike, dims: Sequence[int]) -> bool:
    """Whether neighbours in memory are in one row."""
    order = [dim for dim in memory_order(like) if not sizes.known(like.shape[dim], "==", 1)]
    return not order or order[-1] in dims


def _get_row_length(like: TensorLike, dims: Sequence[int]) -> Size:
    return sizes.product(like.shape[dim] for dim in dims)


def is_resident(like: TensorLike, dims: Sequence[int]) -> bool:
    """Return whether Inductor's GPU kernel keeps a row in registers from pass to pass."""
    config = gpu_config.CONFIG
    limit = config.resident_inner_length if is_inner(like, dims) else config.resident_outer_length
    return sizes.known(_get_row_length(like, dims), "<=", limit)


def _choose_on_cpu(reduction: Reduction, like: TensorLike) -> Choice:
    # Inductor works out a row's scale again for each of its elements.
    is_scaled = any(node.op == "binade" for node in walk(reduction.folded))
    smallest = SMALLEST_KERNEL // (64 if is_scaled else max(len(stages(reduction.folded)), 1))
    if sizes.known(sizes.product(like.shape), "<=", smallest - 1):
        return Choice(False, f"under {smallest} elements, the call would cost most")
    return Choice(True, "the input is large, or may be")


def _choose_on_gpu(reduction: Reduction, like: TensorLike, dims: Sequence[int]) -> Choice:
    config, is_one_pass = gpu_config.CONFIG, len(stages(reduction.folded)) <= 1
    if sizes.known(_get_row_length(like, dims), "<=", config.min_row_length - 1):
        return Choice(False, "it unrolls a row this short, and fuses it with its neighbours")
    if not nodes.is_static(like.shape):
        if is_one_pass or is_resident(like, dims):
            return Choice(False, "it reads the input once, and one kernel serves every size")
    elif is_one_pass and sizes.product(like.shape) < config.min_elements:
        return Choice(False, f"under {config.min_elements} elements, the launch costs most")
    if is_one_pass or is_resident(like, dims):
        return Choice(True, "it has fewer instructions; Inductor if that would fuse more")
    return Choice(True, "Inductor would read the input once for each pass")


def _rounds_on_the_way(prim: Prim, params: Sequence[Any]) -> bool:
    if prim.name not in ("map", "reduce"):
        return False
    function = read_function(params[0]) if prim.name == "map" else read_reduction(params[0]).lift
    read = (x for node in function.nodes for x in node.args)
    return any(x.op == "cast" and x.dtype in dtypes.HALVES for x in read)


def has_inexact_comparison(prim: Prim, params: Sequence[Any]) -> bool:
    """Return whether a `map` or `reduce` compares a value that it computes inexactly."""
    if prim.name == "map":
        return pinning.compares_rounded_value(read_function(params[0]).results)
    reduction = read_reduction(params[0]) if prim.name == "reduce" else None
    return bool(reduction and reduction.merge and pinning.compares_rounded_value(reduction.folded))


def get_kernel_requirement(
    prim: Prim, operands: Sequence[TensorLike], params: Sequence[Any]
) -> str | None:
    """Return why Inductor cannot run this call, or None if it can."""
    results = prim.meta(operands, *params)
    if prim.name in ALWAYS_OURS:
        return "Inductor would call the eager kernel, or lacks the combine"
    if not (prim.is_view or {x.dtype for x in (*operands, *results)} <= dtypes.ORDERED):
        return "Inductor generates no code for complex or wide unsigned dtypes"
    if not KEEPS_HALF_ROUNDING and _rounds_on_the_way(prim, params):
        return "this Inductor would skip a rounding to half precision"
    if prim.name == "reduce" and not portable.is_aten_reducible(read_reduction(params[0]).pruned()):
        return "Inductor has no such combine"
    if has_inexact_comparison(prim, params):
        return "Inductor may round a compared value differently in each kernel"
    return None


def choose(prim: Prim, operands: Sequence[TensorLike], params: Sequence[Any]) -> Choice:
    """Who runs this call in compiled code, and why. It adds no guard.

    The fusion pass may still give a reduction back to Inductor, once it sees the neighbours.
    """
    if reason := get_kernel_requirement(prim, operands, params):
        return Choice(True, reason)
    if prim.name != "reduce":
        return Choice(False, "it fuses with its neighbours")
    reduction, like = read_reduction(params[0]).pruned(), operands[0]
    if backends.get_backend(like.device) is None:
        return Choice(False, f"we have no kernels for {like.device.type} here")
    if gpu_config.is_on_gpu(like):
        return _choose_on_gpu(reduction, like, params[1])
    return _choose_on_cpu(reduction, like)


def _wide_fold(fold: Expr) -> Any:
    """Inductor's CPU sums run term after term, so float32 needs a wider accumulator there."""
    if fold.op == "fold_add" and fold.dtype == torch.float32:
        return lambda *call: torch.sum(*call, dtype=torch.float64).to(torch.float32)
    return portable.aten_fold(fold)


def _pin_extremes(reducer: Callable[[Expr], Any], fold: Expr) -> Any:
    """Return `reducer(fold)`. A floating maximum or minimum reads its operand through a `PIN`."""
    aten_op = reducer(fold)
    if fold.op in pinning.EXTREMES and fold.dtype.is_floating_point:
        return lambda x, *options: aten_op(pinning.PIN(x, False), *options)
    return aten_op


def aten_reduce(operands: Sequence[torch.Tensor], text: str, dims: Dims) -> list[torch.Tensor]:
    like, results = TensorMeta.of(operands[0]), PRIMS["reduce"].meta(operands, text, dims)
    length = _get_row_length(like, dims)
    longest = _LONGEST_INNER_SUM if is_inner(like, dims) else _LONGEST_OUTER_SUM
    is_cpu = like.device.type == "cpu" and not gpu_config.is_on_gpu(like)
    is_wide = is_cpu and not sizes.known(length, "<=", longest)
    reducer = _wide_fold if is_wide else portable.aten_fold
    reduction = read_reduction(text).pruned()
    if pinning.picks_an_element(reduction):
        reducer = functools.partial(_pin_extremes, reducer)
    return portable.plan_reduce(reduction, like, dims, results, reducer)(operands)


def lower(prim: Prim, *args: Any) -> Any:
    """The decomposition of a prim's op: its portable form, unless it stays ours."""
    operands, params = prim.split(args)
    chosen = choose(prim, operands, params)
    if prim.name == "reduce" or chosen.is_kernel:
        log.info("%s of %s goes to %s", prim, TensorMeta.of(operands[0]), chosen)
    if chosen.is_kernel:
        return NotImplemented
    if prim.name == "reduce":
        return aten_reduce(operands, *params)
    return prim.join(prim.portable(operands, *params))
