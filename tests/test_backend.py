"""torch.compile(backend="primrefs") on small inputs, which Inductor's lowering takes."""

import logging
import re
import subprocess
import sys
import unittest
import uuid

import pytest
import torch
import torch.nn.functional as F
from backend_checks import assert_matches_float64
from faults import FAULTS
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from primrefs import compiler, refs
from primrefs.prims.kernels import backends

HUGE = torch.tensor([3e25, 4e25])


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    counters.clear()


def compiled(function, **kwargs):
    return torch.compile(function, backend="primrefs", fullgraph=True, **kwargs)


def cold_cache():
    return torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)


def test_values_and_gradients_are_ours_even_through_composites():
    x = HUGE.clone().requires_grad_()
    norm = compiled(lambda x: x.norm())(x)
    torch.testing.assert_close(norm, torch.tensor(5e25))
    torch.testing.assert_close(torch.autograd.grad(norm, x)[0], torch.tensor([0.6, 0.8]))


def test_inference_mode_reaches_the_refs():
    with torch.inference_mode():
        got = compiled(lambda x: (x.norm(), x.std(), (x * 6e12).nanmean()))(HUGE)
    torch.testing.assert_close(torch.stack(got), torch.tensor([5e25, 7.0710678e24, 2.1e38]))


def test_a_stock_compile_afterwards_is_untouched():
    table = compiler.decompositions()
    before = {op: dict(op.py_kernels) for op in table}
    assert compiled(torch.linalg.vector_norm)(HUGE).isfinite()
    with pytest.raises(RuntimeError, match=r"argmax\(\): the input has dtype bool"):
        compiled(lambda x: (x > 0).argmax())(HUGE)
    assert before == {op: dict(op.py_kernels) for op in table}
    torch.compiler.reset()
    assert torch.compile(torch.linalg.vector_norm)(HUGE).isinf()


@pytest.mark.parametrize(
    ("requires_grad", "in_region"), [(False, False), (True, False), (False, True)]
)
def test_attention_is_still_fused(requires_grad, in_region):
    def attention(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(v)

    region = torch.compiler.nested_compile_region(attention)
    function = (lambda *x: region(*x) + region(*x[::-1])) if in_region else attention

    inputs = [torch.randn(2, 2, 8, 16, requires_grad=requires_grad) for _ in range(3)]
    with cold_cache():
        got, expected = compiled(function)(*inputs), function(*inputs)
    torch.testing.assert_close(got, expected)
    assert counters["inductor"]["fuse_attention"] > 0
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (got, expected)))


def test_mode_and_options_reach_inductor():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    torch.testing.assert_close(compiled(torch.sum, options=options)(HUGE), HUGE.sum())
    assert len(seen) == 1
    torch.testing.assert_close(compiled(torch.amax, mode="reduce-overhead")(HUGE), HUGE[1])
    with pytest.raises(RuntimeError, match="no_such_option"):
        compiled(torch.amin, options={"no_such_option": 1})(HUGE)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch.compile has no name")
def test_a_named_compile_runs():
    torch.testing.assert_close(compiled(torch.norm, name="length")(HUGE), torch.tensor(5e25))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Inductor has no such pass")
