"""Each way that torch takes of writing an argument gives what eager gives."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from primrefs import meta, prims, refs

X = torch.tensor([[3.0, -1.0, 2.0, 0.5], [0.0, 4.0, -2.0, 1.5]])
CALLS = {
    "other": lambda ops, x: (ops.max(x, other=-x), ops.min(other=x[0], input=x)),
    "other and out": lambda ops, x: ops.max(x, other=-x, out=torch.empty(2, 4)),
    "x, a, x1": lambda ops, x: (ops.sum(x=x), ops.var(a=x, axis=0), ops.amax(x1=x, keepdims=True)),
    "x2": lambda ops, x: (ops.dist(x1=x, x2=-x), ops.min(x, x2=-x)),
    "input for x": lambda ops, x: (ops.linalg.vector_norm(input=x), ops.linalg.vector_norm(x=x)),
    "Python dtypes": lambda ops, x: [ops.sum(x, dtype=t) for t in (bool, int, float, complex)],
    "dtype by position": lambda ops, x: ops.softmax(x, 0, float),
    "out by position": lambda ops, x: (
        ops.norm(x, 1, 0, False, None, torch.float64),
        (ops.norm(x, 1, 0, False, out := torch.empty(4)), out),
    ),
    "a tensor for dim": lambda ops, x: tuple(ops.max(x, dim=torch.tensor(1))),
    "a tensor for other": lambda ops, x: ops.max(x, torch.tensor(1)),
    "sizes": lambda ops, x: [
        (ops.layer_norm(x, [kind(4)]), ops.rms_norm(x, [kind(4)]), ops.group_norm(x, kind(1)))
        for kind in (np.int64, torch.tensor)
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_like_eager(name):
    assert_close(CALLS[name](refs, X), CALLS[name](torch, X))


@pytest.mark.parametrize("name", ["other", "x, a, x1", "x2", "input for x", "Python dtypes"])
def test_compiled(name):
    torch.compiler.reset()
    function = torch.compile(lambda x: CALLS[name](refs, x), backend="aot_eager", fullgraph=True)
    assert_close(function(X), CALLS[name](torch, X))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: refs.sum(dim=0), "got no input"),
        (lambda: refs.sum(x=X, a=X), "got both x and a"),
        (lambda: refs.softmax(X, 0, float, dtype=float), "got both dtype and dtype"),
        (lambda: refs.max(X, X, keepdim=True), "a second tensor takes no dim or keepdim"),
        (lambda: refs.max(X, 0, other=X), "a second tensor takes no dim or keepdim"),
        (lambda: refs.max(X, other=2), "expected a tensor, but got int"),
        (lambda: refs.group_norm(X, 2.0), "num_groups must be an int, but got 2.0"),
        (lambda: meta.TensorMeta((None, 4), torch.int8), "size .* must be an int, but got None"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_numpy_integers_are_axes():
    assert refs.numpy.cumsum(3, np.int64(0)).tolist() == np.cumsum(3, np.int64(0)).tolist()
    with pytest.raises(TypeError, match="axis must be an int or a tuple of ints"):
        refs.numpy.sum(X, np.array([0, 1]))


def test_numpy_integers_are_sizes():
    two, four = np.array([2, 4])
    assert_close(prims.slice(prims.reshape(X, (four, two)), 0, two, two), X.view(4, 2)[2:])
    result = refs.amax(meta.TensorMeta(np.array([2, 4]), torch.int8), 1)
    assert repr(result) == "TensorMeta((2,), int8)"
