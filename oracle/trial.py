"""One run of a kernel on one case, judged against the truth."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..compiler.backward import backward
from ..compiler.graph import Graph, describe
from ..compiler.tracing import flatten
from ..meta import TensorMeta, dtypes
from .bounded import Model, Truth, roundoff
from .cases import Case
from .comparison import compare
from .nearby import allowing_kinks, without_limits
from .report import MILDER_THAN, Finding
from .space import USER_ERRORS, Space
from .truth import model_of, truth_of

_REPEATED_BELOW = 2**17  # elements: larger cases are run once


def _same(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = a.detach().cpu(), b.detach().cpu()
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _copied(result: Tensor) -> Tensor:
    """A copy waits for the device, and outlives a buffer that the kernel uses again."""
    return result.detach().to("cpu", copy=True)


def cotangent(like: Tensor | TensorMeta) -> Tensor:
    """The weights that a result is given when gradients are checked.

    >>> oracle.cotangent(torch.zeros(2))
    tensor([1.0000, 0.5403])
    """
    weights = torch.arange(like.numel(), dtype=torch.float64, device="cpu").cos()
    return weights.view(like.shape).to(like.device, like.dtype)


def _raised(error: BaseException, culprit: str = "the kernel") -> Finding:
    first_line = str(error).strip().partition("\n")[0][:300]
    return Finding("exception", f"{culprit} raised {type(error).__name__}: {first_line}")


def _mismatch(results: Sequence[Any], outputs: Sequence[TensorMeta]) -> Finding | None:
    if len(results) != len(outputs):
        counts = len(outputs), len(results)
        return Finding("shape", "there should be {} result(s), not {}".format(*counts), *counts)
    for output, (result, like) in enumerate(zip(results, outputs, strict=True)):
        if not isinstance(result, Tensor):
            message = f"the result should be a tensor, not {type(result).__name__}"
            return Finding("dtype", message, like.dtype, type(result), output=output)
        message = f"the result should be {describe(like)}, not {describe(TensorMeta.of(result))}"
        if result.shape != like.shape:
            return Finding("shape", message, like.shape, tuple(result.shape), output=output)
        if result.dtype != like.dtype:
            return Finding("dtype", message, like.dtype, result.dtype, output=output)
    return None


def _wrong_element(
    results: Sequence[Tensor], truths: Sequence[Truth], model: Model
) -> Finding | None:
    for output, (result, truth) in enumerate(zip(results, truths, strict=True)):
        if miss := compare(truth, result, model.arithmetic):
            kind, index, right, got, allowance = miss
            message = f"the right {kind} is {right!r}, but the kernel gave {got!r}"
            if not all(math.isfinite(abs(x)) for x in (right, got)):
                kind = "not finite"
            return Finding(kind, message, right, got, allowance, output, index)
    return None


class Unjudged(Exception):
    """The reference has no answer on a case, and so says nothing of the kernel."""


@dataclass(frozen=True)
class Trial:
    """Called on a case, it gives what is wrong with the kernel there, or raises `Unjudged`."""

    candidate: Callable[..., Any]
    space: Space
    chain: float
    grad: bool

    def __call__(self, case: Case) -> Finding | None:
        if not self.space.accepts(case.sizes):
            return self._missing_error(case)
        graph = self.space.graph(case.sizes)
        model = model_of(graph, self.chain)
        try:
            finding = self._forward(case, graph, model)
            if finding is None and self.grad:
                finding = self._gradient(case, graph, model)
        except IndexError:  # of the truth: an argument holds indices, and these are out of bounds
            raise Unjudged from None
        excuses = {
            "range": case.is_extreme,
            "empty result": not any(x.numel() for x in graph.outputs),
        }
        for kind, applies in excuses.items():
            if applies and finding and finding.kind in MILDER_THAN[kind]:
                return replace(finding, kind=kind, is_mild=True)
        return finding

    def _missing_error(self, case: Case) -> Finding | None:
        """Only an empty input must be refused: other sizes may just be beyond the reference."""
        filled = {size: n or size for size, n in case.sizes.items()}
        refusal = self.space.refusal(case.sizes)
        is_meant = isinstance(refusal, (IndexError, RuntimeError, ValueError))
        if not (is_meant and self.space.accepts(filled)):
            raise Unjudged
        try:
            got = self.candidate(*(x.made() for x in case.inputs))
        except USER_ERRORS:
            return None
        message = f"the kernel returned, but should have raised: {refusal}"
        return Finding("missing error", message, type(refusal), got)

    def _forward(self, case: Case, graph: Graph, model: Model) -> Finding | None:
        truth_at = functools.partial(truth_of, graph, model=model)
        truths = truth_at(case.data)
        arguments = [x.made() for x in case.inputs]
        try:
            results = flatten(self.candidate(*arguments))
            results = [_copied(x) if isinstance(x, Tensor) else x for x in results]
        except USER_ERRORS as error:
            return _raised(error)
        for place, (argument, x) in enumerate(zip(arguments, case.inputs, strict=True)):
            if not _same(argument, x.data):
                return Finding("mutation", f"the kernel changed its argument {place}")
        if finding := _mismatch(results, graph.outputs):
            return finding
        if finding := _wrong_element(results, truths, model):
            conventional = without_limits(results, truths, case.data, truth_at)
            limit = replace(finding, kind="limit", is_mild=True)
            return _wrong_element(conventional, truths, model) or limit
        if self.space.elements(case.sizes) >= _REPEATED_BELOW:
            return None
        try:
            again = flatten(self.candidate(*arguments))
        except USER_ERRORS as error:
            return _raised(error)
        if _mismatch(again, graph.outputs) or not all(map(_same, results, again)):
            return Finding("nondeterminism", "two runs on the same input gave different results")
        return None

    def _gradient(self, case: Case, graph: Graph, model: Model) -> Finding | None:
        gradients = backward(graph)
        seeds = [cotangent(x) for x in graph.outputs if dtypes.is_inexact(x.dtype)]
        # A backward pass reads results that the forward pass has rounded.
        model = replace(model, least_roundoff=max(roundoff(x.dtype) for x in seeds))

        def truth_at(inputs: Sequence[Tensor]) -> list[Truth]:
            return truth_of(gradients, [*inputs, *seeds], model)

        arguments = [x.made().requires_grad_(dtypes.is_inexact(x.data.dtype)) for x in case.inputs]
        try:
            with torch.enable_grad():
                results = flatten(self.candidate(*arguments))
                pairs = zip([y for y in results if dtypes.is_inexact(y.dtype)], seeds, strict=True)
                loss = sum((y * seed.conj()).real.sum() for y, seed in pairs)
                leaves = [x for x in arguments if x.requires_grad]
                got = torch.autograd.grad(torch.as_tensor(loss), leaves, materialize_grads=True)
            got = [_copied(x) for x in got]
        except USER_ERRORS as error:
            return _raised(error, "the backward pass")
        truths = truth_at(case.data)
        if not _wrong_element(got, truths, model):
            return None
        truths = allowing_kinks(got, truths, case.data, self.space.along, truth_at)
        finding = _wrong_element(got, truths, model)
        return finding and replace(finding, kind="gradient")
