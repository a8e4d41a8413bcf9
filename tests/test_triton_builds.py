"""The source of our Triton kernels, and their machine code for sm_90."""

import itertools
import re

import pytest
import torch
from expecttest import assert_expected_inline
from test_triton import AFFINE, EVERY_DTYPE, EXTENT, LAYOUTS, every_op, sample
from triton_harness import capture_programs, needs_triton

from primrefs import prims, refs
from primrefs.meta import TensorMeta, reduced_shape
from primrefs.prims.kernels.triton import runtime, source_of_reduce
from primrefs.prims.kernels.triton.static_cost import compute_program_costs
from primrefs.prims.reduction import read_reduction
from primrefs.prims.scalar.table import COMPUTED

MAX_INSTRUCTIONS_PER_BYTE = 7
REDUCTIONS = {
    **{name: getattr(refs, name) for name in ("sum", "prod", "mean", "nanmean", "amax")},
    "aminmax": lambda x, dim: refs.aminmax(x, dim=dim),
    **{name: getattr(refs, name) for name in ("argmax", "any", "count_nonzero", "var")},
    "vector_norm": lambda x, dim: refs.linalg.vector_norm(x, 2, dim),
    "logsumexp": refs.logsumexp,
    "softmax": refs.softmax,
    "a user's": lambda x, dim: prims.reduce(EXTENT, x, (dim,)),
}
SCANS = {name: getattr(refs, name) for name in ("cumsum", "cumprod", "cummax")}
LARGE_LAYOUTS = {
    "inner": ((2048, 4096), 1),
    "odd inner": ((600, 50257), 1),
    "outer": ((4096, 4096), 0),
    "odd middle": ((64, 1013, 251), 1),
}
# The costliest Monoids in the narrowest dtype run by default, and the other cases are slow.
BUDGET_CASES = [
    pytest.param(
        *case,
        id="-".join(map(str, case)),
        marks=[pytest.mark.slow]
        * (case[0] not in ("var", "logsumexp", "cumsum") or case[2] != torch.bfloat16),
    )
    for case in itertools.product(
        REDUCTIONS | SCANS, LARGE_LAYOUTS, [torch.float32, torch.bfloat16, torch.float16]
    )
]


def generate_max_source(shape, dims):
    reduction = read_reduction(refs.extremes.LARGEST.trace((torch.float32,)).text)
    operand, result = (TensorMeta(s, torch.float32) for s in (shape, reduced_shape(shape, dims)))
    return source_of_reduce(reduction, [operand], dims, [result])


def compile_to_ptx(call):
    from triton.backends.compiler import GPUTarget

    return [
        runtime.compile_launch(program, launch, GPUTarget("cuda", 90, 32)).asm["ptx"]
        for program in capture_programs(call)
        for launch in program.launches
    ]


def compute_costs(call):
    return [cost for program in capture_programs(call) for cost in compute_program_costs(program)]


def test_generated_source():
    assert_expected_inline(
        generate_max_source((100_000, 4), (1,)),
        """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def primrefs_reduce(p0, p1, row_count, length, p0_batch_stride0):
    thread0 = tl.arange(0, 128)
    row_thread1 = thread0 // 1
    lane2 = thread0 % 1
    v3 = (tl.program_id(0) * 128 + row_thread1) * 1
    is_row_valid4 = v3 < row_count
    row5 = tl.minimum(v3, row_count - 1)
    v6 = lane2 % 1 * 4
    v7 = 0 + v6
    v8 = length - v7
    index9 = 0 + v7
    v10 = row5 * p0_batch_stride0
    v11 = p0 + v10
    v12 = v11 + index9
    v13 = tl.load(tl.multiple_of(v12[:, None] + tl.arange(0, 4)[None, :], [4, 16]), None)
    v14, v15 = tl.split(v13.reshape(1, 128, 4).permute(1, 0, 2).reshape([128, 2, 2]))
    v16, v17 = tl.split(v14)
    v18, v19 = tl.split(v15)
    v24 = (tl.zeros([128], tl.int32) + length).to(tl.int32)
    v26 = is_row_valid4 & (lane2 == 0)
    v27 = p1 + row5
    v28 = tl.maximum(v16, v18, tl.PropagateNan.ALL)
    v29 = tl.maximum(v17, v19, tl.PropagateNan.ALL)
    v30 = tl.maximum(v28, v29, tl.PropagateNan.ALL)
    tl.store(v27, v30, v26)
""",
    )


def test_sizes_are_run_time_arguments():
    assert generate_max_source((20_000, 5000), (1,)) == generate_max_source((30_004, 7012), (1,))


