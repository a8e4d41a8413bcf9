"""FusedReduction: reductions over the same rows, and maps of their results, as one kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from ..reduction import Reduction, read_reduction
from ..scalar import Function
from ..scalar import text as texts
from ..scalar.expr import apply, arguments, const


@dataclass(frozen=True)
class FusedReduction:
    """Each function takes the operands, then the results of all the stages before it.

    The results are those of `rows`, then of `elements`, then of `columns`.
    """

    stages: tuple[Reduction, ...]
    rows: Function  # the outputs that have one value a row
    elements: Function  # the outputs that have one value an element
    # A one-pass `merge` over the batch dims, such as the gradient of a norm's weight. Its results
    # have the shape of a row.
    columns: Reduction | None = None

    @classmethod
    def from_map(cls, function: Function) -> Self:
        return cls((), Function(function.params, ()), function)

    @classmethod
    def from_reduction(cls, reduction: Reduction) -> Self:
        params = reduction.lift.params + reduction.finish.dtypes
        results = arguments(params)[len(reduction.lift.params) :]
        return cls((reduction,), Function(params, tuple(results)), Function(params, ()))

    @property
    def operand_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.stages[0].lift.params if self.stages else self.elements.params

    def partition_elements(self) -> tuple[list[int], list[int]]:
        """Return the indices of the element outputs that the first stage can store as it reads
        the operands, and of those that need a pass of their own.
        """
        operand_count, early, late = len(self.operand_dtypes), list[int](), list[int]()
        for index in range(len(self.elements.results)):
            used = self.elements.select_results([index]).used
            (early if self.stages and max(used, default=0) < operand_count else late).append(index)
        return early, late

    @property
    def text(self) -> str:
        outputs = texts.write({"rows": self.rows, "elements": self.elements})
        columns = self.columns.text if self.columns else ""
        return "\n".join([*(stage.text for stage in self.stages), outputs, columns])


@functools.lru_cache(maxsize=1024)
def read_fused_reduction(text: str) -> FusedReduction:
    *stages, outputs, columns = text.split("\n")
    return FusedReduction(
        tuple(map(read_reduction, stages)),
        **texts.read(outputs),
        columns=read_reduction(columns) if columns else None,
    )


def side_by_side(reductions: Sequence[Reduction]) -> Reduction:
    """One Monoid that does the work of several with a `merge` and the same operands."""
    state = arguments(dtype for reduction in reductions for dtype in reduction.state)
    lifted, identity, merged, finished, quick = [], [], [], [], []
    holds = always = const(True, torch.bool)
    for reduction in reductions:
        assert reduction.merge is not None
        own = state[len(lifted) : len(lifted) + len(reduction.state)]
        lifted += reduction.lift.results
        identity += reduction.identity.results
        merged += reduction.merge(*own)
        finished += reduction.finish(*own)
        test, *parts = (
            reduction.shortcut(*own) if reduction.shortcut else (always, *reduction.merge(*own))
        )
        holds, quick = apply("and", holds, test), quick + parts
    return Reduction(
        Function(reductions[0].lift.params, tuple(lifted)),
        Function.over((), identity),
        Function.over(state, finished),
        merge=Function.over(state, merged),
        shortcut=None if holds is always else Function.over(state, [holds, *quick]),
    )
