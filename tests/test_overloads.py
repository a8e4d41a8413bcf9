"""Every pointwise overload that fusion accepts, in the scalar language, against eager."""

import contextlib
import itertools
import math

import fuzz
import pytest
import torch
from backend_checks import KernelRecorder, compile_with_primrefs
from torch.fx import Graph
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

from primrefs.compiler import overloads
from primrefs.meta import dtypes
from primrefs.prims import portable

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten
DTYPES = sorted(dtypes.ORDERED, key=str)
OVERLOADS = sorted(overloads.FUSIBLE, key=str)
INTEGERS = [0, 1, -1, 2, 3, 7, -8, 100, 127, -128, 200, 255, 2049, 40_000, 2**31 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, 200, 2049, 6e4, 1e-7, 3e38, math.inf, -math.inf]
SCALARS = [
    *(False, True, 0, 1, -1, 2, 3, -2, 200, 256, -129, 2049, 70_000, 2**31, -(2**40), 2**63 - 1),
    *(0.0, -0.0, 1.0, 0.1, 0.5, -0.5, -2.5, 1e-10, 7e4, 1e39, math.inf, -math.inf, math.nan),
]
ALPHAS = [1, 2, 0, -3, 300, 0.1, True]
# Earlier, eager wraps or rejects a clamp bound outside an integer dtype. We follow the latest.
IGNORES_OUT_OF_RANGE_BOUNDS = torch.__version__ >= "2.16"


def make_edge_values(dtype):
    """Return 16 values. The integers wrap into `dtype`."""
    if dtype.is_floating_point:
        return torch.tensor([*FLOATS, math.nan], dtype=torch.float64).to(dtype)
    return torch.tensor(INTEGERS).to(dtype)


def list_choices(overload, index):
    """Return the values to pass for one parameter. Tensors broadcast to all pairs of values."""
    parameter = overload._schema.arguments[index]
    shape = (16, 1) if index % 2 else (1, 16)
    tensors = [make_edge_values(dtype).view(shape) for dtype in DTYPES]
    match parameter.name, str(parameter.type):
        case "condition", _:
            return [torch.tensor([True, False]).view(2, 1, 1)]
        case "alpha", _:
            return ALPHAS
        case "dtype", _:
            return DTYPES
        case "memory_format", _:
            return [None, torch.contiguous_format]
        case _, "number":
            return SCALARS
    if index == 0 or str(overload._schema.arguments[0].type) == "number":
        return tensors
    # Tracing records `x + 2` as add.Tensor. Eager rejects a number for most other overloads.
    return [*tensors, *(x.flatten()[4] for x in tensors), *SCALARS]


def make_node(overload, args, kwargs, result):
    graph = Graph()

    def make_argument(x):
        if not isinstance(x, torch.Tensor):
            return x
        node = graph.placeholder("x")
        node.meta["val"] = x
        return node

    kwargs = {name: make_argument(x) for name, x in kwargs.items()}
    node = graph.call_function(overload, tuple(map(make_argument, args)), kwargs)
    node.meta["val"] = result
    return node


def find_mismatches(actual, expected, is_exact):
    """Return the mask of the elements that differ, by more than rounding unless `is_exact`."""
    if not expected.is_floating_point():
        return actual != expected
    info = torch.finfo(expected.dtype)
    ulps = 0 if is_exact else 1 if expected.dtype in dtypes.HALVES else 4
    actual, expected = actual.double(), expected.double()
    tolerance = ulps * info.eps * (expected.abs().nan_to_num(0, 0) + info.tiny)
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return ~(is_equal | ((actual - expected).abs() <= tolerance))


def check_call(overload, bound):
    """Return whether the call is fused. If so, assert that its result is eager's."""
    parameters = overload._schema.arguments
    args = [bound[x.name] for x in parameters if x.name in bound and not x.kwarg_only]
    kwargs = {x.name: bound[x.name] for x in parameters if x.name in bound and x.kwarg_only}
    try:
        expected = overload(*args, **kwargs)
    except (RuntimeError, TypeError):
        return False
    node = make_node(overload, args, kwargs, expected)
    function = overloads.translate_call(node)
    assert function == overloads.translate_call(make_node(overload, (), bound, expected))
    if function is None:
        return False
    operands = [x.meta["val"] for x in node.all_input_nodes]
    (actual,) = portable.evaluator(function.args, function.results, expected.device)(operands)
    assert actual.dtype == expected.dtype
    if overload is aten.erf.default:  # eager's half-precision erf is 0 near 0
        expected = operands[0].to(expected.dtype).double().erf().to(expected.dtype)
    is_uint8_clamp = (overload, expected.dtype) == (aten.clamp_min.default, torch.uint8)
    if is_uint8_clamp and not IGNORES_OUT_OF_RANGE_BOUNDS:
        expected = overload(operands[0].long(), bound["min"]).to(expected.dtype)
    mismatches = find_mismatches(actual, expected, is_exact=overload in overloads.EXACT)
    if mismatches.any():
        described = {name: getattr(x, "dtype", x) for name, x in bound.items()}
        samples = [x.expand_as(expected)[mismatches][:4] for x in (*operands, actual, expected)]
        pytest.fail(f"{overload}({described}): operands, actual and expected are {samples}")
    return True