@pytest.mark.parametrize(
    ("shape", "dims", "launch_count"),
    [
        ((2048, 4096), (1,), 1),
        ((2**20, 3), (1,), 1),
        ((16384, 4096), (0,), 2),
        ((2**27,), (0,), 2),
        ((2**40,), (0,), 3),
        (*LAYOUTS["inner"][:2], 1),
        (*LAYOUTS["split inner"][:2], 2),
        (*LAYOUTS["split outer"][:2], 2),
    ],
)
def test_only_few_or_very_long_rows_are_split(shape, dims, launch_count):
    assert generate_max_source(shape, dims).count("def primrefs_reduce") == launch_count


@pytest.mark.parametrize(("shape", "dim"), [*LARGE_LAYOUTS.values(), ((10**7,), 0)], ids=str)
def test_a_scan_reads_its_input_once(shape, dim):
    x = torch.empty(shape)
    (program,) = capture_programs(lambda: refs.cumsum(x, dim))
    assert [launch.loaded_bytes for launch in program.launches] == [x.nbytes]


@needs_triton
@pytest.mark.parametrize(("name", "layout", "dtype"), BUDGET_CASES)
def test_instruction_budget(name, layout, dtype, request):
    if (name, layout, dtype) == ("aminmax", "odd middle", torch.float16):
        request.applymarker(pytest.mark.xfail(reason="ptxas spills 8 bytes", strict=True))
    shape, dim = LARGE_LAYOUTS[layout]
    costs = compute_costs(lambda: (REDUCTIONS | SCANS)[name](torch.empty(shape, dtype=dtype), dim))
    assert costs[0].instructions_per_byte <= MAX_INSTRUCTIONS_PER_BYTE
    assert name in SCANS or not (costs[0].is_loop and costs[0].barriers)
    assert {cost.spilled_bytes for cost in costs} == {0}


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("length", "offset"), [(5004, 0), (5003, 0), (5000, 1)])
def test_rows_of_any_length_and_offset_get_16_byte_accesses(dtype, length, offset):
    x = torch.empty(600 * length + offset, dtype=dtype)[offset:].view(600, length)
    (reduce,) = compile_to_ptx(lambda: refs.sum(x, 1))
    assert re.search(r"ld\.global\S*\.v4\.b32", reduce)
    if not offset:  # otherwise the rows of the result have another alignment
        (scan,) = compile_to_ptx(lambda: refs.cumsum(x, 1))
        assert re.search(r"st\.global\S*\.v4\.b32", scan)


@needs_triton
@pytest.mark.parametrize("name", ["var", "cumsum"])
def test_split_float32_kernels_have_no_float64_and_no_float_atomics(name):
    for ptx in compile_to_ptx(lambda: (REDUCTIONS | SCANS)[name](torch.empty(10**7), 0)):
        assert not re.search(r"\.f64|\b(atom|red)\.\S*f(16|32)", ptx)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_builds_without_spills(layout):
    x, dims = sample(layout, "cpu")

    def call_both():
        refs.var_mean(x, dims, correction=0)
        prims.scan(AFFINE, (x, x), dims[0], reverse=True, exclusive=True)

    assert {cost.spilled_bytes for cost in compute_costs(call_both)} == {0}


@needs_triton
def test_more_than_2_to_the_31_elements_build_without_spills():
    x = torch.empty(4096).expand(2**20 + 1, 4096)
    assert {cost.spilled_bytes for cost in compute_costs(lambda: refs.argmax(x))} == {0}


@needs_triton
def test_every_dtype_and_op_builds():
    def call_maps():
        operands = [torch.empty(99, dtype=dtype) for dtype in EVERY_DTYPE]
        prims.map(
            lambda *xs: [x.to(d) for x, d in zip(xs, EVERY_DTYPE[::-1], strict=True)], *operands
        )
        for dtype in COMPUTED:
            prims.map(every_op, *[torch.empty(99, dtype=dtype)] * 2)

    assert len(compile_to_ptx(call_maps)) == 1 + len(COMPUTED)


@needs_triton
def test_arithmetic_is_ieee():
    """The interpreter cannot show this: it computes with NumPy."""
    x = torch.empty(4096)
    (ptx,) = compile_to_ptx(
        lambda: prims.map(lambda a, b: (a * b + a / b).sqrt().floor().maximum(b), x, x)
    )
    assert set(re.findall(r"\b[a-z][\w.]*\.f32(?:x2)?\b", ptx)) == {
        "mul.rn.f32",
        "div.rn.f32",
        "add.rn.f32",
        "sqrt.rn.f32",
        "cvt.rmi.f32.f32",
        "max.NaN.f32",
    }


@pytest.mark.parametrize(("dtype", "is_fast"), [(torch.float32, False), (torch.bfloat16, True)])
def test_only_half_precision_takes_the_approximate_exponential(dtype, is_fast):
    for program in capture_programs(lambda: refs.softmax(torch.empty(600, 5000, dtype=dtype), 1)):
        assert ("ex2.approx" in program.source) == is_fast
        assert ("libdevice.exp(" in program.source) != is_fast
