import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from primrefs import compiler, refs
from primrefs.compiler.backward import backward
from primrefs.compiler.tracing import flatten
from primrefs.meta import TensorMeta

B, T = sympy.symbols("B T", integer=True, nonnegative=True)
HELD = torch.linspace(1, 2, 6)


def augmented(x, y):
    total = alias = x.clone()
    total += y.double()
    copy = y.to(y.dtype, copy=True)
    copy *= 2
    return total, alias, copy, y


# Each takes x and y of shape (4, 6), and traces on symbols too.
SYMBOLIC = {
    "method": lambda x, y: x.var(1, correction=0, keepdim=True),
    "function": lambda x, y: torch.logsumexp(input=x, dim=0),
    "ref": lambda x, y: refs.numpy.nanmean(x * y, axis=1),
    "aten": lambda x, y: torch.ops.aten.amax.default(x, [1]),
    "named results": lambda x, y: x.max(-1).values + x.min(dim=-1)[0],
    "operators": lambda x, y: (2 - x) * -y / 3 + abs(x) ** 2 - 1 / (1 + y * y) + x // 2 + x % 2,
    "masks": lambda x, y: torch.where((x > 0) & ~(y >= 0), x, 0).masked_fill(x == y, 1),
    "where method": lambda x, y: x.where(y > 0, y),
    "clamp": lambda x, y: x.clamp(min=y).clamp(-1, 1),
    "rounding mode": lambda x, y: torch.div(x.long() * 5, 2, rounding_mode="trunc"),
    "0-d promotion": lambda x, y: x * y.double().sum(),
    "int promotion": lambda x, y: x.int() * y.amax() + (x > 0).sum() / 2,
    "size": lambda x, y: x.sum(-1) / x.shape[-1] + x.size(0) * y[:, 0] / (x.numel() - 1),
    "root of a size": lambda x, y: x * x.shape[-1] ** -0.5,
    "rms expression": lambda x, y: (
        x * torch.rsqrt(x.float().pow(2).mean(-1, True) + 1e-6).type_as(x)
    ),
    "rms_norm": lambda x, y: F.rms_norm(x, x.shape[-1:], y[0], 1e-6),
    "layer_norm": lambda x, y: F.layer_norm(x, (x.shape[-1],), y[0], y[-1]),
    "softmax": lambda x, y: (
        F.softmax(x, dim=-1) + F.log_softmax(y, 0) + torch.special.softmax(x, 1)
    ),
    "norms": lambda x, y: torch.norm(x, dim=1) + torch.linalg.norm(x, 1, 1) + x.norm(3, 1),
    "normalize": lambda x, y: F.normalize(x)[:, 0] + F.cosine_similarity(x, y),
    "activations": lambda x, y: F.gelu(x) + F.silu(y) + F.relu(x) + F.gelu(y, approximate="tanh"),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y.argmax(1)),
    "order": lambda x, y: (*x.topk(2), *y.sort(1, True), x.argsort(stable=True), x.median()),
    "reshapes": lambda x, y: x.reshape(-1).view(x.shape[1], -1).flatten().unflatten(0, x.shape),
    "unit dims": lambda x, y: x.unsqueeze(1).squeeze(1)[None, ..., None].squeeze(),
    "permutations": lambda x, y: x.T + x.t() + x.mT + y.permute(1, 0) + y.movedim(0, 1),
    "slices": lambda x, y: (x[1:, :-1], x[:, ::2], x[-1], x[..., 1], y.narrow(1, 1, 2)),
    "joins": lambda x, y: (torch.cat([x, y.double()], -1), torch.stack([x, y], 1)),
    "picks": lambda x, y: x.flip(0, 1).gather(1, y.argmax(1, keepdim=True)).expand(-1, 3),
    "axis": lambda x, y: torch.cat([x, y], axis=1).sum(axis=0),
    "aten softmax": lambda x, y: torch.ops.aten._softmax(x, 1, False),
    "properties": lambda x, y: x.data * x.itemsize if x.is_cpu and not x.is_cuda else y,
    "augmented assignment": augmented,
    "fills": lambda x, y: (
        x.new_zeros(3),
        x.new_full(y.shape, 2.5),
        torch.ones_like(x, dtype=torch.int32, device=x.device),
        x.int().masked_fill(y > 0, torch.tensor(1.0)),
    ),
    "nan_to_num": lambda x, y: ((x.half() / 0).nan_to_num(), x.int().nan_to_num()),
    "held operands": lambda x, y: (
        F.layer_norm(x[:, :6].float(), (6,), HELD),
        torch.max(x, torch.tensor(0.0)),
        x.float().quantile(HELD / 2, 1),
    ),
    "no dims to squeeze": lambda x, y: x[:1].squeeze(()),
    "several dims moved": lambda x, y: x[None].movedim((0, 2), (1, 0)),
    "broadcast picks": lambda x, y: x[:1].take_along_dim(y.argsort(1), 1),
    "0-d sort": lambda x, y: x.sum().sort(),
    "shifts": lambda x, y: (1 << (+x > 0).int()) >> 1,
}
CONCRETE = {
    "math on sizes": lambda x, y: x / math.sqrt(x.shape[-1]),
    "held tensor": lambda x, y: HELD * x + F.layer_norm(y.float(), (6,), HELD) - HELD[0],
    "factory": lambda x, y: (x * torch.arange(x.shape[1])).cumsum(1),
    "iteration": lambda x, y: sum(x) / len(x),
    "parts": lambda x, y: (x.chunk(4, -1), x.split(3), y.split([2, 4], 1), x[:0].chunk(2)),
}