def test_an_inference_aware_pass_gets_its_argument():
    seen = []

    class RecordingPass(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    compiled(torch.sum, options={"post_grad_custom_post_pass": RecordingPass()})(HUGE)
    assert seen == [True]


def test_a_global_option_wins_over_our_default(monkeypatch):
    seen = []

    def compile_and_record(**options):
        torch.compiler.reset()
        compiled(torch.sum, options={"post_grad_custom_post_pass": record, **options})(HUGE)

    def record(_):
        seen.append(inductor_config.emulate_precision_casts)

    compile_and_record()
    compile_and_record(emulate_precision_casts=False)
    compile_and_record()
    assert seen == [True, False, True]
    if torch.__version__ >= "2.16":  # earlier, an option at its default value looks unset
        with inductor_config.patch(emulate_precision_casts=False):
            compile_and_record()
        assert not seen.pop()
    monkeypatch.setenv("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "0")
    compile_and_record()
    assert seen == [True, False, True, False]


def call_each_op(x):
    return x.softmax(1), x.cumsum(1), *x.kthvalue(3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cpp_wrapper_calls_our_ops(dynamic):
    def function(x):
        return *call_each_op(x), x.topk(x.shape[0])[0]

    x = torch.randn(4, 2**15, dtype=torch.float64, requires_grad=True)
    wrapped = compiled(function, dynamic=dynamic, options={"cpp_wrapper": True})
    assert_matches_float64(wrapped, function, [x])


def test_our_ops_appear_in_the_profiler():
    function, x = compiled(call_each_op), torch.randn(4, 2**15)
    expected = function(x)
    with torch.profiler.profile() as profile:
        actual = function(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["primrefs::fused"], counts["primrefs::planned"]) == (1, 2)


def test_the_cache_key_follows_the_availability_of_kernels(monkeypatch):
    def list_our_ops():
        torch.compiler.reset()
        function = compiled(lambda x: x.sum(1))
        _, sources = run_and_get_code(function, torch.ones(4, 2**15))
        return re.findall(r"= torch\.ops\.primrefs\.(\w+)", "".join(sources))

    with cold_cache():
        assert list_our_ops() == ["fused"]
        monkeypatch.setitem(backends.OVERRIDES, "cpu", None)
        assert list_our_ops() == []
        monkeypatch.undo()
        assert list_our_ops() == ["fused"]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.slow
def test_a_fused_call_runs_when_its_kernel_cannot_be_built(monkeypatch):
    def function(x, weight):
        y = x.t() * weight
        return y.softmax(1), y.std(1), y.cumsum(1)

    inputs = [torch.randn(2**15, 3, requires_grad=True), torch.randn(2**15)]
    monkeypatch.setattr(backends, "compile_kernel", lambda spec: None)
    assert_matches_float64(compiled(function), function, inputs)


def statistics(x):
    return (
        *(f(x, 1) for f in (torch.sum, torch.nanmean, torch.std, torch.amax, torch.prod)),
        *(f(x, 1).sum(1) for f in (torch.cumsum, torch.logcumsumexp)),
        *(f(x, 1)[0] for f in (torch.max, torch.median, torch.mode)),
        x.logsumexp(1) + x.norm(dim=1) + refs.quantile(x, 0.3, 1) + x.kthvalue(2, 1)[0],
        (x.softmax(1) * x.cummax(1)[0] + F.layer_norm(x, x.shape[1:]) ** 3).mean(1),
        x.topk(2)[0].sum(1),
    )


def test_a_new_length_does_not_recompile():
    backend = CompileCounterWithBackend("primrefs")
    function = torch.compile(statistics, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(17, 20), (18, 23), (19, 31)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        got, expected = (torch.stack(f(x)) for f in (function, statistics))
        keep = [row for row in range(len(got)) if row != 9]  # mode leaves ties open
        torch.testing.assert_close(got, expected)
        gradients = (torch.autograd.grad(y[keep].sum(), x) for y in (got, expected))
        torch.testing.assert_close(*gradients)
    assert backend.frame_count == 1


def test_refs_out_checkpoint_and_in_place_updates_compile():
    def function(x, out):
        centre = x.mean(1, keepdim=True)
        centre += 1
        torch.amax(x.detach(), 1, out=out)
        return checkpoint(lambda y: refs.var(y.sin() - centre, 0), x, use_reentrant=False)

    x, ours, theirs = torch.randn(3, 4, requires_grad=True), torch.empty(3), torch.empty(3)
    got, expected = compiled(function)(x, ours), function(x, theirs)
    torch.testing.assert_close((got, ours), (expected, theirs))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))


def test_the_choice_is_logged():
    logs = unittest.TestCase().assertLogs("primrefs", logging.INFO)
    with logs as captured, cold_cache():
        compiled(lambda x: x.sum(1).sum())(torch.ones(4, 2**15))
    text = "\n".join(captured.output)
    assert "(4, 32768), float32) goes to our kernel" in text
    assert "(4,), float32) goes to Inductor" in text


CACHE_PROBE = """
import sys, torch
from torch._dynamo.utils import counters

def norm(x):
    return torch.linalg.vector_norm(x, dim=1)

torch.compiler.config.cache_key_tag = sys.argv[1]  # cold, but for torch's own headers
for step in sys.argv[2:]:
    if step == "edit":
        from primrefs.compiler import backend
        backend.source_hash = lambda: "of other sources"
        continue
    torch.compiler.reset()
    counters.clear()
    result = torch.compile(norm, backend=step)(torch.full((2, 2**16), 1e25))
    print(step, bool(result.isfinite().all()), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_caches_serve_a_second_process_and_only_the_right_backend(tmp_path, monkeypatch):
    tag = uuid.uuid4().hex
    monkeypatch.setenv("PRIMREFS_CACHE_DIR", str(tmp_path / "kernels"))

    def run(*steps):
        command = [sys.executable, "-c", CACHE_PROBE, tag, *steps]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    assert run("inductor", "primrefs") == ["inductor False 0", "primrefs True 0"]
    built = {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").rglob("*.so")}
    warm = run("primrefs", "inductor", "edit", "primrefs")
    assert warm == ["primrefs True 1", "inductor False 1", "primrefs True 0"]
    assert built and built == {path: path.stat().st_mtime_ns for path in built}


def test_the_source_hash_follows_every_ref(tmp_path, monkeypatch):
    from primrefs.meta import sources

    (tmp_path / "refs").mkdir()
    monkeypatch.setattr(sources, "__file__", str(tmp_path / "meta" / "sources.py"))
    hashes = set()
    for body in ("return x + 1", "return x + 2"):
        (tmp_path / "refs" / "sums.py").write_text(body)
        hashes.add(sources.source_hash.__wrapped__())
    assert len(hashes) == 2


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_known_fault(fault):
    if fault.name == "inf_norm_no_rows" or (
        torch.__version__ < "2.14" and "quantile" in fault.name
    ):
        pytest.skip("this Dynamo refuses the call before any backend sees it")
    fault.check(torch, compiled, (torch._dynamo.exc.TorchDynamoException,))
