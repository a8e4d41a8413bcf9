"""Every ref under the backend, in each transform and in each kind of subgraph.

The expected results are those of the refs called directly, which test_autograd.py compares with
eager and with finite differences. One graph holds many refs, since a compile is slow.
"""

import inspect
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import compile_with_primrefs, run_with_gradients
from outcomes import as_tuple
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.utils.checkpoint import checkpoint

from primrefs import refs
from primrefs.compiler import lowering
from primrefs.refs.registry import REFS

aten = torch.ops.aten

_WITH_DIM = """amax amin aminmax argmax argmin max min cummax cummin sum nansum prod mean nanmean
    cumsum cumprod all any count_nonzero var std var_mean std_mean logsumexp logcumsumexp softmax
    log_softmax median nanmedian mode norm"""
_WITH_AXIS = """max min amax amin nanmax nanmin argmax argmin nanargmax nanargmin ptp all any
    count_nonzero mean nanmean average var std nanvar nanstd median nanmedian sum prod nansum
    nanprod cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod"""

# For each ref, the torch function that reaches it and a call of either on a [3, 4] tensor.
CALLS = {
    **{name: (getattr(torch, name), lambda f, x: f(x, dim=1)) for name in _WITH_DIM.split()},
    "linalg.vector_norm": (torch.linalg.vector_norm, lambda f, x: (f(x, 3, 0), f(x, -math.inf, 1))),
    "aten.norm": (aten.norm.ScalarOpt_dim, lambda f, x: f(x, 1, [1])),
    "dist": (torch.dist, lambda f, x: f(x, x[0] ** 2)),
    "trace": (torch.trace, lambda f, x: f(x)),
    "aten._softmax": (aten._softmax.default, lambda f, x: f(x, 0, False)),
    "aten._log_softmax": (aten._log_softmax.default, lambda f, x: f(x, 0, False)),
    "layer_norm": (F.layer_norm, lambda f, x: f(x, (4,), x[0], x[1])),
    "native_layer_norm": (torch.native_layer_norm, lambda f, x: f(x, (4,), x[0], x[1], 0.1)[0]),
    "rms_norm": (F.rms_norm, lambda f, x: f(x, (4,), x[0])),
    "group_norm": (F.group_norm, lambda f, x: f(x, 1, x[0], x[1])),
    "native_group_norm": (
        torch.native_group_norm,
        lambda f, x: f(x, x[0], x[1], 3, 4, 1, 1, 0.1)[0],
    ),
    "kthvalue": (torch.kthvalue, lambda f, x: f(x, 2, 1)),
    "topk": (torch.topk, lambda f, x: f(x, 2)),
    # Dynamo's own run of torch's quantiles fails in forward mode, and always on torch 2.11.
    "quantile": (refs.quantile, lambda f, x: f(x, 0.3)),
    "nanquantile": (refs.nanquantile, lambda f, x: f(x, 0.3)),
    **{
        f"numpy.{name}": (getattr(refs.numpy, name), lambda f, x: f(x, axis=1))
        for name in _WITH_AXIS.split()
    },
    **{
        f"numpy.{name}": (getattr(refs.numpy, name), lambda f, x: f(x, 0.3, axis=1))
        for name in ("quantile", "nanquantile", "percentile", "nanpercentile")
    },
    # ATen's has no forward derivative, so Dynamo rejects it before any backend does.
    "linalg._powsum": (REFS["linalg._powsum"].function, lambda f, x: f(x, 3, [1])),
}


def make_function(names, is_direct):
    """Return a function to one number for each name. Its second derivatives are not zero."""
    functions = [REFS[name].function if is_direct else CALLS[name][0] for name in names]
    calls = [CALLS[name][1] for name in names]

    def compute_loss(results):
        vector = torch.cat([y.flatten().double() for y in as_tuple(results)])
        return (vector + torch.arange(vector.shape[0])).sin().sum()

    def function(x):
        pairs = zip(calls, functions, strict=True)
        return torch.stack([compute_loss(call(f, x)) for call, f in pairs])

    return function


def compute_jvp(function, x):
    return jvp(function, (x,), (x.cos(),))[1]


def compute_dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def wrap_in_function(function):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return function(y)

        @staticmethod
        def backward(ctx, cotangent):
            (y,) = ctx.saved_tensors
            return y * (function(y) * cotangent).sum()

    return lambda y: Scaled.apply(y)


def call_in_loop(function, x):
    def step(count, total):
        return count + 1, total + function(x + count)

    start = torch.zeros((), dtype=torch.int64), function(x)
    return torch.while_loop(lambda count, _: count < 2, step, start)[1]


def call_twice(region):
    return lambda x: region(x) + region(x.sin())


