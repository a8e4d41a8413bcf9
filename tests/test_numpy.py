"""refs.numpy beyond the property test: other inputs, the extensions, derivatives and kernels."""

# ruff: noqa: E501, SIM905

import inspect
import math

import numpy as np
import pytest
import sympy
import torch
from expecttest import assert_expected_inline
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from primrefs import meta, refs

front = refs.numpy

SMOOTH = "sum prod mean var std max min ptp average cumsum cumprod".split()
SKIPPING = "nansum nanprod nanmean nanvar nanstd nanmax nanmin nancumsum nancumprod".split()


class Calls(TorchDispatchMode):
    """Records the name and the arguments of each op that makes or reads a tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.promote_types.default:
            self.seen.append((op.name(), args))
        return op(*args, **(kwargs or {}))


def masked_call(name, x, mask):
    start = {"initial": 0.1} if name.endswith(("max", "min")) else {}
    weights = {"weights": torch.arange(1.0, 6.0)} if name == "average" else {}
    return getattr(front, name)(x, axis=1, where=mask, **start, **weights)


def mask_with_two_kept():
    mask = torch.rand(3, 5) < 0.5
    mask[:, 1] = mask[:, 3] = True
    mask[:, 0] = False
    return mask


@pytest.mark.parametrize("name", SMOOTH + SKIPPING)
def test_what_is_masked_reaches_neither_result_nor_gradient(name):
    mask, clean = mask_with_two_kept(), torch.randn(3, 5, dtype=torch.float64)

    def outcome(filler):
        x = torch.where(mask, clean, filler).requires_grad_()
        result = masked_call(name, x, mask)
        return result, torch.autograd.grad(result.square().sum(), x)[0]

    expected = outcome(0.5)
    assert not expected[1][~mask].any()
    for filler in math.nan, math.inf, -math.inf:
        assert_close(outcome(filler), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SMOOTH + SKIPPING)
def test_gradients(name):
    mask, x = mask_with_two_kept(), torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    holes = torch.tensor([0, 0, math.nan if name in SKIPPING else 0, 0, 0])
    assert torch.autograd.gradcheck(
        lambda x: masked_call(name, x + holes, mask), x, check_forward_ad=True, fast_mode=True
    )


def test_a_slice_with_nothing_left_has_no_gradient():
    x = torch.tensor([[math.nan, math.nan], [1.0, 3.0]], requires_grad=True)
    for name in "nanmean", "nanvar", "nanstd", "nanmax":
        (gradient,) = torch.autograd.grad(getattr(front, name)(x, 1).sum(), x)
        assert gradient[0].tolist() == [0, 0]
        assert gradient[1].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_reach_initial_weights_and_mean(dtype):
    def function(x, initial, weights):
        return (
            front.prod(x, 0, initial=initial),
            front.max(x, 1, initial=initial),
            *front.average(x, 1, weights, returned=True),
            front.std(x, 0, mean=weights),
        )

    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 3), (), (3,))]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["nanmean", "nanvar", "nanmax", "nanargmin", "sum", "nancumsum"])
def test_generated_kernels_agree_with_numpy(name, axis, kernels):
    x, mask = torch.randn(67, 131), torch.rand(67, 131) < 0.8
    x[torch.rand(x.shape) < 0.1] = math.nan
    x[~mask] = math.inf
    start = {"initial": -1.0} if name == "nanmax" else {}
    actual = getattr(front, name)(x, axis, where=mask, **start)
    holed = torch.where(mask, x, 0 if name == "sum" else math.nan).double().numpy()
    expected = torch.from_numpy(getattr(np, name)(holed, axis, **start))
    assert_close(actual, expected.to(actual.dtype), equal_nan=True)


def test_masked_nanvar_is_one_prim_and_allocates_no_temporary(kernels):
    x, mask = torch.randn(256, 512), torch.rand(256, 512) < 0.5
    for axis in 0, 1:
        with Calls() as calls:
            front.nanvar(x, axis, where=mask)
        assert [name for name, _ in calls.seen] == ["primrefs::reduce"]
        with torch.profiler.profile(profile_memory=True) as profile:
            front.nanvar(x, axis, where=mask)
        assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.numel()


def test_the_fronts_run_the_same_monoids():
    x = torch.randn(4)
    for name in "sum prod mean nansum nanmean amax amin all any count_nonzero var std".split():
        options = {"correction": 1} if name in ("var", "std") else {}
        with Calls() as calls:
            getattr(refs, name)(x, **options), getattr(front, name)(x, **options)
        of_torch, of_numpy = (args[1] for _, args in calls.seen)
        assert of_torch == of_numpy, name


def test_arrays_lists_and_numbers_are_inputs():
    backwards = np.arange(6, dtype=">i2")[::-1]
    frozen = np.broadcast_to(np.float32(1.5), (2, 2))
    for value in backwards, frozen, [[1, 2.5]], (True, True), 3, 2j, np.uint8(7), range(4), []:
        assert_close(front.sum(value), torch.from_numpy(np.asarray(np.sum(value))))
    x = torch.ones(2, requires_grad=True)
    assert_close(torch.autograd.grad(front.prod([x, 3 * x]), x)[0], torch.full((2,), 18.0))


def test_dtype_is_given_in_any_spelling():
    for dtype in torch.float64, np.float64, np.dtype("f8"), float, "float64":
        assert front.sum([1], dtype=dtype).dtype == torch.float64


def test_argmax_over_several_axes_and_with_a_mask():
    x = torch.randn(3, 4, 5)
    expected = x.transpose(0, 1).flatten(1).argmax(1)
    assert_close(front.argmax(x, (2, 0)), expected)
    assert front.argmax([9, -math.inf, -math.inf], where=[0, 1, 1]) == 1
    assert front.nanargmax([math.nan, -math.inf]) == 1
    assert front.argmin([1j, 1 + 0j, 2j], where=[0, 1, 1]) == 2
    assert front.argmin([1, 2], where=False) == -1


def test_where_on_the_functions_that_numpy_leaves_without():
    x, mask = [4, 9, 0, 2], [True, False, True, True]
    assert front.ptp(x, where=mask) == 4
    assert front.ptp(x, where=False) == 0
    assert front.count_nonzero(x, where=mask) == 2
    assert front.average(x, weights=[1, 5, 1, 2], where=mask) == 2
    assert [t.item() for t in front.average(x, where=mask, returned=True)] == [2, 3]
    assert front.cumsum([x], where=mask).tolist() == [4, 4, 4, 6]
    assert front.cumulative_prod(x, where=mask, include_initial=True).tolist() == [1, 4, 4, 0, 0]


def test_bfloat16_is_accumulated_wide_and_rounded_once():
    x = torch.ones(257, dtype=torch.bfloat16)
    assert front.sum(x, initial=1).item() == 258
    for name in SMOOTH + SKIPPING:
        assert getattr(front, name)(x).dtype == torch.bfloat16
    assert front.add(x, x.half()).dtype == torch.float32
    assert front.add(x, x.char()).dtype == front.add(x, 0.5).dtype == torch.bfloat16


def test_uint64_keeps_its_top_bit():
    x = np.array([2**64 - 1, 1, 2**63], dtype=np.uint64)
    for name in "sum prod max min argmax argmin ptp mean cumsum".split():
        np.testing.assert_array_equal(getattr(front, name)(x).numpy(), getattr(np, name)(x))
    assert front.max(x[1:], initial=2**64 - 2).item() == 2**64 - 2


def test_no_intermediate_leaves_the_range():
    big = torch.tensor([3e38, 3e38, math.nan])
    assert_close(front.nanmean(big), big[0])
    assert_close(front.average(big[:2], weights=big[:2]), big[0])
    assert_close(front.nanstd(big, mean=0), big[0])


@pytest.mark.parametrize("name", [*SMOOTH, *SKIPPING, "argmax", "nanargmin", "all"])
def test_symbolic_shapes(name):
    B, T = sympy.symbols("B T", integer=True, nonnegative=True)
    x, mask = meta.TensorMeta((B, T), torch.float16), meta.TensorMeta((T,), torch.bool)
    options = {"weights": meta.TensorMeta((T,), torch.int8)} if name == "average" else {}
    if "initial" in inspect.signature(getattr(front, name)).parameters:
        options["initial"] = 1
    result = getattr(front, name)(x, 1, where=mask, **options)
    assert result.shape == ((B, T) if "cum" in name else (B,))


def test_errors_in_values_are_not_raised_where_values_cannot_be_read():
    x = torch.tensor([[math.nan, math.nan], [1.0, 2.0]])
    assert torch.vmap(front.nanargmax)(x).tolist() == [-1, 1]


def test_error_messages():
    x = torch.ones(2, 3)
    calls = [
        lambda: front.sum(x, 2),
        lambda: front.prod(x, (1, -1)),
        lambda: front.max(x, where=x > 0),
        lambda: front.nanmin(x[:0]),
        lambda: front.mean(x, where=[True, False]),
        lambda: front.mean(x, where=x),
        lambda: front.sum(x, 0, out=torch.empty(2)),
        lambda: front.sum(x, out=np.zeros(())),
        lambda: front.sum(x, initial=x),
        lambda: front.sum(x, dtype="U3"),
        lambda: front.sum([x, x[0]]),
        lambda: front.sum(np.ma.array([1.0])),
        lambda: front.average(x, 0, weights=x[0]),
        lambda: front.var(x, ddof=1, correction=1),
        lambda: front.var(x, ddof="1"),
        lambda: front.nanargmax(x * math.nan),
    ]
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError)) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(lines),
        """\
