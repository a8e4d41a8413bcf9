"""What a worker process does with a case: compile it, time it, and profile it.

A stage records an exception in its result. It raises only if the CUDA context is unusable.
"""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from .. import timing
from ..measure import list_outputs
from . import accuracy
from .benchmarks import Benchmark, make_benchmark
from .programs import Inputs, get_programs
from .results import CaseResult, Measurement, Settings
from .sweep import make_sweep_benchmark

_KERNEL_TIMEOUT_SECONDS = 30
_MAX_PROFILED_MICROSECONDS = 1e5
_MAX_TRACEBACK_LENGTH = 3000

_compiled_cases: dict[str, tuple[Benchmark, CaseResult]] = {}


def _wait_for_device(device: str) -> None:
    """Unlike `synchronize`, raise if a kernel does not terminate."""
    deadline = time.monotonic() + _KERNEL_TIMEOUT_SECONDS
    while device == "cuda" and not torch.cuda.current_stream().query():
        if time.monotonic() > deadline:
            raise SystemExit(f"a kernel ran for more than {_KERNEL_TIMEOUT_SECONDS} s")
        time.sleep(1e-3)


@contextlib.contextmanager
def _record_exception(result: CaseResult | Measurement, name: str, device: str) -> Iterator[None]:
    try:
        yield
        _wait_for_device(device)
    except Exception:
        result.exception = traceback.format_exc()[-_MAX_TRACEBACK_LENGTH:]
        try:
            _wait_for_device(device)
        except Exception:
            raise SystemExit(f"{name} invalidated the CUDA context\n{result.exception}") from None


def _make_inputs(benchmark: Benchmark) -> Inputs:
    torch.manual_seed(0)
    return benchmark.make_inputs()


def _releases_memory[**P, R](stage: Callable[P, R]) -> Callable[P, R]:
    """The workers share the device's memory, so none keeps any cached between stages."""

    @functools.wraps(stage)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        result = stage(*args, **kwargs)
        torch.cuda.empty_cache()
        return result

    return run


@_releases_memory
def compile_case(name: str, settings: Settings) -> CaseResult:
    """Make the first call of each implementation. Other workers use the device meanwhile."""
    result, device = CaseResult(name), settings.device
    with _record_exception(result, name, device):
        programs = get_programs(settings.seed, settings.is_dry_run)
        if settings.is_sweep:
            benchmark = make_sweep_benchmark(name, programs, device)
        else:
            benchmark = make_benchmark(programs[name], device)
        inputs = _make_inputs(benchmark)
        for implementation, function in benchmark.implementations.items():
            measurement = result.implementations[implementation] = Measurement()
            with _record_exception(measurement, implementation, device):
                start = time.perf_counter()
                function(*inputs)
                measurement.first_call_s = time.perf_counter() - start
            if "out of memory" in (measurement.exception or ""):
                measurement.exception = None  # `time_case` has the whole device, and tries again
        _compiled_cases[name] = benchmark, result
    return result


def _run_once(call: Callable[[], object], device: str) -> tuple[list[Tensor], float]:
    outputs: list[Tensor] = []
    seconds = timing.seconds(lambda: outputs.extend(list_outputs(call())), device)
    return [x.detach() for x in outputs], seconds


@_releases_memory
def time_case(name: str, settings: Settings) -> CaseResult:
    """Check and time each implementation. No other worker may use the device."""
    (benchmark, result), device = _compiled_cases[name], settings.device
    with _record_exception(result, name, device):
        inputs, expected = _make_inputs(benchmark), None
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        result.shapes = [tuple(x.shape) for x in tensors]
        if benchmark.upcasts_reference and any(map(accuracy.is_half, inputs)):
            reference = next(iter(benchmark.implementations.values()))
            expected, _ = _run_once(lambda: reference(*accuracy.upcast_inputs(inputs)), device)
        for implementation, function in benchmark.implementations.items():
            measurement = result.implementations[implementation]
            if measurement.exception:
                continue
            with _record_exception(measurement, implementation, device):
                call = functools.partial(function, *inputs)
                if settings.is_sweep or measurement.first_call_s is None:
                    call()  # plans after the change of backend, or compiles after an OOM error
                actual, first_seconds = _run_once(call, device)
                expected = expected or actual
                measurement.error = accuracy.compute_error(actual, expected)
                measurement.is_correct = measurement.error <= accuracy.get_tolerance(inputs)
                if len(tensors) == len(inputs):
                    result.min_bytes = sum(x.nbytes for x in (*tensors, *actual))
                del actual
                device_seconds, wall_seconds = timing.time_call(call, device, first_seconds)
                measurement.device_us = 1e6 * device_seconds
                measurement.wall_us = 1e6 * wall_seconds
    return result


def _list_kernels(call: Callable[[], object], device: str) -> list[tuple[str, float]]:
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        timing.seconds(call, device)
    events = [x for x in profile.events() or () if x.device_type.name == activity.name]
    events.sort(key=lambda x: x.time_range.start)
    return [(x.name[:100], round(x.time_range.elapsed_us(), 2)) for x in events]


def start_profiler(settings: Settings) -> None:
    """The first profile takes seconds, and slows every later launch of the process."""
    _list_kernels(lambda: torch.ones(1, device=settings.device), settings.device)


@_releases_memory
def profile_case(name: str, settings: Settings) -> CaseResult:
    """List the kernels of each implementation. No other worker may use the device."""
    benchmark, result = _compiled_cases[name]
    inputs = _make_inputs(benchmark)
    for implementation, measurement in result.implementations.items():
        if measurement.wall_us and measurement.wall_us < _MAX_PROFILED_MICROSECONDS:
            call = functools.partial(benchmark.implementations[implementation], *inputs)
            measurement.kernels = _list_kernels(call, settings.device)
    return result


@_releases_memory
def describe_device(settings: Settings) -> tuple[str, float]:
    """Return the device's name and its copy bandwidth."""
    if settings.is_dry_run:
        return "cpu", timing.measure_copy_bandwidth("cpu", 2**20)
    return torch.cuda.get_device_name(), timing.measure_copy_bandwidth("cuda")
