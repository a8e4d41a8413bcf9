"""`check`: is a kernel right, and if not, on what?"""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..meta import TensorLike, dtypes
from .cases import Case, cases
from .report import MILDER_THAN, Finding, Report
from .shrinking import shrink
from .space import Bounds, Space
from .trial import Trial, Unjudged

_COMPILES = 1024  # more than there are shapes in a check


@contextlib.contextmanager
def _running_kernels() -> Iterator[None]:
    """Past its limit of recompiles a compiled function runs eagerly, and would go unchecked."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            limits = {"recompile_limit": _COMPILES, "accumulated_recompile_limit": _COMPILES}
            stack.enter_context(torch.compiler.config.patch(limits))  # pyright: ignore
        yield


def _with_reproduction(case: Case, finding: Finding, trial: Trial) -> Finding:
    results = len(trial.space.graph(trial.space.given).outputs)
    names = ["x"] if len(case.inputs) == 1 else [f"x{i}" for i in range(len(case.inputs))]
    lines = [line for x, name in zip(case.inputs, names, strict=True) for line in x.code(name)]
    shown = f"candidate({', '.join(names)})"
    if trial.grad and replace(trial, grad=False)(case) is None:  # the backward pass is at fault
        pairs = zip(names, case.inputs, strict=True)
        leaves = [name for name, x in pairs if dtypes.is_inexact(x.data.dtype)]
        lines += [f"{name}.requires_grad_()" for name in leaves]
        listed = shown if results > 1 else f"[{shown}]"
        lines.append(f"ys = [y for y in {listed} if y.requires_grad]")
        lines.append("torch.autograd.backward(ys, [oracle.cotangent(y) for y in ys])")
        shown = f"{leaves[finding.output]}.grad"
    elif results > 1 and finding.index is not None:
        shown += f"[{finding.output}]"
    if finding.index:
        shown += str(list(finding.index))
    inputs = tuple(x.made() for x in case.inputs)
    return replace(finding, inputs=inputs, reproduction="\n".join([*lines, shown]))


def _search(trial: Trial, cases: Iterable[Case]) -> tuple[list[Finding], int]:
    """The first finding of each kind, shrunk, and the number of cases that were judged."""
    found: dict[str, Finding] = {}
    count = 0
    for case in cases:
        try:
            finding = trial(case)
        except Unjudged:
            continue
        count += 1
        if finding and finding.kind not in found:
            found[finding.kind] = _with_reproduction(*shrink(case, finding, trial), trial)
    news = [x for x in found.values() if found.keys().isdisjoint(MILDER_THAN.get(x.kind, ()))]
    return sorted(news, key=lambda finding: finding.is_mild), count


def is_differentiable(tensors: Iterable[TensorLike]) -> bool:
    return any(dtypes.is_inexact(x.dtype) for x in tensors)


def _check_arguments(candidate: Any, reference: Any, examples: tuple[Any, ...]) -> None:
    for role, function in (("candidate", candidate), ("reference", reference)):
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"check(): the {role} is a {kind}; pass the function, not its result")
    if not examples:
        raise TypeError("check(): there is no example; pass a tensor for each argument")
    for x in examples:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"check(): an example must be a tensor, but got {x!r}; "
                "bind other arguments with a lambda"
            )
        if x.is_meta or x.layout is not torch.strided or x.is_nested:
            raise ValueError("check(): an example must be a dense tensor that holds data")


def check(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *examples: Tensor,
    sizes: Mapping[int, int | Collection[int]] | None = None,
    values: Bounds | Mapping[int, Bounds] | None = None,
    strided: bool = True,
    grad: bool = False,
    strict: bool = False,
    chain: float = math.inf,
    seed: int = 0,
) -> Report:
    """Try `candidate` on inputs like `examples`, against the exact value of `reference`.

    Args:
        candidate: any function of tensors.
        reference: what it should compute, in torch or `refs` calls. It is traced, never run.
        examples: the ranks, dtypes and device of the arguments. Equal sizes stay equal.
        sizes: from a size in the examples to the size, or range or list of sizes, it may take.
        values: `(low, high)` for every argument, or by the argument's place. It rules out NaN.
        strided: whether to try inputs that are not contiguous.
        grad: whether to check gradients too. Inputs are then finite.
        strict: whether mild findings clear `ok`.
        chain: the most terms that the kernel may add one by one into an accumulator.
        seed: of the inputs.

    >>> one_pass = lambda x: (x * x).mean(-1) - x.mean(-1) ** 2
    >>> oracle.check(one_pass, lambda x: x.var(-1, correction=0), torch.randn(4, 100)).ok
    False
    """
    _check_arguments(candidate, reference, examples)
    if not (isinstance(chain, (int, float)) and chain >= 1 and isinstance(seed, int) and seed >= 0):
        raise ValueError(f"check(): got chain={chain!r}, seed={seed!r}; use chain >= 1, seed >= 0")
    space = Space(reference, examples, sizes, values)
    outputs = space.graph(space.given).outputs
    if not outputs:
        raise ValueError("check(): the reference returns no tensor; return what is to be checked")
    if grad and not (is_differentiable(examples) and is_differentiable(outputs)):
        raise ValueError("check(): grad=True needs a floating argument and result; drop it")
    with _running_kernels():
        trial = Trial(candidate, space, chain, grad)
        findings, count = _search(trial, cases(space, seed, chain, strided, finite_only=grad))
    if not count:
        raise ValueError(
            "check(): the reference has no answer on any input tried; "
            "give sizes= that it takes, and values= that keep indices in bounds"
        )
    return Report(findings, count, strict)


def assert_conforms(
    candidate: Callable[..., Any], reference: Callable[..., Any], *examples: Tensor, **options: Any
) -> None:
    """`check`, for a test: raises AssertionError with the report unless it is `ok`.

    >>> oracle.assert_conforms(lambda x: x.sum(-1), lambda x: x.sum(-1), torch.randn(4, 100))
    """
    __tracebackhide__ = True
    report = check(candidate, reference, *examples, **options)
    if not report.ok:
        raise AssertionError(str(report))
