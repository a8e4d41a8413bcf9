"""The pointwise ATen overloads that fusion accepts, and their meaning in the scalar language.

tests/test_overloads.py compares each with eager. An overload that is not listed is not fused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..meta import dtypes
from ..prims.scalar import FUNCTIONS, Function, Scalar, ScalarLike, as_scalar
from ..prims.scalar.expr import arguments
from .schema_private import OpOverload, bind_arguments


def get_overloads(packet_names: str, overload_names: str = "default") -> set[OpOverload]:
    packets = (getattr(torch.ops.aten, name) for name in packet_names.split())
    return {getattr(packet, name) for packet in packets for name in overload_names.split()}


CAST: OpOverload = torch.ops.prims.convert_element_type.default
COPIES = {CAST, *get_overloads("clone")}
SUMS = get_overloads("add sub", "Tensor Scalar")
# Every implementation gives these the same bits, in float32 or wider and without `alpha`.
EXACT = {
    *COPIES,
    *SUMS,
    *get_overloads("mul copysign eq ne lt le gt ge", "Tensor Scalar"),
    *get_overloads("neg abs maximum minimum relu isnan isinf sign signbit floor ceil round trunc"),
    *get_overloads("clamp_min clamp_max", "default Tensor"),
    *get_overloads("where", "self"),
    *get_overloads("logical_and logical_or logical_xor logical_not bitwise_not"),
    *get_overloads("bitwise_and bitwise_or bitwise_xor", "Tensor Scalar Scalar_Tensor"),
    *get_overloads("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor"),
}
FUSIBLE = {
    *EXACT,
    *get_overloads("div", "Tensor Scalar"),
    *get_overloads("pow", "Tensor_Tensor Tensor_Scalar Scalar"),
    *get_overloads("reciprocal sqrt rsqrt hypot sigmoid erf exp expm1 log log1p log2 log10"),
    *get_overloads("sin cos sinh cosh tanh"),
}
_EXACT_EXPONENTS = range(-256, 257)  # in both half-precision dtypes


def get_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of a call of an overload, by their schema names."""
    assert isinstance(node.target, OpOverload)
    return bind_arguments(node.target, node.args, node.kwargs)


def is_exact(node: Node) -> bool:
    """Compilers skip half-precision roundings, and may fuse the multiplication by `alpha`."""
    if node.target not in EXACT or node.meta["val"].dtype in dtypes.HALVES:
        return False
    return get_arguments(node).get("alpha", 1) == 1


def _get_common_dtype(bound: Mapping[str, Any], result: Tensor) -> torch.dtype:
    """Return the dtype to which ATen casts the operands. Only a predicate's is not the result's."""
    operands = [x.meta["val"] if isinstance(x, Node) else x for x in bound.values()]
    if result.dtype != torch.bool or "condition" in bound or "alpha" in bound:
        return result.dtype
    return torch.result_type(operands[0], operands[-1])


def _evaluate_sum(
    name: str, result: Tensor, input: Scalar, other: ScalarLike, alpha: float
) -> Scalar | None:
    """Return None for a scaled float: eager uses a fused multiply-add, which we have no op for."""
    if result.is_floating_point() and alpha != 1:
        return None
    # A GPU does not round a Python term to half precision first, and the CPU does.
    if result.dtype in dtypes.HALVES and result.device.type != "cpu":
        input = input.widened()
    return FUNCTIONS[name](input, other, alpha=alpha)


def _evaluate_power(result: Tensor, base: Scalar, exponent: float) -> Scalar:
    """As in eager, a root is special at -0.0 and -inf, and any other `exponent` is rounded."""
    has_roots = (result.dtype, result.device.type) != (torch.float16, "cpu")
    if exponent in (0.5, -0.5) and has_roots:
        return FUNCTIONS["sqrt" if exponent > 0 else "rsqrt"](base)
    if result.dtype in dtypes.HALVES and exponent not in _EXACT_EXPONENTS:
        return base ** as_scalar(exponent, result.dtype)
    return base**exponent


def _evaluate(overload: OpOverload, operands: Sequence[Any], result: Tensor) -> Scalar | None:
    """`operands` are in schema order. Those that are Scalars have been promoted."""
    name = overload.overloadpacket.__name__
    if overload in SUMS:
        return _evaluate_sum(name, result, *operands)
    if overload is torch.ops.aten.pow.Tensor_Scalar:
        return _evaluate_power(result, *operands)
    return FUNCTIONS[name](*operands)


def translate_call(node: Node) -> Function | None:
    """Return what `node` computes from its `all_input_nodes`, or None if it is not fusible."""
    result, inputs = node.meta.get("val"), [x.meta.get("val") for x in node.all_input_nodes]
    if not (isinstance(node.target, OpOverload) and node.target in FUSIBLE):
        return None
    tensors = [x for x in (result, *inputs) if isinstance(x, Tensor) and x.dtype in dtypes.ORDERED]
    if len(tensors) <= len(inputs) or len({x.device for x in tensors}) > 1:
        return None
    result, *inputs = tensors
    # Whether ATen casts a 0-d operand to the common dtype depends on the op and the device.
    if len({x.dtype for x in inputs} - {torch.bool}) > 1 and not all(x.ndim for x in inputs):
        return None
    args = arguments(x.dtype for x in inputs)
    if node.target in COPIES:
        return Function.over(args, [Scalar(args[0]).to(result.dtype).expr])
    bound, scalars = get_arguments(node), dict(zip(node.all_input_nodes, args, strict=True))
    common_dtype = _get_common_dtype(bound, result)
    for name, x in bound.items():
        if isinstance(x, Node):
            bound[name] = Scalar(scalars[x]).to(torch.bool if name == "condition" else common_dtype)
    try:
        computed = _evaluate(node.target, list(bound.values()), result)
    except (RuntimeError, TypeError):  # an argument that the scalar language rejects
        return None
    return None if computed is None else Function.over(args, [computed.to(result.dtype).expr])
