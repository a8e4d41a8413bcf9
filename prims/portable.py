"""Scalar functions and Monoids run as torch ops: on any device, and with nothing to build."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta import (
    Dims,
    TensorMeta,
    inverse_permutation,
    memory_order,
    other_dims,
    reduced_shape,
    sizes,
)
from .reduction import Reduction
from .scalar.expr import POSITION, Expr, apply, const, rebuild, rewrite, walk
from .scalar.function import Function, varying
from .scalar.legalize import legalize
from .scalar.table import FOLDS, INTS, OPS
from .torch_private import below_autograd

type Run = Callable[[Sequence[Tensor]], list[Tensor]]
type Fold = Callable[[Expr], Callable[[Tensor], Tensor]]

_STRUCTURAL = {
    "where": torch.where,
    "real": torch.real,
    "imag": torch.imag,
    "complex": torch.complex,
}


def _constant(node: Expr, device: torch.device) -> Tensor:
    if node.dtype == torch.uint64:  # torch.full takes no int past int64
        return torch.full((), (node.value + 2**63) % 2**64 - 2**63, device=device).to(node.dtype)
    return torch.full((), node.value, dtype=node.dtype, device=device)


def _torch_call(node: Expr) -> Callable[..., Tensor]:
    if node.op == "cast":
        return functools.partial(Tensor.to, dtype=node.dtype)
    return _STRUCTURAL.get(node.op) or OPS[node.op].torch


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) == 1:
        return operator.itemgetter(slice(slots[0], slots[0] + 1))
    return operator.itemgetter(*slots)


def evaluator(
    leaves: Sequence[Expr], roots: Sequence[Expr], device: torch.device, fold: Fold | None = None
) -> Run:
    """A function from the values of `leaves` to those of `roots`, which it may leave broadcast."""
    roots = legalize(roots)
    nodes = walk(roots)
    slots = {leaf: slot for slot, leaf in enumerate(leaves)}
    blank: list[Any] = []
    for node in filter(Expr.is_const, nodes):
        slots[node] = len(leaves) + len(blank)
        blank.append(_constant(node, device))
    last_reader = {operand: node for node in nodes for operand in node.args}
    free: list[int] = []  # reusing a slot lets go of the temporary in it
    steps = []
    for node in (node for node in nodes if node not in slots):
        free += {slots[x] for x in node.args if last_reader[x] is node and x not in roots}
        if not free:
            free.append(len(leaves) + len(blank))
            blank.append(None)
        slots[node] = free.pop()
        call = fold(node) if fold and node.op in FOLDS else _torch_call(node)
        steps.append((slots[node], call, _picker([slots[operand] for operand in node.args])))
    result_slots = [slots[root] for root in roots]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [*inputs, *blank]
        for slot, call, pick in steps:
            values[slot] = call(*pick(values))
        return [values[slot] for slot in result_slots]

    return run


def _applier(function: Function, device: torch.device) -> Run:
    return evaluator(function.args, function.results, device)


def laid_out(value: Tensor, like: TensorMeta, *, copy: bool) -> Tensor:
    """`value` broadcast to the shape of `like`, with its strides."""
    if not copy and value.shape == like.shape and value.stride() == like.strides:
        return value
    order = memory_order(like)
    dense = value.expand(like.shape).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute(inverse_permutation(order))


def _delivering(run: Run, roots: Sequence[Expr], results: Sequence[TensorMeta]) -> Run:
    """Make sure that each result is a tensor of its own, laid out as the meta rule says."""
    roots = legalize(roots)
    borrowed = [
        not root.args or root.op in ("real", "imag") or root in roots[:index]
        for index, root in enumerate(roots)
    ]

    def deliver(operands: Sequence[Tensor]) -> list[Tensor]:
        with below_autograd():  # a third off the cost of each small op
            values = zip(run(operands), results, borrowed, strict=True)
            return [laid_out(value, like, copy=copy) for value, like, copy in values]

    return deliver


def plan_map(function: Function, results: Sequence[TensorMeta]) -> Run:
    return _delivering(_applier(function, results[0].device), function.results, results)


def _positions(like: TensorMeta, dims: Dims) -> Tensor:
    shape = [size if dim in dims else 1 for dim, size in enumerate(like.shape)]
    return torch.arange(sizes.product(shape), device=like.device).view(shape)


def _rows_first(state: Sequence[Tensor], like: TensorMeta, dims: Dims) -> list[Tensor]:
    """Each part with `dims` made into one leading dim."""
    order, length = dims + other_dims(dims, like.ndim), sizes.product(like.shape[d] for d in dims)
    shape = (length, *reduced_shape(like.shape, dims))
    return [part.expand(like.shape).permute(order).reshape(shape) for part in state]


def _combined(combine: Run, left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    return [part.expand(left[0].shape) for part in combine([*left, *right])]


def _tree(combine: Run, state: list[Tensor]) -> list[Tensor]:
    """Reduce the leading dim by halves, which keeps rounding errors logarithmic."""
    while (length := len(state[0])) > 1:
        half = length // 2
        joined = _combined(combine, [x[:half] for x in state], [x[half : 2 * half] for x in state])
        if length % 2:
            joined = [torch.cat([new, old[-1:]]) for new, old in zip(joined, state, strict=True)]
        state = joined
    return [part[0] for part in state]


def aten_fold(fold: Expr) -> Callable[[Tensor, Dims, bool], Tensor] | None:
    """ATen's reduction for a fold, where it has one."""
    if fold.dtype == torch.bool:
        return {"fold_and": torch.all, "fold_or": torch.any}.get(fold.op)
    if fold.op == "fold_add":
        return functools.partial(torch.sum, dtype=fold.dtype) if fold.dtype in INTS else torch.sum
    if fold.op == "fold_mul":
        return _product
    return {"fold_max": torch.amax, "fold_min": torch.amin}.get(fold.op)


