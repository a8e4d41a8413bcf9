"""The kth and sort prims, against torch's stable sort."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from primrefs import meta, prims
from primrefs.prims.kernels.cpp import build, select

DTYPES = [
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def awkward(shape, dtype):
    """Any bit pattern, with many ties and both ends of the range."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.3
    count = math.prod(shape)
    values = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    ends = [*meta.dtypes.value_range(dtype), 0, 1]
    special = ends + [-0.0, math.nan, -math.nan] * dtype.is_floating_point
    pool = torch.cat([values, torch.tensor(special * (count // 8), dtype=dtype)])
    return prims.gather(pool, torch.randint(len(pool), (count,)), 0).view(shape)


def check(x, ranks, dim, descending=False):
    values, indices = prims.kth(x, ranks, dim, descending=descending)
    order = x.sort(stable=True, dim=dim, descending=descending).indices
    assert torch.equal(indices, order.gather(dim, ranks))
    assert values.is_contiguous()
    bits = meta.dtypes.bits_dtype(x.dtype)
    expected = x.view(bits).gather(dim, indices)
    assert ((values.view(bits) == expected) | values.isnan() & expected.view(x.dtype).isnan()).all()


def check_lengths(dtype):
    for length in (1, 2, 16, 17, 25, 48, 49, 64, 100, 700, 5000):
        x = awkward((7, length), dtype)
        for descending in (False, True):
            check(x, torch.randint(length, (7, 1)), 1, descending)
            check(x.T.contiguous(), torch.randint(length, (5, 7)), 0, descending)
            check(x, torch.arange(length).expand(7, -1), 1, descending)
            check(x, torch.arange(min(length, 9)).expand(7, -1), 1, descending)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(d, marks=[pytest.mark.slow] * (d in (torch.int16, torch.uint16, torch.int32)))
        for d in DTYPES
    ],
    ids=str,
)
def test_every_dtype(path, dtype):
    check_lengths(dtype)


@pytest.mark.parametrize("vector_bytes", [16, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_narrower_vectors(kernels, monkeypatch, vector_bytes, dtype):
    if vector_bytes >= build.toolchain().vector_bytes:
        pytest.skip("this CPU has nothing wider")
    monkeypatch.setattr(build.Toolchain, "vector_bytes", vector_bytes)
    monkeypatch.setattr(select, "_kernel", select._kernel.__wrapped__)
    check_lengths(dtype)


def test_the_wide_indices_of_rows_past_2_to_the_30(kernels, monkeypatch):
    usual = select._kernel
    monkeypatch.setattr(select, "_kernel", lambda dtype, _: usual(dtype, 8))
    check_lengths(torch.bfloat16)


def test_a_negative_view(path):
    x = torch.randn(100, dtype=torch.complex64).conj().imag
    assert prims.kth(x, torch.tensor([0]), 0)[0] == x.min()


def test_any_strides(kernels):
    @given(st.data())
    def run(data):
        shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 37]), min_size=1, max_size=4))
        strides = [data.draw(st.sampled_from([0, 1, 2, 5, 37, 185])) for _ in shape]
        dim = data.draw(st.integers(0, len(shape) - 1))
        x = awkward((30000,), torch.float32).as_strided(shape, strides, 3)
        picked = [*shape[:dim], data.draw(st.sampled_from([0, 1, 3, 40])), *shape[dim + 1 :]]
        held = [size if data.draw(st.booleans()) else 1 for size in picked]
        check(x, torch.randint(shape[dim], held).expand(picked), dim, data.draw(st.booleans()))

    run()


