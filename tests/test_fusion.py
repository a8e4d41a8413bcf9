"""What shares a kernel under the backend, and that the results are still right."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import KernelRecorder, compile_with_primrefs

from primrefs.compiler import lowering, profitability
from primrefs.tools.bench.jobs import JOBS


@pytest.fixture(autouse=True)
def small_inputs_get_kernels(monkeypatch):
    monkeypatch.setattr(lowering, "SMALLEST_KERNEL", 1)
    torch.compiler.reset()


def run(function, *inputs):
    recorder = KernelRecorder()
    options = {"post_grad_custom_post_pass": recorder}
    actual = compile_with_primrefs(function, options=options)(*inputs)
    return actual, [(x.stages, x.rows, x.elements) for x in recorder.kernels]


def residual_stream(x, y):
    hidden = x + y
    return F.rms_norm(hidden, (40,)), hidden


def three_ways(x, _):
    y = x * 2
    return y, y.sum(0), y.amax(1)


# Each with its kernels, as (steps, outputs a row, outputs an element).
PROGRAMS = {
    "producers": (lambda x, y: ((x - y[0]).abs() * (y > 0)).sum(1), [(1, 1, 0)]),
    "siblings": (lambda x, _: (x.var(0), x.argmax(0), (x > 0).sum(0)), [(1, 3, 0)]),
    "softmax": (lambda x, y: (x * 0.5 + y).softmax(1), [(1, 0, 1)]),
    "outer softmax": (lambda x, _: x.log_softmax(0), [(1, 0, 1)]),
    "two passes": (lambda x, _: (x - x.mean(1, keepdim=True)).abs().amax(1), [(2, 1, 0)]),
    "layer norm": (lambda x, y: F.layer_norm(x + y, (40,), y[0]), [(1, 0, 1)]),
    "residual stream": (residual_stream, [(1, 0, 2)]),
    "permuted": (lambda x, y: (x.t() + y.t()).argmin(), [(1, 1, 0)]),
    "other dims": (three_ways, [(1, 1, 1), (1, 1, 0)]),
    "across rows": (lambda x, y: (x - x.mean(1) @ y).sum(1), [(1, 1, 0), (1, 1, 0)]),
    "misaligned": (lambda x, _: (x[:, :30] - x[:, :30].mean(1)).sum(1), [(1, 1, 0), (1, 1, 0)]),
    "cosine": (lambda x, y: (x.norm(dim=1), y.norm(dim=1), (x * y).sum(1)), [(1, 3, 0)]),
    "covariance": (lambda x, y: ((x - x.mean(0)) * (y - y.mean(0))).sum(0), [(2, 1, 0)]),
    "strangers": (lambda x, y: (x.sum(1), y.sum(1)), [(1, 1, 0), (1, 1, 0)]),
    "rounding": (lambda x, _: (x / x.abs().amax(1, True) * 127).round().trunc(), [(1, 0, 1)]),
    "a product": (lambda x, _: (x.prod(1), x.sum(1)), [(2, 2, 0)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    function, expected_kernels = PROGRAMS[name]
    x, y = torch.randn(2, 30, 40, dtype=torch.float64).unbind()
    got, kernels = run(function, x.clone(), y.clone())
    torch.testing.assert_close(got, function(x, y))
    assert kernels == expected_kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compared_value_is_computed_once(dtype):
    def ties(x):
        y = x.exp() / 3.1
        return (y.sin().abs() < 2) & (y == y.amax(1, keepdim=True))

    x = (torch.rand(50, 70).argsort(1) / 8).to(dtype)
    assert run(ties, x)[0].sum(1).tolist() == [1] * 50
    x.requires_grad_()
    peak, _ = run(lambda x: (x.exp() / 3.1).amax(1), x)
    assert torch.autograd.grad(peak.sum(), x)[0].count_nonzero(1).tolist() == [1] * 50


def test_consumers_that_no_kernel_can_store(monkeypatch):
    monkeypatch.setattr(profitability, "FRESH_MEMORY_BYTES", 1)

    def function(x):
        centred = x - x.amax(1, keepdim=True)
        return centred.frexp(), centred.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2)

    x = torch.randn(30, 40)
    torch.testing.assert_close(run(function, x)[0], function(x), rtol=0, atol=0)


def test_a_term_that_is_the_same_all_along_a_row():
    def function(x):
        product = x.sum(1, keepdim=True) * x.amax(1, keepdim=True)
        return product.expand_as(x).sum(1), (product > 0).long().expand_as(x).sum(1)

    x = torch.randn(30, 40, dtype=torch.float64)
    torch.testing.assert_close(run(function, x)[0], function(x))


def test_an_input_is_read_before_it_is_changed():
    def function(x):
        total = x.sum(1)
        x.mul_(2)
        return total, x.sum(1)

    x = torch.randn(30, 40)
    ours = x.clone()
    torch.testing.assert_close((run(function, ours)[0], ours), (function(x), x))


def test_a_large_input_that_we_cannot_compute_goes_back_to_inductor(monkeypatch):
    monkeypatch.setattr(profitability, "FRESH_MEMORY_BYTES", 1000)
    x = torch.randn(30, 40)
    got, kernels = run(lambda x: x.atan().mean(0), x)
    torch.testing.assert_close(got, x.atan().mean(0))
    assert kernels == []


def test_backward_of_layer_norm_and_cross_entropy(monkeypatch):
    monkeypatch.setattr(profitability, "FRESH_MEMORY_BYTES", 1)

    def loss(x, weight, bias):
        return F.cross_entropy(F.layer_norm(x, (40,), weight, bias), labels) + x.var(0).sum()

    labels = torch.randint(40, (30,))
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(30, 40), (40,), (40,)]]
    got, expected = run(loss, *inputs)[0], loss(*inputs)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs)) for y in (got, expected)))


@pytest.mark.parametrize("name", JOBS)
def test_job(name):
    function, inputs = JOBS[name](0.03)
    got, expected = torch.compile(function, backend="primrefs")(*inputs), function(*inputs)
    is_half = inputs[0].dtype == torch.bfloat16
    tolerances = {"rtol": 1.6e-2, "atol": 1e-3} if is_half else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_residual_stream_saves_no_more_than_stock(dtype):
    def blocks(x, matrix, weight):
        for _ in range(2):
            x = x + F.layer_norm(x.float(), (256,), weight).to(dtype) @ matrix
        return x

    inputs = torch.randn(300, 256, dtype=dtype), torch.randn(256, 256, dtype=dtype), torch.ones(256)

    def saved_bytes(backend):
        y = torch.compile(blocks, backend=backend)(*(x.requires_grad_() for x in inputs))
        return sum(x.nbytes for x in y.grad_fn.saved_tensors if x.numel() == y.numel())

    assert 0 < saved_bytes("primrefs") <= saved_bytes("inductor")