def list_calls(overload):
    names = [x.name for x in overload._schema.arguments]
    for values in itertools.product(*(list_choices(overload, i) for i in range(len(names)))):
        yield dict(zip(names, values, strict=True))


@pytest.mark.parametrize("overload", OVERLOADS, ids=str)
def test_all_dtypes_and_scalars(overload):
    assert sum(check_call(overload, bound) for bound in list_calls(overload)) > 0


@pytest.mark.parametrize("overload", [aten.lt.Scalar, aten.div.Tensor, aten.sqrt.default], ids=str)
def test_integers_promote_to_the_default_dtype(overload):
    bound = {"self": torch.tensor([2**24 + 1, 3]), "other": 2**24 + 1.5}
    torch.set_default_dtype(torch.float64)
    try:
        assert check_call(overload, {x.name: bound[x.name] for x in overload._schema.arguments})
    finally:
        torch.set_default_dtype(torch.float32)


def list_sample_calls(op, sample):
    """Return the fusible overloads that an OpInfo sample is traced to, with their arguments."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            names = [x.name for x in overload._schema.arguments]
            calls.append((overload, dict(zip(names, args, strict=False)) | (kwargs or {})))
            return overload(*args, **(kwargs or {}))

    with Recorder(), contextlib.suppress(RuntimeError):
        op(sample.input, *sample.args, **sample.kwargs)
    return [(overload, bound) for overload, bound in calls if overload in overloads.FUSIBLE]


def list_opinfos():
    names = {overload.overloadpacket.__name__ for overload in OVERLOADS}
    variants = ("", "no_rounding_mode")
    return [op for op in op_db if op.name in names and op.variant_test_name in variants]


@pytest.mark.parametrize("op", list_opinfos(), ids=lambda op: op.full_name)
@pytest.mark.parametrize(
    "list_samples", ["sample_inputs", pytest.param("reference_inputs", marks=pytest.mark.slow)]
)
def test_opinfo_samples(op, list_samples):
    fused_count = 0
    for dtype in sorted(dtypes.ORDERED & op.supported_dtypes("cpu"), key=str):
        for sample in getattr(op, list_samples)("cpu", dtype):
            fused_count += sum(check_call(*call) for call in list_sample_calls(op, sample))
    assert fused_count > 0


def apply_mixed_dtype_ops(x, image, codes, mask):
    return [
        torch.add(codes, image, alpha=2),
        torch.add(x, image, alpha=2),
        aten.sub.Scalar(codes, 2, 3),
        aten.sub.Scalar(x, 2, 3),
        aten.add.Scalar(codes, 2, 3),
        image.clamp(-3, 256) if IGNORES_OUT_OF_RANGE_BOUNDS else image,
        image.sub(300) > 200,
        codes.add(mask, alpha=300),
        mask.add(x > 0, alpha=2),
        torch.where(mask, image, x),
        aten.bitwise_left_shift.Scalar_Tensor(3, image),
        x.abs().half().pow(-0.5),
    ]


def test_fused_kernels_match_eager():
    """The maximum of a row of two equal elements is the element."""

    def function(*inputs):
        return [y.amax(1) for y in apply_mixed_dtype_ops(*inputs)]

    columns = map(make_edge_values, [torch.float32, torch.uint8, torch.int16, torch.bool])
    inputs = [x.unsqueeze(1).repeat(1, 2) for x in columns]
    recorder = KernelRecorder()
    with fuzz.lower_size_thresholds():
        options = {"post_grad_custom_post_pass": recorder}
        actual = compile_with_primrefs(function, options=options)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), equal_nan=True)
    assert max(kernel.operands for kernel in recorder.kernels) >= 3
