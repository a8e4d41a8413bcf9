"""The conformance oracle: whether a kernel is right, judged by exact evaluation of the prims."""

from .checking import assert_conforms, check
from .inputs import laid_out
from .patterns import sample
from .report import Finding, Report
from .space import clamped
from .trial import cotangent

__all__ = [
    "Finding",
    "Report",
    "assert_conforms",
    "check",
    "clamped",
    "cotangent",
    "laid_out",
    "sample",
]
