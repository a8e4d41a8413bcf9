"""The `scan` prim."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..meta import Size, TensorLike, TensorMeta, blame, check_canonical
from . import kernels, portable, recurrence
from .mapping import operand_dtypes
from .monoid import Monoid
from .portable import Run
from .prim import Maybe, Prim, check_alike, define
from .reduction import read_reduction


@define
class Scan(Prim):
    schema = (
        "scan(Tensor[] operands, str monoid, int dim, bool reverse, bool exclusive) -> Tensor[]"
    )

    def meta(self, operands: Maybe, text: str, dim: int, *_: bool) -> list[TensorMeta]:
        reduction = read_reduction(text)
        check_alike(operands, reduction.lift.params)
        like = operands[0]
        check_canonical((dim,), like.ndim)
        return [TensorMeta(like.shape, d, None, like.device) for d in reduction.finish.dtypes]

    def portable(self, operands: Maybe, text: str, *axis: Any) -> list[Tensor]:
        results = self.meta(operands, text, *axis)
        return portable.plan_scan(read_reduction(text).pruned(), results, *axis)(operands)

    def plan(self, operands: Maybe, text: str, *axis: Any) -> Run:
        reduction, results = read_reduction(text).pruned(), self.meta(operands, text, *axis)
        spec = kernels.ScanSpec(tuple(operands), tuple(results), reduction, *axis)
        return kernels.compile_kernel(spec) or portable.plan_scan(reduction, results, *axis)

    def batched(self, _: Size, text: str, dim: int, *flags: bool) -> tuple[Any, ...]:
        return text, dim + 1, *flags

    def residuals(self, operands: Maybe, _: Maybe, text: str, *__: Any) -> Maybe:
        return [None] * len(operands) if recurrence.is_linear(read_reduction(text)) else operands

    def vjp(
        self, _: Maybe, saved: Maybe, cotangents: Maybe, wanted: Maybe, text: str, *axis: Any
    ) -> Maybe:
        return recurrence.scan_vjp(read_reduction(text), saved, cotangents, wanted, *axis)

    def jvp(self, operands: Maybe, tangents: Maybe, text: str, *axis: Any) -> Maybe:
        return recurrence.scan_jvp(read_reduction(text), operands, tangents, *axis)


def scan(
    monoid: Monoid,
    operands: TensorLike | Sequence[TensorLike],
    dim: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
) -> Any:
    """The reduction of each prefix along `dim`. In `combine(p, q)`, `p` is what was visited first.

    With `reverse` the scan starts from the end. With `exclusive` a prefix stops before its element.

    >>> prims.scan(prims.Monoid(lambda p, q: p + q, 0), torch.tensor([1, 2, 3]), 0, reverse=True)
    tensor([6, 5, 3])
    """
    listed = operands if isinstance(operands, (tuple, list)) else (operands,)
    try:
        traced = Monoid.checked(monoid).trace(operand_dtypes(listed))
    except Exception as error:
        blame(error, "prims.scan")
        raise
    return traced.pack(Scan(listed, traced.text, dim, reverse, exclusive))
