"""Real tensors and every kind of shape inference agree with eager on odd calls."""

import itertools
import random

import pytest
import sympy
import torch
from odd_calls import ARGUMENTS, odd_calls
from outcomes import attempt, describe, eager_of, is_comparable, ref_of
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from primrefs import refs
from primrefs.meta import TensorMeta, dense_strides, dtypes, sizes

pytestmark = pytest.mark.usefixtures("portable")

# These cost more, so by default they get a sample of the calls.
SAMPLE = 40
each_op = pytest.mark.parametrize("name", ARGUMENTS)


def on_real(ref, call):
    return describe(attempt(ref, call.input(), **call.kwargs))


def on_meta_device(ref, call):
    return describe(attempt(ref, call.input().to("meta"), **call.kwargs))


def on_fake(ref, call):
    x = call.input()
    with FakeTensorMode() as mode:
        return describe(attempt(ref, mode.from_tensor(x), **call.kwargs))


def with_sizes(call, shape):
    return TensorMeta(shape, call.dtype, dense_strides(shape, call.order))


def on_ints(ref, call):
    return describe(attempt(ref, with_sizes(call, call.shape), **call.kwargs))


def on_symints(ref, call):
    env = ShapeEnv()
    shape = [
        env.create_symintnode(
            env.create_symbol(n, ConstantSource(f"n{d}"), DimDynamic.DYNAMIC), hint=n
        )
        for d, n in enumerate(call.shape)
    ]
    return describe(attempt(ref, with_sizes(call, shape), **call.kwargs), sizes.hint)


SYMBOLS = sympy.symbols("n:4", integer=True, nonnegative=True)


def on_sympy(ref, call):
    """A call that only some sizes make wrong gives a constraint, in place of the exception."""
    shape = [
        symbol if size > 1 else size for symbol, size in zip(SYMBOLS, call.shape, strict=False)
    ]
    values = dict(zip(SYMBOLS, call.shape, strict=False))
    with sizes.collect_constraints() as constraints:
        outcome = attempt(ref, with_sizes(call, shape), **call.kwargs)
    if not all(fact.subs(values) for fact in constraints):
        return Exception
    return describe(outcome, lambda size: int(sympy.sympify(size).subs(values)))


def is_documented_difference(name, call):
    """See docs/semantics.md."""
    is_empty = 0 in call.shape
    if name in ("median", "nanmedian") and not call.kwargs:
        return is_empty and not dtypes.is_inexact(call.dtype)
    if call.dtype in dtypes.STANDARD:
        return False
    return name == "count_nonzero" or is_empty or 1 in call.shape or not call.shape


def disagreements(name, calls, routes):
    found = []
    for call in calls:
        if not is_comparable(name, x := call.input(), call.kwargs):
            continue
        expected = describe(attempt(eager_of(name), x, **call.kwargs))
        for route in routes:
            got = route(ref_of(name), call)
            agrees = got == expected or (got is Exception and isinstance(expected, type))
            if not (agrees or is_documented_difference(name, call)):
                found.append((route.__name__, call, got, expected))
    return found[:3]


ROUTES = [on_real, on_meta_device, on_fake, on_symints, on_sympy]


@each_op
def test_inference_on_ints_agrees_on_every_odd_call(name):
    assert not disagreements(name, odd_calls(name), [on_ints])


@each_op
def test_every_route_agrees_on_a_sample_of_odd_calls(name):
    assert not disagreements(name, random.Random(0).sample(list(odd_calls(name)), SAMPLE), ROUTES)


@pytest.mark.slow
@each_op
def test_every_route_agrees_on_many_odd_calls(name):
    calls = list(odd_calls(name))
    assert not disagreements(name, calls, [on_real])
    assert not disagreements(name, random.Random(1).sample(calls, min(len(calls), 300)), ROUTES)


OUT_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32, torch.complex64]
WITH_OUT = """sum mean nansum nanmean prod amax logsumexp all argmax aminmax max var cumsum softmax
    cummax logcumsumexp linalg.vector_norm norm median mode"""