def _product(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    for dim in reversed(dims):
        x = torch.prod(x, dim, keepdim, dtype=x.dtype)
    return x


def is_aten_reducible(reduction: Reduction) -> bool:
    return reduction.merge is not None and all(map(aten_fold, reduction.merge.folds))


def _fewer_ops(length: sizes.Size, node: Expr, args: list[Expr]) -> Expr:
    if node.op == "fold_add" and args[0].is_const() and type(length) is int:
        return apply("mul", args[0], const(length, node.dtype))
    if node.op == "fold_max" and args[0].op == "binade":  # a binade grows with the magnitude
        return apply("binade", apply("fold_max", apply("abs", *args[0].args)))
    return rebuild(node, args)


def plan_reduce(
    reduction: Reduction,
    like: TensorMeta,
    dims: Dims,
    results: Sequence[TensorMeta],
    reducer: Callable[[Expr], Any] = aten_fold,
) -> Run:
    device, elements = like.device, reduction.lift.args
    length = sizes.product(like.shape[dim] for dim in dims)
    if sizes.known(length, "==", 0):
        roots = reduction.finish(*reduction.identity.results)
        return _delivering(evaluator(elements, roots, device), roots, results)
    if not is_aten_reducible(reduction):
        return _plan_tree(reduction, like, dims, results)

    roots = rewrite(reduction.finish(*reduction.folded), functools.partial(_fewer_ops, length))
    whole = Function(reduction.lift.params, tuple(roots))
    # Leading dims broadcast back without help, and one pass needs no broadcasting at all.
    keepdim = dims != tuple(range(len(dims))) and any(
        node.op in FOLDS for fold in whole.folds for node in walk(fold.args)
    )
    legal = legalize(roots)  # as the evaluator sees them
    full = varying(legal, elements) - varying(legal, [POSITION])

    def fold(node: Expr) -> Callable[[Tensor], Tensor]:
        reduce = reducer(node)
        if node.op == "fold_add" and node.args[0].is_const():
            return lambda x: x * length
        if not dims:
            return lambda x: reduce(x.unsqueeze(0), (0,), False)
        if node.args[0] in full:
            return lambda x: reduce(x, dims, keepdim)
        return lambda x: reduce(x.expand(like.shape), dims, keepdim)

    evaluate = evaluator([*elements, POSITION], roots, device, fold)
    position: Any = _positions(like, dims) if whole.reads_position else None

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        values = evaluate([*operands, position])
        return [x.squeeze(dims) if x.ndim else x for x in values] if keepdim else values

    return _delivering(run, roots, results)


def _lifter(reduction: Reduction, like: TensorMeta, dims: Dims) -> Run:
    lift = evaluator([*reduction.lift.args, POSITION], reduction.lift.results, like.device)
    position: Any = _positions(like, dims) if reduction.lift.reads_position else None
    return lambda operands: _rows_first(lift([*operands, position]), like, dims)


def _plan_tree(
    reduction: Reduction, like: TensorMeta, dims: Dims, results: Sequence[TensorMeta]
) -> Run:
    lift = _lifter(reduction, like, dims)
    combine, finish = (_applier(f, like.device) for f in (reduction.pairwise, reduction.finish))
    return _delivering(
        lambda operands: finish(_tree(combine, lift(operands))), reduction.finish.results, results
    )


def _prefixes(combine: Run, state: list[Tensor]) -> list[Tensor]:
    """Scan the leading dim in linear work: scan the pairs, then fill in the even places."""
    length = len(state[0])
    if length < 2:
        return state
    odd = _prefixes(
        combine, _combined(combine, [x[:-1:2] for x in state], [x[1::2] for x in state])
    )
    even = _combined(combine, [x[: (length - 1) // 2] for x in odd], [x[2::2] for x in state])
    woven = [part.new_empty(part.shape) for part in state]
    for result, part, odd_part, even_part in zip(woven, state, odd, even, strict=True):
        result[0], result[1::2], result[2::2] = part[0], odd_part, even_part
    return woven


def plan_scan(
    reduction: Reduction, results: Sequence[TensorMeta], dim: int, reverse: bool, exclusive: bool
) -> Run:
    like = results[0]
    lift = _lifter(reduction, like, (dim,))
    combine, finish = (_applier(f, like.device) for f in (reduction.pairwise, reduction.finish))
    identity = _applier(reduction.identity, like.device)([])
    # ATen's running sum uses atomics on a GPU, which only integers can afford.
    is_aten_sum = reduction.plain_folds == ["fold_add"] and (
        like.device.type == "cpu" or reduction.state == (torch.int64,)
    )

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        state = [part.flip(0) if reverse else part for part in lift(operands)]
        if exclusive or not is_aten_sum:
            first = [x.expand(part[:1].shape) for x, part in zip(identity, state, strict=True)]
            if not exclusive:  # start from the identity as a kernel does, so that -0.0 sums to 0.0
                first = _combined(combine, first, [part[:1] for part in state])
            rest = [part[:-1] if exclusive else part[1:] for part in state]
            state = [torch.cat(pair) for pair in zip(first, rest, strict=True)]
        if is_aten_sum:
            state = [state[0].cumsum(0, dtype=state[0].dtype)]
        else:
            state = _prefixes(combine, state)
        return finish([(part.flip(0) if reverse else part).movedim(0, dim) for part in state])

    return _delivering(run, reduction.finish.results, results)
