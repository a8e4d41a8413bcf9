"""The Triton routes of kth, in the interpreter or on a GPU, and compiled for sm_90."""

import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
from test_ordering import DTYPES, PATTERNS, awkward
from triton_harness import capture_programs, needs_gpu, needs_triton, on_triton, override_config

from primrefs import prims, refs
from primrefs.meta import TensorMeta, dtypes
from primrefs.prims.indexing import resized
from primrefs.prims.kernels import SelectSpec
from primrefs.prims.kernels.triton import BACKEND, runtime, select

# Thresholds at which a row of over 1024 elements takes the routes of a long one.
LONG_ROWS = {
    "select_resident_threads": 1,
    "select_plane_registers": 32,
    "select_store_threads": 32,
    "select_group_threads": 32,
}
SPLIT_ROWS = LONG_ROWS | {"select_search_threads": 1, "select_split_words": 1}
GROUPED_ROWS = {"select_ungrouped_length": 1, "select_group_threads": 32}

# name: changes to the config, the rank bound, and the kernels for a row of 1200 elements
ROUTES = {
    "registers": ({}, None, {"select_ranks_in_registers"}),
    "planes": (LONG_ROWS, None, {"store_planes", "select_rank_from_planes"}),
    "split": (SPLIT_ROWS, None, {"store_planes", "count_digits", "select_rank_from_planes"}),
    "top": ({}, 9, {"select_top"}),
    "groups": (GROUPED_ROWS, 9, {"reduce_groups", "select_top"}),
}


def mark_slow(values, is_slow):
    return [pytest.param(x, marks=[pytest.mark.slow] * is_slow(x)) for x in values]


def assert_matches_sort(x, ranks, dim, descending=False, rank_bound=None):
    """Return the names of the kernels that were launched."""
    programs, generate_program = [], select.generate_program

    def record_program(*args):
        programs.append(generate_program(*args))
        return programs[-1]

    with mock.patch.object(select, "generate_program", record_program):
        values, indices = prims.kth(x, ranks, dim, descending=descending, rank_bound=rank_bound)
    x, bits = x.cpu(), dtypes.bits_dtype(x.dtype)
    expected = x.sort(stable=True, dim=dim, descending=descending).indices.gather(dim, ranks.cpu())
    assert torch.equal(indices.cpu(), expected)
    assert torch.equal(values.cpu().view(bits), x.view(bits).gather(dim, expected))
    return {launch.kernel.name for program in programs for launch in program.launches}


def check_route(route, x, dim, descending=False, rank_count=1):
    """Select random ranks, and for a top-k every rank. Return the names of the kernels."""
    changes, rank_bound, _ = ROUTES[route]
    if rank_bound is None:
        ranks = torch.randint(x.shape[dim], resized(x.shape, dim, rank_count), device=x.device)
    else:
        rank_bound = min(rank_bound, x.shape[dim])
        ranks = torch.randperm(rank_bound, device=x.device)
        ranks = prims.broadcast_in_dim(ranks, resized(x.shape, dim, rank_bound), (dim,))
    with override_config(**changes):
        kernels = assert_matches_sort(x, ranks, dim, descending, rank_bound)
    assert kernels, "expected Triton kernels, but kth took the portable path"
    return kernels


@on_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_route_in_every_dtype(device, dtype):
    x = awkward((1200,), dtype).to(device)
    for index, (route, (_, _, kernels)) in enumerate(ROUTES.items(), DTYPES.index(dtype)):
        assert check_route(route, x, 0, descending=index % 2 == 1) == kernels


@on_triton
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_every_rank_of_special_values(device, dtype, descending):
    x = awkward((1, 64), dtype).to(device).expand(64, -1)
    ranks = torch.arange(64, device=device)
    assert assert_matches_sort(x, ranks[:, None], 1, descending) == {"select_ranks_in_registers"}
    assert assert_matches_sort(x[0], ranks, 0, descending) == {"select_top"}


