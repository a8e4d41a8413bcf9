"""Graph: what `trace` gives. It is plain data, and prints as calls of prims."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
from torch import Tensor

from ..meta import TensorMeta, dtypes
from ..prims.prim import Prim

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph: an input, a node's result, or a `constant` that the function held."""

    meta: TensorMeta
    constant: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One call of a prim."""

    prim: Prim
    operands: tuple[Value, ...]
    params: tuple[Any, ...]
    results: tuple[Value, ...]

    @property
    def named_params(self) -> dict[str, Any]:
        names = re.findall(r"(\w+)(?:=\w+)?[,)]", self.prim.schema.partition(" -> ")[0])
        return dict(zip(names[len(names) - len(self.params) :], self.params, strict=True))


@dataclass(frozen=True)
class Graph:
    """The prims that a function comes to, in order.

    >>> graph = compiler.trace(lambda x: x.sum(1).float(), torch.zeros(2, 3, dtype=torch.int8))
    >>> [node.prim.name for node in graph.nodes], graph.outputs
    (['reduce', 'convert_element_type'], [TensorMeta((2,), float32)])
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    constraints: list[sympy.Basic] = field(default_factory=list)  # on the symbols in the sizes

    @property
    def outputs(self) -> list[TensorMeta]:
        return [result.meta for result in self.results]

    @property
    def constants(self) -> list[Value]:
        read = [*(x for node in self.nodes for x in node.operands), *self.results]
        return [x for x in dict.fromkeys(read) if x.constant is not None]

    def interpret(
        self,
        inputs: Sequence[T],
        run: Callable[[Node, list[T]], Sequence[T]],
        constant: Callable[[Any], T] = lambda tensor: tensor,
    ) -> list[T]:
        """The results, given the inputs in some form and a way to `run` a node on that form."""
        known = dict(zip(self.inputs, inputs, strict=True))
        known |= {x: constant(x.constant) for x in self.constants}
        for node in self.nodes:
            results = run(node, [known[x] for x in node.operands])
            known |= zip(node.results, results, strict=True)
        return [known[result] for result in self.results]

    def __repr__(self) -> str:
        made = [result for node in self.nodes for result in node.results]
        groups = {"x": self.inputs, "c": self.constants, "v": made}
        names = {x: f"{letter}{i}" for letter, xs in groups.items() for i, x in enumerate(xs)}

        def declared(values: Sequence[Value]) -> str:
            return ", ".join(f"{names[x]}: {describe(x.meta)}" for x in values)

        lines = [f"require {fact}" for fact in self.constraints]
        lines += [f"{declared([x])} = constant" for x in self.constants]
        for node in self.nodes:
            params = node.named_params
            arguments = [names[x] for x in node.operands]
            arguments += [f"{key}={x}" for key, x in params.items() if not isinstance(x, str)]
            lines.append(f"{declared(node.results)} = {node.prim}({', '.join(arguments)})")
            for text in (x for x in params.values() if isinstance(x, str)):
                lines += [f"    {section}" for section in text.partition(" ")[2].split(" | ")]
        lines.append(f"return {', '.join(names[x] for x in self.results)}")
        return "\n    ".join([f"graph({declared(self.inputs)}):", *lines])


def describe(x: TensorMeta) -> str:
    return f"{dtypes.dtype_name(x.dtype)}[{', '.join(map(str, x.shape))}]"


def needed(nodes: Sequence[Node], results: Sequence[Value]) -> tuple[Node, ...]:
    """The nodes that `results` depend on."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.results):
            kept.append(node)
            wanted.update(node.operands)
    return tuple(reversed(kept))
