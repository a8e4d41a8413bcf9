"""Refs over DTensors and named axes, against the same refs on the whole tensor in one process."""

import functools
import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Traffic, started
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from primrefs import prims, refs
from primrefs.compiler import shards
from primrefs.prims.sharding import rules
from primrefs.prims.tracing import leaves
from primrefs.refs import numpy as rnp


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with started(2, tmp_path_factory) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with started(3, tmp_path_factory) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with started(4, tmp_path_factory) as ranks:
        yield ranks


def on(group):
    """Make a function that every rank of the fixture `group` runs into a test."""

    def decorate(check):
        def test(request):
            request.getfixturevalue(group).run(check)

        globals()[f"test_{check.__name__}"] = test
        return check

    return decorate


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def shard(x, *placements):
    mesh = line() if len(placements) == 1 else grid()
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)


def tied(*shape, odd=False):
    """Few distinct values; if `odd`, with NaN, infinities and a -0.0 in the first columns."""
    x = torch.randint(-3, 4, shape).double() / 2
    if odd:
        x[-1, 0], x[1, 0], x[0, 1], x[-2, 1], x[2, 2] = (
            math.nan,
            math.nan,
            math.inf,
            -math.inf,
            -0.0,
        )
    return x


def assert_close(actual, expected, label):
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{label}: {m}")


def assert_same_bits_everywhere(x, label):
    copies = [torch.empty(x.nbytes, dtype=torch.uint8) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, x.detach().flatten().contiguous().view(torch.uint8))
    assert all(torch.equal(copy, copies[0]) for copy in copies), label


def compare(function, x, placements, label, run=None):
    """Values and gradients of `function`, or of `run` in its place over the shards."""
    is_inexact = x.is_floating_point() or x.is_complex()
    x, sharded = x.detach().requires_grad_(is_inexact), shard(x, *placements)
    expected = leaves(function(x))
    actual = [
        y.full_tensor() for y in leaves((run or function)(sharded.requires_grad_(is_inexact)))
    ]
    assert_close(actual, expected, label)
    assert_same_bits_everywhere(actual[0], label)
    if pairs := [(y, z) for y, z in zip(actual, expected, strict=True) if z.requires_grad]:
        seeds = [torch.randn_like(z) for _, z in pairs]
        (ours,) = torch.autograd.grad([y for y, _ in pairs], sharded, seeds)
        (theirs,) = torch.autograd.grad([z for _, z in pairs], x, seeds)
        assert_close(ours.full_tensor(), theirs, f"the gradient of {label}")


# With an infinite factor these would break their laws, so they take a tanh.
DECAY = prims.Monoid(
    lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
    (1.0, 0.0),
    lambda x: (x.tanh(), x),
    lambda s: s[1],
)
COMPOUNDING = prims.Monoid(lambda p, q: p + q + p * q / 8, 0.0, lambda x: x.tanh())

ALONG_A_DIM = """sum nansum prod mean nanmean var std_mean logsumexp amax amin argmax argmin max min
    any all count_nonzero cumsum cumprod cummax cummin logcumsumexp softmax log_softmax median
    nanmedian mode numpy.nanvar numpy.ptp numpy.nanmax numpy.nancumsum numpy.nanmedian"""


def named_ref(name):
    return functools.reduce(getattr, name.split("."), refs)


CALLS = {name: named_ref(name) for name in ALONG_A_DIM.split()} | {
    "keepdim": lambda x, d: refs.var_mean(x, d, keepdim=True),
    "aminmax": lambda x, d: refs.aminmax(x, dim=d),
    "norms": lambda x, d: [refs.linalg.vector_norm(x, p, d) for p in (2, 3, math.inf)],
    "dist": lambda x, d: refs.dist(x, torch.ones(x.shape[-1], dtype=x.dtype)),
    "kthvalue": lambda x, d: refs.kthvalue(x, 2, d),
    "topk": lambda x, d: [
        refs.topk(x, 2, d),
        refs.topk(x, 3, d, largest=False),
        refs.topk(x, 0, d),
    ],
    "quantile": lambda x, d: refs.quantile(x, torch.tensor([0.3, 1.0], dtype=x.dtype), d),
    "nanquantile": lambda x, d: refs.nanquantile(x, 0.6, d, keepdim=True),
    "layer_norm": lambda x, d: refs.layer_norm(x, x.shape[d:]),
    "rms_norm": lambda x, d: refs.rms_norm(x, x.shape[d:]),
    "everything": lambda x, d: [f(x) for f in (refs.argmax, refs.prod, refs.nanmedian, rnp.cumsum)],
    "trace": lambda x, d: refs.trace(x),
    "initial": lambda x, d: rnp.sum(x, d, initial=5, where=rnp.greater(x, -1)),
    "include_initial": lambda x, d: rnp.cumulative_sum(x, axis=d, include_initial=True),
    "weighted": lambda x, d: rnp.nanquantile(
        x, 0.4, d, method="inverted_cdf", weights=torch.arange(1, x.shape[d] + 1)
    ),
    "own reduce": lambda x, d: prims.reduce(COMPOUNDING, x, (d,)),
    "own scan": lambda x, d: [
        prims.scan(DECAY, x, d, reverse=reverse, exclusive=exclusive)
        for reverse in (False, True)
        for exclusive in (False, True)
    ],
}


