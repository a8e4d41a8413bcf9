"""An audit as a table for the terminal, as JSON, and as one HTML page."""

import html
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

from ..meta.dtypes import dtype_name
from ..oracle import Finding
from .audit import Cell

_COLOURS = {"ok": "green", "mild": "yellow", "wrong": "red", "undefined": "dim"}

_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse }
th, td { border: 1px solid #ccc; padding: .2rem .7rem; text-align: left }
pre { background: #f5f5f5; padding: .7rem; white-space: pre-wrap }
.ok { background: #dff3df } .mild { background: #fdf3d0 } .wrong { background: #fadbd8 }
"""


def verdict(cell: Cell) -> str:
    if cell.report is None:
        return "undefined"
    if not cell.report.ok:
        return "wrong"
    return "mild" if cell.report.findings else "ok"


def findings(cell: Cell) -> list[Finding]:
    return [] if cell.report is None else cell.report.findings


def label(cell: Cell) -> str:
    return f"{cell.op}, {dtype_name(cell.dtype)}"


def _summary(cell: Cell) -> str:
    kinds = [f"({x.kind})" if x.is_mild else x.kind for x in findings(cell)]
    return "-" if cell.report is None else ", ".join(kinds) or "ok"


def _grid(cells: Sequence[Cell]) -> tuple[list[str], dict[str, list[Cell]]]:
    rows: dict[str, list[Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.op, []).append(cell)
    return ["op", *dict.fromkeys(dtype_name(cell.dtype) for cell in cells)], rows


def unchecked(cells: Sequence[Cell]) -> dict[str, str]:
    """The ops that are defined in none of the dtypes, and why."""
    _, rows = _grid(cells)
    return {op: row[0].refusal for op, row in rows.items() if all(x.report is None for x in row)}


def table(title: str, cells: Sequence[Cell]) -> Table:
    columns, rows = _grid(cells)
    caption = "(mild), - not defined"
    width = max(len(title), len(caption))
    result = Table(*columns, title=Text(title), caption=caption, min_width=width)
    for op, row in rows.items():
        result.add_row(Text(op), *(Text(_summary(x), _COLOURS[verdict(x)]) for x in row))
    return result


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or dtype."""
    is_number = isinstance(value, (int, float)) and math.isfinite(value)
    return value if is_number or value is None or isinstance(value, (str, tuple)) else repr(value)


def as_json(title: str, cells: Sequence[Cell]) -> str:
    def fields(finding: Finding) -> dict[str, Any]:
        return {name: _plain(x) for name, x in vars(finding).items() if name != "inputs"}

    listed = [
        {
            "op": cell.op,
            "dtype": dtype_name(cell.dtype),
            "verdict": verdict(cell),
            "findings": [fields(finding) for finding in findings(cell)],
        }
        for cell in cells
    ]
    return json.dumps({"target": title, "torch": torch.__version__, "cells": listed}, indent=1)


def as_html(title: str, cells: Sequence[Cell]) -> str:
    columns, rows = _grid(cells)
    faulty = [cell for cell in cells if findings(cell)]

    def entry(cell: Cell) -> str:
        text = html.escape(_summary(cell))
        linked = f'<a href="#cell{faulty.index(cell)}">{text}</a>' if findings(cell) else text
        return f'<td class="{verdict(cell)}">{linked}</td>'

    heading = html.escape(f"{title}, torch {torch.__version__}")
    lines = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{heading}</title>',
        f"<style>{_STYLE}</style><h1>{heading}</h1>",
        f"<table><tr>{''.join(f'<th>{name}</th>' for name in columns)}</tr>",
        *(
            f"<tr><th>{html.escape(op)}</th>{''.join(map(entry, row))}</tr>"
            for op, row in rows.items()
        ),
        "</table>",
    ]
    for place, cell in enumerate(faulty):
        lines.append(f'<h2 id="cell{place}">{html.escape(label(cell))}</h2>')
        lines += [f"<pre>{html.escape(str(finding))}</pre>" for finding in findings(cell)]
    return "\n".join([*lines, "</html>\n"])
