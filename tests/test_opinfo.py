"""PyTorch's own samples and error inputs, through the refs and against eager."""

import math

import pytest
import torch
from odd_calls import DTYPES
from outcomes import attempt, describe, is_comparable, ref_of
from torch.autograd import gradcheck, gradgradcheck
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from primrefs.meta import TensorMeta, dtypes
from primrefs.refs.registry import REFS

pytestmark = [pytest.mark.usefixtures("portable"), pytest.mark.filterwarnings("ignore")]


def name_of(op):
    return op.name.removeprefix("nn.functional.")


OPS = [op for op in op_db if name_of(op) in REFS and op.variant_test_name != "nuc"]
OPEN_TIES = {"median", "nanmedian", "kthvalue", "mode", "topk"}


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.full_name)


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64)) if dtypes.is_inexact(x.dtype) else x


def assert_no_worse(got, eager, precise):
    """`got` is eager's result, or else at least as near as that to the float64 result."""
    try:
        torch.testing.assert_close(got, eager, equal_nan=True)
    except AssertionError:
        if not dtypes.is_inexact(got.dtype):
            raise
        truth = precise()
        ours, theirs = ((widened(x) - truth).abs().nan_to_num(posinf=1e300) for x in (got, eager))
        assert torch.equal(got.isnan(), truth.isnan())
        assert ours.max() <= theirs.max() + 4 * torch.finfo(got.dtype).eps * truth.abs().max()


def check_sample(op, sample):
    ref, args, kwargs = ref_of(name_of(op)), (sample.input, *sample.args), sample.kwargs
    expected, got = attempt(op.op, *args, **kwargs), attempt(ref, *args, **kwargs)
    assert describe(got) == describe(expected), (sample, got, expected)
    if isinstance(expected, Exception):
        return
    described, described_kwargs = tree_map_only(torch.Tensor, TensorMeta.of, (args, kwargs))
    assert describe(attempt(ref, *described, **described_kwargs)) == describe(expected), sample

    def precise(index):
        wide = {key: value for key, value in kwargs.items() if key != "dtype"}
        wide_args, wide = tree_map_only(torch.Tensor, widened, (args, wide))
        return attempt(op.op, *wide_args, **wide)[index]

    if op.name in OPEN_TIES:  # which of several equal values is indexed is left open
        got, expected = got[:1], expected[:1]
        if op.name == "topk" and sample.args[3:] == (False,):
            got, expected = ([x[0].sort(sample.args[1])[0]] for x in (got, expected))
    if op.name == "logcumsumexp" and got[0].is_complex():  # the branch of the log differs
        turns = ((expected[0] - got[0]).imag / math.tau).nan_to_num().round()
        got = (got[0] + 1j * math.tau * turns,)
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert_no_worse(ours, theirs, lambda index=index: precise(index))


@each(OPS)
def test_samples_agree_with_eager_in_every_dtype(op, record_property):
    count = 0
    for dtype in dtypes.STANDARD | op.supported_dtypes("cpu") & set(DTYPES):
        samples = attempt(list, op.sample_inputs("cpu", dtype))
        if isinstance(samples, Exception):
            assert dtype not in op.supported_dtypes("cpu")
            continue
        for sample in samples:
            if is_comparable(name_of(op), sample.input, sample.kwargs):
                check_sample(op, sample)
                count += 1
    assert count
    record_property("samples", count)


@each([op for op in OPS if op.error_inputs_func])
def test_error_inputs_raise_eagers_type(op, record_property):
    cases = list(op.error_inputs("cpu"))
    for case in cases:
        sample = case.sample_input
        args, kind = (sample.input, *sample.args), case.error_type
        if op.name == "nn.functional.group_norm":  # which checks more than torch.group_norm does
            kind = type(attempt(torch.group_norm, *args, **sample.kwargs))
        with pytest.raises(kind):
            ref_of(name_of(op))(*args, **sample.kwargs)
    record_property("error inputs", len(cases))


def differentiable_calls(op, dtype, most):
    """Functions of a sample's differentiable tensors alone, for `most` evenly spaced samples."""
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    samples = [s for s in samples if s.kwargs.get("dtype") in (None, dtype)]
    for sample in samples[:: -(len(samples) // most + 1)]:
        args = [sample.input, *sample.args]
        places = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor) and x.requires_grad]

        def call(*tensors, args=args, places=places, kwargs=sample.kwargs):
            given = dict(enumerate(args)) | dict(zip(places, tensors, strict=True))
            results = ref_of(name_of(op))(*given.values(), **kwargs)
            return results[0] if op.name.startswith("native_") else results

        yield call, [args[place] for place in places]


@pytest.mark.parametrize("most", [2, pytest.param(10**6, marks=pytest.mark.slow, id="all")])
@each([op for op in OPS if op.supports_autograd])
def test_gradients_match_finite_differences(op, most):
    for dtype in {torch.float64, torch.complex128} & op.supported_backward_dtypes("cpu"):
        for call, tensors in differentiable_calls(op, dtype, most):
            gradcheck(call, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
            gradgradcheck(call, tensors, fast_mode=True, check_fwd_over_rev=True)
