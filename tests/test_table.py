"""The decomposition table: what it covers, and that each entry is eager's op in prims alone."""

import operator
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from outcomes import as_tuple, describe
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import compiler, refs

TABLE = compiler.decompositions()
ARGUMENTS = {
    "dim": 1,
    "k": 2,
    "q": 0.3,
    "p": 3,
    "ord": 3,
    "keepdim": True,
    "unbiased": False,
    "correction": 2,
    "dtype": torch.float64,
    "half_to_float": False,
    "normalized_shape": [6],
    "eps": 0.1,
    **dict.fromkeys(("group", "num_groups"), 2),
    **{"N": 4, "C": 6, "HxW": 1},
}


def all_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def takes_dim_names(overload):
    """Older releases have these, which only look the names up and call their twin."""
    return any(a.name == "dim" and "str" in str(a.type) for a in overload._schema.arguments)


REDUCTIONS = {
    op for op in all_overloads() if torch.Tag.reduction in op.tags and not takes_dim_names(op)
}


def arguments_of(overload, defaults):
    """A call that gives every argument but `out`, or only those with no default."""
    args, kwargs = [torch.randn(4, 6)], {}
    for argument in overload._schema.arguments[1:]:
        if argument.is_out or (defaults and argument.has_default_value()):
            continue
        value = ARGUMENTS.get(argument.name, argument.default_value)
        if "Tensor" in str(argument.type):
            value = torch.rand(6)
        elif "List" in str(argument.type) and isinstance(value, int):
            value = [value]
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return args, kwargs


def out_names(overload):
    return [argument.name for argument in overload._schema.arguments if argument.is_out]


def functional_twin(overload):
    def inputs(op):
        return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]

    siblings = (op for op in TABLE if op.overloadpacket is overload.overloadpacket)
    return next(op for op in siblings if not out_names(op) and inputs(op) == inputs(overload))


def targets(graph_module):
    return {node.target for node in graph_module.graph.nodes if node.op == "call_function"}


def test_every_ref_is_in_the_manual():
    page = (Path(__file__).parent.parent / "docs" / "ops.md").read_text()
    assert not [name for name in refs.__all__ if not re.search(rf"`(refs\.)?{name}\b", page)]


def test_every_tagged_overload_has_a_ref():
    assert len(REDUCTIONS) > 50
    assert not REDUCTIONS - TABLE.keys()


@pytest.mark.parametrize("defaults", [False, True], ids=["given", "defaults"])
@pytest.mark.parametrize("overload", TABLE, ids=str)
def test_each_entry_agrees_with_its_overload(overload, defaults):
    args, kwargs = arguments_of(overload, defaults)
    expected = as_tuple(functional_twin(overload)(*args, **kwargs))
    outs = {name: x.new_empty(0) for name, x in zip(out_names(overload), expected, strict=False)}
    got = as_tuple(TABLE[overload](*args, **kwargs, **outs))
    torch.testing.assert_close(got, expected)
    assert outs or describe(got) == describe(expected)
    assert all(map(operator.is_, got, outs.values()))


@pytest.mark.parametrize("overload", [op for op in TABLE if not out_names(op)], ids=str)
def test_each_trace_holds_only_prims(overload):
    args, kwargs = arguments_of(overload, False)
    graph = make_fx(lambda *args: TABLE[overload](*args, **kwargs), tracing_mode="fake")(*args)
    namespaces = {target.namespace for target in targets(graph) - {operator.getitem}}
    assert namespaces == {"primrefs"}


def masked(name, **kwargs):
    return lambda x: getattr(torch.masked, name)(x, dim=1, mask=x > x.amin(1, True), **kwargs)


COMPOSITES = {
    "cross_entropy": lambda x: F.cross_entropy(x, torch.tensor([1, 0, 5, 2]), label_smoothing=0.1),
    "soft_cross_entropy": lambda x: F.cross_entropy(x, x.softmax(0)),
    "cov": torch.cov,
    "corrcoef": torch.corrcoef,
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "softmin": lambda x: F.softmin(x, 1),
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x, 1),
    "trapezoid": torch.cumulative_trapezoid,
    "masked.norm": masked("norm", ord=2),
    **{
        f"masked.{name}": masked(name)
        for name in ("sum", "prod", "mean", "amax", "var", "logsumexp", "softmax", "cumsum")
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_work_through_the_table(name):
    function, x = COMPOSITES[name], torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
    trace = make_fx(lambda x: function(x), TABLE, _error_on_data_dependent_ops=False)
    graph = trace(torch.randn_like(x))
    assert targets(graph).isdisjoint(TABLE)
    assert any(getattr(target, "namespace", "") == "primrefs" for target in targets(graph))
    got, expected = graph(x), function(x)
    torch.testing.assert_close(got, expected)
    weights = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (got, expected)))
