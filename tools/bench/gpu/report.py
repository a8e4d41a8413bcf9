"""The results of the GPU benchmark and of the sweep, as tables and as JSON."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

from .programs import FAMILIES
from .results import BASELINES, SWEEP_BASELINE, CaseResult, RunResult
from .sweep import get_family

_GENERATED = ("primrefs", "direct")
_METRICS = ("device_us", "wall_us")
_MIN_SPEEDUP = 0.95
_MAX_PRINTED_TRACEBACKS = 3


def _list_groups(case: CaseResult, is_sweep: bool) -> list[str]:
    if is_sweep:
        return [get_family(case.name)]
    suite, op, *_ = case.name.split("/")
    return [suite, "selection"] if suite == "matrix" and op in FAMILIES["select"] else [suite]


def group_speedups(
    result: RunResult, metric: str = "device_us"
) -> dict[tuple[str, str], dict[str, float]]:
    """Return each case's speedup, by implementation and by suite, or in a sweep by family."""
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for case in result.list_completed():
        for name in case.implementations:
            speedup = case.compute_speedup(name, metric)
            if speedup and name not in (*BASELINES, SWEEP_BASELINE):
                for group in _list_groups(case, result.settings.is_sweep):
                    groups[name, group][case.name] = speedup
    return dict(sorted(groups.items(), key=lambda item: item[0][0]))


@dataclasses.dataclass(frozen=True)
class Summary:
    implementation: str
    group: str
    case_count: int
    geometric_mean: float
    wall_geometric_mean: float
    slower_count: int
    worst: tuple[float, str]  # the speedup and the case
    best: tuple[float, str]


def summarize_result(result: RunResult) -> list[Summary]:
    summaries, wall_groups = [], group_speedups(result, "wall_us")
    for key, speedups in group_speedups(result).items():
        means = [statistics.geometric_mean(x.values()) for x in (speedups, wall_groups[key])]
        ranked = sorted((speedup, name) for name, speedup in speedups.items())
        slower_count = sum(speedup < _MIN_SPEEDUP for speedup in speedups.values())
        summaries.append(
            Summary(*key, len(ranked), means[0], means[1], slower_count, ranked[0], ranked[-1])
        )
    return summaries


def _format_number(value: float | None, format_spec: str, suffix: str = "") -> str:
    return "" if value is None else format(value, format_spec) + suffix


def _make_table(labels: Sequence[str], numbers: Sequence[str], notes: Sequence[str]) -> Table:
    columns = [Column(heading, justify="right") for heading in numbers]
    return Table(*labels, *columns, *notes, box=None, pad_edge=False)


def _make_case_table(result: RunResult) -> Table:
    names = *BASELINES, *_GENERATED
    headings = [f"{metric.replace('_', ' ')}\n{name}" for metric in _METRICS for name in names]
    headings += [f"{figure}\n{name}" for figure in ("speedup", "of copy") for name in _GENERATED]
    table = _make_table(["case"], headings, ["check"])
    for case in result.list_completed():
        times = [case.get_time(name, metric) for metric in _METRICS for name in names]
        bandwidth = result.copy_bytes_per_second
        fractions = [case.compute_bandwidth_fraction(name, bandwidth) for name in _GENERATED]
        table.add_row(
            case.name,
            *(_format_number(time, ".1f") for time in times),
            *(_format_number(case.compute_speedup(name), ".2f", "x") for name in _GENERATED),
            *(_format_number(fraction, ".0%") for fraction in fractions),
            f"FAILED: {', '.join(failures)}" if (failures := case.list_failures()) else "ok",
        )
    return table


def _make_summary_table(result: RunResult) -> Table:
    headings = "cases", "geometric mean", "by wall time", f"under {_MIN_SPEEDUP}x"
    table = _make_table(["implementation", "group"], headings, ["worst", "best"])
    for x in summarize_result(result):
        table.add_row(
            *(x.implementation, x.group, str(x.case_count)),
            *(f"{x.geometric_mean:.3f}x", f"{x.wall_geometric_mean:.3f}x", str(x.slower_count)),
            *(f"{speedup:.2f}x {name}" for speedup, name in (x.worst, x.best)),
        )
    return table


def _print_failures(result: RunResult, console: Console) -> None:
    """Print failures that end in the same line together. The JSON has every traceback."""
    labels: dict[str, list[str]] = defaultdict(list)
    tracebacks: dict[str, str] = {}
    for case in result.list_completed():
        for implementation, text in case.list_failures().items():
            lines = [x for x in text.splitlines() if x.strip() and "TORCHDYNAMO_VERBOSE" not in x]
            labels[lines[-1]].append(f"{case.name} ({implementation})")
            tracebacks.setdefault(lines[-1], "\n".join(lines[-20:]))
    for index, (last_line, names) in enumerate(labels.items()):
        text = tracebacks[last_line] if index < _MAX_PRINTED_TRACEBACKS else last_line
        console.out(f"\nFAILED {', '.join(names)}\n{text}")
    if pending := result.list_pending():
        console.out(f"\n{len(pending)} cases did not run before the timeout, from {pending[0]}")


def print_report(result: RunResult, console: Console) -> None:
    if not result.settings.is_sweep:
        console.print(_make_case_table(result))
    _print_failures(result, console)
    baseline = "the default" if result.settings.is_sweep else "the faster of eager and Inductor"
    console.out(
        f"\n{result.device_name}, torch {torch.__version__}, copy bandwidth "
        f"{result.copy_bytes_per_second / 1e9:.0f} GB/s. Speedup in device time over {baseline}:"
    )
    console.print(_make_summary_table(result))


def _describe_case(case: CaseResult, bandwidth: float) -> dict[str, object]:
    implementations = {
        name: vars(measurement)
        | {
            "speedup": case.compute_speedup(name),
            "bandwidth_fraction": case.compute_bandwidth_fraction(name, bandwidth),
        }
        for name, measurement in case.implementations.items()
    }
    return {**vars(case), "implementations": implementations}


def write_json(result: RunResult, path: Path) -> None:
    """Replace `path` atomically, so that it is valid whenever the run is interrupted."""
    document = {
        **vars(result.settings),
        "device_name": result.device_name,
        "torch": torch.__version__,
        "copy_bytes_per_second": result.copy_bytes_per_second,
        "summaries": [vars(x) for x in summarize_result(result)],
        "cases": [_describe_case(x, result.copy_bytes_per_second) for x in result.list_completed()],
        "pending": result.list_pending(),
    }
    partial_path = path.with_name(f"{path.name}.partial")
    partial_path.write_text(json.dumps(document))
    partial_path.replace(path)
