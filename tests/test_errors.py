"""What users read when a call is refused."""

# ruff: noqa: E501

from math import inf

import torch
from expecttest import assert_expected_inline
from outcomes import attempt

from primrefs import prims, refs

X = torch.ones(2, 3)


def report(*calls):
    errors = map(attempt, calls)
    return "\n".join(f"{type(error).__name__}: {error}" for error in errors)


def test_bad_dims():
    calls = report(
        lambda: refs.sum(X, 2),
        lambda: refs.var(X, (1, -1)),
        lambda: refs.cumsum(X, 1.0),
        lambda: refs.argmax(X, (0, 1)),
        lambda: refs.amax(X[:, :0], 1),
        lambda: refs.norm(X[:0], -inf),
        lambda: refs.logsumexp(X, ()),
        lambda: refs.layer_norm(X, (2,)),
        lambda: refs.group_norm(X, 2),
        lambda: refs.trace(X[0]),
    )
    assert_expected_inline(
        calls,
        """\
IndexError: sum(): Dimension out of range (expected to be in range of [-2, 1], but got 2)
RuntimeError: var(): dim 1 appears multiple times in the list of dims; list it once
TypeError: cumsum(): dim must be an int, but got 1.0
TypeError: argmax(): dim must be an int, but got (0, 1)
IndexError: amax(): Expected reduction dim 1 to have non-zero size, but the shape is (2, 0) and the operation has no identity; reduce a dim with elements
RuntimeError: norm(): Expected reduction dim 0 to have non-zero size, but the shape is (0, 3) and the operation has no identity; reduce a dim with elements
RuntimeError: logsumexp(): dim=() names no dim; pass (0, 1) to reduce them all
RuntimeError: layer_norm(): shapes (3,) and (2,) differ; normalized_shape must be the end of the input's shape, and that of weight and bias
RuntimeError: group_norm(): 3 channels do not divide into 2 groups; change num_groups
RuntimeError: trace(): expected a matrix, but got shape (3,)""",
    )


def test_bad_dtypes():
    calls = report(
        lambda: refs.mean(X.long()),
        lambda: refs.softmax(X.long(), 0),
        lambda: refs.argmax(X.bool()),
        lambda: refs.sum(X, dtype="float"),
        lambda: refs.linalg.vector_norm(X.double(), dtype=torch.float32),
        lambda: refs.layer_norm(X, (3,), X[0].double()),
    )
    assert_expected_inline(
        calls,
        """\
NotImplementedError: mean(): the mean has dtype int64; convert it to one of bfloat16, complex128, complex32, complex64, float16, float32, float64
NotImplementedError: softmax(): the input has dtype int64; convert it to one of bfloat16, float16, float32, float64
NotImplementedError: argmax(): the input has dtype bool; convert it to one of bfloat16, float16, float32, float64, int16, int32, int64, int8, uint8
TypeError: sum(): dtype must be a torch.dtype, but got 'float'
RuntimeError: linalg.vector_norm(): dtype=torch.float32 must hold the input's torch.float64 and be complex only if that is; convert the input first
RuntimeError: layer_norm(): a weight or bias has dtype float64; convert it to one of float32""",
    )


def test_bad_outs():
    calls = report(
        lambda: refs.amax(X, 0, out=torch.empty(3).double()),
        lambda: refs.sum(X, 0, dtype=torch.float64, out=torch.empty(3)),
        lambda: refs.max(X, 0, out=torch.empty(3)),
        lambda: refs.sum(X, 0, out=torch.empty(3, device="meta")),
        lambda: refs.sum(X.clone().requires_grad_(), 0, out=torch.empty(3)),
    )
    assert_expected_inline(
        calls,
        """\
RuntimeError: amax(): out has dtype float64, but the result is float32; pass an out of that dtype
RuntimeError: sum(): out has dtype float32, but the result is float64; pass an out of that dtype
TypeError: max(): out must be a tuple of 2 tensors
RuntimeError: sum(): out is on meta, but the input on cpu; move it
RuntimeError: sum(): out= does not support automatic differentiation, but an argument requires grad; drop out=, or use torch.no_grad()""",
    )


def test_bad_arguments():
    calls = report(
        lambda: refs.sum([1, 2]),
        lambda: refs.dist(X, 2),
        lambda: refs.sum(X, 0, keepdim=1),
        lambda: refs.sum(X, 0, torch.float64),
        lambda: refs.sum(X, dim=0, axis=1),
        lambda: refs.max(X, keepdim=True),
        lambda: refs.var(X, 0, 2),
        lambda: refs.var(X, correction="1"),
        lambda: refs.var(X, unbiased=True, correction=0),
        lambda: refs.linalg.vector_norm(X, "fro"),
        lambda: refs.norm(X, "nuc"),
    )
    assert_expected_inline(
        calls,
        """\
TypeError: sum(): expected a tensor, but got list
TypeError: dist(): expected a tensor, but got int
TypeError: sum(): keepdim must be True or False, but got 1
TypeError: sum(): keepdim must be True or False, but got torch.float64
TypeError: sum(): got both dim and axis; pass one
TypeError: max(): keepdim needs a dim; pass one, or use amax or amin
TypeError: var(): unbiased is a bool, but got 2; use correction=
TypeError: var(): correction must be a number, but got '1'
TypeError: var(): got both unbiased and correction; pass correction alone
TypeError: linalg.vector_norm(): the order must be a number, but got 'fro'
RuntimeError: norm(): p='nuc' over dim=None is no vector norm; use a number, or linalg.matrix_norm""",
    )


def test_prims_are_strict():
    add = prims.Monoid(torch.add, 0)
    calls = report(
        lambda: prims.reduce(add, X, (-1,)),
        lambda: prims.reduce(add, X, (1, 0)),
        lambda: prims.map(torch.add, X, X[0]),
        lambda: prims.reshape(X, (4,)),
        lambda: prims.slice(X, 1, 2, 2),
        lambda: prims.slice(X, 1, 2, -1),
        lambda: prims.gather(X, X, 0),
        lambda: prims.concatenate([X, X.double()], 0),
    )
    assert_expected_inline(
        calls,
        """\
IndexError: prims.reduce(): dim -1 is not in [0, 2); prims count dims from the front
ValueError: prims.reduce(): dims (1, 0) must be distinct and ascending
RuntimeError: prims.map(): shapes (2, 3) and (3,) differ; broadcast them with broadcast_in_dim
RuntimeError: prims.reshape(): shape (4,) does not hold the elements of shape (2, 3)
IndexError: prims.slice(): 2 elements from 2 do not lie in dim 1 of (2, 3)
IndexError: prims.slice(): -1 elements from 2 do not lie in dim 1 of (2, 3)
TypeError: prims.gather(): the index has dtype float32; convert it to one of int64
TypeError: prims.concatenate(): an operand has dtype float64; convert it to one of float32""",
    )
