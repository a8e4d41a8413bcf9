"""Prints scalar expressions as straight-line C++ over vector registers."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ....meta import dtypes
from ...scalar import Expr
from ...scalar.expr import walk
from ...scalar.table import OPS
from ...scalar.text import SHORT_NAMES

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "/", "and": "&", "or": "|"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (_INFIX | {"xor": "^"}).items()},
    "neg": "-{0}",
    "not": "~{0}",
}
_ON_INTEGERS = _ON_ANY | {
    "abs": "{0} < 0 ? -{0} : {0}",
    "rem": "{0} % {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
}
_ON_FLOATS = _ON_ANY | {
    "abs": "magnitude({0})",
    "max": "{1} != {1} ? {1} : above({1}, {0})",
    "min": "{1} != {1} ? {1} : below({1}, {0})",
    "exp": "exponential({0})",
    "log": "logarithm({0})",
    "sqrt": "square_root({0})",
    "floor": "downward({0})",
    "round": "nearest({0})",
    "copysign": "with_sign({0}, {1})",
    "binade": "binade({0})",
}
_SECOND_NEVER_NAN = {"max": "above({1}, {0})", "min": "below({1}, {0})"}

_ON_SINGLES = _ON_FLOATS | {
    "sin": "sine<0>({0})",
    "cos": "sine<1>({0})",
    "erf": "error_function({0})",
}
_TEMPLATES = {torch.float32: _ON_SINGLES, torch.float64: _ON_FLOATS}
_LIBM_NAMES = {"rem": "fmod"}


def is_lanewise(node: Expr) -> bool:
    """Whether it goes to libm one lane at a time, and so is no faster than in a scalar loop."""
    is_on_floats = node.op in OPS and node.dtype in _TEMPLATES
    return is_on_floats and node.op not in _TEMPLATES[node.dtype]


class Value(NamedTuple):
    """Lanes of one type in as many registers as they fill. A bool is an integer lane of 0 or -1."""

    lane: str
    registers: tuple[str, ...]

    @staticmethod
    def joined(pieces: Sequence["Value"]) -> "Value":
        return Value(pieces[0].lane, tuple(r for piece in pieces for r in piece.registers))

    def split(self, count: int) -> list["Value"]:
        size = len(self.registers) // count
        return [Value(self.lane, self.registers[k * size :][:size]) for k in range(count)]


def lane_type(dtype: torch.dtype) -> str:
    held = {torch.bool: torch.int32, torch.uint64: torch.int64}.get(dtype, dtype)
    return SHORT_NAMES[dtypes.computation_dtype(held)]


def _mask_type(lane: str) -> str:
    return "i" + lane[1:]


def _literal(node: Expr) -> str:
    if not node.dtype.is_floating_point:
        return f"{(-1 if node.value is True else int(node.value)) % 2**64:#x}ull"
    if math.isnan(node.value):
        return '__builtin_nan("")'
    return repr(node.value).replace("inf", "__builtin_inf()")


def _is_never_nan(node: Expr) -> bool:
    return node.op == "binade" or (node.is_const() and not math.isnan(node.value))


class Block:
    """Statements over `lanes` lanes. It sees the values of the blocks around it.

    `fetch` gives the value of a leaf that none of them has. In a `uniform` block all lanes agree.
    """

    def __init__(
        self,
        lanes: int,
        register_bytes: int,
        fetch: Callable[["Block", Expr], Value] | None = None,
        *,
        uniform: bool = False,
        outer: "Block | None" = None,
    ) -> None:
        self.lanes, self.register_bytes = lanes, register_bytes
        self.fetch, self.uniform, self.outer = fetch, uniform, outer
        self.lines: list[str] = []
        self.values: dict[Expr, Value] = {}
        self._rebound: set[Expr] = set()  # nodes whose values in the outer blocks do not apply
        self._names: dict[str, str] = {}
        self._serial: Iterator[int] = outer._serial if outer else itertools.count()

    def inner(
        self,
        lanes: int,
        fetch: Callable[["Block", Expr], Value] | None = None,
        *,
        uniform: bool = False,
    ) -> "Block":
        return Block(lanes, self.register_bytes, fetch, uniform=uniform, outer=self)

    def nest(self, header: str, body: "Block") -> None:
        self.lines += [f"{header} {{", *(f"  {line}" for line in body.lines), "}"]

    def width(self, lane: str) -> int:
        """Lanes in one register."""
        return min(self.lanes, self.register_bytes * 8 // int(lane[1:]))

    def starts(self, lane: str) -> range:
        """The first lane of each register."""
        return range(0, self.lanes, self.width(lane))

    def type(self, lane: str) -> str:
        return f"vec<{lane}, {self.width(lane)}>"

    def let(self, lane: str, texts: Sequence[str]) -> Value:
        """Name the registers of a value, reusing any that has the same text."""
        for text in texts:
            if (key := f"{lane} {text}") not in self._names:
                self._names[key] = f"v{next(self._serial)}"
                self.lines.append(f"const {self.type(lane)} {self._names[key]} = {text};")
        return Value(lane, tuple(self._names[f"{lane} {text}"] for text in texts))

    def variable(self, initial: Value) -> Value:
        names = tuple(f"v{next(self._serial)}" for _ in initial.registers)
        for name, register in zip(names, initial.registers, strict=True):
            self.lines.append(f"{self.type(initial.lane)} {name} = {register};")
        return Value(initial.lane, names)

    def array(self, lane: str, size: int, initial: Sequence[str] = ()) -> str:
        """The name of `size` registers' worth of the stack."""
        name, listed = f"v{next(self._serial)}", ", ".join(initial)
        self.lines.append(f"{self.type(lane)} {name}[{size}]{listed and f' = {{{listed}}}'};")
        return name

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Set variables all at once, though one may be another's source."""
        pairs = zip(targets, sources, strict=True)
        copies = [self.variable(self.converted(source, target.lane)) for target, source in pairs]
        for target, copy in zip(targets, copies, strict=True):
            self.lines += map("{} = {};".format, target.registers, copy.registers)

    def each(self, lane: str, template: str, *operands: Value) -> Value:
        columns = zip(*(operand.registers for operand in operands), strict=True)
        return self.let(lane, [template.format(*column, V=self.type(lane)) for column in columns])

    def splat(self, lane: str, text: str) -> Value:
        return self.let(lane, [f"splat<{self.type(lane)}>({text})"] * len(self.starts(lane)))

    def rearranged(self, sources: Sequence[Value], pick: Callable[[int], int]) -> Value:
        """Lane `i` is lane `pick(i)` of `sources`, laid end to end."""
        lane = sources[0].lane
        width, registers = self.width(lane), [r for source in sources for r in source.registers]
        texts = []
        for start in self.starts(lane):
            picks = [divmod(pick(start + i), width) for i in range(width)]
            first, *others = dict.fromkeys(register for register, _ in picks)
            text, order = registers[first], [place for _, place in picks]
            for other in others or [first]:  # a shuffle takes two registers
                order = [
                    width + p if r == other else at for (r, p), at in zip(picks, order, strict=True)
                ]
                listed = ", ".join(map(str, order))
                text = f"shuffle<{self.type(lane)}, {listed}>({text}, {registers[other]})"
                order = list(range(width))
            texts.append(text)
        return self.let(lane, texts)

    def converted(self, value: Value, lane: str) -> Value:
        """A numeric conversion, between lanes that may differ in size."""
        if lane == value.lane:
            return value
        have, want, registers = self.width(value.lane), self.width(lane), value.registers
        if have > want:
            halves = [", ".join(map(str, range(start, start + want))) for start in (0, want)]
            kind = f"vec<{value.lane}, {want}>"
            registers = [f"shuffle<{kind}, {half}>({r}, {r})" for r in registers for half in halves]
        texts = [f"convert<vec<{lane}, {min(have, want)}>>({r})" for r in registers]
        if have < want:
            join = f"shuffle<{self.type(lane)}, {', '.join(map(str, range(want)))}>"
            texts = [f"{join}({a}, {b})" for a, b in zip(texts[::2], texts[1::2], strict=True)]
        return self.let(lane, texts)

    def select(self, mask: Value, chosen: Value, other: Value) -> Value:
        mask, other = (
            self.converted(mask, _mask_type(chosen.lane)),
            self.converted(other, chosen.lane),
        )
        return self.each(chosen.lane, "{0} ? {1} : {2}", mask, chosen, other)

    def unless(
        self, holds: Value, values: Sequence[Value], otherwise: Callable[["Block"], Sequence[Value]]
    ) -> list[Value]:
        """`values` in the lanes where `holds`. `otherwise` prints code that runs only if needed."""
        variables = [self.variable(value) for value in values]
        rare = self.inner(self.lanes, self.fetch, uniform=self.uniform)
        pairs = zip(values, otherwise(rare), strict=True)
        rare.assign(variables, [rare.select(holds, value, other) for value, other in pairs])
        failed = " | ".join(f"~{register}" for register in holds.registers)
        self.nest(f"if (__builtin_expect(any_lane({failed}), 0))", rare)
        return variables

    def known(self, node: Expr) -> Value | None:
        if node in self.values or node in self._rebound or self.outer is None:
            return self.values.get(node)
        value = self.outer.known(node)
        if value is None or self.lanes == self.outer.lanes:
            return value
        if self.lanes < self.outer.lanes:  # the outer value is uniform, so any lane serves
            return self.splat(value.lane, f"{value.registers[0]}[0]")
        return Value(value.lane, value.registers * (self.lanes // self.outer.lanes))

    def evaluate(self, roots: Sequence[Expr]) -> list[Value]:
        """Print whatever `roots` need, and give their values in their own lane types."""
        for node in walk(roots, lambda node: self.known(node) is not None):
            self.values[node] = self.known(node) or self._compute(node)
        return [self.converted(self.values[root], lane_type(root.dtype)) for root in roots]

    def applied(
        self, leaves: Sequence[Expr], values: Sequence[Value], roots: Sequence[Expr]
    ) -> list[Value]:
        """`roots` with `values` for `leaves`, which a later call may bind anew."""
        scope = self.inner(self.lanes, self.fetch, uniform=self.uniform)
        scope.lines, scope.values = self.lines, dict(zip(leaves, values, strict=True))
        for node in walk(roots):
            if node in scope.values or not scope._rebound.isdisjoint(node.args):
                scope._rebound.add(node)
        return scope.evaluate(roots)

    def _compute(self, node: Expr) -> Value:
        lane, operands = lane_type(node.dtype), [self.values[operand] for operand in node.args]
        if node.is_const():
            return self.splat(lane, _literal(node))
        if not operands:
            assert self.fetch is not None
            return self.fetch(self, node)
        if node.op == "cast":
            return self._cast(operands[0], node.args[0].dtype, node.dtype)
        if node.op == "where":
            return self.select(*operands)
        if node.op in _COMPARISONS:
            template = f"{{0}} {_COMPARISONS[node.op]} {{1}}"
            return self.each(_mask_type(operands[0].lane), template, *operands)
        if not node.dtype.is_floating_point:
            lane = operands[0].lane  # a mask keeps the width that it came in
            return self.each(
                lane, _ON_INTEGERS[node.op], *(self.converted(x, lane) for x in operands)
            )
        if is_lanewise(node):
            return self._lanewise(_LIBM_NAMES.get(node.op, node.op), operands)
        if node.op in _SECOND_NEVER_NAN and _is_never_nan(node.args[1]):
            return self.each(lane, _SECOND_NEVER_NAN[node.op], *operands)
        return self.each(lane, _TEMPLATES[node.dtype][node.op], *operands)

    def _lanewise(self, name: str, operands: Sequence[Value]) -> Value:
        lane = operands[0].lane
        listed = ", ".join(f"{{{k}}}[{'0' if self.uniform else 'i'}]" for k in range(len(operands)))
        call = f"__builtin_{name}{'f' * (lane == 'f32')}({listed})"
        template = (
            f"splat<{{V}}>({call})"
            if self.uniform
            else f"build<{{V}}>([&](int i) {{{{ return {call}; }}}})"
        )
        return self.each(lane, template, *operands)

    def _cast(self, value: Value, source: torch.dtype, target: torch.dtype) -> Value:
        lane = lane_type(target)
        if source == torch.bool:
            return self.select(value, self.splat(lane, "1"), self.splat(lane, "0"))
        if target == torch.bool:
            return self.each(_mask_type(value.lane), "{0} != 0", value)
        if source == torch.uint64 and target.is_floating_point:
            value = self.each("u64", "({V}){0}", value)
        if target == torch.uint64 and source.is_floating_point:
            return self.each(lane, "({V}){0}", self.converted(value, "u64"))
        value = self.converted(value, lane)
        if target in dtypes.HALVES:
            return self.each(lane, f"round_{SHORT_NAMES[target]}({{0}})", value)
        if spare := int(lane[1:]) - 8 * target.itemsize:
            wrap = f"{{0}} << {spare} >> {spare}"
            unsigned = f"{{0}} & {2 ** (8 * target.itemsize) - 1}"
            return self.each(lane, wrap if target.is_signed else unsigned, value)
        return value