def check_calls(shape, odd, placements, dim):
    x = tied(*shape, odd=odd)
    for name, call in CALLS.items():
        compare(lambda x, call=call: call(x, dim), x, placements, name)


@pytest.mark.parametrize(
    ("group", "shape", "odd", "placements", "dim"),
    [
        ("two", (7, 5), True, [Shard(0)], 0),
        ("two", (7, 5), False, [Shard(1)], 1),
        ("three", (4, 5), True, [Shard(0)], 0),  # the last shard is empty
        pytest.param("three", (4, 5), False, [Shard(0)], 1, marks=pytest.mark.slow),
        pytest.param("two", (4, 5), True, [Replicate()], 1, marks=pytest.mark.slow),
        pytest.param("four", (5, 3), True, [Shard(0), Shard(1)], 0, marks=pytest.mark.slow),
        pytest.param("four", (5, 3), False, [Shard(1), Shard(0)], 1, marks=pytest.mark.slow),
        pytest.param("four", (5, 3), True, [Shard(0), Shard(0)], 0, marks=pytest.mark.slow),
        pytest.param("four", (5, 3), True, [Replicate(), Shard(1)], 1, marks=pytest.mark.slow),
    ],
)
def test_every_family_takes_a_dtensor(request, group, shape, odd, placements, dim):
    request.getfixturevalue(group).run(check_calls, shape, odd, placements, dim)


def test_every_prim_has_a_rule():
    assert set(rules.RULES) == set(prims.PRIMS)


def test_importing_leaves_dtensor_unloaded():
    code = "import sys, primrefs.refs; sys.exit('torch.distributed.tensor' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@on("four")
def meshes_of_two_dimensions():
    x = tied(5, 3)
    for placements in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]):
        for name in ("var", "softmax", "cummax", "median", "everything"):
            compare(lambda x, name=name: CALLS[name](x, 0), x, placements, name)
    row, column = grid().get_coordinate()
    local = x.tensor_split([4])[row].tensor_split([1], 1)[column]
    with prims.named_axes(grid()):
        assert_close(rnp.var(local, axis=("tp", 0, 1, "dp")), x.var(correction=0), "both")
        assert_close(rnp.median(local, axis=(0, 1, "dp", "tp")), x.quantile(0.5), "both")
        assert_close(rnp.sum(local, axis=(1, "tp")), x.sum(1).tensor_split([4])[row], "one")


@on("two")
def partial_and_replicated_inputs():
    parts = tied(2, 5, 3)
    local = parts[dist.get_rank()].clone().requires_grad_()
    result = refs.var(DTensor.from_local(local, line(), [Partial()]), 0)
    assert result.placements == (Replicate(),)
    assert_close(result.to_local(), parts.sum(0).var(0), "var")
    result.to_local().sum().backward()
    assert_close(local.grad, torch.func.grad(lambda x: x.var(0).sum())(parts.sum(0)), "gradient")


@on("two")
def a_dim_that_is_kept_stays_sharded_and_nothing_moves():
    x = shard(tied(5, 4), Shard(0)).requires_grad_()
    with Traffic() as traffic:
        results = [refs.var(x, 1), refs.softmax(x, 1), *refs.median(x, 1), rnp.nanmedian(x, 1)]
        torch.autograd.grad(results[1], x, results[1])
    assert traffic.rounds == 0
    assert {y.placements for y in results} == {(Shard(0),)}


