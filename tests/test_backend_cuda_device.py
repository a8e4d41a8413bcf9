"""The backend and direct calls on a GPU."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    apply_llama_norm,
    assert_matches_float64,
    compile_with_primrefs,
    run_with_gradients,
)
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.cpp_extension import CUDA_HOME
from triton_harness import needs_gpu

from primrefs import refs

pytestmark = needs_gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


def make_random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype).requires_grad_()


def make_norm_inputs(shape, parameter_size, parameter_count, dtype):
    parameters = [make_random(parameter_size, dtype=dtype) for _ in range(parameter_count)]
    return make_random(*shape, dtype=dtype), *parameters


def make_logits(dtype):
    targets = torch.randint(-1, 50257, (200,), device=DEVICE)
    targets[::7] = -1
    return make_random(200, 50257, dtype=dtype), targets


def make_distinct(row_count, row_length):
    """Return rows without ties, for which indices and gradients are unique."""
    order = torch.rand(row_count, row_length, device=DEVICE).argsort(1)
    return (order / 1024 - 1).requires_grad_()


def apply_residual_block(x, weight, bias):
    hidden = x + (x.flatten(0, 1) * 0.5).view(x.shape).tanh()
    return hidden + F.layer_norm(hidden, weight.shape, weight, bias)


# Each is a function, and a function that makes its inputs.
PROGRAMS = {
    "sums": (lambda x: (x.sum(1), x.nanmean(0)), lambda: (make_random(1000, 1031),)),
    "extremes": (lambda x: (x.amax(1), *x.min(1)), lambda: (make_distinct(600, 2051),)),
    "moments": (lambda x: (x.std(0), x.norm(dim=1)), lambda: (make_random(3000, 520),)),
    "logsumexp": (lambda x: x.logsumexp(1), lambda: (make_random(33, 1013, 51),)),
    "split softmax": (lambda x: x.softmax(1), lambda: (make_random(3, 400_003),)),
    "bfloat16 softmax": (
        lambda x: (x * 0.5).softmax(1),
        lambda: (make_random(600, 4096, dtype=torch.bfloat16),),
    ),
    "scans": (
        lambda x: ((x * 2).cumsum(1), x.cummax(1).values),
        lambda: (make_distinct(300, 2051),),
    ),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), lambda: (make_random(300, 1000),)),
    "selection": (
        lambda x: (*x.topk(8), x.median(1).values),
        lambda: (make_distinct(64, 9001),),
    ),
    "layer_norm": (
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda: make_norm_inputs((4099, 768), 768, 2, torch.bfloat16),
    ),
    "residual layer_norm": (
        apply_residual_block,
        lambda: make_norm_inputs((8, 300, 1000), 1000, 2, torch.float32),
    ),
    "rms_norm": (
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        lambda: make_norm_inputs((1000, 4096), 4096, 1, torch.float32),
    ),
    "llama norm": (apply_llama_norm, lambda: make_norm_inputs((999, 2048), 2048, 1, torch.float16)),
    "group_norm": (
        lambda x, weight, bias: F.group_norm(x, 8, weight, bias),
        lambda: make_norm_inputs((6, 80, 48, 48), 80, 2, torch.float32),
    ),
    "cross_entropy": (
        lambda x, targets: F.cross_entropy(x, targets, ignore_index=-1),
        lambda: make_logits(torch.float32),
    ),
    "cross_entropy of a cast": (
        lambda x, targets: F.cross_entropy(x.float(), targets, ignore_index=-1),
        lambda: make_logits(torch.bfloat16),
    ),
}


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_accurate_reproducible_and_asynchronous(name):
    function, make_inputs = PROGRAMS[name]
    compiled, inputs = compile_with_primrefs(function), make_inputs()
    assert_matches_float64(compiled, function, inputs)
    with forbid_synchronization():
        first, second = (run_with_gradients(compiled, inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def compute_statistics(x, namespace=torch):
    return namespace.logsumexp(x, 1), namespace.cumsum(x, 1), namespace.topk(x, 50, 1)[0]


def make_rows(row_count=64, row_length=20_011):
    return torch.randn(row_count, row_length, device=DEVICE)


def assert_statistics_match(function, x):
    assert_matches_float64(function, compute_statistics, [x])


def test_wrapper_launches_the_kernels_itself():
    compiled = compile_with_primrefs(compute_statistics)
    _, (wrapper,) = run_and_get_code(compiled, make_rows())
    assert len(re.findall(r"primrefs_\w+\.run\(", wrapper)) >= 3
    assert "= torch.ops.primrefs" not in wrapper


@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_replays_a_cuda_graph(dynamic):
    compiled = compile_with_primrefs(compute_statistics, mode="reduce-overhead", dynamic=dynamic)
    for _ in range(4):
        assert_statistics_match(compiled, make_rows())
    assert not counters["inductor"]["cudagraph_skips"]


def test_reduce_overhead_with_backward():
    function, make_inputs = PROGRAMS["layer_norm"]
    compiled = compile_with_primrefs(function, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches_float64(compiled, function, make_inputs())
    assert not counters["inductor"]["cudagraph_skips"]


def test_direct_calls_in_a_cuda_graph_give_the_same_bits():
    x, graph = make_rows(), torch.cuda.CUDAGraph()
    compute_statistics(x, refs)
    with torch.cuda.graph(graph):
        captured = compute_statistics(x, refs)
    x.copy_(make_rows())
    graph.replay()
    with forbid_synchronization():
        direct = compute_statistics(x, refs)
    torch.testing.assert_close(captured, direct, rtol=0, atol=0)
    assert_statistics_match(lambda _: captured, x)


def test_max_autotune():
    compiled = compile_with_primrefs(compute_statistics, mode="max-autotune-no-cudagraphs")
    assert_statistics_match(compiled, make_rows())


@pytest.mark.skipif(CUDA_HOME is None, reason="the C++ wrapper needs the CUDA toolkit")
def test_cpp_wrapper():
    compiled = compile_with_primrefs(compute_statistics, options={"cpp_wrapper": True})
    assert_statistics_match(compiled, make_rows())


def test_dynamic_shapes():
    def function(x):
        return x.softmax(1), x.sum(0), x.cumsum(1)

    compiled = compile_with_primrefs(function, dynamic=True)
    for shape in [(70, 3001), (33, 5000)]:
        assert_matches_float64(compiled, function, [make_random(*shape)])
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_kernels_run_on_the_current_stream(is_compiled):
    def call_refs(x):
        return compute_statistics(x, refs)

    function = compile_with_primrefs(compute_statistics) if is_compiled else call_refs
    source, x = make_rows(), make_rows()
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # so that a kernel on another stream would read the old `x`
        results = function(x.copy_(source))
    torch.cuda.synchronize()
    assert_statistics_match(lambda _: results, source)


@pytest.mark.parametrize("offsets", [(0, 1), (1, 0, 2)], ids=str)
def test_inputs_at_offsets_other_than_the_compiled_one(offsets):
    compiled, storage = compile_with_primrefs(compute_statistics), make_rows(65).flatten()
    for offset in offsets:
        assert_statistics_match(compiled, storage[offset:][: 64 * 20_011].view(64, -1))


def test_misaligned_view_inside_the_graph():
    def function(x):
        return x[1:, 3:].var(1), x[:, 1:-2].softmax(1)

    x = make_rows(300, 4096).half()
    assert_matches_float64(compile_with_primrefs(function), function, [x])


def test_input_of_over_2_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("it needs 12 GiB of GPU memory")
    row_count, row_length = 2**16 + 3, 2**15
    x = torch.zeros(row_count, row_length, device=DEVICE, dtype=torch.bfloat16)
    x[-1, -5] = 3

    def function(x):
        return x.sum(1), x.amax(0), x.argmax(), x.cumsum(1)

    sums, maxima, index, prefix_sums = compile_with_primrefs(function)(x)
    assert sums.nonzero().tolist() == [[row_count - 1]]
    assert maxima.nonzero().tolist() == [[row_length - 5]]
    assert index == x.numel() - 5
    assert prefix_sums[-2:, -6:].tolist() == [[0] * 6, [0] + [3] * 5]
