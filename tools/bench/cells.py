"""What is measured: ops by layout, dtype, size and interface, at seeded awkward sizes."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ... import refs

# Each takes the namespace to call, `torch` or `refs`, an input, and the dim or dims to reduce.
OPS: dict[str, Callable[[Any, torch.Tensor, Any], Any]] = {
    "sum": lambda m, x, dim: m.sum(x, dim),
    "amax": lambda m, x, dim: m.amax(x, dim),
    "count_nonzero": lambda m, x, dim: m.count_nonzero(x, dim),
    "mean": lambda m, x, dim: m.mean(x, dim),
    "nanmean": lambda m, x, dim: m.nanmean(x, dim),
    "var": lambda m, x, dim: m.var(x, dim),
    "vector_norm": lambda m, x, dim: m.linalg.vector_norm(x, dim=dim),
    "logsumexp": lambda m, x, dim: m.logsumexp(x, dim),
    "argmax": lambda m, x, dim: m.argmax(x, dim),
    "softmax": lambda m, x, dim: m.softmax(x, dim),
    "layer_norm": lambda m, x, dim: m.layer_norm(x, x.shape[dim:]),
    "cumsum": lambda m, x, dim: m.cumsum(x, dim),
    "cummax": lambda m, x, dim: m.cummax(x, dim)[0],
    "median": lambda m, x, dim: m.median(x, dim)[0],
    "quantile": lambda m, x, dim: m.quantile(x, 0.75, dim),
    "topk": lambda m, x, dim: m.topk(x, min(10, x.shape[dim]), dim)[0],
}
CHEAP_OPS = ("sum", "amax", "count_nonzero", "mean", "nanmean", "vector_norm")
_OF_SEVERAL_DIMS = (*CHEAP_OPS, "var", "logsumexp")
_OF_INTEGERS = ("sum", "amax", "count_nonzero", "argmax", "cumsum", "cummax", "median", "topk")

LAYOUTS = (
    "inner",
    "outer",
    "middle",
    "short rows",
    "narrow outer",
    "full",
    "channels_last",
    "strided",
)
DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.int32)
SIZES = {"4K": 0, "30 MB": 30e6, "300 MB": 300e6}


class Cell(NamedTuple):
    op: str
    layout: str
    dtype: torch.dtype
    size: str
    interface: str  # compiled, direct or backward
    shape: tuple[int, ...]
    dim: int | tuple[int, ...]

    def input(self, device: str) -> torch.Tensor:
        shape = (*self.shape[:-1], self.shape[-1] * 2) if self.layout == "strided" else self.shape
        x = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))
        x = (x if self.dtype.is_floating_point else x * 1000).to(self.dtype)
        if self.layout == "channels_last":
            return x.contiguous(memory_format=torch.channels_last)
        return x[..., ::2] if self.layout == "strided" else x

    def call(self, namespace: Any = torch) -> Callable[[torch.Tensor], torch.Tensor]:
        op, dim = OPS[self.op], self.dim
        return lambda x: op(namespace, x, dim)

    def direct_call(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.call(refs)


def _geometry(layout: str, count: int, rng: random.Random) -> tuple[tuple[int, ...], Any]:
    def near(size: float) -> int:
        return max(2, int(size * rng.uniform(0.6, 1.6)))

    side, edge, few = near(math.sqrt(count)), near(count ** (1 / 3)), rng.randint(3, 24)
    pixels = near(count**0.25)
    return {
        "inner": ((count // side, side), 1),
        "strided": ((count // side, side), 1),
        "outer": ((count // side, side), 0),
        "middle": ((edge, count // edge**2, edge), 1),
        "short rows": ((count // few, few), 1),
        "narrow outer": ((count // few, few), 0),
        "full": ((near(count),), 0),
        "channels_last": ((max(2, count // pixels**3), pixels, pixels, pixels), (0, 2, 3)),
    }[layout]


def _is_defined(op: str, layout: str, dtype: torch.dtype, size: str, interface: str) -> bool:
    if layout == "channels_last" and op not in _OF_SEVERAL_DIMS:
        return False
    if op == "layer_norm" and layout not in ("inner", "short rows", "strided"):
        return False
    if op == "quantile" and (dtype == torch.bfloat16 or size == "300 MB"):  # eager refuses these
        return False
    if interface == "backward":
        return dtype.is_floating_point and op not in ("argmax", "count_nonzero")
    return dtype.is_floating_point or op in _OF_INTEGERS


def _cell(op: str, layout: str, dtype: torch.dtype, size: str, interface: str, seed: int) -> Cell:
    count = int(SIZES[size] / dtype.itemsize) or 4096
    rng = random.Random(f"{seed} {op} {layout} {dtype} {size}")
    return Cell(op, layout, dtype, size, interface, *_geometry(layout, count, rng))


def grid(size: str, interface: str, seed: int) -> Iterator[Cell]:
    """Every op, layout and dtype, in an order of which any prefix is spread evenly over the ops."""
    rng = random.Random(f"{seed} {size} {interface}")
    by_op = []
    for op in OPS:
        kinds = [
            k for k in itertools.product(LAYOUTS, DTYPES) if _is_defined(op, *k, size, interface)
        ]
        by_op.append([_cell(op, *k, size, interface, seed) for k in rng.sample(kinds, len(kinds))])
    rounds = itertools.zip_longest(*by_op)
    return (cell for cells in rounds for cell in cells if cell)


def on_matrix(ops: tuple[str, ...], dims: tuple[int, ...]) -> list[Cell]:
    """Compiled float32 cells of 2048 x 4096."""
    return [
        Cell(op, ("outer", "inner")[dim], torch.float32, "30 MB", "compiled", (2048, 4096), dim)
        for op in ops
        for dim in dims
    ]
