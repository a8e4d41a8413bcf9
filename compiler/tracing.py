"""`trace`: run a function on stand-ins that record each prim and touch no data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..meta import Size, TensorMeta, blame, refusal, sizes
from ..prims.prim import INTERPRETERS, Prim
from ..prims.scalar import FUNCTIONS
from ..refs.registry import REFS
from .composites import COMPOSITES
from .graph import Graph, Node, Value, describe, needed
from .pointwise import pointwise
from .views import VIEWS


def _decomposition(name: str) -> Callable[..., Any]:
    """The function of prims that stands for the torch function or method `name`."""
    name = name.removeprefix("special_").replace("linalg_", "linalg.")
    if function := VIEWS.get(name) or COMPOSITES.get(name):
        return function
    if ref := REFS.get(name) or REFS.get(f"aten.{name}"):
        return ref.function
    if name in FUNCTIONS:
        return functools.partial(pointwise, FUNCTIONS[name])
    is_in_place = name.endswith("_") or name == "setitem"
    raise NotImplementedError(
        f"{name} cannot be decomposed into prims; write it with "
        + ("ops that change no tensor" if is_in_place else "reductions, pointwise ops and views")
    )


def _with_constants_traced(argument: Any, like: "Tracer") -> Any:
    """Tensors that the function holds join the graph, so that they broadcast to symbolic sizes."""
    if isinstance(argument, list) or type(argument) is tuple:
        return type(argument)(_with_constants_traced(x, like) for x in argument)
    return like.holding(argument.to(like.device)) if isinstance(argument, Tensor) else argument


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs and kwargs.pop("out") is not None:
        raise NotImplementedError(f"{name}(out=) cannot be traced; use the result that it returns")
    if kwargs.pop("inplace", False):
        raise NotImplementedError(f"{name}(inplace=True) cannot be traced; pass inplace=False")
    like = next(x for x in flatten([args, kwargs]) if isinstance(x, Tracer))
    args = _with_constants_traced(args, like)
    kwargs = {key: _with_constants_traced(x, like) for key, x in kwargs.items()}
    if "axis" in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    try:
        return _decomposition(name)(*args, **kwargs)
    except Exception as error:
        blame(error, name)
        raise


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: _call(name, *operands)


def _binary(name: str) -> tuple[Callable[..., Any], ...]:
    """An operator, its reflection and its augmented assignment."""

    def assign(left: "Tracer", right: Any) -> "Tracer":
        left.value = _call(name, left, right).to(left.dtype).expand(left.shape).value
        return left

    return _operator(name), lambda right, left: _call(name, left, right), assign


class Tracer:
    """Stands for a tensor while a function is traced."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to our operators

    def __init__(self, value: Value, nodes: list[Node]) -> None:
        self.value, self.nodes = value, nodes
        self.shape, self.ndim, self.dtype = value.meta.shape, value.meta.ndim, value.meta.dtype

    def holding(self, constant: Tensor) -> "Tracer":
        """A tensor that the function closes over, in the same graph."""
        return Tracer(_value(constant), self.nodes)

    def where(self, condition: Any, other: Any) -> "Tracer":
        return _call("where", condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if hasattr(TensorMeta, name):
            return getattr(self.value.meta, name)
        is_method = callable(getattr(Tensor, name))
        return functools.partial(_call, name, self) if is_method else _call(name, self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__.partition(".")[0]  # an ATen overload is `sum.dim_IntList`
        return _call(name[2:-2] if name.startswith("__") else name, *args, **(kwargs or {}))

    def __bool__(self) -> NoReturn:
        raise TypeError("a traced tensor has no value; write torch.where in place of a branch")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced tensor has no data for NumPy; use torch or refs.numpy calls")

    def __len__(self) -> Size:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __repr__(self) -> str:
        return f"Tracer({describe(self.value.meta)})"

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("sub")
    __mul__, __rmul__, __imul__ = _binary("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary("pow")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("bitwise_right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __pos__, __neg__, __abs__ = map(_operator, ("positive", "neg", "abs"))
    __invert__ = _operator("bitwise_not")
    __lt__, __gt__, __le__, __ge__ = map(_operator, ("lt", "gt", "le", "ge"))
    __getitem__, __setitem__ = _operator("getitem"), _operator("setitem")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __hash__ = object.__hash__


def _value(x: Any) -> Value:
    if isinstance(x, Tracer):
        return x.value
    if isinstance(x, Tensor):
        return Value(TensorMeta.of(x), x.detach())
    raise refusal(TypeError, f"a traced function computes on and returns tensors, but got {x!r}")


def _record(prim: Prim, operands: Sequence[Any], params: tuple[Any, ...]) -> list[Tracer]:
    nodes = next(x.nodes for x in operands if isinstance(x, Tracer))
    values = tuple(map(_value, operands))
    results = tuple(map(Value, prim.meta([x.meta for x in values], *params)))
    nodes.append(Node(prim, values, params, results))
    return [Tracer(result, nodes) for result in results]


INTERPRETERS[Tracer] = _record


def flatten(results: Any) -> list[Any]:
    """What a function returned, out of its tuples, lists and dicts."""
    if isinstance(results, dict):
        results = list(results.values())
    if isinstance(results, (tuple, list)):
        return [leaf for branch in results for leaf in flatten(branch)]
    return [results]


def trace(function: Callable[..., Any], *inputs: TensorMeta | Tensor) -> Graph:
    """The prims that `function` comes to, on inputs of these shapes and dtypes.

    It may call torch, `refs` and `prims`. Of a tensor among the inputs, no data is read.

    >>> B, T = sympy.symbols("B T", integer=True, nonnegative=True)
    >>> graph = compiler.trace(lambda x: x.amax(1), meta.TensorMeta((B, T), torch.float16))
    >>> graph.outputs, graph.constraints
    ([TensorMeta((B,), float16)], [T >= 1])
    """
    if not callable(function):
        kind = type(function).__name__
        raise TypeError(f"trace(): got a {kind} to trace; pass the function, not its result")
    for x in inputs:
        if not isinstance(x, (TensorMeta, Tensor)):
            raise TypeError(
                f"trace(): inputs are TensorMetas or tensors, but got {x!r}; "
                "bind other arguments with a lambda"
            )
    values = tuple(Value(x if isinstance(x, TensorMeta) else TensorMeta.of(x)) for x in inputs)
    nodes: list[Node] = []
    with sizes.collect_constraints() as constraints, torch.no_grad():
        returned = function(*(Tracer(value, nodes) for value in values))
    results = tuple(map(_value, flatten(returned)))
    return Graph(values, needed(nodes, results), results, constraints)
