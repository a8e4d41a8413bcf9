"""Every way of differentiating and batching, on refs against eager and on prims by themselves."""

import math

import pytest
import torch
from outcomes import as_tuple
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from primrefs import prims, refs

pytestmark = pytest.mark.usefixtures("portable")

ALONG_A_DIM = """sum nansum prod mean nanmean amax max var std std_mean logsumexp softmax
    log_softmax logcumsumexp cumsum cumprod cummax median mode"""
CALLS = {
    **{n: lambda ops, x, n=n: getattr(ops, n)(x, dim=1) for n in ALONG_A_DIM.split()},
    # Eager's aminmax has no derivative on torch 2.11.
    "aminmax": lambda ops, x: ops.aminmax(x, dim=1) if ops is refs else (x.amin(1), x.amax(1)),
    **{
        f"norm{p}": lambda ops, x, p=p: ops.linalg.vector_norm(x, p, 0)
        for p in (1, 2, 3, 0.5, -math.inf)
    },
    "prod of all": lambda ops, x: ops.prod(x),
    "median of all": lambda ops, x: ops.median(x),
    "topk": lambda ops, x: ops.topk(x, 2),
    "quantile": lambda ops, x: ops.quantile(x, 0.3, 1),
    "dist": lambda ops, x: ops.dist(x, x[0] ** 2),
    "trace": lambda ops, x: ops.trace(x),
    "layer_norm": lambda ops, x: ops.layer_norm(x, (4,), x[0], x[1]),
    "rms_norm": lambda ops, x: ops.rms_norm(x, (4,), x[0]),
    "group_norm": lambda ops, x: ops.group_norm(x, 1, x[0], x[1]),
}


def loss(name, ops):
    """Not linear, so that every second derivative has something to get wrong."""

    def function(x):
        results = [y for y in as_tuple(CALLS[name](ops, x)) if y.is_floating_point()]
        return sum((y + torch.arange(y.numel()).view(y.shape)).sin().sum() for y in results)

    return function


def by_differences(function, x, step=1e-6):
    steps = step * torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
    slopes = [(function(x + h) - function(x - h)) / (2 * step) for h in steps]
    return torch.stack(slopes, -1).unflatten(-1, x.shape)


def eager_gradient(name):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(name, torch)(x), x)[0]

    return gradient


@pytest.mark.parametrize("name", CALLS)
def test_first_derivatives_by_every_route(name):
    function, batch = loss(name, refs), torch.randn(2, 3, 4, dtype=torch.float64)
    expected = torch.stack([eager_gradient(name)(x) for x in batch])
    torch.testing.assert_close(vmap(grad(function))(batch), expected)
    torch.testing.assert_close(grad(lambda b: vmap(function)(b).sum())(batch), expected)
    torch.testing.assert_close(vmap(jacfwd(function), 2)(batch.permute(1, 2, 0)), expected)


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives_by_every_route(name):
    function, x = loss(name, refs), torch.randn(3, 4, dtype=torch.float64)
    expected = by_differences(eager_gradient(name), x)
    for outer, inner in ((jacfwd, jacfwd), (jacfwd, jacrev), (jacrev, jacfwd), (jacrev, jacrev)):
        torch.testing.assert_close(outer(inner(function))(x), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["prod", "std", "logsumexp", "norm2", "layer_norm", "rms_norm"])
