"""refs.numpy beside NumPy, jax.jit, numbagg and bottleneck, on the CPU.

pip install ".[bench]"
python -m primrefs.tools.bench.numpy_front [nanmean nanvar ...]
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import typer

from ... import refs
from .timing import race, read_bandwidth, seconds

type Calls = dict[str, Callable[[], Any]]

OPS = ("nanmean", "nanvar", "nanmax", "nanmedian", "nanquantile", "sum")
PEERS = ("numpy", "jax", "numbagg", "bottleneck")
SHAPE, NAN_SHARE, QUANTILE = (2048, 4096), 0.1, 0.9
_OUT_OF_THE_RACE = 4  # a peer this many times slower than another is timed only once


def _call(library: Any, op: str, axis: int, x: Any, mask: Any) -> Any:
    if op == "sum":
        return library.sum(x, axis=axis, where=mask)
    options = {"ddof": 0} if op == "nanvar" else {}
    return getattr(library, op)(x, *[QUANTILE] * (op == "nanquantile"), axis=axis, **options)


def _contenders(op: str, axis: int, x: np.ndarray) -> Calls:
    """Each gets its own kind of array beforehand. A library that lacks `op` is left out."""
    jax, mask = importlib.import_module("jax"), ~np.isnan(x)
    jitted = jax.jit(functools.partial(_call, jax.numpy, op, axis))
    arrays, tensors = jax.device_put((x, mask)), (torch.from_numpy(x), torch.from_numpy(mask))
    calls: Calls = {
        "primrefs": functools.partial(_call, refs.numpy, op, axis, *tensors),
        "jax": lambda: jitted(*arrays).block_until_ready(),
    }
    for name in ("numpy", "numbagg", "bottleneck"):
        if hasattr(library := importlib.import_module(name), op):
            calls[name] = functools.partial(_call, library, op, axis, x, mask)
    return calls


def measure(op: str, axis: int, x: np.ndarray) -> dict[str, float]:
    """Seconds a call for each contender, after a first call that compiles it and is checked."""
    calls = _contenders(op, axis, x)
    results = {name: np.asarray(call()) for name, call in calls.items()}
    for name, result in results.items():
        np.testing.assert_allclose(result, results["numpy"], rtol=1e-3, atol=1e-3, err_msg=name)
    once = {name: seconds(call, "cpu") for name, call in calls.items()}
    limit = max(_OUT_OF_THE_RACE * min(once[n] for n in calls if n in PEERS), once["primrefs"])
    return once | race({name: calls[name] for name in calls if once[name] <= limit}, "cpu")


def main(ops: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Print milliseconds a call, and how many times faster primrefs is than the best peer."""
    if unknown := set(ops or ()) - set(OPS):
        raise typer.BadParameter(f"{sorted(unknown)}; choose among {', '.join(OPS)}")
    if missing := [name for name in PEERS if not importlib.util.find_spec(name)]:
        raise SystemExit(f"{', '.join(missing)} not found; pip install 'primrefs[bench]'")
    importlib.import_module("jax").config.update("jax_platforms", "cpu")
    generator = np.random.default_rng(0)
    x = generator.standard_normal(SHAPE, np.float32)
    x[generator.random(SHAPE) < NAN_SHARE] = np.nan
    print(f"{torch.get_num_threads()} threads, reading at {read_bandwidth('cpu') / 1e9:.0f} GB/s")
    names, speedups = ("primrefs", *PEERS), []
    print("".join(f"{title:>12}" for title in ("op", "axis", *names, "speed-up")))
    for op in ops or OPS:
        for axis in 0, 1:
            times = measure(op, axis, x)
            speedups.append(min(times[n] for n in PEERS if n in times) / times["primrefs"])
            shown = [f"{times[name] * 1e3:.2f}" if name in times else "-" for name in names]
            print("".join(f"{cell:>12}" for cell in (op, axis, *shown, f"{speedups[-1]:.2f}")))
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")


if __name__ == "__main__":
    typer.run(main)