@on("two")
def operands_that_are_cut_differently():
    x, other = tied(5, 3), tied(5, 3)
    compare(
        lambda x: refs.dist(x, other),
        x,
        [Shard(0)],
        "dist",
        lambda x: refs.dist(x, shard(other, Shard(1))),
    )
    images, weight = tied(2, 6, 3), tied(6).requires_grad_()
    (expected,) = torch.autograd.grad(refs.group_norm(images, 3, weight)[0, :, 0].sum(), weight)
    for dim in range(3):
        compare(lambda x: refs.group_norm(x, 2), images, [Shard(dim)], "group_norm")
        y = refs.group_norm(shard(images, Shard(dim)), 3, weight).full_tensor()
        assert_close(torch.autograd.grad(y[0, :, 0].sum(), weight)[0], expected, "weight")


@on("two")
def prims_that_move_data():
    index = torch.tensor([[6, 0]])
    for label, function in {
        "slice": lambda x: prims.slice(x, 0, 2, 4),
        "gather": lambda x: prims.gather(x, index, 0),
        "scatter_add": lambda x: prims.scatter_add(x, index.expand(7, 2), 0, 8),
        "concatenate": lambda x: prims.concatenate([x, x], 0),
        "reshape": lambda x: [prims.reshape(x, shape) for shape in ((14,), (2, 7), (7, 1, 2))],
        "transpose": lambda x: prims.transpose(x, (1, 0)),
        "broadcast": lambda x: prims.broadcast_in_dim(x, (3, 7, 2), (1, 2)),
        "sort": lambda x: prims.sort(x, 0, descending=True),
    }.items():
        for dim in (0, 1):
            compare(function, tied(7, 2), [Shard(dim)], label)


@on("two")
def tensors_with_no_elements():
    for shape in ((0, 3), (3, 0)):
        for name in ("sum", "var", "cumsum", "softmax", "logsumexp"):
            compare(lambda x, name=name: CALLS[name](x, 0), tied(*shape), [Shard(0)], name)
    compare(lambda x: refs.median(x, 0), tied(3, 0), [Shard(0)], "median")


@on("two")
def gradients_keep_their_range():
    for scale in (1e30, 1e-30):
        x = torch.tensor([3.0, -4.0, 1.0, 7.0, 2.0]) * scale
        for function in (refs.std, refs.linalg.vector_norm):
            compare(function, x, [Shard(0)], f"{function.__name__} at {scale}")
            assert function(shard(x, Shard(0))).to_local() / function(x) == pytest.approx(1)


def amax_and_one_in_place(x):
    result = refs.amax(x, 0)
    result.detach().add_(1)
    return result


@on("two")
def a_change_in_place_never_spoils_a_gradient():
    compare(lambda x: refs.amax(x, 0) + 1, tied(5, 2), [Shard(0)], "amax", amax_and_one_in_place)
    x = shard(tied(5, 2), Shard(0)).requires_grad_().clone()
    result = refs.var(x, 0)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@on("two")
def second_derivatives():
    def second(function, x):
        (first,) = torch.autograd.grad((function(x, 0) ** 2).sum(), x, create_graph=True)
        return torch.autograd.grad((first**2).sum(), x)[0]

    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    for function in (refs.std, refs.softmax, refs.cumprod):
        ours = second(function, shard(x, Shard(0)).requires_grad_())
        assert_close(ours.full_tensor(), second(function, x), function.__name__)


@on("three")
def counting_is_exact_in_every_dtype():
    floats = torch.cat([tied(900, 3, odd=True), torch.randn(1000, 3).double() * 1e4])
    inputs = [floats.to(d) for d in (torch.float64, torch.float32, torch.float16, torch.bfloat16)]
    bits = torch.randint(-(2**63), 2**63 - 1, floats.shape)
    inputs += [bits.to(d) for d in (torch.int64, torch.uint64, torch.int16, torch.uint8)]
    for x in (*inputs, bits > 0):
        for ranks, descending in (([[0, 1899, 950]], False), ([[1, 700, 1899]], True)):
            kth = functools.partial(
                prims.kth, ranks=torch.tensor(ranks), dim=0, descending=descending
            )
            with Traffic() as traffic:
                values, indices = kth(shard(x, Shard(0)))
            assert traffic.rounds == 2 * x.itemsize + 3
            assert_close([values.to_local(), indices.to_local()], list(kth(x)), x.dtype)
    compare(lambda x: refs.nanquantile(x, 0.3), torch.randn(4, 2000), [Shard(1)], "interleaved")
    with pytest.raises(RuntimeError, match="a rank lies outside a row of 1900"):
        prims.kth(shard(floats, Shard(0)), torch.tensor([[0, 1900, 0]]), 0)
    for bound in (5, 1000):  # by candidates, and by counting
        with pytest.raises(RuntimeError, match=f"rank_bound={bound}"):
            prims.kth(shard(floats, Shard(0)), torch.tensor([[0, bound, 0]]), 0, rank_bound=bound)


