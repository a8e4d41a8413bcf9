"""`primrefs bench --device cuda`."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
import typer
from rich.console import Console

from ..report import write_plot
from . import report, sweep
from .programs import SUITES, get_programs
from .results import BASELINES, RunResult, Settings
from .scheduler import Scheduler

_MAX_DEFAULT_WORKERS = 15  # each has a CUDA context and its own inputs
_SAVE_INTERVAL_SECONDS = 1
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "KINETO_LOG_LEVEL": "6",  # otherwise each profile logs its start and its stop
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it cleans up after the terminated workers
}


def select_cases(
    settings: Settings, suites: Sequence[str] | None, ops: Sequence[str] | None, pattern: str
) -> list[str]:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise typer.BadParameter(f"{pattern!r}: {error}", param_hint="--filter") from None
    names = []
    for name in sweep.list_case_names() if settings.is_sweep else get_programs():
        suite, op, *_ = name.split("/")
        if suite in (suites or SUITES) and op in (ops or [op]) and regex.search(name):
            names.append(name)
    if not names:
        raise typer.BadParameter(
            "no case matches the suites, --op and --filter; names are like matrix/var/inner, "
            "and with --sweep like matrix/var/inner/FIELD"
        )
    return names


def _get_default_worker_count() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(1, min(_MAX_DEFAULT_WORKERS, core_count - 1))


def run_benchmark(
    result: RunResult,
    worker_count: int | None,
    compile_timeout: float,
    timeout: float,
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Fill in and print `result`. Exit with 1 if a case did not run, or primrefs failed in one."""
    if not (result.settings.is_dry_run or torch.cuda.is_available()):
        raise typer.BadParameter("no CUDA device is available; add --dry-run to run on the CPU")
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, 180)
    next_save_time = 0.0

    def save_result() -> None:
        nonlocal next_save_time
        if json_path and time.monotonic() >= next_save_time:
            report.write_json(result, json_path)
            next_save_time = time.monotonic() + _SAVE_INTERVAL_SECONDS

    worker_count = worker_count or _get_default_worker_count()
    scheduler = Scheduler(result, worker_count, compile_timeout, timeout, save_result, console.out)
    try:
        with mock.patch.dict(os.environ, _WORKER_ENVIRONMENT):
            scheduler.run_cases()
    finally:
        if json_path:
            report.write_json(result, json_path)
        report.print_report(result, console)
    if plot_path:
        groups = report.group_speedups(result)
        write_plot({" ".join(key): [*x.values()] for key, x in groups.items()}, plot_path)
    failed = {name for case in result.cases.values() for name in case.list_failures()}
    if result.list_pending() or failed.difference(BASELINES):
        raise typer.Exit(1)
