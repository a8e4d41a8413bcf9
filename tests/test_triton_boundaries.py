"""Triton kernels against the oracle, at lengths and offsets around vector and tile boundaries."""

import itertools
import math
import random

import pytest
import torch
from test_triton import AFFINE
from triton_harness import assert_matches_portable, on_triton, override_config

from primrefs import compiler, oracle, prims, refs
from primrefs.compiler.tracing import flatten
from primrefs.meta import TensorMeta
from primrefs.oracle.comparison import compare
from primrefs.oracle.truth import model_of, truth_of
from primrefs.prims.kernels import FusedReductionSpec, backends
from primrefs.prims.kernels.fused_reduction import FusedReduction
from primrefs.prims.reduction import Reduction
from primrefs.prims.scalar import Function, Scalar, position
from primrefs.prims.scalar.expr import arguments

FAMILIES = {
    "mean": refs.mean,
    "max": refs.max,
    "std": refs.std,
    "norm": lambda x, dim: refs.linalg.vector_norm(x, dim=dim),
    "logsumexp": refs.logsumexp,
    "softmax": refs.softmax,
    "cumsum": refs.cumsum,
    "cummax": refs.cummax,
    "logcumsumexp": refs.logcumsumexp,
}
# With these, a tile has 32 lanes of 2 vectors, and a row of over 4 tiles is split.
SMALL_TILES = {
    **dict.fromkeys(["num_warps", "split_warps", "lookback_warps"], 1),
    **dict.fromkeys(["max_loop_threads", "max_scan_threads", "max_outer_threads"], 32),
    **dict.fromkeys(["scan_words", "outer_scan_words", "lookback_words"], 8),
    "reduce_bytes": 32,
    "min_peeled_vectors": 4,
    "max_sequential_tiles": 4,
}
DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]


def list_lengths(*boundaries):
    return sorted({boundary + step for boundary in boundaries for step in (-1, 0, 1)})


def copy_to_offset(x, offset, device):
    """Return `x` at `offset` in a storage that ends with it, after NaNs that must not be read."""
    storage = torch.full((offset + x.numel(),), torch.nan, dtype=x.dtype, device=device)
    return storage[offset:].view(x.shape).copy_(x)


def assert_matches_oracle(function, x):
    graph = compiler.trace(function, TensorMeta(x.shape, x.dtype))
    model = model_of(graph, chain=32)
    for actual, expected in zip(
        flatten(function(x)), truth_of(graph, [x.cpu()], model), strict=True
    ):
        mismatch = compare(expected, actual.cpu(), model.arithmetic)
        assert mismatch is None, (tuple(x.shape), x.storage_offset(), mismatch)


def check_shapes(family, dtype, shapes, dim, offsets, device):
    """Each row has another pattern, so that a misplaced element changes a result."""
    patterns = itertools.cycle(["finite", "finite", "not finite"])
    for seed, (shape, offset, pattern) in enumerate(zip(shapes, offsets, patterns, strict=False)):
        x = oracle.sample(pattern, shape, dtype, (dim,), seed, first=3 * seed)
        assert_matches_oracle(lambda x: FAMILIES[family](x, dim), copy_to_offset(x, offset, device))


@on_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_inner_rows(device, family, dtype):
    width = 16 // dtype.itemsize
    tile = 32 * 2 * width
    lengths = list_lengths(width, 4 * width, tile, 2 * tile + width, 4 * tile)
    offsets = itertools.cycle([1, 0, width - 1, 0, 0, 2, 3])
    with override_config(**SMALL_TILES):
        check_shapes(family, dtype, [(3, length) for length in lengths], 1, offsets, device)


@on_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_outer_rows(device, family, dtype):
    shapes = [(2, 7, 8), (1, 16, 16), (1, 17, 33), (2, 31, 3), (1, 65, 40), (1, 300, 2)]
    with override_config(**SMALL_TILES):
        check_shapes(family, dtype, shapes, 1, [0, 4, 0, 1, 0, 0], device)


@on_triton
@pytest.mark.parametrize("family", ["mean", "std", "norm"])
def test_an_invalid_shortcut_falls_back_to_merge(device, family):
    for shape, dim in (((40, 50), 1), ((3, 3001), 1), ((700, 24), 0), ((70_001,), 0)):
        x = torch.rand(shape, device=device) + 1
        for scale in (1e-30, 1e38 if family == "mean" else 1e30):
            scaled = x.clone()
            scaled.movedim(dim, -1).flatten(0, -1 - (x.ndim > 1))[-1 if x.ndim > 1 else ...] *= (
                scale
            )
            assert_matches_oracle(lambda x, dim=dim: FAMILIES[family](x, dim), scaled)


@on_triton
@pytest.mark.parametrize("family", ["std", "norm"])
def test_a_shortcut_tells_zeros_from_values_whose_squares_underflow(device, family):
    x = torch.zeros(64, 40, device=device)
    assert_matches_oracle(lambda x: FAMILIES[family](x, 0), x)
    x[:2, 5] = torch.tensor([1e-30, -1e-30])
    assert_matches_oracle(lambda x: FAMILIES[family](x, 0), x)