AxisError: numpy.sum(): axis 2 is out of bounds for array of dimension 2
ValueError: numpy.prod(): duplicate value in axis (1, -1); list each axis once
ValueError: numpy.max(): where may leave a slice empty; pass initial too
ValueError: numpy.nanmin(): shape (0, 3) is empty along a reduced axis, and the operation has no identity; pass initial
ValueError: numpy.mean(): where has shape (2,); it must broadcast to (2, 3)
TypeError: numpy.mean(): where has dtype float32; convert it to one of bool
ValueError: numpy.sum(): out has shape (2,); pass one of shape (3,)
TypeError: numpy.sum(): expected a tensor, but got ndarray
ValueError: numpy.sum(): initial has shape (2, 3); pass one number
TypeError: numpy.sum(): 'U3' is not a dtype of tensors; use a bool or numeric one
ValueError: numpy.sum(): a list holds tensors of shapes [(2, 3), (3,)]; make them alike
TypeError: numpy.sum(): got a masked array; pass its .data, and where=~array.mask
ValueError: numpy.average(): weights have shape (3,) and the input (2, 3); give them the sizes of axis 0
ValueError: numpy.var(): got ddof=1 and correction=1; pass one
TypeError: numpy.var(): ddof and correction are real numbers, but got '1'
ValueError: numpy.nanargmax(): All-NaN slice encountered; leave it out""",
    )
