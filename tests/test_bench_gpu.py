"""The GPU benchmark, in its dry run on the CPU."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import fake_stages
import pytest
import torch
from typer.testing import CliRunner

from primrefs.prims import prim
from primrefs.prims.kernels import backends
from primrefs.tools.bench.gpu import accuracy, report, scheduler, stages, sweep
from primrefs.tools.bench.gpu.benchmarks import Benchmark, make_benchmark
from primrefs.tools.bench.gpu.programs import get_programs
from primrefs.tools.bench.gpu.results import CaseResult, Measurement, RunResult, Settings
from primrefs.tools.bench.gpu.worker import Worker, WorkerLostError
from primrefs.tools.bench.measure import list_outputs
from primrefs.tools.cli import app

ROOT = Path(__file__).parent.parent
DRY_RUN = Settings("cpu")


@pytest.mark.parametrize("suite", ["models", "jobs", "backward", "small"])
def test_programs_build_on_meta_and_run_on_tiny_inputs(suite):
    if suite == "models":
        pytest.importorskip("transformers")
    names = [name for name in get_programs() if name.startswith(suite)]
    assert names
    for name in names:
        assert get_programs()[name].make_inputs("meta")[-1].is_meta
        benchmark = make_benchmark(get_programs(is_tiny=True)[name], "cpu")
        inputs, implementations = benchmark.make_inputs(), benchmark.implementations
        expected = list_outputs(implementations["eager"](*accuracy.upcast_inputs(inputs)))
        actual = list_outputs(implementations.get("direct", implementations["eager"])(*inputs))
        assert accuracy.compute_error(actual, expected) <= accuracy.get_tolerance(inputs), name


def test_a_seed_draws_other_matrix_shapes_of_similar_size():
    assert Counter(name.split("/")[0] for name in get_programs(1))["matrix"] == 120
    for name in (name for name in get_programs() if name.startswith("matrix")):
        fixed, drawn = (get_programs(seed)[name].make_inputs("meta")[0] for seed in (0, 1))
        assert drawn.shape != fixed.shape and 0.25 <= drawn.numel() / fixed.numel() <= 1


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([math.nan, 4.0], [math.nan, 4.0], 0),
        ([math.nan, 4.0], [0.0, 4.0], 1),
        ([4.0], [4.0, 4.0], 1),
        ([1, 2], [1, 3], 0.5),
    ],
)
def test_compute_error(actual, expected, error):
    outputs = [torch.tensor(actual)], [torch.tensor(expected)]
    assert accuracy.compute_error(*outputs) == pytest.approx(error)


def test_a_wrong_or_raising_implementation_fails_alone(monkeypatch):
    implementations = {"eager": torch.sum, "primrefs": torch.mean, "direct": torch.inverse}
    benchmark = Benchmark(lambda: (torch.rand(8),), implementations)
    monkeypatch.setattr(stages, "make_benchmark", lambda program, device: benchmark)
    stages.compile_case("small/sum", DRY_RUN)
    result = stages.time_case("small/sum", DRY_RUN)
    failures = result.list_failures()
    assert failures.keys() == {"primrefs", "direct"} and result.min_bytes == 36
    assert "wrong result" in failures["primrefs"] and "RuntimeError" in failures["direct"]


def test_a_lost_worker_fails_only_the_case_that_it_was_running(monkeypatch):
    monkeypatch.setattr(scheduler, "stages", fake_stages)
    names = ["first", "exits_in_compile", "raises_in_timing", "exits_in_profile", "last"]
    result = RunResult(DRY_RUN, names)
    scheduler.Scheduler(result, 1, 600, 3600, lambda: None, print).run_cases()
    timed = {name for name, case in result.cases.items() if case.get_time("eager")}
    assert timed == {"first", "exits_in_profile", "last"}
    assert "code 7" in result.cases["exits_in_compile"].exception
    assert "illegal memory access" in result.cases["raises_in_timing"].exception


def test_a_worker_that_hangs_is_terminated():
    with pytest.raises(WorkerLostError, match="compile_case timed out"):
        Worker().call(0.1, fake_stages.compile_case, "hangs_in_compile", DRY_RUN)


def test_summaries_compare_with_the_faster_baseline():
    times = {"matrix/sum/inner": (1, 9, 2), "matrix/topk/inner": (99, 16, 2)}
    result = RunResult(DRY_RUN, [*times])
    for name, row in times.items():
        measurements = [Measurement(device_us=time, wall_us=10) for time in row]
        implementations = dict(zip(("eager", "inductor", "primrefs"), measurements, strict=True))
        result.cases[name] = CaseResult(name, implementations=implementations)
    matrix, selection = report.summarize_result(result)
    assert (matrix.geometric_mean, matrix.wall_geometric_mean) == pytest.approx((2, 1))
    assert (matrix.slower_count, matrix.worst) == (1, (0.5, "matrix/sum/inner"))
    assert (selection.group, selection.geometric_mean) == ("selection", pytest.approx(8))


def test_the_sweep_skips_a_field_that_changes_no_kernel(monkeypatch):
    monkeypatch.setattr(backends, "OVERRIDES", {})
    names = ["matrix/sum/inner/reduce_bytes", "matrix/sum/inner/lookback_warps"]
    try:
        used, unused = (sweep.make_sweep_benchmark(x, get_programs(0, True), "cpu") for x in names)
    finally:
        prim.forget_plans()
    assert len(used.implementations) > 1 and not unused.implementations


@pytest.mark.parametrize(
    ("arguments", "implementation"),
    [
        (["small", "--op", "sum"], "direct"),
        (["--sweep", "--filter", "/sum/inner/red"], "default"),
    ],
)
def test_dry_run(arguments, implementation, tmp_path):
    options = ["--device", "cuda", "--dry-run", "--json", str(tmp_path / "result.json")]
    result = CliRunner().invoke(app, ["bench", *arguments, *options])
    assert result.exit_code == 0 and "geometric mean" in result.output, result.output
    document = json.loads((tmp_path / "result.json").read_text())
    (case,) = document["cases"]
    measurement = case["implementations"][implementation]
    assert measurement["is_correct"] and measurement["bandwidth_fraction"] and document["summaries"]
    assert bool(measurement["kernels"]) != document["is_sweep"]


def test_checkout_python_provides_the_package_and_its_entry_point(tmp_path):
    code = """
import importlib.metadata, primrefs.tools
print(importlib.metadata.entry_points(group="torch_dynamo_backends")["primrefs"].value)
"""
    command = ["bash", ROOT / "scripts" / "checkout-python", "-S", "-c", code]  # no site-packages
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": ""}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == "primrefs.compiler.backend:compile_graph\n"
