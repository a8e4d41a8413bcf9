"""One row of the benchmark: results are checked first, then timed beside eager and Inductor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...meta.dtypes import dtype_name
from . import timing
from .cells import Cell
from .jobs import JOBS

# A guard against timing wrong code, over the largest value. `primrefs check` judges accuracy.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Row:
    name: str
    layout: str
    dtype: str
    shape: tuple[int, ...]
    input_bytes: int
    seconds: dict[str, float]  # for "primrefs" and each peer
    compile_seconds: dict[str, float]  # of the first call
    peers: tuple[str, ...] = ("eager", "inductor")

    @property
    def ratio(self) -> float:
        """How many times as fast as the fastest peer."""
        peers = (seconds for name, seconds in self.seconds.items() if name in self.peers)
        return min(peers) / self.seconds["primrefs"]


def list_outputs(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _check(name: str, got: Any, expected: Any, dtype: torch.dtype) -> None:
    for ours, right in zip(list_outputs(got), list_outputs(expected), strict=True):
        scale = right.detach().double().nan_to_num(0, 0, 0).abs().max().item()
        tolerance = _TOLERANCE.get(dtype, 0) * scale if ours.is_floating_point() else 0
        torch.testing.assert_close(
            *(ours.double(), right.double()),
            rtol=0,
            atol=tolerance,
            equal_nan=True,
            msg=lambda problem: f"{name} is wrong, so it was not timed: {problem}",
        )


def _compiled(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()
    return {
        name: torch.compile(function, backend=name, fullgraph=True, dynamic=False)
        for name in ("primrefs", "inductor")
    }


def _with_backward(function: Callable[..., Tensor], cotangent: Tensor) -> Callable[..., Any]:
    return lambda x: torch.autograd.grad(y := function(x), x, cotangent.to(y.dtype))


def _measure(
    name: str, layout: str, contenders: dict[str, Callable[..., Any]], inputs: Sequence[Tensor]
) -> Row:
    first, device = inputs[0], inputs[0].device.type
    calls = {who: lambda run=run: run(*inputs) for who, run in contenders.items()}
    compile_seconds = {who: timing.seconds(call, device) for who, call in calls.items()}
    exact = contenders["eager"](*(x.double() if x.is_floating_point() else x for x in inputs))
    _check(f"{name}, {layout}, {first.dtype}", calls["primrefs"](), exact, first.dtype)
    del exact
    size, seconds = sum(x.nbytes for x in inputs), timing.race(calls, device)
    return Row(
        name, layout, dtype_name(first.dtype), (*first.shape,), size, seconds, compile_seconds
    )


def measure_cell(cell: Cell, device: str) -> Row:
    x, eager = cell.input(device), cell.call()
    ours = {"primrefs": cell.direct_call()} if cell.interface == "direct" else _compiled(eager)
    contenders = ours | {"eager": eager}
    if cell.interface == "backward":
        if cell.op in ("median", "quantile", "topk"):  # ties are open, and would move the gradient
            x = x if x.dtype != torch.bfloat16 else x.float()
            x.copy_(torch.randperm(x.numel(), device=device).view(x.shape) - x.numel() // 2)
        cotangent = torch.rand_like(eager(x))
        contenders = {who: _with_backward(run, cotangent) for who, run in contenders.items()}
        x.requires_grad_()
    row = _measure(cell.op, cell.layout, contenders, [x])
    # Any compiled call costs more than eager's work on a small input, so eager is no peer there.
    return replace(row, peers=("inductor",)) if cell.size == "4K" else row


def measure_job(name: str, device: str) -> Row:
    torch.manual_seed(0)
    function, inputs = JOBS[name](1)
    contenders = _compiled(function) | {"eager": function}
    return _measure(name, "", contenders, [x.to(device) for x in inputs])
