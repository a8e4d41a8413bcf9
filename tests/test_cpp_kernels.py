"""The C++ loop nests, each against eager in float64, and the build cache under them."""

import ctypes
import functools
import gc
import itertools
import math
import os
import subprocess
import sys
import weakref

import pytest
import torch

from primrefs import prims, refs
from primrefs.prims import prim
from primrefs.prims.kernels import backends
from primrefs.prims.kernels.cpp import build, memory, streaming

pytestmark = pytest.mark.usefixtures("kernels")

# A shape, a view of it and a dim, for each way through the nests.
LAYOUTS = {
    "inner": ((5, 4500), lambda x: x, 1),
    "inner, split": ((1, 70_001), lambda x: x, 1),
    "inner, gathered": ((7, 3000), lambda x: x[:, ::11], 1),
    "outer": ((333, 301), lambda x: x, 0),
    "outer, split": ((9001, 20), lambda x: x, 0),
    "narrow outer": ((50_001, 3), lambda x: x, 0),
    "middle": ((3, 41, 70), lambda x: x, 1),
    "short rows": ((203, 21), lambda x: x, 1),
    "short rows, few and strided": ((3, 17, 150), lambda x: x[:, :, ::2].transpose(0, 1), 2),
    "short rows, adjacent": ((203, 5), lambda x: x, 1),
    "short rows, with gaps": ((203, 4), lambda x: x[:, :3], 1),
    "transposed": ((150, 131), lambda x: x.t(), 1),
    "expanded, unaligned": ((1, 302), lambda x: x[:, 1:].expand(9, 301), 1),
}
OPS = {
    "var_mean": lambda m, x, dim: m.var_mean(x, dim),
    "max": lambda m, x, dim: tuple(m.max(x, dim)),
    "softmax": lambda m, x, dim: m.softmax(x, dim),
    "cummin": lambda m, x, dim: tuple(m.cummin(x, dim)),
    "cumsum": lambda m, x, dim: m.cumsum(x, dim),
}
EXTENT = prims.Monoid(
    lift=lambda x: (x, x),
    combine=lambda p, q: (torch.minimum(p[0], q[0]), torch.maximum(p[1], q[1])),
    identity=(math.inf, -math.inf),
    finish=lambda state: (state[0].bfloat16(), state[1].double()),
)


def assert_rounds_to(got, exact, roundings=8):
    for ours, right in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (got, exact)), strict=True
    ):
        rtol = roundings * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        torch.testing.assert_close(ours.to(right.dtype), right, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, op):
    shape, view, dim = LAYOUTS[layout]
    x = view(torch.randint(64, 256, shape) / 64)  # with many ties
    assert_rounds_to(OPS[op](refs, x, dim), OPS[op](torch, x.double(), dim))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streaming_changes_no_bit(layout, monkeypatch):
    shape, view, dim = LAYOUTS[layout]
    x = view(torch.randn(shape))

    def results():
        prim.forget_plans()
        return refs.softmax(x, dim), prims.scan(EXTENT, x, dim, reverse=True)

    expected = results()
    monkeypatch.setattr(streaming, "FEWEST_BYTES", 1)
    monkeypatch.setattr(streaming, "_SHORTEST_RUN", 1)
    monkeypatch.setattr(memory, "_SMALLEST", 1)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_several_dims_with_gaps_between_them():
    x = torch.rand(4, 5, 6, 40)[:, :, :5, :33].permute(2, 0, 1, 3)
    for dims in [(0, 3), (1, 2), (0, 1, 2, 3)]:
        assert_rounds_to(refs.var(x, dims), x.double().var(dims))
    assert refs.argmax(x) == x.argmax()


@pytest.mark.parametrize("dim", [0, 1])
def test_every_ragged_tail(dim):
    for length in range(1, 70):
        x = torch.randint(-9, 9, (length, length + 1))
        assert torch.equal(refs.sum(x, dim), x.sum(dim))


@pytest.mark.parametrize("layout", ["inner, split", "outer", "short rows", "short rows, adjacent"])
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_scan_keeps_its_order_in_reverse(layout, exclusive):
    shape, _, dim = LAYOUTS[layout]
    shape = (1, 140_003) if layout == "inner, split" else shape
    latest = prims.Monoid(lambda p, q: torch.where(q != 0, q, p), 0)
    x = torch.randint(1, 99, shape) * (torch.rand(shape) < 0.05)
    backward = x.flip(dim)
    expected = backward.gather(dim, (backward != 0).int().cummax(dim).indices)
    if exclusive:
        expected = expected.roll(1, dim).index_fill(dim, torch.tensor(0), 0)
    got = prims.scan(latest, x, dim, reverse=True, exclusive=exclusive)
    assert torch.equal(got, expected.flip(dim))


