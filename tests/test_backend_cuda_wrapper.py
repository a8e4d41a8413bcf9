"""The wrapper that the backend generates for an H100, and its costs beside stock Inductor's."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cuda_costs import count_cost, count_program_costs
from mock_h100 import build_primrefs_kernels, compile_for_h100
from torch._functorch import partitioners
from torch._inductor.runtime.triton_heuristics import StaticTritonCompileResult
from triton_harness import needs_triton

from primrefs.compiler import gpu_config, triton_wrapper
from primrefs.prims.kernels import backends
from primrefs.prims.kernels.triton import BACKEND, TritonBackend

pytestmark = needs_triton

_PYTHON_OP = "= torch.ops.primrefs."


def list_launches(wrapper):
    return re.findall(r"(\w+)\.run\(", wrapper)


def test_kernels_get_the_static_launcher_and_our_rounding():
    def function(x):
        return (x * x + x).logsumexp(1), x.cumsum(1), x.topk(4)[0]

    (graph,) = compile_for_h100(function, [torch.empty(512, 512)])
    results = build_primrefs_kernels(graph.wrapper)
    assert _PYTHON_OP not in graph.wrapper
    assert len(results) == len(list_launches(graph.wrapper)) == 3
    for result in results:
        assert isinstance(result, StaticTritonCompileResult)
        (metadata,) = Path(result.kernel.cubin_path).parent.glob("primrefs_*.json")
        assert '"enable_fp_fusion": false' in metadata.read_text()
        assert '"enable_reflect_ftz": false' in metadata.read_text()


def test_spec_has_the_strides_and_the_misalignment_of_a_view():
    generate = TritonBackend.generate
    with mock.patch.object(TritonBackend, "generate", autospec=True, side_effect=generate) as spy:
        compile_for_h100(lambda x: x[1:, 3::2].var(1), [torch.empty(300, 4098, dtype=torch.half)])
    spec = spy.call_args.args[1]
    assert (spec.operands[0].strides, spec.misalignments) == ((4098, 2), ((4098 + 3) * 2 % 16,))


@pytest.mark.parametrize(
    ("x", "dynamic"),
    [
        pytest.param(torch.empty(64, 4096), True, id="symbolic sizes"),
        pytest.param(torch.empty(64 * 4096 + 1)[1:].view(64, -1), False, id="unaligned input"),
        pytest.param(torch.empty(64, 4096, dtype=torch.complex64), False, id="complex"),
    ],
)
def test_call_that_stays_a_python_op(x, dynamic):
    (graph,) = compile_for_h100(lambda x: x.logsumexp(1), [x], dynamic=dynamic)
    assert _PYTHON_OP in graph.wrapper
    assert not any("primrefs" in name for name in list_launches(graph.wrapper))


def test_output_follows_the_layout_that_inductor_chooses_for_a_convolution():
    def function(x, weight):
        return F.conv2d(F.conv2d(x, weight).softmax(3), weight)

    inputs = [torch.empty(8, 128, 32, 32), torch.empty(128, 128, 1, 1)]
    emit = mock.patch.object(triton_wrapper, "emit_program", wraps=triton_wrapper.emit_program)
    with emit as spy:
        compile_for_h100(function, inputs, options={"force_layout_optimization": True})
    program = spy.call_args.args[0]
    assert program.results[0].strides == program.operands[0].strides == (2**17, 1, 2**12, 2**7)


def test_cache_key_follows_both_configs():
    keys = {gpu_config.get_cache_key()}
    with mock.patch.object(gpu_config, "CONFIG", replace(gpu_config.CONFIG, launch_bytes=1)):
        keys.add(gpu_config.get_cache_key())
    for num_warps in (2, 8):
        backend = TritonBackend(replace(BACKEND.config, num_warps=num_warps))
        with mock.patch.dict(backends.OVERRIDES, cuda=backend):
            keys.add(gpu_config.get_cache_key())
    assert len(keys) == 4


def test_stock_wrapper_is_the_same_after_a_compile_of_ours():
    def compile_layer_norm(backend):
        x = torch.empty(512, 512, requires_grad=True)
        graphs = compile_for_h100(lambda x: F.layer_norm(x, (512,)), [x], backend)
        return [graph.wrapper.partition("\n")[2] for graph in graphs]  # which has a graph number

    before, get_op_types = compile_layer_norm("inductor"), partitioners.get_default_op_list
    assert compile_layer_norm("primrefs") != before
    assert compile_layer_norm("inductor") == before
    assert partitioners.get_default_op_list is get_op_types


def assert_no_costlier_than_stock(name):
    """The margin is for the state of a row, of which we save more to avoid overflow."""
    actual, stock = count_program_costs(name)
    assert any(launch.name.startswith("primrefs") for launch in actual.launches)
    assert len(actual.launches) <= len(stock.launches)
    assert actual.byte_count <= 1.01 * stock.byte_count


@pytest.mark.parametrize(
    "name",
    [
        "backward/layer_norm_4096",
        "backward/llama_norm_4096",
        "backward/group_norm",
        "backward/cross_entropy_128256",
        "backward/std_outer",
        "jobs/quantize_blocks",
        "matrix/sum/full",
        pytest.param("jobs/grad_health", marks=pytest.mark.slow),
        pytest.param("models/gpt2", marks=pytest.mark.slow),
        pytest.param("models/llama", marks=pytest.mark.slow),
    ],
)
def test_no_more_launches_or_bytes_than_stock(name):
    if name.startswith("models"):
        pytest.importorskip("transformers")
    assert_no_costlier_than_stock(name)


@pytest.mark.parametrize("name", ["layer_norm_4096", "rms_norm_4096", "llama_norm_4096"])
def test_norm_reads_each_tensor_once_in_each_direction(name):
    tensor_bytes = 16384 * 4096 * 2
    assert count_program_costs(f"backward/{name}")[0].byte_count // tensor_bytes == 2 + 3


def test_dropout_before_a_norm_materializes_its_mask_and_not_its_random_numbers():
    def function(x, residual):
        return F.layer_norm(F.dropout(x) + residual, (4096,))

    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    cost = count_cost("primrefs", function, [x, x.clone()])
    assert any(launch.name.startswith("primrefs") for launch in cost.launches)
    assert cost.byte_count // x.numel() == 3 * 2 + 2 * 1


def test_cross_entropy_of_a_sum_writes_nothing_of_full_size():
    def function(x, bias, targets):
        return F.cross_entropy(x + bias, targets)

    x = torch.empty(512, 50257)
    cost = count_cost("primrefs", function, [x, x.clone(), torch.zeros(512, dtype=torch.int64)])
    assert cost.byte_count // x.nbytes == 2