def run(graph, *inputs):
    return graph.interpret(inputs, lambda node, operands: node.prim(operands, *node.params))


def inputs(dtype=torch.float32):
    return torch.randn(4, 6).to(dtype), torch.randn(4, 6).to(dtype)


@pytest.mark.parametrize("name", SYMBOLIC | CONCRETE)
def test_the_graph_computes_what_eager_does(name):
    function, tensors = (SYMBOLIC | CONCRETE)[name], inputs()
    got = run(compiler.trace(function, *tensors), *tensors)
    torch.testing.assert_close(got, flatten(function(*tensors)))


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_outputs_are_eagers_once_sizes_are_put_in(name):
    graph = compiler.trace(SYMBOLIC[name], *[TensorMeta((B, T), torch.float16)] * 2)
    at = {B: 4, T: 6}
    got = [(tuple(sympy.S(n).subs(at) for n in x.shape), x.dtype) for x in graph.outputs]
    expected = flatten(SYMBOLIC[name](*inputs(torch.float16)))
    assert got == [(tuple(x.shape), x.dtype) for x in expected]
    assert all(fact.subs(at) for fact in graph.constraints)


@pytest.mark.parametrize("name", ["method", "layer_norm", "softmax", "cross_entropy", "slices"])
def test_the_backward_graph_gives_eagers_gradients(name):
    tensors = [x.requires_grad_() for x in inputs()]
    results = flatten(SYMBOLIC[name](*tensors))
    seeds = [torch.randn_like(x) for x in results]
    expected = torch.autograd.grad(results, tensors, seeds, materialize_grads=True)
    got = run(backward(compiler.trace(SYMBOLIC[name], *tensors)), *tensors, *seeds)
    torch.testing.assert_close(got, list(expected))


def test_constraints():
    x, y = TensorMeta((B, T), torch.float32), TensorMeta((B,), torch.float32)
    assert compiler.trace(lambda x: x.sum(1), x).constraints == []
    assert compiler.trace(lambda x: x.amax(1) + x.amin(1), x).constraints == [T >= 1]
    assert compiler.trace(lambda x: x.topk(5), x).constraints == [sympy.Le(5, T)]
    assert compiler.trace(torch.add, x, y).constraints == [sympy.Eq(T, B)]


def test_a_graph_prints_as_prims_without_dead_ones():
    graph = compiler.trace(lambda x: (x.sum(), x.amax(1) * 2)[1], TensorMeta((B, T), torch.float32))
    assert_expected_inline(
        str(graph),
        """\
graph(x0: float32[B, T]):
    require T >= 1
    v0: float32[B] = prims.reduce(x0, dims=(1,))
        lift(f32) -> a0
        identity() -> -inf:f32
        finish(f32) -> a0
        merge(f32) t0=fold_max(a0); -> t0
    v1: float32[B] = prims.map(v0, contiguous=False)
        map(f32) t0=mul(a0,2.0:f32); -> t0
    return v1""",
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.fft.fft, "fft"),
        (torch.linalg.det, "det"),
        (lambda x: x @ x.T, "matmul"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x.mul_(2), "mul_"),
        (lambda x: F.relu(x, inplace=True), "inplace"),
        (lambda x: x if x.is_sparse else -x, "is_sparse"),
        (lambda x: x.sum().item(), "item"),
        (lambda x: x[x > 0], "indexing"),
        (lambda x: torch.sum(x, 0, out=torch.empty(3)), "sum"),
    ],
)
def test_an_op_that_cannot_be_decomposed_is_named(function, name):
    with pytest.raises(NotImplementedError, match=name):
        compiler.trace(function, TensorMeta((3, 3), torch.float32))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.dot(x, x),
        lambda x: torch.where(x, x, x),
        lambda x: torch.div(x, x, rounding_mode="up"),
        lambda x: x.expand(-1, -1, -1),
        lambda x: x.gather(1, x.argmax(1)),
        lambda x: x.split([1, 1]),
        lambda x: x[:, -7],
    ],
)
def test_what_eager_refuses_is_refused_alike(function):
    x = torch.ones(4, 6)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(x)
    with pytest.raises(eager.type, match=r"^\w+\(\): "):
        compiler.trace(function, x)


def test_bad_calls():
    x = TensorMeta((3, 0), torch.float32)
    with pytest.raises(IndexError, match=r"amax\(\): .* non-zero size"):
        compiler.trace(lambda x: x.amax(1), x)
    with pytest.raises(TypeError, match="torch.where"):  # noqa: RUF043
        compiler.trace(lambda x: x if x.sum() > 0 else -x, x)
    with pytest.raises(TypeError, match="returns tensors, but got 3"):
        compiler.trace(len, x)
    with pytest.raises(TypeError, match="bind other arguments"):
        compiler.trace(torch.sum, x, 1)
    with pytest.raises(TypeError, match="pass the function"):
        compiler.trace(x, x)
