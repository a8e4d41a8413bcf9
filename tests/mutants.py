"""Row kernels for the oracle to judge: sound ones in many orders, and ones with a single bug.

The labels are model-labelled. `python tests/mutants.py` prints the scores.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from primrefs import oracle

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
INF, EPS = math.inf, 1e-5

REFERENCES = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "nanmean": lambda x: x.nanmean(-1),
    "prod": lambda x: x.prod(-1),
    "var": lambda x: torch.var(x, -1),
    "std": lambda x: torch.std(x, -1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "amax": lambda x: x.amax(-1),
    "amin": lambda x: x.amin(-1),
    "argmax": lambda x: x.argmax(-1),
    "median": lambda x: x.median(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=EPS),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=EPS),
}


class Kernel(NamedTuple):
    op: str
    name: str
    function: Callable
    dtype: torch.dtype = F32

    def __str__(self):
        return f"{self.op} {self.name} {str(self.dtype).removeprefix('torch.')}"

    def __call__(self, x):
        """Half precision is loaded as float32, and a floating result is stored as it came."""
        result = self.function(x if x.dtype.itemsize > 2 else x.float())
        if isinstance(result, tuple):
            return result[0].to(x.dtype), result[1]
        return result.to(x.dtype) if result.is_floating_point() else result

    def check(self, **options):
        return oracle.check(self, REFERENCES[self.op], self.example(), **options)

    def example(self):
        return torch.randn(8, 1000, generator=torch.Generator().manual_seed(0)).to(self.dtype)


def n(x):
    return x.shape[-1]


def tiles(x, width, fill=0.0):
    padded = F.pad(x, (0, -n(x) % width), value=fill)
    return padded.reshape(len(x), n(padded) // width, width)


def whole_tiles(x, width):
    return x[:, : n(x) - n(x) % width] if n(x) >= width else x


def running(x):
    return torch.from_numpy(np.cumsum(x.numpy(), -1, x.numpy().dtype))


def sequential(x):
    return running(x)[..., -1] if n(x) else x.sum(-1)


def lanes(x, width=8):
    return sequential(sequential(tiles(x, width).mT))


def blocked(x):
    return sequential(sequential(tiles(x, 128)))


def pairwise(x):
    while n(x) > 1:
        x = tiles(x, 2).sum(-1)
    return x.sum(-1)


def shuffled(x):
    return sequential(x[:, np.random.default_rng(0).permutation(n(x))])


def two_pass(x, total=sequential, correction=1):
    deviations = x - total(x)[:, None] / n(x)
    return total(deviations * deviations) / max(n(x) - correction, 0)


def welford(x):
    """One element at a time: the mean, and the sum of squared deviations."""
    mean, squares = np.zeros((2, len(x)), np.float32)
    for count, column in enumerate(x.numpy().T.copy(), 1):
        delta = column - mean
        mean += delta / count
        squares += delta * (column - mean)
    return torch.from_numpy(mean), torch.from_numpy(squares)


def chan(x, width=512, cross=True, count_of=n):
    """Two passes over each tile, merged as they come."""
    count, mean, squares = 0, torch.zeros(len(x)), torch.zeros(len(x))
    for tile in x.split(width, -1) if n(x) else ():
        own, size = tile.mean(-1), count_of(tile)
        delta, count = own - mean, count + size
        squares = squares + (tile - own[:, None]).square().sum(-1)
        squares = squares + cross * delta * delta * ((count - size) * size / count)
        mean = mean + delta * (size / count)
    return mean, squares


def shifted(x):
    d = x - x[:, :1]
    return (pairwise(d * d) - pairwise(d) ** 2 / n(x)) / max(n(x) - 1, 0)


def one_pass(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def unbiased(x, squares):
    return squares / max(n(x) - 1, 0)


def peak(x):
    return F.pad(x, (0, 1), value=-INF).amax(-1, keepdim=True)


def safe(top):
    return top.masked_fill(top.isinf(), 0)


def online(x, width=512, rescales=True, guard=safe, start=-INF):
    top, total = torch.full((len(x), 1), start), torch.zeros(len(x), 1)
    for tile in x.split(width, -1):
        new = torch.maximum(top, peak(tile))
        total = total * (top - guard(new)).exp() if rescales else total
        top, total = new, total + (tile - guard(new)).exp().sum(-1, keepdim=True)
    return top, total


def online_softmax(x, **options):
    top, total = online(x, **options)
    return (x - top).exp() / total


def online_logsumexp(x, **options):
    top, total = online(x, **options)
    return (safe(top) + total.log())[:, 0]


def logsumexp(x, total=sequential, guard=safe):
    top = guard(peak(x))
    return top[:, 0] + total((x - top).exp()).log()


def softmax(x, total=sequential, exp=torch.exp, top=peak):
    weights = exp(x - top(x))
    return weights * (1 / total(weights))[:, None]


def split_logsumexp(x):
    parts = tiles(x, 256, -INF).logsumexp(-1).numpy()
    return torch.from_numpy(np.logaddexp.reduce(parts, -1))


def tiled_argmax(x, width=256, fill=-INF, offset=True):
    best, places = tiles(x, width, fill).max(-1)
    tile = best.argmax(-1, keepdim=True)
    return (places.gather(-1, tile) + tile * width * offset)[:, 0]


def lane_argmax(x):
    """Ties go to the first lane, and not to the first element."""
    best, places = tiles(x, 16, -INF).max(1)
    lane = best.argmax(-1, keepdim=True)
    return (places.gather(-1, lane) * 16 + lane)[:, 0]


def last_median(x):
    values, places = x.flip(-1).median(-1)
    return values, n(x) - 1 - places


def tiled_cumsum(x, carry=running):
    inner = running(tiles(x, 256))
    carried = F.pad(carry(inner[..., -1]), (1, 0))[:, :-1, None]
    return (inner + carried).flatten(1)[:, : n(x)]


def doubling_cumsum(x):
    for k in range(max(n(x) - 1, 0).bit_length()):
        x = x + F.pad(x, (2**k, 0))[:, : n(x)]
    return x.clone()


def rms(x, mean_square, eps=EPS):
    return x * torch.rsqrt(mean_square[:, None] + eps)


def standardized(x, mean, variance):
    return rms(x - mean[:, None], variance)


def folded_layer_norm(x):
    gain = torch.rsqrt(two_pass(x, pairwise, 0) + EPS)[:, None]
    return x * gain - x.mean(-1, keepdim=True) * gain


def as_if_dense(x):
    return x.as_strided(x.shape, (n(x), 1))


def unit_step(x):
    return x.as_strided(x.shape, (x.stride(0), 1))


def held(x, dtype):
    return x.to(dtype).to(x.dtype)


def jittered(x):
    return sequential(x[:, np.random.default_rng().permutation(n(x))])


def overwriting(x):
    result = x.softmax(-1)
    x.copy_(result)
    return result


def paired_rows(x):
    return F.pad(x[: len(x) // 2 * 2].sum(-1), (0, len(x) % 2))


SOUND = [
    Kernel("sum", "sequential", sequential),
    Kernel("sum", "sequential", sequential, F16),
    Kernel("sum", "backwards", lambda x: sequential(x.flip(-1))),
    Kernel("sum", "shuffled", shuffled),
    Kernel("sum", "two lanes", lambda x: lanes(x, 2)),
    Kernel("sum", "blocked", blocked, BF16),
    Kernel("sum", "pairwise", pairwise),
    Kernel("sum", "sequential", sequential, F64),
    Kernel("mean", "sequential", lambda x: sequential(x) / n(x)),
    Kernel("mean", "scaled first", lambda x: lanes(x / n(x)) if n(x) else x.mean(-1), F16),
    Kernel("nanmean", "masked", lambda x: blocked(x.where(x == x, 0)) / (x == x).sum(-1)),
    Kernel("prod", "sequential", lambda x: torch.from_numpy(x.numpy().prod(-1))),
    Kernel("var", "two-pass", two_pass),
    Kernel("var", "two-pass in lanes", lambda x: two_pass(x, lanes), BF16),
    Kernel("var", "Welford", lambda x: unbiased(x, welford(x)[1])),
    Kernel("var", "Chan", lambda x: unbiased(x, chan(x)[1])),
    Kernel("var", "shifted by the first", shifted),
    Kernel("std", "two-pass", lambda x: two_pass(x, pairwise).sqrt(), F16),
    Kernel("norm", "sequential", lambda x: sequential(x * x).sqrt()),
    Kernel("norm", "blocked", lambda x: blocked(x * x).sqrt(), F16),
    Kernel("amax", "tiled", lambda x: tiles(x, 128, -INF).amax(-1).amax(-1)),
    Kernel("argmax", "tiled", tiled_argmax, BF16),
    Kernel("median", "last of ties", last_median),
    Kernel("logsumexp", "sequential", logsumexp),
    Kernel("logsumexp", "online", online_logsumexp, F16),
    Kernel("logsumexp", "split", split_logsumexp),
    Kernel("softmax", "sequential", softmax),
    Kernel("softmax", "online", online_softmax),
    Kernel("softmax", "exp2", lambda x: softmax(x, lanes, lambda d: (d / math.log(2)).exp2()), F16),
    Kernel("log_softmax", "two-pass", lambda x: torch.log_softmax(x, -1), BF16),
    Kernel("cumsum", "sequential", running),
    Kernel("cumsum", "tiled", tiled_cumsum, F16),
    Kernel("cumsum", "doubling", doubling_cumsum),
    Kernel("rms_norm", "sequential", lambda x: rms(x, sequential(x * x) / n(x))),
    Kernel("rms_norm", "blocked", lambda x: rms(x, blocked(x * x) / n(x)), BF16),
    Kernel(
        "layer_norm",
        "two-pass",
        lambda x: standardized(x, blocked(x) / n(x), two_pass(x, sequential, 0)),
    ),
    Kernel("layer_norm", "Chan", lambda x: standardized(x, chan(x)[0], chan(x)[1] / n(x)), F16),
    Kernel("layer_norm", "folded into a scale and a shift", folded_layer_norm),
]

BROKEN = [
    Kernel("sum", "drops the tail", lambda x: whole_tiles(x, 8).sum(-1)),
    Kernel("sum", "drops the tail of long rows", lambda x: whole_tiles(x, 2**17).sum(-1)),
    Kernel("sum", "has a grid for 2^18", lambda x: x[:, : 2**18].sum(-1), BF16),
    Kernel("sum", "skips one at a tile's edge", lambda x: x.sum(-1) - x[:, 4096:4097].sum(-1)),
    Kernel(
        "sum", "keeps partials in half", lambda x: held(tiles(x, 1024).sum(-1), F16).sum(-1), F16
    ),
    Kernel("sum", "accumulates in half", lambda x: lanes(x.half(), 128), F16),
    Kernel(
        "sum",
        "loads as tf32",
        lambda x: (x.contiguous().view(torch.int32) & -8192).view(F32).sum(-1),
    ),
    Kernel("sum", "ignores strides", lambda x: as_if_dense(x).sum(-1)),
    Kernel("sum", "takes rows in pairs", paired_rows),
    Kernel("sum", "adds in any order", jittered),
    Kernel("sum", "skips NaN", lambda x: x.nansum(-1)),
    Kernel("sum", "keeps the dim", lambda x: x.sum(-1, keepdim=True)),
    Kernel("sum", "accumulates in float32", lambda x: x.float().sum(-1), F64),
    Kernel("mean", "counts the padding", lambda x: tiles(x, 8).mean((1, 2))),
    Kernel(
        "mean",
        "averages tile means",
        lambda x: sum(t.mean(-1) for t in x.split(1024, -1)) / len(x.split(1024, -1)),
    ),
    Kernel("mean", "rounds the sum first", lambda x: held(x.sum(-1), F16) / n(x), F16),
    Kernel("mean", "counts in half", lambda x: x.sum(-1) / held(torch.tensor(1.0 * n(x)), F16)),
    Kernel("mean", "of nothing is 0", lambda x: x.sum(-1) / max(n(x), 1)),
    Kernel(
        "mean",
        "keeps partials in bfloat16",
        lambda x: held(tiles(x, 256).sum(-1), BF16).sum(-1) / n(x),
        BF16,
    ),
    Kernel("nanmean", "counts NaN", lambda x: x.nansum(-1) / n(x)),
    Kernel("prod", "pads with 0", lambda x: tiles(x, 8).flatten(1).prod(-1)),
    Kernel("var", "is one-pass", lambda x: unbiased(x, one_pass(x) * n(x))),
    Kernel("var", "is one-pass", lambda x: unbiased(x, one_pass(x).clamp_min(0) * n(x)), BF16),
    Kernel("var", "is biased", lambda x: x.var(-1, correction=0)),
    Kernel(
        "var",
        "centres the padding",
        lambda x: unbiased(x, (tiles(x, 8).flatten(1) - x.mean(-1, True)).square().sum(-1)),
    ),
    Kernel("var", "merges without the cross term", lambda x: unbiased(x, chan(x, 4096, False)[1])),
    Kernel(
        "var", "takes each tile as full", lambda x: unbiased(x, chan(x, count_of=lambda _: 512)[1])
    ),
    Kernel(
        "var",
        "rounds the mean",
        lambda x: unbiased(x, (x - held(x.mean(-1, True), F16)).square().sum(-1)),
        F16,
    ),
    Kernel("std", "adds an epsilon", lambda x: (x.var(-1) + 1e-12).sqrt()),
    Kernel("norm", "squares in half", lambda x: held(x * x, F16).sum(-1).sqrt(), F16),
    Kernel(
        "norm",
        "scales by a zero",
        lambda x: (x / peak(x.abs())).norm(dim=-1) * peak(x.abs())[:, 0].clamp_min(0),
    ),
    Kernel("norm", "ignores the inner stride", lambda x: unit_step(x).norm(dim=-1)),
    Kernel("amax", "pads with 0", lambda x: tiles(x, 128).amax((1, 2))),
    Kernel(
        "amax", "starts at the least float", lambda x: x.amax(-1).clamp_min(torch.finfo(F32).min)
    ),
    Kernel("amax", "loses NaN", lambda x: x.where(x == x, -INF).amax(-1)),
    Kernel("amax", "accepts empty rows", lambda x: peak(x)[:, 0]),
    Kernel(
        "amax", "skips the end of each tile", lambda x: tiles(x, 1024, -INF)[..., :-1].amax((1, 2))
    ),
    Kernel("amin", "starts at 1e9", lambda x: x.amin(-1).clamp_max(1e9)),
    Kernel("argmax", "takes the last tie", lambda x: n(x) - 1 - x.flip(-1).argmax(-1)),
    Kernel("argmax", "takes the first lane", lane_argmax),
    Kernel("argmax", "has int16 indices", lambda x: x.argmax(-1).short().long()),
    Kernel("argmax", "has uint16 indices", lambda x: x.argmax(-1) % 2**16),
    Kernel("argmax", "returns int32", lambda x: x.argmax(-1).int()),
    Kernel("argmax", "forgets the tile", lambda x: tiled_argmax(x, 2048, offset=False)),
    Kernel("argmax", "compares in half", lambda x: x.half().argmax(-1)),
    Kernel("argmax", "loses NaN", lambda x: x.where(x == x, -INF).argmax(-1)),
    Kernel("median", "takes the upper middle", lambda x: (-(-x).median(-1)[0], (-x).median(-1)[1])),
    Kernel("logsumexp", "subtracts no max", lambda x: x.exp().sum(-1).log()),
    Kernel("logsumexp", "subtracts an infinite max", lambda x: logsumexp(x, guard=lambda m: m)),
    Kernel("logsumexp", "pads with 0", lambda x: tiles(x, 8).logsumexp((1, 2))),
    Kernel("logsumexp", "starts the max at 0", lambda x: online_logsumexp(x, start=0.0)),
    Kernel(
        "logsumexp", "sums in half", lambda x: logsumexp(x, lambda e: held(e.sum(-1), F16)), F16
    ),
    Kernel("softmax", "subtracts no max", lambda x: softmax(x, top=lambda _: 0)),
    Kernel(
        "softmax",
        "subtracts the global max",
        lambda x: softmax(x, top=lambda x: peak(x.reshape(1, -1))),
    ),
    Kernel("softmax", "does not rescale", lambda x: online_softmax(x, width=4096, rescales=False)),
    Kernel("softmax", "trips on a masked tile", lambda x: online_softmax(x, guard=lambda m: m)),
    Kernel("softmax", "adds an epsilon", lambda x: softmax(x, lambda e: e.sum(-1) + 1e-4)),
    Kernel(
        "softmax",
        "subtracts in bfloat16",
        lambda x: softmax(x, exp=lambda d: held(d, BF16).exp()),
        BF16,
    ),
    Kernel("softmax", "overwrites its input", overwriting),
    Kernel("log_softmax", "is the log of softmax", lambda x: x.softmax(-1).log()),
    Kernel("cumsum", "carries one tile only", lambda x: tiled_cumsum(x, lambda totals: totals)),
    Kernel(
        "cumsum",
        "carries in half",
        lambda x: tiled_cumsum(x, lambda t: running(t.half()).float()),
        F16,
    ),
    Kernel(
        "cumsum",
        "subtracts suffixes",
        lambda x: x.sum(-1, True) - x.flip(-1).cumsum(-1).flip(-1) + x,
    ),
    Kernel(
        "rms_norm", "adds eps to the root", lambda x: x / (x.square().mean(-1, True).sqrt() + EPS)
    ),
    Kernel("rms_norm", "has the wrong eps", lambda x: rms(x, x.square().mean(-1), 1e-6), BF16),
    Kernel("rms_norm", "squares in half", lambda x: rms(x, held(x * x, F16).mean(-1)), F16),
    Kernel(
        "layer_norm", "is one-pass", lambda x: standardized(x, x.mean(-1), one_pass(x).clamp_min(0))
    ),
    Kernel(
        "layer_norm",
        "is one-pass",
        lambda x: standardized(x, x.mean(-1), one_pass(x).clamp_min(0)),
        F16,
    ),
    Kernel("layer_norm", "is unbiased", lambda x: standardized(x, x.mean(-1), two_pass(x)), BF16),
    Kernel(
        "layer_norm",
        "rounds the mean",
        lambda x: standardized(x, held(x.mean(-1), BF16), two_pass(x, pairwise, 0)),
        BF16,
    ),
]


def passes_assert_close(kernel):
    x = kernel.example()
    try:
        torch.testing.assert_close(kernel(x.clone()), tuple_or_tensor(REFERENCES[kernel.op](x)))
    except AssertionError:
        return False
    return True


def passes_allclose(kernel):
    x = kernel.example()
    got, expected = kernel(x.clone()), REFERENCES[kernel.op](x)
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    return all(torch.allclose(a.double(), b.double(), 1e-2, 1e-2) for a, b in pairs)


def tuple_or_tensor(result):
    return tuple(result) if isinstance(result, tuple) else result


JUDGES = {
    "oracle.check": lambda kernel: kernel.check().ok,
    "torch.testing.assert_close": passes_assert_close,
    "torch.allclose at 1e-2": passes_allclose,
}

if __name__ == "__main__":
    for judge, passes in JUDGES.items():
        caught = sum(not passes(kernel) for kernel in BROKEN)
        alarms = sum(not passes(kernel) for kernel in SOUND)
        print(f"{judge}: caught {caught} of {len(BROKEN)}, rejected {alarms} of {len(SOUND)} sound")