@pytest.mark.parametrize("name", WITH_OUT.split())
def test_out_follows_eagers_dtype_rules(name):
    def call(function, x, dtype):
        out = torch.empty(0, dtype=dtype)
        if name in ("aminmax", "max", "cummax", "median", "mode"):
            out = out, torch.empty(0, dtype=dtype if name == "aminmax" else torch.int64)
        return attempt(function, x, dim=1, out=out)

    for source, target in itertools.product(OUT_DTYPES, repeat=2):
        x = torch.tensor([[1, 2, 3], [4, 0, 2]]).to(source)
        expected, got = call(eager_of(name), x, target), call(ref_of(name), x, target)
        if name == "logsumexp" and source.is_complex and not target.is_complex:
            assert isinstance(got, RuntimeError)  # eager drops the imaginary part
        elif not isinstance(expected, Exception):
            torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)  # of the input's half
        elif "not implemented for" not in str(expected):  # see docs/semantics.md
            is_unordered = source.is_complex and name in ("argmax", "aminmax", "max")
            assert isinstance(got, TypeError if is_unordered else RuntimeError), (source, target)


def test_out_is_resized_and_keeps_its_strides_if_it_fits():
    x = torch.randn(2, 3, 4)
    fitting = torch.empty(4, 3).t()
    assert refs.sum(x, 0, out=fitting) is fitting and fitting.stride() == (1, 3)
    torch.testing.assert_close(fitting, x.sum(0))
    with pytest.warns(UserWarning, match="was resized"):
        assert refs.sum(x, 0, out=torch.empty(5)).shape == (3, 4)


@pytest.mark.parametrize("name", ["max", "dist"])
def test_two_operands_promote_as_in_eager(name):
    for left, right, shape in itertools.product(OUT_DTYPES, OUT_DTYPES, [(), (3,)]):
        operands = torch.ones(2, 3, dtype=left), torch.ones(shape, dtype=right)
        got, expected = (attempt(f(name), *operands) for f in (ref_of, eager_of))
        assert describe(got) == describe(expected), (left, right, shape)


def test_a_wider_out_gets_its_full_precision():
    x = torch.tensor([6e4, -6e4], dtype=torch.float16)
    assert refs.var(x, out=torch.empty(())).item() == pytest.approx(7.2e9)


def test_a_refused_out_is_left_alone():
    values, indices = torch.full((7,), 5.0), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(RuntimeError):
        refs.max(torch.ones(2, 3), 1, out=(values, indices))
    assert values.tolist() == [5.0] * 7


@each_op
def test_symbolic_sizes_gain_no_guard(name):
    env = ShapeEnv()
    with FakeTensorMode(shape_env=env, static_shapes=False) as mode:
        x = mode.from_tensor(torch.ones(6, 7, requires_grad=True))
        kwargs = {
            "trace": {},
            "group_norm": {"num_groups": 1},
            **{op: {"normalized_shape": x.shape[1:]} for op in ("layer_norm", "rms_norm")},
            **{op: {"k": 2} for op in ("kthvalue", "topk")},
            **{op: {"q": 0.3, "dim": 1} for op in ("quantile", "nanquantile")},
        }.get(name, {"dim": 1})
        result = attempt(ref_of(name), x, **kwargs)[0]
        if result.requires_grad:
            torch.autograd.grad(result, x, torch.ones_like(result))
    assert not [guard.expr for guard in env.guards]


def test_a_real_tensor_may_stand_beside_a_tensor_meta():
    rows = sympy.Symbol("rows", integer=True, nonnegative=True)
    x, weight = TensorMeta((rows, 4), torch.float32), torch.nn.Parameter(torch.ones(4))
    assert refs.layer_norm(x, (4,), weight, bias=weight) == refs.max(x, weight) == x
    assert refs.numpy.sum(x, 1, where=weight > 0, initial=weight[0]).shape == (rows,)
    assert refs.max(weight, x) == refs.max(input=x, other=weight) == x
    assert refs.topk(x, k=torch.tensor(2), dim=torch.tensor(1)).values.shape == (rows, 2)
