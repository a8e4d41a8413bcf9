"""The text that a `torch.ops.primrefs` node carries. It is parsed, never evaluated.

    v1 lift(f16) t0=cast(a0,f32); -> t0 | merge(f32) t0=fold_add(a0); -> t0 | identity() -> 0.0:f32

Exported programs store it, so the meaning of a version never changes.
"""

import re
from collections.abc import Mapping

import torch

from ...meta import refusal
from .expr import POSITION, Expr, apply, arguments, cast, const
from .function import Function
from .table import LEAVES

VERSION = "v1"
MAX_LENGTH = 250_000

DTYPES = {
    "bool": torch.bool,
    "bf16": torch.bfloat16,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": getattr(torch, f"complex{bits}") for bits in (32, 64, 128)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
SHORT_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_SECTION = re.compile(r"(\w+)\(([\w,]*)\) ([^>]*)-> (\S*)", re.ASCII)
_STATEMENT = re.compile(r"(t\d+)=(\w+)\((\S+)\)", re.ASCII)
_CONSTANT = re.compile(r"([-+.\w]{1,32}):(\w+)", re.ASCII)


def _write_function(function: Function) -> str:
    names: dict[Expr, str] = {POSITION: "position"}
    statements = []
    for node in function.nodes:
        if node.op == "arg":
            names[node] = f"a{node.value}"
        elif node.op == "const":
            names[node] = f"{node.value * 1!r}:{SHORT_NAMES[node.dtype]}"
        elif node.op not in LEAVES:
            operands = [names[operand] for operand in node.args]
            operands += [SHORT_NAMES[node.dtype]] * (node.op == "cast")
            names[node] = f"t{len(statements)}"
            statements.append(f"{names[node]}={node.op}({','.join(operands)}); ")
    params = ",".join(SHORT_NAMES[dtype] for dtype in function.params)
    return f"({params}) {''.join(statements)}-> {','.join(names[r] for r in function.results)}"


def write(sections: Mapping[str, Function]) -> str:
    body = " | ".join(name + _write_function(function) for name, function in sections.items())
    return f"{VERSION} {body}"


def malformed(reason: str) -> ValueError:
    return refusal(ValueError, f"malformed expression text: {reason}; export the program again")


def _match(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if match := pattern.fullmatch(text):
        return match.groups()
    raise ValueError(f"cannot read {text[:40]!r}")


def _read_function(params: str, body: str, results: str) -> Function:
    dtypes = tuple(DTYPES[name] for name in params.split(",") if params)
    names = {"position": POSITION} | {f"a{x.value}": x for x in arguments(dtypes)}

    def operand(word: str) -> Expr:
        if word in names:
            return names[word]
        number, name = _match(_CONSTANT, word)
        return const((float if DTYPES[name].is_floating_point else int)(number), DTYPES[name])

    for statement in body.removesuffix("; ").split("; ") if body else ():
        name, op, listed = _match(_STATEMENT, statement)
        words = listed.split(",")
        if name in names:
            raise ValueError(f"{name} is defined twice")
        if op == "cast" and len(words) == 2:
            names[name] = cast(operand(words[0]), DTYPES[words[1]])
        else:
            names[name] = apply(op, *map(operand, words))
    return Function(dtypes, tuple(operand(word) for word in results.split(",") if results))


def read(text: str) -> dict[str, Function]:
    if len(text) > MAX_LENGTH:
        raise refusal(
            ValueError,
            f"expression text of {len(text)} characters is past the limit of {MAX_LENGTH}; "
            "split the function into several calls",
        )
    version, _, body = text.partition(" ")
    if version != VERSION:
        raise refusal(
            ValueError,
            f"expression text has format version {version[:20]!r}, but this primrefs reads "
            f"{VERSION!r}; upgrade primrefs, or export the program again",
        )
    try:
        sections = [_match(_SECTION, section) for section in body.split(" | ")]
        functions = {name: _read_function(*parts) for name, *parts in sections}
    except KeyError as error:
        raise malformed(f"unknown dtype {str(error)[:40]}") from None
    except (TypeError, ValueError) as error:
        raise malformed(str(error)[:200]) from None
    if len(functions) != len(sections):
        raise malformed("a section appears twice")
    return functions