@on("two")
def states_of_other_dtypes_travel():
    x = tied(5, 3)
    compare(lambda z: refs.var_mean(z, 0), torch.complex(x, x.flip(0)), [Shard(0)], "complex")
    compare(lambda x: refs.softmax(x, 0), x.bfloat16(), [Shard(0)], "bfloat16")
    compare(lambda x: [refs.max(x, 0), refs.cumsum(x, 0)], (x * 80).char(), [Shard(0)], "int8")
    compare(lambda x: refs.max(x, 0), x > 0, [Shard(0)], "bool")


@on("two")
def out_and_bad_dtensors():
    x = tied(5, 3)
    sharded, out = shard(x, Shard(0)), shard(torch.zeros(3).double(), Shard(0))
    assert refs.sum(sharded, 0, out=out) is out
    assert_close(out.full_tensor(), x.sum(0), "out")
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="cannot be resized"):
        refs.sum(sharded, 1, out=out)
    with pytest.raises(TypeError, match="out is a plain tensor"):
        refs.sum(sharded, 0, out=torch.zeros(3).double())
    crooked = DTensor.from_local(
        x[: 1 + 3 * dist.get_rank()], line(), [Shard(0)], shape=x.shape, stride=x.stride()
    )
    with pytest.raises(ValueError, match=r"cut it as torch\.chunk does"):
        refs.sum(crooked)


NAMED = """sum prod mean nanmean var nanstd max nanmin argmax nanargmin ptp any count_nonzero median
    nanmedian cumsum nancumprod"""


def compare_named(function, x, bounds, label, run=None):
    """`function(x, axis)` over dim 0, which the ranks cut at `bounds`."""
    rank, x = dist.get_rank(), x.detach().requires_grad_()
    local = x.detach().tensor_split(bounds)[rank].requires_grad_()
    expected = function(x, 0)
    with prims.named_axes(line()):
        actual = (run or function)(local, (0, "dp"))
    is_scan = expected.shape == x.shape
    assert type(actual) is torch.Tensor
    assert_close(actual, expected.tensor_split(bounds)[rank] if is_scan else expected, label)
    if not is_scan:
        assert_same_bits_everywhere(actual, label)
    if expected.requires_grad:  # of the sum of the ranks' losses, which differ
        seeds = torch.randn(dist.get_world_size(), *expected.shape, dtype=expected.dtype)
        own = seeds[0].tensor_split(bounds)[rank] if is_scan else seeds[rank]
        (theirs,) = torch.autograd.grad(expected, x, seeds[0] if is_scan else seeds.sum(0))
        (ours,) = torch.autograd.grad(actual, local, own)
        assert_close(ours, theirs.tensor_split(bounds)[rank], f"the gradient of {label}")


def check_named(bounds):
    x, long = tied(7, 5, odd=True), tied(2100, 3, odd=True)
    calls = {name: getattr(rnp, name) for name in NAMED.split()} | {
        "initial": lambda x, axis: rnp.sum(x, axis, keepdims=True, initial=10, where=x > 0),
        "percentile": lambda x, axis: rnp.nanpercentile(x, [20, 70], axis, where=x != 1),
        "average": lambda x, axis: rnp.average(x, axis, weights=x[:, 4].detach().abs() + 1),
        "mean=": lambda x, axis: rnp.var(x, axis, mean=torch.ones(5).double()),
    }
    for name, call in calls.items():
        compare_named(call, x, bounds, name)
    compare_named(rnp.nanmedian, long, [300 * bound for bound in bounds], "counting")


@pytest.mark.parametrize("bounds", [[0], [7], [0, 2], [5, 5], [3, 7]], ids=str)
def test_named_axes_with_each_shard_empty_in_turn(two, three, bounds):
    (two if len(bounds) == 1 else three).run(check_named, bounds)


