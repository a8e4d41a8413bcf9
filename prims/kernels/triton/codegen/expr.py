"""One scalar op as a Triton expression, with exactly the meaning of the op table.

There are two more ops, which only this backend creates: `fma` and `exp2`.
"""

import math
from collections.abc import Sequence

import torch

from .....meta import dtypes
from ....scalar import Expr
from ....scalar.expr import apply, const, intern_node

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "//", "rem": "%"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
}
# Triton's own exp is a fast approximation, and it lacks most of the others.
_LIBDEVICE = "exp expm1 log log1p sin cos tanh erf pow atan2 copysign"

_FLUSHING_EXP2 = (
    'tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [{0}], tl.float32, True, 1)'
)

_ANY = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
_FLOAT = _ANY | {
    **{op: f"libdevice.{op}({{all}})" for op in _LIBDEVICE.split()},
    "neg": "{0} * -1.0",  # Triton 3.6 negates by `0 - x`, which loses the sign of zero
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "rem": "libdevice.fmod({0}, {1})",
    "round": "libdevice.rint({0})",
    "floor": "tl.floor({0})",
    "fma": "tl.fma({all})",
    "exp2": "tl.exp2({0})" if torch.version.hip else _FLUSHING_EXP2,
}
_TEMPLATES = {
    torch.float32: _FLOAT
    | {
        "div": "tl.div_rn({0}, {1})",  # in float32, `/` and `tl.sqrt` are approximate
        "sqrt": "tl.sqrt_rn({0})",
        "binade": "({0}.to(tl.int32, bitcast=True) & (0xFF << 23)).to(tl.float32, bitcast=True)",
    },
    torch.float64: _FLOAT
    | {
        "sqrt": "tl.sqrt({0})",
        "binade": "({0}.to(tl.int64, bitcast=True) & (0x7FF << 52)).to(tl.float64, bitcast=True)",
    },
}


def get_type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtypes.dtype_name(dtype)}"


def _format_constant(node: Expr, shape: str) -> str:
    """Return a tensor of `shape`. Its dtype is explicit, as Triton reads a literal as float32."""
    value, dtype = node.value, node.dtype
    if dtype in dtypes.HALVES:
        widened = _format_constant(Expr("const", (), torch.float32, value), shape)
        return f"{widened}.to({get_type_name(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # which `tl.full` would make positive
        width = 8 * dtype.itemsize
        bits = f"tl.full({shape}, {-(2 ** (width - 1))}, tl.int{width})"
        return f"{bits}.to({get_type_name(dtype)}, bitcast=True)"
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {literal}, {get_type_name(dtype)})"


def _format_cast(name: str, source: torch.dtype, target: torch.dtype) -> str:
    """Cast through the same intermediate dtypes as torch: they decide rounding and wrapping."""
    steps = []
    if torch.bfloat16 in (source, target):
        steps.append(torch.float32)
    if source.is_floating_point and target in (torch.uint8, torch.uint16, torch.uint32):
        steps.append(torch.int64)
    if source.is_floating_point and target in (torch.int8, torch.int16):
        steps.append(torch.int32)
    route = dict.fromkeys(step for step in (*steps, target) if step != source)
    return name + "".join(f".to({get_type_name(step)})" for step in route)


def format_node(node: Expr, operands: Sequence[str], shape: str) -> str:
    """Return the expression for `node`, given the names of its operands."""
    if node.op == "const":
        return _format_constant(node, shape)
    if node.op == "cast":
        return _format_cast(operands[0], node.args[0].dtype, node.dtype)
    template = _TEMPLATES.get(node.args[-1].dtype, _ANY)[node.op]
    return template.format(*operands, all=", ".join(operands))


def make_fma(product: Expr, addend: Expr) -> Expr:
    """Return `product + addend`, rounded once if `product` is a floating-point `mul`."""
    if product.op == "mul" and product.dtype.is_floating_point and not addend.is_const(0):
        return intern_node("fma", (*product.args, addend), product.dtype)
    return apply("add", addend, product)


def make_fast_exp(x: Expr) -> Expr:
    """Return the float32 `exp(x)` in 3 instructions, to about `5 + abs(x)` ulps.

    The hardware flushes subnormal results, so this squares `exp(x / 2)`.
    """
    exponent = apply("mul", x, const(math.log2(math.e) / 2, x.dtype))
    root = intern_node("exp2", (exponent,), x.dtype)
    return apply("mul", root, root)