def test_third_derivatives(name):
    function, x = loss(name, refs), torch.randn(3, 4, dtype=torch.float64)
    direction = torch.randn_like(x)
    expected = by_differences(lambda t: hessian(function)(x + t * direction), x.new_zeros(1))
    got = jvp(hessian(function), (x,), (direction,))[1]
    torch.testing.assert_close(got, expected[..., 0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["prod", "cumprod", "norm2", "var", "softmax", "rms_norm"])
def test_second_derivatives_at_zeros(name):
    x = torch.tensor([[0, 2, 3, 1], [0, 0, 3, 1], [1, 2, 0, 5]], dtype=torch.float64)
    expected = by_differences(eager_gradient(name), x)
    torch.testing.assert_close(hessian(loss(name, refs))(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_a_zero_cotangent_still_carries_a_derivative(name):
    """`functional.jvp` differentiates the backward pass at a cotangent of zero."""
    x, direction = torch.randn(2, 3, 4, dtype=torch.float64)
    got = torch.autograd.functional.jvp(loss(name, refs), x, direction, strict=True)[1]
    torch.testing.assert_close(got, (eager_gradient(name)(x) * direction).sum())


def test_the_older_vmap_nests():
    x = torch.randn(3, 4, dtype=torch.float64)
    got = torch.autograd.functional.hessian(loss("cumprod", refs), x, vectorize=True)
    torch.testing.assert_close(got, hessian(loss("cumprod", torch))(x))


DECAY = prims.Monoid(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
HYPOT = prims.Monoid(torch.hypot, 0.0, lambda x, y: x * y)
INDEX = torch.tensor([[2, 0], [1, 1]])
PRIM_CALLS = {
    "map": lambda x, y: prims.map(lambda a, b: (a * b.exp(), a.abs() / b), x, y),
    "reduce": lambda x, y: prims.reduce(HYPOT, (x.real, y.real), (0, 1)),
    "scan": lambda x, y: prims.scan(DECAY, (x, y), 1),
    "reverse scan": lambda x, y: prims.scan(DECAY, (x, y), 0, reverse=True),
    "exclusive scan": lambda x, y: prims.scan(DECAY, (x, y), 1, exclusive=True),
    "convert_element_type": lambda x, y: prims.convert_element_type(x, torch.complex128),
    "broadcast_in_dim": lambda x, y: prims.broadcast_in_dim(x[:1], (2, 4, 3), (1, 2)),
    "reshape": lambda x, y: prims.reshape(x.t(), (6,)),
    "transpose": lambda x, y: prims.transpose(x[None], (2, 0, 1)),
    "slice": lambda x, y: prims.slice(x, 1, 1, 1),
    "concatenate": lambda x, y: prims.concatenate([x, torch.ones_like(x), y], 1),
    "gather": lambda x, y: prims.gather(x, INDEX, 1),
    "scatter_add": lambda x, y: prims.scatter_add(x[:, :2], INDEX, 1, 4),
    "sort": lambda x, y: prims.sort(x.real, 1)[0],
    "kth": lambda x, y: prims.kth(x.real, INDEX, 1)[0],
}


def test_every_differentiable_prim_is_checked():
    assert prims.PRIMS.keys() - PRIM_CALLS.keys() == {"iota"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", PRIM_CALLS)
def test_prims_match_finite_differences(name, dtype):
    call = PRIM_CALLS[name]
    inputs = [torch.randn(2, 3, dtype=dtype, requires_grad=True) for _ in "xy"]
    gradcheck(call, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    gradgradcheck(call, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", PRIM_CALLS)
def test_prims_batch_like_a_loop(name):
    call, xs, y = PRIM_CALLS[name], torch.randn(2, 5, 3), torch.randn(2, 3)
    looped = zip(*(as_tuple(call(x, y)) for x in xs.unbind(1)), strict=True)
    got = as_tuple(vmap(call, (1, None))(xs, y))
    torch.testing.assert_close(got, tuple(map(torch.stack, looped)))


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)], ids=str)
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "logsumexp", "softmax", "cumprod"])
def test_derivatives_of_empty_and_0d_inputs(name, shape):
    def call(x):
        return getattr(refs, name)(x, -1)

    x = torch.randn(shape, requires_grad=True)
    expected = torch.autograd.grad(getattr(torch, name)(x, -1).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(call(x).sum(), x), expected)
    result, tangent = jvp(call, (x,), (torch.ones_like(x),))
    assert tangent.shape == result.shape