PATTERNS = {
    "random": lambda i: torch.randn(len(i)),
    "ascending": lambda i: i,
    "descending": lambda i: -i,
    "constant": torch.zeros_like,
    "two values": lambda i: torch.randn(len(i)).sign(),
    "sawtooth": lambda i: i % 64,
    "organ pipe": lambda i: (i - len(i) // 2).abs(),
    "mostly NaN": lambda i: (torch.rand(len(i)) - 0.9).sqrt(),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_long_row_shared_by_threads(kernels, pattern):
    length, threads = 70_001, torch.get_num_threads()
    x = PATTERNS[pattern](torch.arange(float(length)))
    torch.set_num_threads(3)
    try:
        for ranks in ([0], [length // 2, length // 2 + 1], [length - 1], range(50), [60_000, 7]):
            check(x, torch.tensor(ranks), 0, descending=len(ranks) == 50)
    finally:
        torch.set_num_threads(threads)


def test_a_sample_that_misses_is_recovered_from(kernels):
    """A few rows in ten thousand have a sample whose bracket misses the rank."""
    x = torch.randperm(5000).float().expand(100_000, -1)
    ranks = torch.randint(5000, (100_000, 1))
    assert torch.equal(prims.kth(x, ranks, 1)[0], ranks.float())


@pytest.mark.parametrize("descending", [False, True])
def test_sort(path, descending):
    x = awkward((3, 50, 40), torch.float32).transpose(0, 2)
    for dim in range(3):
        actual = prims.sort(x, dim, descending=descending)
        expected = x.sort(stable=True, dim=dim, descending=descending)
        torch.testing.assert_close(actual, tuple(expected), rtol=0, atol=0, equal_nan=True)
        assert all(result.is_contiguous() for result in actual)


@pytest.mark.parametrize("rank", [-1, 3, 2**32])
def test_a_rank_outside_the_row_is_refused(path, rank):
    with pytest.raises(RuntimeError, match=r"prims.kth\(\): a rank lies outside a row of 3"):
        prims.kth(torch.zeros(2, 3), torch.tensor([[0], [rank]]), 1)


@pytest.mark.parametrize("length", [10, 5000])
def test_ranks_must_be_less_than_rank_bound(path, length):
    x = torch.arange(float(length)).flip(0)
    assert prims.kth(x, torch.tensor([3, 0]), 0, rank_bound=4)[0].tolist() == [3, 0]
    assert prims.kth(x, torch.tensor([9]), 0, rank_bound=2 * length)[0].tolist() == [9]
    with pytest.raises(RuntimeError, match=r"prims.kth\(\): expected ranks in \[0, rank_bound=4\)"):
        prims.kth(x, torch.tensor([0, 4]), 0, rank_bound=4)
    with pytest.raises(RuntimeError, match="rank_bound=0"):
        prims.kth(x, torch.tensor([0]), 0, rank_bound=0)
    with pytest.raises(RuntimeError, match=f"outside a row of {length}"):
        prims.kth(x, torch.tensor([length]), 0, rank_bound=2 * length)


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
    ],
    ids=["vmap", "jvp", "grad", "compile"],
)
def test_transforms_keep_rank_bound(transform):
    def select_rank(x, rank):
        ranks = torch.full((*x.shape[:-1], 1), rank)
        return prims.kth(x, ranks, x.ndim - 1, rank_bound=x.shape[-1] // 2)[0]

    x = torch.randn(3, 10)
    expected = transform(lambda x: x.sort(-1).values[..., 4:5])(x)
    torch.testing.assert_close(transform(lambda x: select_rank(x, 4))(x), expected)
    with pytest.raises(RuntimeError, match="rank_bound=5"):
        transform(lambda x: select_rank(x, 5))(x)


def test_the_op_accepts_the_arguments_of_programs_exported_without_rank_bound():
    values, _ = torch.ops.primrefs.kth(torch.tensor([7, 3, 9]), torch.tensor([2]), 0, False)
    assert values.tolist() == [9]


def test_prims_are_strict():
    x = torch.zeros(2, 3)
    with pytest.raises(TypeError, match="ranks has dtype int32"):
        prims.kth(x, torch.zeros(2, 1, dtype=torch.int32), 1)
    with pytest.raises(RuntimeError, match="broadcast ranks"):
        prims.kth(x, torch.zeros(1, 1, dtype=torch.int64), 1)
    with pytest.raises(ValueError, match="expected rank_bound >= 0, but got -1"):
        prims.kth(x, torch.zeros(2, 1, dtype=torch.int64), 1, rank_bound=-1)
    with pytest.raises(TypeError, match="rank_bound must be an int"):
        prims.kth(x, torch.zeros(2, 1, dtype=torch.int64), 1, rank_bound=1.5)
    with pytest.raises(IndexError, match="count dims from the front"):
        prims.sort(x, -1)
    with pytest.raises(NotImplementedError, match="complex64"):
        prims.sort(x.cfloat(), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: prims.kth(x, torch.tensor([[1, 1], [3, 0]]), 1)[0],
        lambda x: prims.sort(x, 0, descending=True)[0],
    ],
)
def test_derivatives(function):
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)
    batch = torch.randn(3, 2, 4)
    assert torch.equal(torch.vmap(function)(batch), torch.stack([*map(function, batch)]))
