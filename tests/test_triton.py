"""Our Triton kernels against the portable path, in the interpreter and on a GPU if there is one."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton_harness import assert_matches_portable, on_triton, override_config

from primrefs import prims, refs
from primrefs.meta import TensorMeta, dtypes
from primrefs.prims.kernels import FusedReductionSpec, backends
from primrefs.prims.reduction import read_reduction
from primrefs.prims.scalar import Scalar, fold, position
from primrefs.prims.scalar.expr import STORED, apply, const
from primrefs.prims.scalar.table import COMPUTED, OPS

# A shape, the dims to reduce or the dim to scan, and a view of a tensor of that shape.
LAYOUTS = {
    "inner": ((3, 4200), (1,), lambda x: x),
    "short rows": ((1100, 3), (1,), lambda x: x),
    "outer": ((70, 100), (0,), lambda x: x),
    "narrow outer": ((1100, 3), (0,), lambda x: x),
    "middle": ((3, 37, 20), (1,), lambda x: x),
    "several": ((5, 3, 7, 2, 36), (0, 2, 4), lambda x: x),
    "split inner": ((2, 70_001), (1,), lambda x: x),
    "split outer": ((2100, 36), (0,), lambda x: x),
    "one row": ((70_000,), (0,), lambda x: x),
    "offset": ((3, 1031), (1,), lambda x: x[1:, 3:]),
    "permuted, all dims": ((9, 20, 7), (0, 1, 2), lambda x: x.permute(2, 0, 1)),
    "transposed": ((150, 40), (1,), lambda x: x.T),
    "sliced": ((9, 500), (1,), lambda x: x[1::2, 5::3]),
    "broadcast along": ((5, 1), (1,), lambda x: x.expand(5, 4100)),
    "broadcast across": ((1, 90), (1,), lambda x: x.expand(5, 90)),
    "one element": ((1, 1), (1,), lambda x: x),
    "rows of one": ((50, 1), (1,), lambda x: x),
}
ONE_DIM = [name for name, (_, dims, _) in LAYOUTS.items() if len(dims) == 1]
EVERY_DTYPE = sorted(STORED, key=str)
TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "pow", "atan2"}
EDGES = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-40, 1e-310, 3e38, -88, math.inf, -math.inf, math.nan]

AFFINE = prims.Monoid(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), identity=(1, 0))
EXTENT = prims.Monoid(
    lift=lambda x: (x, x, x > 3),
    combine=lambda p, q: (torch.where(p[0] < q[0], p[0], q[0]), p[1].maximum(q[1]), p[2] ^ q[2]),
    identity=(math.inf, -math.inf, False),
    finish=lambda state: (state[1] - state[0], state[2]),
)
WEIGHTED_POSITIONS = prims.Monoid(lambda p, q: p + q, 0, lambda x: x * position())


def sample(name, device, dtype=torch.float32):
    shape, dims, view = LAYOUTS[name]
    if dtypes.is_inexact(dtype):
        x = torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32))
    else:
        x = torch.randint(-100, 100, shape)
    return view(x.to(dtype).to(device)), dims


def with_gradient(function):
    def run(x):
        x = x.detach().requires_grad_()
        result = function(x)
        weights = torch.linspace(-1, 2, result.numel(), device=x.device).view(result.shape)
        return result, torch.autograd.grad(result, x, weights.to(result.dtype))

    return run


def same_bits(function, *operands):
    """Exactly, and with the same signs of zero."""

    def with_signs(*operands):
        results = function(*operands)
        return results, [x.signbit() & (x == 0) for x in results if x.is_floating_point()]

    assert_matches_portable(with_signs, *operands, rtol=0, atol=0)


@on_triton
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reduce_in_each_layout(device, layout):
    x, dims = sample(layout, device)
    assert_matches_portable(lambda x: refs.var_mean(x, dims, correction=0), x)
    assert_matches_portable(lambda x: prims.reduce(EXTENT, x, dims), x)
    integers, _ = sample(layout, device, torch.int64)
    assert_matches_portable(lambda x: prims.reduce(WEIGHTED_POSITIONS, x, dims), integers)


@on_triton
@pytest.mark.parametrize("layout", ONE_DIM)
def test_scan_in_each_layout(device, layout):
    """Integers wrap, so the affine maps compose exactly, and any slip in their order shows."""
    shift, (dim,) = sample(layout, device, torch.int32)

    def scans(scale, shift):
        return [
            prims.scan(monoid, operands, dim, reverse=reverse, exclusive=exclusive)
            for monoid, operands in ((AFFINE, (scale, shift)), (WEIGHTED_POSITIONS, shift))
            for reverse, exclusive in itertools.product([False, True], repeat=2)
        ]

    assert_matches_portable(scans, shift | 1, shift)


@on_triton
@pytest.mark.parametrize("layout", LAYOUTS)
def test_map_in_each_layout(device, layout):
    x, _ = sample(layout, device)
    row = torch.randn(x.shape[-1], device=device).expand(x.shape)
    same_bits(
        lambda *xs: prims.map(lambda x, y, z: (x * y + z, x < z, 7), *xs), x, row, x.contiguous()
    )


REFS = {
    "sum": refs.sum,
    "prod": lambda x, dim: refs.prod(1 + x / 100, dim),
    "nanmean": refs.nanmean,
    "std": refs.std,
    "amax": refs.amax,
    "min": lambda x, dim: refs.min(x, dim).values,
    "logsumexp": refs.logsumexp,
    "log_softmax": refs.log_softmax,
    "2-norm": lambda x, dim: refs.linalg.vector_norm(x, 2, dim),
    "3-norm": lambda x, dim: refs.linalg.vector_norm(x, 3, dim),
    "cumsum": refs.cumsum,
    "cumprod": lambda x, dim: refs.cumprod(1 + x / 100, dim),
    "cummax": lambda x, dim: refs.cummax(x, dim).values,
    "logcumsumexp": refs.logcumsumexp,
    "a user's": lambda x, dim: prims.reduce(EXTENT, x, (dim,))[0],
}


@on_triton
@pytest.mark.parametrize("name", REFS)
def test_refs_and_their_gradients(device, name):
    for layout in ("inner", "split outer"):
        x, (dim,) = sample(layout, device, torch.float64)
        function = with_gradient(lambda x, dim=dim: REFS[name](x, dim))
        assert_matches_portable(function, x, rtol=1e-10, atol=1e-11)


@on_triton
@pytest.mark.parametrize("name", [name for name in REFS if name != "a user's"] + ["argmax"])
def test_refs_on_nan_infinities_and_extreme_sizes(device, name):
    x = torch.rand(8, 4200, device=device) + 1
    x[0, 7], x[1, -1], x[2, 4150], x[3], x[4, ::2] = math.nan, math.nan, math.inf, -math.inf, 0
    x[5] *= 1e30
    x[6] *= 1e-30
    function = REFS.get(name, refs.argmax)
    assert_matches_portable(lambda x: function(x, 1), x, rtol=2e-5, atol=0)


@on_triton
@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=dtypes.dtype_name)
def test_every_dtype_is_reduced_and_scanned(device, dtype):
    x = torch.randint(0, 2 if dtype == torch.bool else 100, (140, 65), device=device).to(dtype)
    if dtype.is_complex:
        torch.view_as_real(x)[..., 1] = torch.randint(-9, 9, x.shape)
    adding = prims.Monoid(lambda p, q: p + q, False)
    monoids = (
        [adding] if dtype.is_complex else [adding, prims.Monoid(merge=fold.min, identity=math.inf)]
    )
    for monoid in monoids:

        def bytes_of_results(x, monoid=monoid):
            results = prims.reduce(monoid, x, (0,)), prims.scan(monoid, x, 0)
            return [result.view(torch.uint8) for result in results]

        assert_matches_portable(bytes_of_results, x)


@on_triton
@pytest.mark.parametrize("source", EVERY_DTYPE, ids=dtypes.dtype_name)
def test_casts(device, source):
    values = [0, 1, 0.75, 100.5, 127, 1.00390625, 1.01171875]
    x = torch.tensor(values, dtype=torch.float64, device=device).to(source)
    targets = [dtype for dtype in EVERY_DTYPE if dtype != torch.complex32]
    same_bits(lambda x: prims.map(lambda x: [x.to(dtype) for dtype in targets], x), x)
    if not dtypes.is_inexact(source):
        x = torch.tensor([-1, -129, 2**31 + 300, -(2**63), 2**24 + 2**16 + 1], device=device)
        same_bits(
            lambda x: prims.map(lambda x: [x.to(dtype) for dtype in targets], x), x.to(source)
        )


@on_triton
def test_float64_rounds_to_float16_once(device):
    """Older versions of torch round twice, by way of float32, and give 1."""
    x = torch.tensor([1 + 2**-11 + 2**-30], dtype=torch.float64, device=device)
    assert prims.convert_element_type(x, torch.float16).item() == 1 + 2**-10


def ops_on(dtype):
    return {name: op for name, op in OPS.items() if dtype in op.dtypes}


def every_op(a, b):
    operands = a.expr, b.expr
    return [Scalar(apply(name, *operands[: op.arity])) for name, op in ops_on(a.dtype).items()]


def edge_pairs(dtype, device):
    if dtype.is_floating_point:
        values = torch.tensor(EDGES, dtype=torch.float64)
    else:
        values = torch.tensor([0, 1, -1, 2, -7, 31, 32, 64, *dtypes.value_range(dtype)])
    return torch.cartesian_prod(values, values).to(dtype).to(device).unbind(1)


@on_triton
@pytest.mark.parametrize("dtype", COMPUTED, ids=dtypes.dtype_name)
def test_every_scalar_op_means_what_the_table_says(device, dtype):
    operands = edge_pairs(dtype, device)
    results = prims.map(every_op, *operands)
    for (name, op), result in zip(ops_on(dtype).items(), results, strict=True):
        actual = result.cpu().numpy()
        with np.errstate(all="ignore"):
            expected = op.numpy(*(x.cpu().numpy() for x in operands[: op.arity]))
            expected = expected.astype(actual.dtype)
        if name in TRANSCENDENTAL:
            info = np.finfo(actual.dtype)
            atol = 2 * info.smallest_subnormal
            np.testing.assert_allclose(actual, expected, 4 * info.eps, atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)
        if name not in ("max", "min"):  # which may give either zero
            zeros = expected == 0
            assert (np.signbit(actual[zeros]) == np.signbit(expected[zeros])).all(), name


@on_triton
def test_constants_keep_their_bits(device):
    floats = itertools.product([*EDGES, 0.1], sorted(dtypes.FLOATS, key=str))
    integers = itertools.product(
        [-1, 2**31, 2**63], [torch.bool, torch.int32, torch.int64, torch.uint64]
    )
    constants = [Scalar(const(*pair)) for pair in (*floats, *integers)]
    same_bits(lambda x: prims.map(lambda _: constants, x), torch.zeros(3, device=device))


@on_triton
def test_conjugate_and_negative_views(device):
    z = torch.randn(6, 90, dtype=torch.complex64, device=device)[1:, 3:]
    for view in (z, z.conj(), z.conj().imag):
        assert_matches_portable(lambda x: (refs.var_mean(x, 1), refs.cumsum(x, 0)), view)


@on_triton
def test_division_of_positions_below_zero(device):
    monoid = WEIGHTED_POSITIONS.replace(lift=lambda x: x * torch.fmod(position() - 512, 16))
    x = torch.randint(9, (2, 1024), dtype=torch.int32, device=device)
    assert_matches_portable(lambda x: prims.reduce(monoid, x, (1,)), x)


@on_triton
def test_splits_of_splits(device):
    x = torch.randint(-9, 9, (1500, 33), dtype=torch.int32, device=device)
    limits = {"max_sequential_tiles": 2, "split_warps": 1, "lookback_warps": 2, "lookback_words": 8}
    with override_config(**limits, max_outer_threads=32, reduce_bytes=16):
        assert_matches_portable(lambda x: refs.max(x[:, :32], 0), x)
        assert_matches_portable(lambda x: prims.scan(AFFINE, (x | 1, x), 0, reverse=True), x)


@on_triton
def test_offsets_beyond_32_bits(device):
    """Only the pages that are touched take up memory on a CPU."""
    x = torch.empty_strided((3, 40), (2**30 + 16, 1), dtype=torch.int8, device=device)
    x.copy_(torch.randint(-100, 100, x.shape))
    for dim in (0, 1):
        assert_matches_portable(lambda x, dim=dim: (refs.sum(x, dim), refs.cummax(x, dim)), x)


@on_triton
def test_positions_beyond_32_bits(device):
    """The interpreter would take hours over them all, so only the last program runs."""
    x = torch.arange(3.0, device=device).expand(2**31 + 5, 3)
    monoid = prims.Monoid(merge=fold.max, identity=0, lift=lambda x: position() + x.long())
    reduction = read_reduction(monoid.trace((x.dtype,)).text)
    result = TensorMeta((), torch.int64, None, x.device)
    spec = FusedReductionSpec.from_reduction(reduction, [TensorMeta.of(x)], (0, 1), [result])
    backend = backends.get_backend(x.device)
    program = backend.generate_program(spec)
    launch = program.launches[0]
    last_program = f"(tl.program_id(0) + {launch.program_count - 1})"
    source = launch.kernel.source.replace("tl.program_id(0)", last_program)
    launch = replace(launch, kernel=launch.kernel._replace(source=source), program_count=1)
    states = TensorMeta((program.temporaries[0].element_count,), torch.int64, None, x.device)
    program = replace(program, results=(result, states), temporaries=(), launches=(launch,))
    assert backend.compile(program)([x])[1][-1] == x.numel() - 1 + 2


@on_triton
def test_a_sum_survives_the_overflow_of_one_lane(device):
    for shape, dim in (((3, 1024), 1), ((2100, 36), 0)):
        x = torch.full(shape, 2.0**127, device=device)
        x.movedim(dim, 0)[1::2] *= -1
        pairs = x.repeat_interleave(2, dim)
        assert not refs.sum(x, dim).any() and not refs.sum(pairs, dim).any()


@on_triton
def test_rounding_error_does_not_grow_with_length(device):
    x = torch.full((100_000,), 0.1, device=device)
    exact, eps = x.double().cumsum(0), torch.finfo(x.dtype).eps
    plain = prims.scan(prims.Monoid(lambda p, q: p + q, 0), x, 0)
    for result, expected in ((refs.sum(x), exact[-1]), (refs.cumsum(x, 0), exact), (plain, exact)):
        torch.testing.assert_close(result.double(), expected, rtol=4 * eps, atol=0)