@on_triton
@pytest.mark.parametrize("reverse", [False, True])
def test_a_peeled_scan_keeps_the_order_at_every_offset(device, reverse):
    """Integers wrap, so affine maps compose exactly, and only in the right order."""
    with override_config(**SMALL_TILES):
        for offset, length in itertools.product(range(4), (17, 130, 515, 641)):
            storage = torch.randint(-99, 99, (2, offset + 4 * length), dtype=torch.int32)
            scale, shift = (
                x.to(device)[offset:].view(4, length) for x in (storage[0] | 1, storage[1])
            )
            options = {"reverse": reverse, "exclusive": bool(offset % 2)}
            assert_matches_portable(
                lambda *x, o=options: prims.scan(AFFINE, x, 1, **o), scale, shift
            )


def make_centering_spec(x, weight, has_columns):
    """Return the spec of `z = x * weight`, its row sums, `y = z - sums` and `(x * y).sum(0)`."""
    args = arguments([x.dtype] * 3)
    element, factor, total = map(Scalar, args)
    z = element * factor
    stage = Reduction.of_folds(Function.over(args[:2], [z.expr]), ["fold_add"])
    columns = Reduction.of_folds(Function.over(args, [(element * (z - total)).expr]), ["fold_add"])
    outputs = Function.over(args, args[2:]), Function.over(args, [(z - total).expr, z.expr])
    fused = FusedReduction((stage,), *outputs, columns if has_columns else None)
    shapes = [x.shape[:1], x.shape, x.shape, x.shape[1:]][: 3 + has_columns]
    results = tuple(TensorMeta(shape, x.dtype, None, x.device) for shape in shapes)
    operands = TensorMeta.of(x), TensorMeta.of(weight.expand(x.shape))
    return FusedReductionSpec(operands, results, fused, (1,))


@on_triton
@pytest.mark.parametrize("has_columns", [False, True])
@pytest.mark.parametrize("shape", [(1, 8), (370, 5), (50, 96), (9, 1001), (3, 4099)], ids=str)
def test_outputs_of_rows_elements_and_columns(device, shape, has_columns):
    x, weight = (
        torch.randint(-9, 9, s, dtype=torch.int32, device=device) for s in (shape, shape[1:])
    )
    looped = SMALL_TILES | {"resident_words": 1, "max_resident_words": 1, "multi_pass_threads": 32}
    with override_config(**({"column_threads": 1024} if has_columns else looped)):
        results = backends.compile_kernel(make_centering_spec(x, weight, has_columns))([x, weight])
    z = x * weight
    y = z - z.sum(1, keepdim=True, dtype=x.dtype)
    expected = [z.sum(1, dtype=x.dtype), y, z, (x * y).sum(0, dtype=x.dtype)]
    torch.testing.assert_close(results, expected[: 3 + has_columns])


def draw_view(rng, shape, dtype, device):
    """Return small integers in `shape`, with a random dim order, offset, gaps and broadcasts."""
    order, strides, span = list(range(len(shape))), [0] * len(shape), rng.choice([1, 1, 1, 1, 2])
    if rng.random() < 0.3:
        rng.shuffle(order)
    for dim in reversed(order):
        if rng.random() > 0.1:
            strides[dim], span = span, span * shape[dim] + rng.choice([0, 0, 0, 1, 4])
    offset = rng.choice([0, 0, 1, 2, 4])
    size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    storage = torch.randint(-9, 9, (offset + size,), device=device).to(dtype)
    return storage.as_strided(shape, strides, offset)


@on_triton
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 300))]
)
def test_random_layouts(device, seed):
    rng, shape = random.Random(seed), [10**6]
    while math.prod(shape) > 6000:
        shape = rng.choices([1, 2, 3, 4, 8, 12, 16, 33, 64, 130, 257, 1024], k=rng.randint(1, 4))
    dims = sorted(rng.sample(range(len(shape)), rng.randint(0, len(shape))))
    dim, options = (
        rng.randrange(len(shape)),
        {k: rng.random() < 0.5 for k in ("reverse", "exclusive")},
    )
    element_types = [torch.int8, torch.int16, torch.int32, torch.int64]
    operands = [draw_view(rng, shape, rng.choice(element_types), device) for _ in range(2)]
    weighted = prims.Monoid(torch.add, 0, lambda x, y: (x.long() * 31 + y) * (position() + 1))
    affine = AFFINE.replace(lift=lambda x, y: (x.int() | 1, y.int()))

    def call_each_prim(x, y):
        return (
            prims.reduce(weighted, (x, y), dims),
            prims.scan(affine, (x, y), dim, **options),
            prims.map(lambda x, y: (x * 31 + y, x < y), x, y, contiguous=options["reverse"]),
        )

    with override_config(**(SMALL_TILES if seed % 2 else {})):
        assert_matches_portable(call_each_prim, *operands)
