"""The benchmark's results as a table, as JSON and as a plot."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from .measure import Row

_CONTENDERS = ("primrefs", "eager", "inductor")


def mean_ratio(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows)


def _share(row: Row, bandwidth: float) -> float:
    return row.input_bytes / row.seconds["primrefs"] / bandwidth


def table(suite: str, rows: Sequence[Row], bandwidth: float) -> Table:
    worst = min(row.ratio for row in rows)
    timed = [who for who in rows[0].peers if who in rows[0].seconds]
    peers = "the faster of " * (len(timed) > 1) + " and ".join(timed)
    caption = f"geometric mean {mean_ratio(rows):.2f}x {peers}; worst {worst:.2f}x"
    result = Table("op", "layout", "dtype", "shape", title=suite, caption=caption, box=box.SIMPLE)
    for heading in (*(f"{who} ms" for who in _CONTENDERS), "ratio", "read", "compile s"):
        result.add_column(heading, justify="right")
    for row in rows:
        compiles = (row.compile_seconds.get(who) for who in ("primrefs", "inductor"))
        result.add_row(
            *(row.name, row.layout, row.dtype, "x".join(map(str, row.shape))),
            *(f"{row.seconds[who] * 1e3:.3g}" if who in row.seconds else "" for who in _CONTENDERS),
            f"{row.ratio:.2f}x",
            f"{_share(row, bandwidth):.0%}",
            " / ".join(f"{seconds:.1f}" for seconds in compiles if seconds is not None),
        )
    return result


def write_json(suites: Mapping[str, Sequence[Row]], bandwidth: float, path: Path) -> None:
    records = [
        {
            "suite": suite,
            **dataclasses.asdict(row),
            "ratio": row.ratio,
            "read": _share(row, bandwidth),
        }
        for suite, rows in suites.items()
        for row in rows
    ]
    path.write_text(json.dumps({"read_bytes_per_second": bandwidth, "cells": records}, indent=1))


def write_plot(suites: Mapping[str, Sequence[float]], path: Path) -> None:
    """Plot each suite's speedups."""
    from matplotlib.figure import Figure  # optional, in the `bench` extra

    figure = Figure(figsize=(8, 1 + 0.45 * len(suites)), layout="constrained")
    axes = figure.subplots()
    for line, ratios in enumerate(suites.values()):
        axes.plot(ratios, [line] * len(ratios), "o", color="C0", alpha=0.4)
        mean = statistics.geometric_mean(ratios)
        axes.plot(mean, line, "|", color="black", markersize=20, markeredgewidth=2)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(suites)), list(suites))
    axes.set_ylim(len(suites) - 0.5, -0.5)
    axes.set_xlabel("speed over the faster peer (a dot is a cell, a bar the geometric mean)")
    figure.savefig(path)
