"""The `primrefs` command."""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.syntax import Syntax

from .. import compiler
from ..compiler.graph import describe
from ..meta import TensorMeta
from ..oracle.space import USER_ERRORS
from ..prims.kernels import triton
from . import audit_report, explanation, ops
from .audit import LIBRARY_CHAIN, TARGETS, Cell, Subject
from .bench.command import bench

app = typer.Typer(
    help="Check, explain, infer and time PyTorch reductions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DTYPES = ("float32", "float16", "uint8")

Function = Annotated[str, typer.Argument(help="An op, such as var, or module:function.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="Such as 8,1000 or 8:int64. Repeat it for each argument."),
]
Dtype = Annotated[str, typer.Option(help="Of each argument whose shape names none.")]
Dim = Annotated[int, typer.Option(help="The dim that an op reduces.")]
Arguments = Annotated[
    list[str] | None, typer.Option("--arg", help="For the op or reference, such as correction=0.")
]


class Device(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def _console(*, stderr: bool = False) -> Console:
    """Users' text is no markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _subjects(
    target: str, names: Sequence[str], reference: str | None, dim: int, arguments: Sequence[str]
) -> list[Subject]:
    if ":" in target:
        references = [reference] if reference else names
        if len(references) != 1:
            raise typer.BadParameter(f"say what {target} computes, with one --reference")
        function, arity = ops.function_of(references[0], dim, arguments)
        return [Subject(target, ops.imported(target), function, arity)]
    if target not in TARGETS:
        listed = ", ".join(TARGETS)
        raise typer.BadParameter(f"there is no target {target!r}; use {listed} or module:function")
    if reference:
        raise typer.BadParameter(f"--reference is for module:function; for {target} use --op")
    chosen = [ops.named_op(name, dim, arguments) for name in names or ops.reductions()]
    if target != "refs" and not names:
        chosen = [op for op in chosen if op.in_torch]
    if target in ("eager", "inductor") and (ours := [op for op in chosen if not op.in_torch]):
        raise typer.BadParameter(f"torch has no {ours[0].name}; audit it with the target refs")
    return [Subject.of(op, target) for op in chosen]


def _check_usable(device: str, *paths: Path | None) -> None:
    """An audit is long, so what would fail at its end fails first."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise typer.BadParameter(f"cannot use the device {device!r}: {reason}") from None
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise typer.BadParameter(f"cannot write {path}; make the folder {path.parent} first")


def _audited(
    subjects: Sequence[Subject],
    dtypes: Iterable[torch.dtype],
    shapes: Sequence[str],
    device: str,
    options: dict[str, Any],
) -> list[Cell]:
    work, cells = list(itertools.product(subjects, dtypes)), []
    for subject, dtype in track(work, "Checking", console=_console(stderr=True), transient=True):
        metas = ops.metas_of(shapes, subject.arity, dtype, device, symbolic=False)
        ops.check_fits_in_memory(metas)
        try:
            cells.append(subject.check(metas, dtype, **options))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
    if all(cell.report is None for cell in cells):
        raise typer.BadParameter(f"there is nothing to check: {cells[0].refusal}")
    return cells


def _print_audit(title: str, cells: Sequence[Cell], *, with_mild: bool) -> None:
    console = _console()
    for cell in cells:
        for finding in audit_report.findings(cell):
            if with_mild or not finding.is_mild:
                console.print(f"{audit_report.label(cell)}: {finding}\n", soft_wrap=True)
    for op, refusal in audit_report.unchecked(cells).items():
        console.print(f"{op} was not checked: {refusal}\n", soft_wrap=True)
    console.print(audit_report.table(title, cells))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise typer.BadParameter(f"cannot write {path}: {error.strerror}") from None


@app.command()
def check(
    target: Annotated[
        str,
        typer.Argument(help="eager, inductor, primrefs (our backend), refs or module:function."),
    ] = "eager",
    op: Annotated[list[str] | None, typer.Option(help="Only these ops.")] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help=f"By default {', '.join(_DTYPES)}; yours, float32.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="What your function computes: an op, or module:function.")
    ] = None,
    shapes: Shapes = None,
    dim: Dim = -1,
    arguments: Arguments = None,
    device: str = "cpu",
    grad: Annotated[bool, typer.Option("--grad", help="Check gradients too.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on mild findings too.")] = False,
    chain: Annotated[
        int | None,
        typer.Option(min=1, help=f"Additions in a row: {LIBRARY_CHAIN}, or any number for yours."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JSON here.")] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a page here.")] = None,
) -> None:
    """Audit a library or your own function with the oracle. Exits with 1 if anything is wrong."""
    subjects = _subjects(target, op or [], reference, dim, arguments or [])
    _check_usable(device, json, html)
    is_library = target in TARGETS
    dtypes = dict.fromkeys(map(ops.dtype_of, dtype or (_DTYPES if is_library else _DTYPES[:1])))
    options = {"grad": grad, "strict": strict, "seed": seed}
    options["chain"] = chain or (LIBRARY_CHAIN if is_library else math.inf)
    cells = _audited(subjects, dtypes, shapes or ["8,1000"], device, options)
    title = f"{TARGETS.get(target, target)} on {device}"
    _print_audit(title, cells, with_mild=strict or not is_library)
    for path, render in ((json, audit_report.as_json), (html, audit_report.as_html)):
        if path:
            _write(path, render(title, cells))
    raise typer.Exit(int("wrong" in map(audit_report.verdict, cells)))


def _traced(function: Callable[..., Any], inputs: Sequence[TensorMeta]) -> compiler.Graph:
    try:
        return compiler.trace(function, *inputs)
    except USER_ERRORS as error:
        _console(stderr=True).print(f"{type(error).__name__}: {error}", soft_wrap=True)
        raise typer.Exit(1) from None


@app.command()
def explain(
    name: Function,
    shapes: Shapes = None,
    dtype: Dtype = "float32",
    dim: Dim = -1,
    arguments: Arguments = None,
    device: Annotated[Device, typer.Option(help="C++ or Triton. Needs no GPU.")] = Device.cpu,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the costs of the Triton kernels, as JSON.")
    ] = False,
) -> None:
    """Print an op's prims, who runs each under the backend, and the generated kernels."""
    unavailable_reason = triton.BACKEND.get_unavailable_reason() if device is Device.cuda else None
    if as_json and device is not Device.cuda:
        raise typer.BadParameter("--json requires --device cuda")
    if as_json and unavailable_reason:
        raise typer.BadParameter(f"--json cannot compile the kernels: {unavailable_reason}")
    function, arity = ops.function_of(name, dim, arguments or [])
    shapes = shapes or ["2048,4096"]
    inputs = ops.metas_of(shapes, arity, ops.dtype_of(dtype), device.value, symbolic=False)
    graph, console = _traced(function, inputs), _console()
    nodes = [node for node in graph.nodes if not node.prim.is_view]
    if as_json:
        kernels = [kernel for node in nodes for kernel in explanation.describe_kernels(node)]
        return console.out(dumps({"kernels": kernels}, indent=2))
    console.print(repr(graph), soft_wrap=True)
    for node in nodes:
        heading = f"{node.prim} of {describe(node.operands[0].meta)}"
        heading += f" goes to {explanation.placement(node)}"
        console.print(f"\n{heading}", style="bold", soft_wrap=True)
        if source := explanation.generate_source(node):
            language = "cpp" if device is Device.cpu else "python"
            code = Syntax(source, language, theme="ansi_dark").highlight(source)
            console.print(code, soft_wrap=True)
        if device is Device.cuda and not unavailable_reason:
            for kernel in explanation.describe_kernels(node):
                console.print(explanation.format_kernel(kernel), soft_wrap=True)


@app.command()
def infer(
    name: Function,
    shapes: Shapes = None,
    dtype: Dtype = "float32",
    dim: Dim = -1,
    arguments: Arguments = None,
) -> None:
    """Print the shapes and dtypes of the results, and the constraints on sizes such as B,T."""
    function, arity = ops.function_of(name, dim, arguments or [])
    inputs = ops.metas_of(shapes or ["B,T"], arity, ops.dtype_of(dtype), "cpu", symbolic=True)
    graph = _traced(function, inputs)
    lines = [f"input    {describe(x)}" for x in inputs]
    lines += [f"output   {describe(x)}" for x in graph.outputs]
    lines += [f"requires {fact}" for fact in graph.constraints]
    _console().print("\n".join(lines), soft_wrap=True)


app.command()(bench)
