"""`primrefs bench`."""

import enum
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from typer.models import OptionInfo

from . import cells, report, timing
from .gpu.command import run_benchmark, select_cases
from .gpu.programs import SUITES as GPU_SUITES
from .gpu.results import RunResult, Settings
from .jobs import JOBS
from .measure import Row, measure_cell, measure_job


class Suite(enum.StrEnum):
    REDUCTIONS = "reductions"
    ORDER = "order"
    LARGE = "large"
    HUGE = "huge"
    JOBS = "jobs"
    DIRECT = "direct"
    BACKWARD = "backward"
    SMALL = "small"
    MODELS = "models"
    MATRIX = "matrix"


_FIXED = {
    Suite.REDUCTIONS: cells.on_matrix(
        ("var", "argmax", "logsumexp", "nanmean", "vector_norm"), (0, 1)
    ),
    Suite.ORDER: cells.on_matrix(("median", "quantile", "cummax", "cumsum"), (0,)),
}
_DRAWN = {
    Suite.LARGE: ("30 MB", "compiled"),
    Suite.HUGE: ("300 MB", "compiled"),
    Suite.DIRECT: ("30 MB", "direct"),
    Suite.BACKWARD: ("30 MB", "backward"),
    Suite.SMALL: ("4K", "compiled"),
}
_CPU_SUITES = [suite for suite in Suite if suite in (*_FIXED, *_DRAWN, Suite.JOBS)]


def _work(suite: Suite, ops: list[str], count: int, seed: int) -> list[Callable[[str], Row]]:
    if suite is Suite.JOBS:
        return [functools.partial(measure_job, name) for name in JOBS if name in (ops or JOBS)]
    every = _FIXED.get(suite) or cells.grid(*_DRAWN[suite], seed)
    chosen = (cell for cell in every if cell.op in (ops or cells.OPS))
    return [functools.partial(measure_cell, cell) for cell in itertools.islice(chosen, count)]


def _bench_cpu(
    suites: list[Suite] | None,
    op: list[str] | None,
    cells_per_suite: int,
    seed: int,
    device: str,
    json: Path | None,
    plot: Path | None,
) -> None:
    if unknown := set(op or ()) - {*cells.OPS, *JOBS}:
        raise typer.BadParameter(
            f"{sorted(unknown)} not among {[*cells.OPS, *JOBS]}", param_hint="--op"
        )
    console, bandwidth = Console(), timing.read_bandwidth(device)
    console.width = max(console.width, 130)
    console.print(f"Read bandwidth on {device}: {bandwidth / 1e9:.0f} GB/s")
    results: dict[str, list[Row]] = {}
    for suite in suites or [suite for suite in _CPU_SUITES if suite is not Suite.HUGE]:
        if work := _work(suite, op or [], cells_per_suite, seed):
            # No refresh thread: it would take a core from the contenders.
            steps = track(work, suite, auto_refresh=False, console=console, transient=True)
            results[suite] = [measure(device) for measure in steps]
            console.print(report.table(suite, results[suite], bandwidth))
    if json:
        report.write_json(results, bandwidth, json)
    if plot:
        report.write_plot({name: [x.ratio for x in rows] for name, rows in results.items()}, plot)


def _make_gpu_option(*names: str, help: str, min: int | None = None) -> OptionInfo:
    return typer.Option(*names, help=help, min=min, rich_help_panel="With --device cuda")


def bench(
    suites: Annotated[
        list[Suite] | None,
        typer.Argument(help=f"By default, all but huge. On a GPU: {', '.join(GPU_SUITES)}."),
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only these ops or jobs.")] = None,
    cells_per_suite: Annotated[int, typer.Option("--cells", min=1, help="500 is every one.")] = 16,
    seed: Annotated[
        int, typer.Option(help="Draws the cells and their sizes. On a GPU, 0 is the fixed shapes.")
    ] = 0,
    device: str = "cpu",
    json: Annotated[Path | None, typer.Option(help="Write every figure here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a plot here. Needs matplotlib.")] = None,
    pattern: Annotated[
        str, _make_gpu_option("--filter", help="A regular expression, such as matrix/var/.")
    ] = "",
    sweep: Annotated[
        bool, _make_gpu_option("--sweep", help="Time the alternatives of each TritonConfig field.")
    ] = False,
    dry_run: Annotated[
        bool, _make_gpu_option("--dry-run", help="Run on the CPU, with tiny inputs.")
    ] = False,
    workers: Annotated[
        int | None, _make_gpu_option(min=1, help="Processes. By default, one a core, up to 15.")
    ] = None,
    compile_timeout: Annotated[int, _make_gpu_option(min=1, help="Seconds for one case.")] = 200,
    timeout: Annotated[int, _make_gpu_option(min=1, help="Seconds for the whole run.")] = 440,
) -> None:
    """Time primrefs beside eager and stock Inductor."""
    available = GPU_SUITES if device == "cuda" else _CPU_SUITES
    if unknown := [suite for suite in suites or () if suite not in available]:
        raise typer.BadParameter(
            f"expected suites among {', '.join(available)} for --device {device}, "
            f"but got {', '.join(unknown)}"
        )
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir():
            raise typer.BadParameter(f"cannot write {path}: {path.parent} is not a directory")
    if device != "cuda":
        if pattern or sweep or dry_run:
            raise typer.BadParameter("--filter, --sweep and --dry-run require --device cuda")
        return _bench_cpu(suites, op, cells_per_suite, seed, device, json, plot)

    settings = Settings("cpu" if dry_run else "cuda", seed, sweep)
    result = RunResult(settings, select_cases(settings, suites, op, pattern))
    run_benchmark(result, workers, compile_timeout, timeout, json, plot)