@on_triton
@pytest.mark.parametrize(
    "pattern",
    mark_slow(PATTERNS, lambda name: name not in ("ascending", "constant", "mostly NaN")),
)
def test_adversarial_rows(device, pattern):
    x = PATTERNS[pattern](torch.arange(2100.0)).to(device)
    for route in ROUTES:
        check_route(route, x, 0, descending=route == "top", rank_count=2)
    check_route("groups", x, 0, descending=True)


@on_triton
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("boundary", mark_slow([4, 32, 64, 1024, 2048, 4096], lambda n: n != 1024))
def test_lengths_and_offsets_around_a_boundary(device, route, boundary):
    """The extremes are the last elements of the storage, which the interpreter bounds-checks."""
    for length, offset in ((boundary - 1, 0), (boundary, 1), (boundary + 1, 0), (boundary + 4, 4)):
        x = torch.randn(offset + length, device=device)[offset:]
        x[-2:] = torch.tensor([9.0, -9.0])
        changes, rank_bound, _ = ROUTES[route]
        ranks = torch.tensor([2, 0, 1] if rank_bound else [length - 1, 0], device=device)
        with override_config(**changes):
            assert assert_matches_sort(x, ranks, 0, False, rank_bound)


@on_triton
@pytest.mark.parametrize("route", ROUTES)
def test_outer_and_middle_dims(device, route):
    x = awkward((2, 300, 5), torch.float32).to(device)
    assert check_route(route, x, 1, rank_count=2) == ROUTES[route][2]


@on_triton
@pytest.mark.parametrize("seed", mark_slow(range(40), lambda seed: seed >= 3))
def test_any_strides(device, seed):
    generator = random.Random(seed)
    shape = [generator.choice([1, 2, 3]) for _ in range(generator.randint(1, 4))]
    dim = generator.randrange(len(shape))
    shape[dim] = generator.choice([1, 3, 37, 64, 200, 1100])
    strides = [generator.choice([0, 1, 1, 2, 8, 1104]) for _ in shape]
    dtype = generator.choice(DTYPES)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    x = awkward((span,), dtype).to(device).as_strided(shape, strides)
    for route in generator.sample(list(ROUTES), 3):
        check_route(route, x, dim, generator.random() < 0.5)


@on_triton
def test_a_top_k_through_several_levels_of_groups(device):
    x = awkward((2, 301), torch.float16).to(device)
    ranks = torch.randint(5, (2, 20), device=device)
    with override_config(**GROUPED_ROWS, select_max_group_size=4):
        assert "reduce_groups" in assert_matches_sort(x, ranks, 1, True, 5)


@on_triton
def test_more_splits_than_lanes(device):
    x = torch.randint(2, (700, 32), dtype=torch.int8, device=device)
    assert "count_digits" in check_route("split", x, 0)


@needs_triton
@pytest.mark.parametrize("route", ROUTES)
@on_triton
def test_a_rank_out_of_range_fails_an_assertion(device, route):
    if device == "cuda":
        pytest.skip("it would invalidate the CUDA context; the next test uses a subprocess")
    changes, rank_bound, _ = ROUTES[route]
    x, rank_bound = torch.zeros(1200, dtype=torch.int8), rank_bound or 1100
    for rank in (-1, rank_bound, 2**32):
        with override_config(**changes), pytest.raises(Exception, match="expected 0 <= rank <"):
            prims.kth(
                x, torch.tensor([rank] * (4 if rank_bound == 9 else 1)), 0, rank_bound=rank_bound
            )


