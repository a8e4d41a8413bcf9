"""Time shape inference on TensorMeta against FakeTensorMode, with the same symbolic sizes.

python -m primrefs.tools.bench.inference
"""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ... import refs
from ...meta import TensorMeta

CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda ops, x: ops.sum(x, 1),
    "mean, keepdim": lambda ops, x: ops.mean(x, (0, 2), keepdim=True),
    "amax": lambda ops, x: ops.amax(x, 1),
    "argmax": lambda ops, x: ops.argmax(x, 1),
    "var": lambda ops, x: ops.var(x, 1),
    "logsumexp": lambda ops, x: ops.logsumexp(x, 1),
    "vector_norm": lambda ops, x: ops.linalg.vector_norm(x, dim=1),
    "cumsum": lambda ops, x: ops.cumsum(x, 1),
    "softmax": lambda ops, x: ops.softmax(x, 1),
    "layer_norm": lambda ops, x: ops.layer_norm(x, x.shape[2:]),
    "median": lambda ops, x: ops.median(x, 1),
    "topk": lambda ops, x: ops.topk(x, 2, 1),
    "quantile": lambda ops, x: ops.quantile(x, 0.5, 1),
}


def microseconds(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=10, repeat=7)) * 1e5


def main() -> None:
    mode = FakeTensorMode(shape_env=ShapeEnv())  # pyright: ignore[reportCallIssue]
    fake = mode.from_tensor(torch.empty(5, 6, 7), static_shapes=False)
    symbols = sympy.symbols("B T D", integer=True, nonnegative=True)
    described = {
        "ints": TensorMeta((5, 6, 7), torch.float32),
        "sympy": TensorMeta(symbols, torch.float32),
        "SymInts": TensorMeta(fake.shape, torch.float32),
    }
    rows = {}
    for name, call in CALLS.items():
        rows[name] = [microseconds(functools.partial(call, refs, x)) for x in described.values()]
        with mode:
            rows[name].append(microseconds(functools.partial(call, torch, fake)))
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    print(f"{'microseconds':16}" + "".join(f"{head:>12}" for head in (*described, "FakeTensor")))
    for name, times in rows.items():
        print(f"{name:16}" + "".join(f"{time:12.1f}" for time in times))


if __name__ == "__main__":
    main()
