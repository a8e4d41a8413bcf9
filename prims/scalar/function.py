"""A scalar function: typed parameters, and the expressions that it returns."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from .expr import POSITION, Expr, arguments, substitute, walk
from .table import FOLDS


@dataclass(frozen=True)
class Function:
    params: tuple[torch.dtype, ...]
    results: tuple[Expr, ...]

    @staticmethod
    def over(leaves: Sequence[Expr], results: Sequence[Expr]) -> "Function":
        """The function that gives `results` from `leaves`, which may be any of their nodes."""
        params = tuple(leaf.dtype for leaf in leaves)
        return Function(params, tuple(substitute(results, pairs(leaves, arguments(params)))))

    def __call__(self, *args: Expr) -> list[Expr]:
        return substitute(self.results, pairs(self.args, args))

    @functools.cached_property
    def args(self) -> list[Expr]:
        return arguments(self.params)

    @functools.cached_property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(result.dtype for result in self.results)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.results)

    @functools.cached_property
    def used(self) -> tuple[int, ...]:
        """The parameters that the results read."""
        return tuple(sorted(node.value for node in self.nodes if node.op == "arg"))

    @functools.cached_property
    def folds(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in FOLDS]

    @functools.cached_property
    def reads_position(self) -> bool:
        return POSITION in self.nodes

    def select_results(self, indices: Sequence[int]) -> "Function":
        """Return the function that has only the results at `indices`."""
        return Function(self.params, tuple(self.results[index] for index in indices))

    def varies(self) -> bool:
        """Whether a result reads an argument other than through a fold."""
        return not varying(self.results, self.args).isdisjoint(self.results)


def pairs(keys: Sequence[Expr], values: Sequence[Expr]) -> dict[Expr, Expr]:
    return dict(zip(keys, values, strict=True))


def varying(roots: Sequence[Expr], elements: Collection[Expr]) -> set[Expr]:
    """The nodes that differ from element to element. A fold's result is the same for them all."""
    found = {POSITION, *elements}
    for node in walk(roots):
        if node.op not in FOLDS and any(operand in found for operand in node.args):
            found.add(node)
    return found


def stages(
    roots: Sequence[Expr], is_known: Callable[[Expr], bool] = lambda _: False
) -> list[list[Expr]]:
    """The folds under `roots`, grouped into the fewest passes over the elements."""
    depth: dict[Expr, int] = {}
    grouped: dict[int, list[Expr]] = {}
    for node in walk(roots, is_known):
        operands = () if is_known(node) else node.args
        depth[node] = max((depth[operand] for operand in operands), default=0)
        if operands and node.op in FOLDS:
            grouped.setdefault(depth[node], []).append(node)
            depth[node] += 1
    return [grouped[index] for index in sorted(grouped)]