SHORTCUT_OPS = {
    "mean": lambda m, x, dim: m.mean(x, dim),
    "std": lambda m, x, dim: m.std(x, dim),
    "norm": lambda m, x, dim: m.linalg.vector_norm(x, dim=dim),
}


@pytest.mark.parametrize("op", SHORTCUT_OPS)
@pytest.mark.parametrize("layout", ["inner", "outer", "short rows", "short rows, adjacent"])
def test_a_shortcut_gives_way_wherever_it_does_not_hold(layout, op):
    shape, _, dim = LAYOUTS[layout]
    plain = (1 + torch.rand(shape)).movedim(dim, -1)
    first_half = torch.arange(shape[dim]) < shape[dim] // 2
    kinds = [plain, plain * 1e38, plain * 1e-30, plain * 0, plain * 0 + 0.1, plain + 1e6]
    kinds += [plain * torch.where(first_half, scale, 1) for scale in (1e30, 1e-30, 1e12)]
    for turn in range(len(kinds)):  # neighbouring rows are of different kinds
        x = torch.empty(shape)
        for number, row in enumerate(x.movedim(dim, -1)):
            row.copy_(kinds[(number + turn) % len(kinds)][number])
        call = SHORTCUT_OPS[op]
        assert_rounds_to(call(refs, x, dim), call(torch, x.double(), dim).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_elementary_functions_are_good_to_a_few_ulps(dtype):
    info = torch.finfo(dtype)
    sizes = torch.logspace(
        math.log10(info.tiny), math.log10(info.max) - 1, 4001, dtype=torch.double
    )
    special = torch.tensor([0.0, 1.0, math.inf, math.nan, 0.69, 0.71])
    quarter_turns = torch.arange(4100, dtype=torch.double) * math.pi / 2
    x = torch.cat([sizes, torch.rand(4000) * 80, torch.rand(4000), quarter_turns, special]).to(
        dtype
    )
    x = torch.cat([x, -x])
    names = ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "floor", "round", "sin", "cos", "erf"]
    got = prims.map(lambda x: [getattr(x, name)() for name in names], x)
    for name, ours in zip(names, got, strict=True):
        right = getattr(x.double(), name)().to(dtype)
        torch.testing.assert_close(
            ours, right, rtol=3 * info.eps, atol=info.tiny * info.eps, equal_nan=True, msg=name
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 9])
def test_every_half_value_loads_and_rounds_as_in_eager(dtype, step):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).repeat_interleave(step)[::step]
    got = prims.map(lambda x: (x.float(), x * 1.37), every)
    torch.testing.assert_close(got, (every.float(), every * 1.37), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["inner, split", "outer, split", "narrow outer"])
def test_the_bits_are_the_same_at_any_thread_count(layout):
    shape, _, dim = LAYOUTS[layout]
    x, before, results = (
        torch.randn(shape).repeat(*([3, 1] if dim == 0 else [1, 3])),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results.append((*refs.var_mean(x, dim), refs.cumsum(x, dim)))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 70, dtype=torch.int8)
    x[-3] = 5
    assert refs.argmax(x) == 2**31 + 67
    assert refs.count_nonzero(x[-3:-2].expand(2**31 + 5)) == 2**31 + 5


def test_a_large_buffer_is_reused_only_once_nothing_holds_it():
    x = torch.ones(1100, 1024)
    for hold in (lambda y: y[3], torch.Tensor.untyped_storage, torch.Tensor.numpy):
        first = refs.cumsum(x, 0)
        address, held = first.data_ptr(), hold(first)
        del first
        assert refs.cumsum(x, 1).data_ptr() != address
        del held
    address = refs.cumsum(x, 0).data_ptr()
    assert refs.cumsum(x, 0).data_ptr() == address
    assert refs.cumsum(x, 0).resize_(2200, 1024)[1099, 0] == 1100


