"""Timing of calls, alone or interleaved in random order, and of the memory's bandwidth."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

_SHORTEST_SAMPLE = 2e-3  # seconds: a quick call is repeated to fill it
_SECONDS_PER_CONTENDER = 0.25
_MOST_ROUNDS = 31
_SLOW_CALL_SECONDS = 0.05  # a slower call is timed once
_MAX_WARM_UP_SECONDS = 2  # a slower first call is slow in itself
_MAX_QUEUED_CALL_SECONDS = 5e-3  # a longer call may have more launches than the queue holds
_GPU_CYCLES_PER_SECOND = 2e9


def seconds(call: Callable[[], object], device: str, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def race(
    contenders: Mapping[str, Callable[[], object]], device: str, fewest_rounds: int = 3
) -> dict[str, float]:
    """The median seconds a call of each contender, all of which are already warm."""
    first = {name: seconds(call, device) for name, call in contenders.items()}
    repeats = {name: max(1, int(_SHORTEST_SAMPLE / once)) for name, once in first.items()}
    affordable = _SECONDS_PER_CONTENDER / max(statistics.mean(first.values()), _SHORTEST_SAMPLE)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(min(_MOST_ROUNDS, max(fewest_rounds, int(affordable)))):
        for name in random.sample(list(contenders), len(contenders)):
            samples[name].append(seconds(contenders[name], device, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time_on_gpu(call: Callable[[], object], repeats: int, wall_seconds: float) -> float:
    """Queue the calls behind a spin kernel, so that the GPU never waits for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(_GPU_CYCLES_PER_SECOND * (1.5 * repeats * wall_seconds + 2e-4)))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def time_call(
    call: Callable[[], object], device: str, first_seconds: float = 0
) -> tuple[float, float]:
    """Return the device time and the wall time of a warm call, in seconds.

    `first_seconds` is the time of an earlier call, if known: a slow one is not repeated.
    """
    estimate = first_seconds if first_seconds > _MAX_WARM_UP_SECONDS else seconds(call, device)
    if estimate > _SLOW_CALL_SECONDS:
        return estimate, estimate
    repeats = max(2, min(50, int(_SHORTEST_SAMPLE / estimate)))
    wall_seconds = statistics.median(seconds(call, device, repeats) for _ in range(5))
    if device != "cuda" or wall_seconds > _MAX_QUEUED_CALL_SECONDS:
        return wall_seconds, wall_seconds
    return min(_time_on_gpu(call, min(repeats, 10), wall_seconds) for _ in range(3)), wall_seconds


def measure_copy_bandwidth(device: str, byte_count: int = 2**29) -> float:
    """Return the bytes a second, read and written, at which eager copies `byte_count` bytes."""
    source, destination = torch.ones(2, byte_count // 4, device=device)
    times = [time_call(lambda: destination.copy_(source), device)[0] for _ in range(5)]
    return 2 * byte_count / min(times)


def read_bandwidth(device: str) -> float:
    """Bytes a second at which eager sums the rows of 300 MB, at best. It also warms the threads."""
    x = torch.ones(18_310, 4096, device=device)
    deadline, best = time.perf_counter() + 1.5, float("inf")
    while time.perf_counter() < deadline:
        best = min(best, seconds(lambda: x.sum(1), device))
    return x.nbytes / best
