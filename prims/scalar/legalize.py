"""Rewrites an expression for execution, so that no backend meets a trap or an undefined case."""

from collections.abc import Sequence

from .expr import Expr, apply, const, rebuild, rewrite


def _legal(node: Expr, args: list[Expr]) -> Expr:
    dtype = node.dtype
    match node.op, args:
        case "surrogate", [value, _]:
            return value
        case "gate", [weight, value] if weight is not value:
            zero = const(0, dtype)
            return apply("where", apply("eq", weight, zero), zero, value)
        case "shl" | "shr", [value, count]:
            return apply(node.op, value, apply("and", count, const(dtype.itemsize * 8 - 1, dtype)))
        case "quot" | "rem", [dividend, divisor] if not dtype.is_floating_point:
            # The hardware traps on a zero divisor and on INT_MIN / -1.
            traps = apply("or", *(apply("eq", divisor, const(n, dtype)) for n in (0, -1)))
            result = apply(node.op, dividend, apply("where", traps, const(1, dtype), divisor))
            if node.op == "rem":
                return result
            return apply("where", traps, apply("mul", dividend, divisor), result)
    return rebuild(node, args)


def legalize(roots: Sequence[Expr]) -> list[Expr]:
    """The same values with no `surrogate` or `gate`, safe divisors and shift counts in range."""
    return rewrite(roots, _legal)
