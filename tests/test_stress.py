"""Unusual tensors and unusual settings, in direct calls and through the backend.

test_cpp_kernels.py has the stress on kernels' builds and on processes, and 2**31 elements.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from outcomes import as_tuple, attempt, describe
from torch.autograd import forward_ad

from primrefs import prims, refs
from primrefs.compiler import lowering

ALONG_A_DIM = """sum nansum prod mean nanmean amin aminmax max argmin var std_mean logsumexp softmax
    log_softmax logcumsumexp cumsum cumprod cummax any count_nonzero median mode norm"""
CALLS = {
    **{n: lambda ops, x, n=n: getattr(ops, n)(x, dim=-1) for n in ALONG_A_DIM.split()},
    "vector_norm": lambda ops, x: ops.linalg.vector_norm(x, 3, 0),
    "quantile": lambda ops, x: ops.quantile(x, 0.3, 0),
    "topk": lambda ops, x: ops.topk(x, 1),
    "dist": lambda ops, x: ops.dist(x, x[0]),
    "trace": lambda ops, x: ops.trace(x),
    "layer_norm": lambda ops, x: ops.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda ops, x: ops.rms_norm(x, x.shape[-1:]),
    "group_norm": lambda ops, x: ops.group_norm(x, 1),
}
each_call = pytest.mark.parametrize("name", CALLS)
TIES_ARE_OPEN = ("median", "mode", "topk")


def assert_like_eager(name, x):
    got, expected = (attempt(CALLS[name], ops, x) for ops in (refs, torch))
    if isinstance(expected, Exception):
        assert describe(got) == describe(expected)
        return
    assert describe(got) == describe(expected), got
    if name in TIES_ARE_OPEN:  # and eager's median misreads an expanded dim
        got, expected = got[0], CALLS[name](torch, x.contiguous())[0]
    if name == "logcumsumexp":  # whose complex branch differs
        got, expected = got[0].exp(), expected[0].exp()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def unaligned():
    buffer = bytearray(1) + torch.randn(3, 37).numpy().tobytes()
    return torch.frombuffer(buffer, dtype=torch.float32, offset=1).view(3, 37)


VIEWS = {
    "rank 12": lambda: torch.randn((2,) * 12).permute(torch.randperm(12).tolist()),
    "expanded rows": lambda: torch.randn(37).expand(3, 37),
    "expanded columns": lambda: torch.randn(3, 1).expand(3, 5),
    "overlapping": lambda: torch.randn(50).unfold(0, 37, 2),
    "offset and stepped": lambda: torch.randn(7, 75)[1::2, 1::2],
    "unaligned": unaligned,
    "conjugate": lambda: torch.randn(3, 37, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(3, 37, dtype=torch.complex64).conj().imag,
    "lazy zeros": lambda: torch._efficientzerotensor((3, 37)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, portable):
    for name in CALLS:
        if view != "lazy zeros" or name in ("sum", "var", "cumsum", "softmax"):
            assert_like_eager(name, VIEWS[view]())


@pytest.mark.parametrize("view", VIEWS)
def test_views_by_kernels(view, kernels):
    for name in ("sum", "cumsum", "median", "topk"):
        assert_like_eager(name, VIEWS[view]())


def through_backend(function):
    torch.compiler.reset()
    return torch.compile(function, backend="primrefs")


@pytest.fixture
def compiled_kernels(kernels, monkeypatch):
    """Under the backend too, every reduction runs a generated kernel."""
    monkeypatch.setattr(lowering, "SMALLEST_KERNEL", 1)


@pytest.mark.parametrize("view", VIEWS)
def test_views_through_the_backend(view, compiled_kernels):
    def function(x):
        return x.sum(-1), x.cumsum(-1)

    x = VIEWS[view]()
    torch.testing.assert_close(through_backend(function)(x), function(x))


@each_call
@pytest.mark.parametrize("shape", [(), (1, 1), (3, 1)], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_results_own_their_memory(name, shape, requires_grad):
    x = torch.full(shape, 2.0, dtype=torch.float64, requires_grad=requires_grad)
    results = attempt(CALLS[name], refs, x)
    if isinstance(results, Exception):
        assert isinstance(attempt(CALLS[name], torch, x), Exception)
    else:
        pointers = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        assert len(set(pointers)) == len(pointers)


@pytest.mark.parametrize("name", ["cumsum", "softmax"])
def test_out_may_alias_the_input(name, path):
    x = torch.randn(5, 5)
    expected = getattr(torch, name)(x, 1)
    torch.testing.assert_close(getattr(refs, name)(y := x.clone(), 1, out=y), expected)
    torch.testing.assert_close(getattr(refs, name)(y := x.clone(), 1, out=y.t()), expected)


def test_out_may_alias_the_input_through_the_backend(compiled_kernels):
    x = torch.randn(5, 5)
    expected = x.cumsum(1).softmax(1)
    through_backend(lambda x: refs.softmax(torch.cumsum(x, 1, out=x), 1, out=x))(x)
    torch.testing.assert_close(x, expected)


def test_out_may_be_part_of_the_input():
    x = torch.randn(4, 4)
    expected = x.var(1)
    torch.testing.assert_close(refs.var(x, 1, out=x[0]), expected)


def test_an_out_that_cannot_hold_the_result_is_refused():
    x = torch.ones(4, 4)
    with pytest.raises(RuntimeError, match="out is the input"):
        refs.sum(x, 0, out=x)
    with pytest.raises(RuntimeError, match="single memory location"):
        refs.sum(x, 0, out=x[0, :1].expand(4))
    assert torch.equal(x, torch.ones(4, 4))


@each_call
@pytest.mark.parametrize("changed", ["input", "result"])
def test_a_change_in_place_before_backward_is_harmless_or_refused(name, changed):
    leaf = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    reference = as_tuple(CALLS["amin" if name == "aminmax" else name](torch, leaf))[0]
    x = leaf.clone()
    result = as_tuple(CALLS[name](refs, x))[0]
    assert result.requires_grad == reference.requires_grad
    if not result.requires_grad:
        return
    (x if changed == "input" else result).mul_(-3)
    weights = torch.randn_like(result)
    got = attempt(torch.autograd.grad, result, leaf, weights)
    if isinstance(got, Exception):
        assert "modified by an inplace operation" in str(got)
        assert name not in ("sum", "mean", "cumsum", "trace"), "these need nothing saved"
    else:
        expected = torch.autograd.grad(reference, leaf, weights * (1 if changed == "input" else -3))
        torch.testing.assert_close(got, expected)


@each_call
def test_gradients_accumulate_and_can_be_changed(name):
    x = torch.randn(4, 4, requires_grad=True)
    result = as_tuple(CALLS[name](refs, x))[0]
    if result.requires_grad:
        weights = torch.ones_like(result)
        result.backward(weights, retain_graph=True)
        first = x.grad.mul_(2).clone()
        result.backward(weights)
        torch.testing.assert_close(x.grad, 1.5 * first)
        assert weights.eq(1).all()


@each_call
def test_autocast_gives_eagers_dtypes(name):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = torch.randn(4, 4).to(dtype).requires_grad_()
        with torch.autocast("cpu"):
            got, expected = (attempt(CALLS[name], ops, x) for ops in (refs, torch))
            assert describe(got) == describe(expected), got
            if got[0].requires_grad:
                assert torch.autograd.grad(got[0].sum(), x)[0].dtype == dtype


def test_autocast_through_the_backend():
    def function(x):
        return x.sum(1), x.prod(1), refs.prod(x, 0), refs.softmax(x, 1)

    x = torch.randn(4, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        torch.testing.assert_close(through_backend(function)(x), function(x))


def test_prims_ignore_autocast():
    x = torch.ones(2, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert prims.concatenate([x, x], 0).dtype == torch.float16


@each_call
def test_inference_mode_leaves_nothing_behind(name, portable):
    """A plan first made under inference mode serves training afterwards."""
    x = torch.randn(4, 5, requires_grad=True)
    with torch.inference_mode():
        assert_like_eager(name, x)
        assert_like_eager(name, x.clone())
    assert_like_eager(name, x)
    assert not as_tuple(CALLS[name](refs, x.detach()))[0].is_inference()


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.device("meta"),
        forward_ad.dual_level,
        torch.autograd.set_detect_anomaly,
        torch.autograd.graph.save_on_cpu,
    ],
    ids=["default device", "dual level", "anomaly detection", "saved tensor hooks"],
)
def test_ambient_settings_change_nothing(setting, portable):
    x = torch.randn(4, 5, requires_grad=True)
    with setting(True) if setting is torch.autograd.set_detect_anomaly else setting():
        for name in CALLS:
            assert_like_eager(name, x)
            if (result := as_tuple(CALLS[name](refs, x))[0]).requires_grad:
                result.sum().backward()
    assert x.grad.isfinite().all()


def test_the_default_dtype_is_read_at_each_call(request):
    x = torch.arange(3)
    assert refs.logsumexp(x, 0).dtype == torch.float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    torch.testing.assert_close(refs.logsumexp(x, 0), torch.logsumexp(x, 0))


def test_threads_trace_and_run_at_once(portable):
    def work(seed):
        x = torch.randn(4, 9, generator=torch.Generator().manual_seed(seed), requires_grad=True)
        order = 2.25 + seed // 8  # new to the process, so that threads race to trace it
        results = [ops.linalg.vector_norm(ops.cumprod(x, 1), order) for ops in (refs, torch)]
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in results))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))


def test_threads_build_and_run_kernels_at_once(compiled_kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMREFS_CACHE_DIR", str(tmp_path))
    odd = prims.Monoid(torch.add, 0, lambda x: x * 7919)  # whose kernel no other test has built
    total = through_backend(lambda x: x.sum(1))
    total(torch.ones(1100, 1024, dtype=torch.int64))

    def work(seed):
        x = torch.full((1100, 1024), seed)  # large enough that results' memory is reused
        assert torch.equal(prims.scan(odd, x, 1), x.cumsum(1) * 7919)
        assert torch.equal(total(x), x.sum(1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def nested(**options):
    return torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], **options)


NOT_STRIDED = {
    "coo": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "nested": nested,
    "jagged": lambda: nested(layout=torch.jagged),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", NOT_STRIDED)
def test_sparse_and_nested_tensors_keep_their_kernels_through_the_backend(kind):
    def function(x):
        total = x.sum(-1, keepdim=True)
        if kind == "nested":
            return total.to_padded_tensor(0.0)
        return total.values() if kind == "jagged" else total.to_dense()

    x = NOT_STRIDED[kind]()
    torch.testing.assert_close(through_backend(function)(x), function(x))


def test_a_jagged_tensor_has_its_gradient_through_the_backend():
    def function(x):
        return x.softmax(-1).values().square().sum()

    x = nested(layout=torch.jagged, requires_grad=True)
    got, expected = (torch.autograd.grad(f(x), x)[0] for f in (through_backend(function), function))
    torch.testing.assert_close(got.values(), expected.values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", NOT_STRIDED)
@pytest.mark.parametrize("calling", [lambda f: f, through_backend], ids=["direct", "compiled"])
def test_refs_and_prims_refuse_sparse_and_nested_tensors(kind, calling):
    x, dense = NOT_STRIDED[kind](), torch.ones(3, 3)
    for call in (
        lambda: refs.sum(x),
        lambda: refs.numpy.sum(x),
        lambda: refs.dist(dense, x),
        lambda: refs.max(dense, x),
        lambda: refs.sum(dense, 0, out=x),
        lambda: prims.reshape(x, (9,)),
        lambda: prims.map(abs, x),
    ):
        with pytest.raises(NotImplementedError, match="tensors are not supported; use"):
            calling(call)()