# Each takes a function, and returns the function to compile.
TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: compute_jvp(f, x),
    "dual": lambda f: lambda x: compute_dual_tangent(f, x),
    "nested_jvp": lambda f: lambda x: compute_jvp(lambda y: compute_jvp(f, y), x),
    "vmap": lambda f: lambda x: vmap(f, 2)(torch.stack([x, x.cos()], 2)),
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(lambda x: f(x).sum()),
}
# Each has the function to compile, and an equivalent with no subgraph.
SUBGRAPHS = {
    "checkpoint": (lambda f: lambda x: checkpoint(f, x, use_reentrant=False), lambda f: f),
    "cond": (
        lambda f: lambda x: torch.cond(x[0, 0] == x[0, 0], f, lambda y: f(y) * 0, (x,)),
        lambda f: f,
    ),
    "region": (lambda f: call_twice(torch.compiler.nested_compile_region(f)), call_twice),
    "function": (wrap_in_function, wrap_in_function),
    "while_loop": (
        lambda f: lambda x: call_in_loop(f, x.detach()),
        lambda f: lambda x: (f(x) * 2 + f(x + 1)).detach(),
    ),
}


def list_cases(kinds, representatives):
    """By default, only `representatives` run. Slow cases cover all refs, with our kernels too."""
    slow = pytest.mark.slow
    cases = [pytest.param(kind, x.split(), False, id=kind) for kind, x in representatives.items()]
    for kind in kinds:
        for index, names in enumerate(itertools.batched(CALLS, 15)):
            cases.append(pytest.param(kind, names, False, id=f"{kind}-{index}", marks=slow))
        names = ["amax", "std", "softmax", "prod"]
        cases.append(pytest.param(kind, names, True, id=f"{kind}-kernels", marks=slow))
    return cases


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()


def assert_same_results(wrap, wrap_expected, names, requires_grad):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=requires_grad)
    compiled = compile_with_primrefs(wrap(make_function(names, is_direct=False)))
    expected = run_with_gradients(wrap_expected(make_function(names, is_direct=True)), [x])
    actual = run_with_gradients(compiled, [x])
    torch.testing.assert_close(actual, expected, msg=lambda message: f"{names}: {message}")


def test_every_reduction_of_floats_has_a_call():
    reductions = {
        name
        for name, ref in REFS.items()
        if not name.startswith("numpy.") or "axis" in inspect.signature(ref.function).parameters
    }
    assert {name for name in reductions if "bitwise" not in name} == CALLS.keys()


@pytest.mark.parametrize(
    ("kind", "names", "uses_kernels"),
    list_cases(
        TRANSFORMS,
        {
            "grad": "amax cumsum",
            "dual": "mean logcumsumexp numpy.sum",
            "nested_jvp": "logsumexp",
            "jacfwd": "softmax median",
            "hessian": "std",
        },
    ),
)
def test_transform(kind, names, uses_kernels, monkeypatch):
    if uses_kernels:
        monkeypatch.setattr(lowering, "SMALLEST_KERNEL", 0)
    assert_same_results(TRANSFORMS[kind], TRANSFORMS[kind], names, requires_grad=False)


@pytest.mark.parametrize(("kind", "names", "uses_kernels"), list_cases(SUBGRAPHS, {}))
def test_subgraph(kind, names, uses_kernels, monkeypatch):
    if uses_kernels:
        monkeypatch.setattr(lowering, "SMALLEST_KERNEL", 0)
    assert_same_results(*SUBGRAPHS[kind], names, requires_grad=True)


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_a_subgraph_reaches_the_refs(kind):
    """Stock's norm of these elements is infinite, and its gradient is 0."""
    wrap, wrap_expected = SUBGRAPHS[kind]
    x = torch.tensor([[3e25, 4e25]], requires_grad=True)
    actual = run_with_gradients(compile_with_primrefs(wrap(lambda y: y.norm(dim=1) / 1e25)), [x])
    expected = run_with_gradients(wrap_expected(lambda y: refs.norm(y, dim=1) / 1e25), [x])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_refs_see_the_dual_level_of_any_backend(backend):
    function = TRANSFORMS["dual"](lambda y: y - refs.mean(y))
    x = torch.tensor([1.0, 2.0, 4.0])
    actual = torch.compile(function, backend=backend, fullgraph=True)(x)
    torch.testing.assert_close(actual, x.cos() - x.cos().mean())


def test_a_dual_input_keeps_its_tangent():
    compiled = torch.compile(lambda y: y - y.mean(), backend="primrefs")
    x = torch.tensor([1.0, 2.0, 4.0])
    compiled(x)
    for compute_tangent in (compute_dual_tangent, compute_jvp):
        torch.testing.assert_close(compute_tangent(compiled, x), x.cos() - x.cos().mean())
