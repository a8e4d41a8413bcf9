"""What a check found, as data and as text."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_MEANINGS = {
    "range": "overflow or underflow, at extreme magnitudes only",
    "empty result": "a fault only where there is nothing to compute",
    "limit": "the limit at an infinite input, where torch gives NaN",
}

# The kinds that a mild one stands for. It says nothing new once one of those is found.
MILDER_THAN = {
    "range": ("value", "index", "not finite", "gradient"),
    "empty result": ("exception", "shape", "dtype"),
}


@dataclass(frozen=True)
class Finding:
    """One kind of fault, on the smallest input found to show it.

    >>> report = oracle.check(lambda x: x.amax(-1).abs(), lambda x: x.amax(-1), torch.ones(9).int())
    >>> finding = report.findings[0]
    >>> finding.kind, finding.inputs[0].shape, finding.got == -finding.right
    ('value', torch.Size([1]), True)
    """

    kind: str
    message: str
    right: Any = None
    got: Any = None
    allowance: float | None = None
    output: int = 0  # which result, or for a gradient which floating argument
    index: tuple[int, ...] | None = None
    is_mild: bool = False  # it clears `ok` only under `strict`
    inputs: tuple[Tensor, ...] = field(default=(), compare=False)
    reproduction: str = ""

    def __str__(self) -> str:
        title = f"{self.kind} (mild: {_MEANINGS[self.kind]})" if self.is_mild else self.kind
        allowed = "" if self.allowance is None else f"; the allowance is {self.allowance:.3g}"
        return f"{title}: {self.message}{allowed}\n{textwrap.indent(self.reproduction, '    ')}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It is true if `ok`, and prints each finding with its reproduction.

    >>> oracle.Report(findings=[], cases=176)
    The kernel conforms: 0 finding(s) in 176 cases.
    """

    findings: list[Finding]  # one of each kind at most, the mild ones last
    cases: int  # on which the kernel was judged
    strict: bool = False

    @property
    def ok(self) -> bool:
        return all(finding.is_mild and not self.strict for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "conforms" if self.ok else "does not conform"
        summary = f"The kernel {verdict}: {len(self.findings)} finding(s) in {self.cases} cases."
        return "\n\n".join([summary, *map(str, self.findings)])