@on("three")
def a_name_alone_reduces_across_ranks():
    x = tied(3, 2, 4)
    local = x[dist.get_rank()]
    with prims.named_axes(line()):
        for function in (rnp.var, rnp.argmax, rnp.median):
            assert_close(function(local, "dp"), function(x, 0), function.__name__)
            assert_close(function(local, "dp", keepdims=True), function(x, 0), function.__name__)
        assert_close(rnp.cumsum(local, "dp"), x.cumsum(0)[dist.get_rank()], "cumsum")
        assert_close(rnp.sum(local[0, 0], "dp", initial=2), x[:, 0, 0].sum() + 2, "0-d")
        assert_close(rnp.std(local, (1, "dp", 0), keepdims=True), rnp.std(x).view(1, 1), "mixed")
        assert_close(rnp.sum(local, "dp", out=torch.empty(2, 4)), x.sum(0).float(), "out")
        assert_close(rnp.sum(local, 0), local.sum(0), "no name")


@on("three")
def bad_names_are_refused_before_any_collective():
    x = torch.ones(2, 3)
    with Traffic() as traffic:
        with pytest.raises(ValueError, match=r"numpy\.mean\(\): axis 'dp' is a name, but no mesh"):
            rnp.mean(x, axis=(0, "dp"))
        with pytest.raises(ValueError, match="has no named dimensions"):
            prims.named_axes("dp")
        with prims.named_axes(line()):
            with pytest.raises(
                ValueError, match=r"'tp' is not a mesh dimension; use one of \['dp'"
            ):
                rnp.median(x, axis=("dp", "tp"))
            with pytest.raises(ValueError, match="duplicate value 'dp'"):
                rnp.sum(x, axis=("dp", "dp"))
            with pytest.raises(IndexError, match="axis 2 is out of bounds"):
                rnp.sum(x, axis=(2, "dp"))
            with pytest.raises(TypeError, match="is for plain local tensors"):
                rnp.sum(shard(x, Shard(0)), axis="dp")
    assert traffic.rounds == 0


@on("three")
def ranks_that_disagree_all_raise():
    with prims.named_axes(line()):
        with pytest.raises(ValueError, match="only the sizes of reduced axes may differ"):
            rnp.sum(torch.ones(2, 3 + (dist.get_rank() == 1)), axis=(0, "dp"))
        with pytest.raises(ValueError, match="the operation has no identity"):
            rnp.max(torch.ones(0, 3), axis=(0, "dp"))
        with pytest.raises(ValueError, match="All-NaN slice"):
            rnp.nanargmax(torch.full((2,), math.nan), axis=(0, "dp"))
        with pytest.raises(NotImplementedError, match=r"do not work under torch\.func"):
            torch.vmap(lambda x: rnp.sum(x, "dp"))(torch.ones(2))
    x = shard(torch.tensor([[1.0], [math.nan], [2.0]]), Shard(0))
    with pytest.raises(ValueError, match="All-NaN slice"):  # though only one rank holds it
        rnp.nanargmax(x, 1)
    with pytest.raises(RuntimeError, match=r"q must be in the range \[0, 1\], but got 2"):
        refs.quantile(x, shard(torch.tensor([0.0, 1.0, 2.0]), Shard(0)))


LARGE_CALLS = {
    **{name: CALLS[name] for name in ("sum", "mean", "var", "logsumexp", "argmax", "amin")},
    **{name: CALLS[name] for name in ("nanmean", "softmax", "cumsum", "median")},
    "quantile": lambda x, dim: refs.quantile(x, 0.3, dim),
    "topk": lambda x, dim: refs.topk(x, 10, dim),
}


def measure_traffic(length):
    """For each call: rounds and bytes that this rank received, forward and then backward."""
    x, table = torch.randn(length, 4), {}
    sharded = shard(x, Shard(0)).requires_grad_()
    for name, call in LARGE_CALLS.items():
        with Traffic() as forward:
            results = leaves(call(sharded, 0))
        with Traffic() as backward:
            if results[0].requires_grad:
                torch.autograd.grad(results[0], sharded, results[0].detach())
        table[name] = [(t.rounds, t.received) for t in (forward, backward)]
        for ours, whole in zip(results, leaves(call(x, 0)), strict=True):
            expected = shard(whole, *ours.placements).to_local()
            torch.testing.assert_close(ours.to_local(), expected, rtol=1e-5, atol=1e-6)
    return table


