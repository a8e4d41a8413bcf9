"""An audit: the oracle's check of one target, for each op and dtype."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import compiler, oracle
from ..meta import TensorMeta
from ..oracle.checking import is_differentiable
from ..oracle.space import USER_ERRORS
from .ops import Op

TARGETS = {
    "eager": "eager torch",
    "inductor": "stock Inductor",
    "primrefs": "the primrefs backend",
    "refs": "the refs, called directly",
}
COMPILED = ("inductor", "primrefs")

# A library's error should not grow with the length of a row, so it is held to blocks this long.
LIBRARY_CHAIN = 1024

# As in NumPy these raise on a row of NaN. A trace cannot show an error that hangs on data.
_REFUSING_NAN_ROWS = ("numpy.nanargmax", "numpy.nanargmin")


@dataclass(frozen=True)
class Cell:
    """The outcome for one op in one dtype."""

    op: str
    dtype: torch.dtype
    report: oracle.Report | None  # None if the op is not defined for the dtype
    refusal: str = ""


@dataclass(frozen=True)
class Subject:
    """One row of an audit."""

    name: str
    candidate: Callable[..., Any]
    reference: Callable[..., Any]
    arity: int
    backend: str | None = None

    @staticmethod
    def of(op: Op, target: str) -> "Subject":
        original = op.in_torch if target != "refs" else None
        candidate = op.calling(original) if original else op.reference
        backend = target if target in COMPILED else None
        return Subject(op.name, candidate, op.reference, op.arity, backend)

    def check(self, metas: Sequence[TensorMeta], dtype: torch.dtype, **options: Any) -> Cell:
        try:
            graph = compiler.trace(self.reference, *metas)
        except USER_ERRORS as error:
            return Cell(
                self.name, dtype, None, str(error) if isinstance(error, Exception) else repr(error)
            )
        examples = [
            oracle.sample("positive", x.shape, x.dtype, seed=place).to(x.device)
            for place, x in enumerate(metas)
        ]
        options["grad"] &= is_differentiable(metas) and is_differentiable(graph.outputs)
        if self.name in _REFUSING_NAN_ROWS:
            options["values"] = (-math.inf, math.inf)
        candidate = self.candidate
        if self.backend:
            # Each other layout, and each size of 0 or 1, would be one more compile.
            torch.compiler.reset()
            candidate = torch.compile(candidate, backend=self.backend, dynamic=True)
            sizes = {size: range(2, 2**20) for x in metas for size in x.shape}
            options |= {"sizes": sizes, "strided": False}
        return Cell(self.name, dtype, oracle.check(candidate, self.reference, *examples, **options))
