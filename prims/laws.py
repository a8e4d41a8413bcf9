"""A search for counterexamples to the laws that `reduce` and `scan` assume of a Monoid."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..meta import blame, dtypes, refusal
from .monoid import Monoid
from .portable import evaluator
from .reduction import Reduction, of_two, read_reduction
from .scalar.expr import POSITION, Expr, apply, arguments, const, substitute

_TRIALS = 4096
_SMALL = (0, 1, -1, 2, -2, 3, -3, 5, 7, 0.5, -0.25)  # few, so that ties come up
_NAMES = "abcd"

# Pairs of trees that must agree. A letter is an element, "e" the identity, a pair `combine`,
# and a list the `shortcut` where that holds.
# Only finished results are compared, since unequal states may stand for the same thing, so the
# longer trees are there to bring out a difference that is hidden in the state.
_AB = ("a", "b")
_LAWS: dict[str, list[tuple[Any, Any]]] = {
    "identity": [
        (("e", "a"), "a"),
        (("a", "e"), "a"),
        ((("e", "e"), "a"), "a"),
        ((("e", "a"), "b"), _AB),
        (("a", ("b", "e")), _AB),
    ],
    "associativity": [
        ((_AB, "c"), ("a", ("b", "c"))),
        (((_AB, "c"), "d"), (_AB, ("c", "d"))),
    ],
    "commutativity": [
        (_AB, ("b", "a")),
        ((_AB, "c"), ("c", _AB)),
        ((_AB, "c"), (("b", "a"), "c")),
    ],
    "shortcut": [
        (["a", "b"], _AB),
        (["e", "a"], ("e", "a")),
        ([_AB, "c"], (_AB, "c")),
        ((["a", "b"], "c"), (_AB, "c")),
    ],
}


@dataclass(frozen=True, repr=False)
class Laws:
    """For each law a counterexample, or None if none was found. True if none was for any."""

    identity: str | None
    associativity: str | None
    commutativity: str | None  # `scan` does without
    shortcut: str | None = None  # that it agrees with `merge`

    @property
    def ok(self) -> bool:
        return not (self.identity or self.associativity or self.commutativity or self.shortcut)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        if not self.shortcut:  # few Monoids have one
            del found["shortcut"]
        lines = [f"{law} {f'fails {how}' if how else 'holds'}" for law, how in found.items()]
        if self.commutativity and not (self.identity or self.associativity or self.shortcut):
            lines.append("so it is fit for scan, but not for reduce")
        return "\n".join(lines)


def _samples(operands: Sequence[torch.dtype | Tensor]) -> list[list[Tensor]]:
    """For each of the elements a to d, a column of trials for each operand."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> Tensor:
        return torch.randint(count, (_TRIALS,), generator=generator, device="cpu")

    def column(operand: torch.dtype | Tensor, places: Tensor) -> Tensor:
        if isinstance(operand, Tensor):  # the same places in each, as operands may be related
            return operand.detach().cpu().flatten()[places % operand.numel()]
        small = torch.tensor(_SMALL, dtype=torch.float64, device="cpu")
        values = small[draw(len(small))]
        if operand.is_complex:
            values = torch.complex(values, small[draw(len(small))])
        return (values if dtypes.is_inexact(operand) else values.long()).to(operand)

    rows = [draw(2**62) for _ in _NAMES]
    return [[column(operand, places) for operand in operands] for places in rows]


def _state(tree: Any, reduction: Reduction) -> Sequence[Expr]:
    if tree == "e":
        return reduction.identity.results
    if not isinstance(tree, str):
        both = [part for branch in tree for part in _state(branch, reduction)]
        combined = reduction.pairwise(*both)
        if isinstance(tree, tuple) or not reduction.shortcut:
            return combined
        holds, *quick = of_two(reduction.shortcut)(*both)
        return [apply("where", holds, *pair) for pair in zip(quick, combined, strict=True)]
    place, params = _NAMES.index(tree), reduction.lift.params
    lifted = reduction.lift(*arguments(params, place * len(params)))
    return substitute(lifted, {POSITION: const(place, torch.int64)})


def _differ(left: Tensor, right: Tensor) -> Tensor:
    """By more than rounding, which is judged by the typical result where one has cancelled."""
    if not dtypes.is_inexact(left.dtype):
        return left != right
    tolerance = torch.finfo(left.dtype).eps ** 0.5
    typical = left.abs().double().nan_to_num(0, 0).median().item()
    return ~torch.isclose(left, right, tolerance, tolerance * typical, equal_nan=True)


def _spelled(tree: Any) -> str:
    if not isinstance(tree, str):
        join = "combine" if isinstance(tree, tuple) else "shortcut"
        return f"{join}({_spelled(tree[0])}, {_spelled(tree[1])})"
    return "identity" if tree == "e" else tree


def _shown(columns: Sequence[Tensor], trial: int) -> str:
    values = tuple(column[trial].item() for column in columns)
    return str(values[0] if len(values) == 1 else values)


def _counterexample(
    reduction: Reduction, samples: Sequence[Sequence[Tensor]], equations: Sequence[tuple[Any, Any]]
) -> str | None:
    columns = [column for element in samples for column in element]
    leaves = arguments(column.dtype for column in columns)

    def results(tree: Any) -> list[Tensor]:
        roots = reduction.finish(*_state(tree, reduction))
        return [x.expand(_TRIALS) for x in evaluator(leaves, roots, torch.device("cpu"))(columns)]

    for trees in equations:
        left, right = map(results, trees)
        failed = torch.stack(list(map(_differ, left, right))).any(0)
        if failed.any():
            used = {n: x for n, x in zip(_NAMES, samples, strict=True) if repr(n) in repr(trees)}
            sizes = [x.to(torch.complex128).abs() for element in used.values() for x in element]
            size = torch.stack(sizes).sum(0).nan_to_num()
            simplest = int(torch.where(failed, size, torch.inf).argmin())
            elements = ", ".join(f"{name} = {_shown(x, simplest)}" for name, x in used.items())
            return f"for the elements {elements}:" + "".join(
                f"\n  {_spelled(tree)} gives {_shown(side, simplest)}"
                for tree, side in zip(trees, (left, right), strict=True)
            )
    return None


def check_laws(monoid: Monoid, *operands: torch.dtype | Tensor) -> Laws:
    """Try `monoid` for identity, associativity and commutativity. Passing is evidence, not proof.

    Each of `operands` is a dtype, to try small numbers, or a tensor to draw elements from.
    By default there is one, of float64.

    >>> prims.check_laws(prims.Monoid(torch.maximum, identity=0.0))
    identity fails for the elements a = -0.25:
      combine(identity, a) gives 0.0
      a gives -0.25
    associativity holds
    commutativity holds
    """
    try:
        for operand in operands:
            is_example = isinstance(operand, Tensor) and operand.numel() > 0
            if not (is_example or isinstance(operand, torch.dtype)):
                raise refusal(TypeError, f"got {operand!r}; pass a dtype or a tensor with elements")
        samples = _samples(operands or (torch.float64,))
        traced = Monoid.checked(monoid).trace(tuple(column.dtype for column in samples[0]))
    except Exception as error:
        blame(error, "prims.check_laws")
        raise
    reduction = read_reduction(traced.text)
    return Laws(**{law: _counterexample(reduction, samples, pairs) for law, pairs in _LAWS.items()})