@pytest.mark.parametrize("length", [8_000, pytest.param(1_000_003, marks=pytest.mark.slow)])
def test_only_states_travel(three, length):
    tables = three.run(measure_traffic, length)
    for name in LARGE_CALLS:
        moved = sum(received for table in tables for _, received in table[name])
        assert 0 < moved < 50_000, name  # whatever the length: 5% of the longer tensor is 800,000


def compiled(function, backend, **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@on("two")
def torch_ops_on_dtensors_compile_to_the_refs():
    def written(module):
        return lambda x: (module.amax(x, 0), module.cumsum(x, 0))

    x = tied(7, 3)
    x[-1, 0] = math.nan  # which a DTensor's own amax loses
    results = compiled(written(torch), "primrefs")(shard(x, Shard(0)))
    assert_close([y.full_tensor() for y in results], list(written(refs)(x)), "compiled")


def check_inductor():
    def written(module):
        return lambda x: (
            *(f(x, 0) for f in (module.var, module.softmax, module.cumsum, module.prod)),
            *module.max(x, 0),
            *module.median(x, 0),
        )

    for length in (4, 2000):  # with an empty shard, and by counting
        torch.compiler.reset()
        run = compiled(written(torch), "primrefs")
        compare(written(refs), tied(length, 3).float(), [Shard(0)], f"{length} rows", run)

    def function(x, axis):
        return rnp.median(x, axis) + rnp.argmax(x, axis) + rnp.var(x, axis)

    compare_named(function, tied(7, 2), [0, 3], "named", compiled(function, "inductor"))
    flat = compiled(lambda x: rnp.cumsum(x), "inductor")  # whose result is dealt anew
    compare(rnp.cumsum, tied(4, 3), [Shard(0)], "flat", flat)


@pytest.mark.slow
def test_inductor_compiles_values_and_gradients(three):
    three.run(check_inductor)


@on("two")
def a_graph_that_reads_local_tensors_keeps_their_placements():
    seen = []

    def backend(graph, _):
        seen.append(shards.relies_on_placements(graph))
        return graph

    for function in (
        lambda x: x.sum(0).to_local(),
        lambda x: x.sum(0).to_local(grad_placements=[Replicate()]),
        lambda x: x.sum(0)._local_tensor,
        lambda x: x.sum(0).full_tensor() + x.to_local().sum(),
        lambda x: x.sum(0).redistribute(placements=[Replicate()]).to_local(),
        lambda x: checkpoint(lambda y: y.sum(0).to_local(), x, use_reentrant=False),
        lambda x: checkpoint(lambda y: y.to_local() * 2, x.sum(0), use_reentrant=False),
    ):
        compiled(function, backend)(shard(tied(4, 2), Shard(0)))
    assert seen == [True, True, True, False, False, True, True]


@on("two")
def a_checkpoint_reads_the_same_local_tensor_as_eager():
    def function(x):
        return checkpoint(lambda y: y.sum(0).to_local(), x, use_reentrant=False)

    x = shard(tied(4, 2), Shard(0))
    torch.testing.assert_close(compiled(function, "primrefs")(x), function(x))


@on("two")
def named_axes_open_inside_a_compiled_function():
    x, mesh = tied(6, 3), line()

    def function(local):
        with prims.named_axes(mesh):
            return rnp.mean(local, (0, "dp"))

    local = x.tensor_split([4])[dist.get_rank()]
    assert_close(compiled(function, "eager")(local), x.mean(0), "mean")


@on("two")
def refs_compile_over_dtensors():
    def function(x):
        return refs.softmax(x, 0), *refs.topk(x, 2, 0), prims.scan(DECAY, x, 0), rnp.cumsum(x)

    compare(function, tied(7, 3), [Shard(0)], "compiled", compiled(function, "aot_eager"))


@on("two")
def named_axes_compile_and_are_guarded():
    def function(x, axis):
        return rnp.median(x.detach().half(), axis) + rnp.argmax(x, axis) + rnp.prod(x, axis)

    run = compiled(function, "aot_eager")
    x = tied(7, 2)
    # The second time, only one rank has a new shape to compile for.
    for length in (7, 3):
        compare_named(function, x[:length], [3], f"{length} rows", run)
    with pytest.raises(Exception, match="no mesh is in scope"):
        run(x[:3].clone().requires_grad_(), (0, "dp"))