@needs_gpu
def test_a_rank_out_of_range_fails_on_a_gpu():
    script = (
        "import torch; from primrefs import prims;"
        "x, ranks = torch.zeros(64, 4096).cuda(), torch.full((64, 1), 8).cuda();"
        "print(prims.kth(x, ranks, 1, rank_bound=8))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "expected 0 <= rank <" in result.stderr


@needs_gpu
def test_cuda_graph_capture():
    x = torch.randn(4, 128_256, device="cuda")
    refs.topk(x, 50), refs.median(x, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        top, median = refs.topk(x, 50), refs.median(x, 1)
    x.normal_()
    graph.replay()
    assert torch.equal(top.values, x.topk(50).values)
    assert torch.equal(median.values, x.median(1).values)


@needs_gpu
def test_a_row_of_over_2_to_the_31_elements():
    length = 2**31 + 4096
    x = torch.zeros(length, dtype=torch.int8, device="cuda")
    x[-3] = 1
    assert refs.topk(x, 3).indices.tolist() == [length - 3, 0, 1]
    assert refs.kthvalue(x, length - 5).indices.item() == length - 6


def generate_program(shape, dim, dtype, rank_count, rank_bound=None):
    ranks = TensorMeta(resized(shape, dim, rank_count), torch.int64)
    operands = TensorMeta(shape, dtype), ranks
    results = TensorMeta(ranks.shape, dtype), ranks
    return BACKEND.generate_program(SelectSpec(operands, results, dim, True, rank_bound))


def test_only_many_ranks_without_a_small_bound_take_a_sort():
    assert generate_program((64, 4096), 1, torch.float32, 4096) is None
    assert generate_program((64, 4096), 1, torch.float32, 50) is None
    assert generate_program((64, 4096), 1, torch.float32, 50, rank_bound=50) is not None


@pytest.mark.parametrize(("shape", "k"), [((64, 128_256), 50), ((4, 1_000_000), 100)])
def test_topk_reads_its_input_about_once(shape, k):
    x = torch.empty(shape)
    (program,) = [p for p in capture_programs(lambda: refs.topk(x, k)) if len(p.operands) == 2]
    assert (
        sum(launch.loaded_bytes + launch.stored_bytes for launch in program.launches)
        < 1.1 * x.nbytes
    )


def test_kernel_sources_are_self_contained():
    """Inductor's wrapper embeds them."""
    source = generate_program((4, 1_000_000), 1, torch.float32, 8, 8).launches[0].kernel.source
    assert "def load_vectors(" in source
    assert "from ." not in source


# name: shape, dim, dtype, the number of ranks, their bound
BUILDS = {
    "split": ((1_000_003, 16), 0, torch.float32, 2, None),
    "top": ((1024, 64), 1, torch.bfloat16, 8, 8),
    "inner": ((1024, 4096), 1, torch.float32, 2, None),
    "longest resident": ((64, 32768), 1, torch.float32, 1, None),
    "longest resident top": ((64, 32767), 1, torch.float32, 1024, 1024),
    "middle": ((256, 1013, 251), 1, torch.float32, 8, 8),
    "planes": ((1333, 50257), 1, torch.float32, 1, None),
    "outer planes": ((16384, 4096), 0, torch.float32, 1, None),
    "outer planes float16": ((16384, 4096), 0, torch.float16, 1, None),
    "groups": ((64, 1_000_000), 1, torch.float32, 100, 100),
    "float64": ((1024, 4096), 1, torch.float64, 8, 8),
    "bool": ((64, 100_000), 1, torch.bool, 8, 8),
    "64-bit indices": ((2**32,), 0, torch.int8, 1, None),
    "64-bit indices top": ((2**32,), 0, torch.int8, 8, 8),
    "64-bit rows": ((2**32, 32), 1, torch.int8, 1, None),
}
# Triton 3.6's ptxas spills two registers outside the loop, to stay at 64.
MAX_SPILLED_BYTES = {"outer planes float16": 8}


@needs_triton
@pytest.mark.parametrize("name", mark_slow(BUILDS, lambda name: name not in ("split", "top")))
def test_kernels_compile_without_spills(name):
    from triton.backends.compiler import GPUTarget

    from primrefs.prims.kernels.triton.static_cost import compute_static_cost

    program = generate_program(*BUILDS[name])
    for launch in program.launches:
        binary = runtime.compile_launch(program, launch, GPUTarget("cuda", 90, 32))
        cost = compute_static_cost(binary)
        assert cost.spilled_bytes <= MAX_SPILLED_BYTES.get(name, 0), launch.kernel.name
        if launch.kernel.name == "store_planes":  # a miscompiled transposition drops loads
            assert cost.bytes_per_thread == 2 * 32 * program.operands[0].dtype.itemsize
