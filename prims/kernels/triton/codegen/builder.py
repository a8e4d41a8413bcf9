"""FunctionBuilder: the statements of one Triton function, in SSA form."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch

from ....scalar import Expr, Function
from ....scalar.expr import arg, walk
from ..program import Buffer, GeneratedKernel
from .expr import format_node

_HEADER = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)


class FunctionBuilder:
    """Every `Expr` is a tensor of `shape`. Repeated expressions in a scope are emitted once."""

    def __init__(self, shape: str, parameters: Mapping[Expr, str]) -> None:
        self.shape = shape
        self.cached_values: ChainMap[Hashable, Expr] = ChainMap()  # valid in the current scope
        self._names: ChainMap[Expr | str, str] = ChainMap({**parameters})
        self._lines: list[str] = []
        self._counter = itertools.count()

    def write_line(self, line: str) -> None:
        self._lines.append("    " * len(self._names.maps) + line)

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.write_line(header)
        outer = self._names, self.cached_values
        self._names, self.cached_values = self._names.new_child(), self.cached_values.new_child()
        yield
        self._names, self.cached_values = outer

    def make_name(self, stem: str = "v") -> str:
        return f"{stem}{next(self._counter)}"

    def emit_assignment(self, source: str, count: int = 1, stem: str = "v") -> list[str]:
        """Emit `source`, which has `count` results, and return their names."""
        names = [self.make_name(stem) for _ in range(count)]
        self.write_line(f"{', '.join(names)} = {source}")
        return names

    def name_value(self, source: str, stem: str = "v") -> str:
        """Return a name for `source`, which must be pure."""
        if source.isidentifier():
            return source
        if source not in self._names:
            (self._names[source],) = self.emit_assignment(source, stem=stem)
        return self._names[source]

    def bind_leaf(self, source: str, dtype: torch.dtype) -> Expr:
        """Return a leaf that stands for `source`, which must be pure."""
        name = self.name_value(source)
        if name not in self.cached_values:
            self.cached_values[name] = leaf = arg(next(self._counter), dtype)
            self._names[leaf] = name
        return self.cached_values[name]

    def emit_exprs(self, roots: Sequence[Expr]) -> list[str]:
        """Emit what computes the legalized, real `roots`, and return their names."""
        for node in walk(roots, self._names.__contains__):
            if node not in self._names:
                operands = [self._names[operand] for operand in node.args]
                (self._names[node],) = self.emit_assignment(format_node(node, operands, self.shape))
        return [self._names[root] for root in roots]

    def format_definition(self, name: str, parameters: Iterable[str]) -> str:
        return "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *self._lines, ""])


class Variables:
    """Mutable values, for a loop to carry or for a branch to replace."""

    def __init__(self, builder: FunctionBuilder, initial: Sequence[Expr]) -> None:
        self._builder, self._dtypes = builder, [value.dtype for value in initial]
        self._names = [builder.make_name("state") for _ in initial]
        self.assign_values(initial)

    def assign_values(self, values: Sequence[Expr]) -> None:
        for name, value in zip(self._names, self._builder.emit_exprs(values), strict=True):
            self._builder.write_line(f"{name} = {value}")

    def read_values(self) -> list[Expr]:
        """Return copies of the current values."""
        copies = [self._builder.emit_assignment(name)[0] for name in self._names]
        return list(map(self._builder.bind_leaf, copies, self._dtypes))


class KernelBuilder(FunctionBuilder):
    """Builds a kernel as the scalar program of one thread: a value has one element a thread.

    So Triton has no layout to choose, and threads communicate only in explicit collectives.
    """

    def __init__(self, thread_count: int) -> None:
        super().__init__(f"[{thread_count}]", {})
        self.thread_count = thread_count
        self._pointers: dict[Buffer, str] = {}
        self._scalars: dict[str, int] = {}
        self._helpers: dict[Function, str] = {}

    def get_pointer(self, buffer: Buffer) -> str:
        return self._pointers.setdefault(buffer, f"p{len(self._pointers)}")

    def get_scalar(self, name: str, value: int, is_wide: bool = False) -> str:
        """Return a run-time argument that has `value`, as an int64 if `is_wide`."""
        assert self._scalars.setdefault(name, value) == value
        return self.name_value(f"tl.cast({name}, tl.int64)") if is_wide else name

    def get_helper(self, function: Function) -> str:
        """Return the name under which `function` is defined beside the kernel."""
        return self._helpers.setdefault(function, f"combine{len(self._helpers)}")

    def build_kernel(self, name: str) -> tuple[GeneratedKernel, dict[str, Buffer | int]]:
        """Return the kernel and its arguments."""
        arguments = {name: buffer for buffer, name in self._pointers.items()} | self._scalars
        helpers = [_define_helper(name, function) for function, name in self._helpers.items()]
        source = "\n\n".join([_HEADER, *helpers, self.format_definition(name, arguments)])
        return GeneratedKernel(name, source), arguments


def _define_helper(name: str, function: Function) -> str:
    parameters = {x: f"a{x.value}" for x in function.args}
    builder = FunctionBuilder("[]", parameters)
    builder.write_line(f"return {', '.join(builder.emit_exprs(function.results))}")
    return builder.format_definition(name, parameters.values())