def test_remembered_buffers_stay_within_their_limit(monkeypatch):
    monkeypatch.setattr(memory, "MOST_REMEMBERED_BYTES", 2**23)
    results = [refs.cumsum(torch.ones(1100, 1024), 0) for _ in range(3)]
    assert len(memory._remembered) == 1 < len(results)


def test_results_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        result = weakref.ref(refs.cummax(torch.ones(5), 0).values)
        assert result() is None
    finally:
        gc.enable()


SOURCE = 'extern "C" int answer() { return 42; }'


def answer():
    return build.load.__wrapped__(SOURCE).answer()


def test_a_truncated_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMREFS_CACHE_DIR", str(tmp_path))
    assert answer() == 42
    (library,) = tmp_path.glob("*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert answer() == 42
    assert ctypes.CDLL(str(library)).answer() == 42 and library.stat().st_size == len(whole)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PRIMREFS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert answer() == 42


def python(code, **environment):
    prelude = "import torch; from primrefs import refs; x = torch.ones(300, 400)\n"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code], env=os.environ | environment, **pipes
    )


def test_processes_race_on_a_cold_cache(tmp_path):
    racers = [
        python("print(refs.sum(x).item())", PRIMREFS_CACHE_DIR=str(tmp_path)) for _ in range(3)
    ]
    assert [racer.communicate()[0] for racer in racers] == ["120000.0\n"] * 3
    assert [path.suffix for path in tmp_path.iterdir()] == [".so"] * 2  # and the link probe


@pytest.mark.parametrize("compiler", ["no-such-compiler", "g++ -Wl,--no-such-option"])
def test_without_a_toolchain_calls_take_the_portable_path_and_warn_once(compiler):
    out, err = python("print(refs.sum(x).item(), refs.var(x).item())", CXX=compiler).communicate()
    assert out == "120000.0 0.0\n"
    assert err.count("primrefs is taking its slower, portable path") == 1


def test_a_kernel_that_does_not_load_takes_the_portable_path_and_warns_once(kernels, monkeypatch):
    def fail_to_load(path):
        raise OSError("failed to map segment from shared object")

    assert backends.get_backend(torch.device("cpu"))
    monkeypatch.setattr(backends, "_failed_device_types", set())
    monkeypatch.setattr(build, "load", build.load.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", fail_to_load)
    with pytest.warns(UserWarning, match="portable path.*failed to map") as caught:
        assert (refs.sum(torch.ones(5)), refs.amax(torch.ones(5))) == (5, 1)
    assert len(caught) == 1


def test_direct_calls_appear_in_the_profiler(path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        refs.sum(refs.cumsum(torch.ones(5), 0))
    names = [event.name for event in profile.events() if event.name.startswith("primrefs")]
    assert names == ["primrefs::scan", "primrefs::reduce"]


def test_a_forked_data_loader_worker_runs_kernels():
    code = """
refs.sum(x)  # so that the parent has started its threads
options = dict(num_workers=1, multiprocessing_context="fork", timeout=120)
print(*torch.utils.data.DataLoader([x], collate_fn=lambda b: refs.sum(b[0]).item(), **options))
"""
    assert python(code).communicate()[0] == "120000.0\n"


@pytest.mark.parametrize("architecture", ["x86-64", "haswell"])
def test_narrower_instruction_sets(architecture, monkeypatch):
    if "__AVX2__" not in build.toolchain().macros:
        pytest.skip("needs an x86 processor with AVX2")
    monkeypatch.setenv("PRIMREFS_CPU_ARCH", architecture)
    monkeypatch.setattr(build, "toolchain", functools.cache(build.toolchain.__wrapped__))
    monkeypatch.setattr(build, "load", build.load.__wrapped__)
    for layout, op in zip(LAYOUTS, itertools.cycle(OPS)):
        test_layout(layout, op)
    test_our_elementary_functions_are_good_to_a_few_ulps(torch.float32)
    test_our_elementary_functions_are_good_to_a_few_ulps(torch.float64)
    test_every_half_value_loads_and_rounds_as_in_eager(torch.float16, 1)


def test_a_subexpression_of_both_lift_and_combine_is_computed_for_each():
    """The Hessian of a product scans a Monoid in which both compare an argument with 0."""
    x = torch.tensor([1.5, -2.0, 0.0, 3.0, 0.5], dtype=torch.float64)
    for values in (x, x + 0.25):
        expected = torch.func.hessian(torch.prod)(values)
        torch.testing.assert_close(torch.func.hessian(refs.prod)(values), expected)
