"""Symbolic derivatives of expressions, folds included. A complex number is two real ones."""

from collections.abc import Collection, Sequence

import torch

from ...meta import dtypes
from . import fold
from .arithmetic import gate, where
from .expr import Expr, arg, const, substitute, walk
from .function import varying
from .table import OPS
from .value import Scalar, as_scalar, from_parts

_LINEAR = ("add", "sub", "neg", "surrogate", "gate", "max", "min", "abs")
_FRESH_INDEX = 1_000_000  # past any real parameter


def _shares(node: Expr, g: Scalar) -> Sequence[Scalar | None]:
    """Each operand's share of the cotangent `g`."""
    result, operands = Scalar(node), [Scalar(operand) for operand in node.args]
    match node.op:
        case "cast":
            return (g.to(operands[0].dtype),)
        case "where":
            return None, where(operands[0], g, 0), where(operands[0], 0, g)
        case "real":
            return (from_parts(g, as_scalar(0, g.dtype)),)
        case "imag":
            return (from_parts(as_scalar(0, g.dtype), g),)
        case "complex":
            return g.parts
        case "fold_add":
            return (g,)
        case "fold_max" | "fold_min":
            tied = (operands[0] == result) | operands[0].isnan()
            return (where(tied, g / fold.sum(tied.to(torch.int64)), 0),)
    rule = OPS[node.op].pullback
    assert rule is not None
    shares = rule(g, result, *operands)
    factors = {"mul": node.args, "div": node.args[1:]}.get(node.op, ())
    if node.op in _LINEAR or any(x.is_const() for x in factors):
        return shares
    # A branch that was not taken must not send back 0 * NaN.
    return [None if share is None else gate(g, share) for share in shares]


def dependents(roots: Sequence[Expr], sources: Collection[Expr]) -> set[Expr]:
    """The nodes through which a derivative flows from `sources`."""
    found = {source for source in sources if dtypes.is_inexact(source.dtype)}
    for node in walk(roots):
        if not dtypes.is_inexact(node.dtype) or (node.op in OPS and not OPS[node.op].pullback):
            continue
        carriers = node.args[1:] if node.op in ("surrogate", "gate") else node.args
        if any(operand in found for operand in carriers):
            found.add(node)
    return found


def detached(results: Sequence[Expr]) -> list[int]:
    """Which of `results` are marked as having no derivative."""
    return [i for i, x in enumerate(results) if x.op == "surrogate" and x.args[1].is_const()]


def pullback(
    results: Sequence[Expr],
    cotangents: Sequence[Expr | None],
    sources: Sequence[Expr],
    elements: Collection[Expr] = (),
    *,
    per_element: bool = False,
) -> list[Expr]:
    """The cotangents of `sources`, given those of `results`. None stands for zero.

    With folds, `elements` are the leaves that differ along the folded dims, and `per_element`
    says that the results do.
    """
    active = dependents(results, sources)
    varies = varying(results, elements) if elements else set()
    shared: dict[Expr, Scalar] = {}
    spread: dict[Expr, Scalar] = {}  # shares that each element sends to a value common to them all

    def send(node: Expr, share: Scalar, from_elements: bool) -> None:
        if node in active and not share.expr.is_const(0):
            totals = spread if from_elements and node not in varies else shared
            totals[node] = totals[node] + share if node in totals else share

    for result, cotangent in zip(results, cotangents, strict=True):
        if cotangent is not None:
            send(result, Scalar(cotangent), per_element)
    for node in reversed(walk(results, sources.__contains__)):
        if node in spread:
            send(node, fold.sum(spread[node]), False)
        if node in shared and node not in sources:
            from_elements = bool(elements) and (node in varies or node.op.startswith("fold_"))
            for operand, share in zip(node.args, _shares(node, shared[node]), strict=True):
                if share is not None:
                    send(operand, share, from_elements)
    return [shared[x].expr if x in shared else const(0, x.dtype) for x in sources]


def stand_ins(results: Sequence[Expr]) -> list[Expr]:
    """Fresh arguments to hold the cotangents of `results`."""
    return [arg(_FRESH_INDEX + index, result.dtype) for index, result in enumerate(results)]


def transpose(
    linear: Sequence[Expr],
    variables: Sequence[Expr],
    values: Sequence[Expr | None],
    elements: Collection[Expr] = (),
) -> list[Expr]:
    """The transpose of a map that is `linear` in `variables`, applied to `values`."""
    results = pullback(linear, values, variables, elements, per_element=bool(elements))
    # The variables remain only in gates and dead branches, where any nonzero value serves.
    return substitute(results, {x: const(1, x.dtype) for x in variables})


def pushforward(
    results: Sequence[Expr], sources: Sequence[Expr], tangents: Sequence[Expr | None]
) -> list[Expr]:
    """The tangents of `results`, which hold no fold, given those of `sources`."""
    cotangents = stand_ins(results)
    return transpose(pullback(results, cotangents, sources), cotangents, tangents)
