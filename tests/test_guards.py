"""A kept trace is served while what its functions read is unchanged, and no longer."""

import dataclasses
import functools
import gc
import math
import operator
import pickle
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from odd_calls import ARGUMENTS
from outcomes import attempt, ref_of

from primrefs import prims, refs
from primrefs.prims import Elementwise, Monoid, scalar
from primrefs.refs.registry import REFS

SCALE = 2
SETTINGS = SimpleNamespace(inner=SimpleNamespace(scale=2))
TABLE, ARRAY = {"scale": 2}, np.array([2])
X = torch.ones(3)
DTYPES = (torch.float32,)


def scaled(x):
    return x * SCALE


def scaled_by(settings, x):
    return x * settings.scale


class Pair(NamedTuple):
    first: float
    second: float

    def scaled(self):
        return self.first * SCALE


class Scaler:
    @property
    def scale(self):
        return SCALE

    def __call__(self, x):
        return x * SCALE


SCALER = Scaler()
GUARDED = {
    "global": scaled,
    "helper": lambda x: scaled(x),
    "nested code": lambda x: sum([part * SCALE for part in (x,)]),
    "attributes": lambda x: x * SETTINGS.inner.scale,
    "property": lambda x: x * SCALER.scale,
    "default": lambda x, function=scaled: function(x),
    "partial": functools.partial(lambda function, x: function(x), scaled),
    "named tuple's method": lambda x: Pair(x, x).scaled(),
    "libraries": lambda x: F.relu(scalar.sqrt(np.square(torch.abs(x)))) * math.fabs(SCALE),
}
UNGUARDED = {
    "dict": lambda x: x * TABLE["scale"],
    "dict's method": lambda x: x * TABLE.get("scale"),
    "array": lambda x: x * ARRAY[0],
    "object passed on": lambda x: scaled_by(SETTINGS.inner, x),
    "object in a partial": functools.partial(scaled_by, SETTINGS.inner),
    "callable object": SCALER,
    "bound method": SCALER.__call__,
    "decorated": torch.no_grad()(scaled),
    "lookup by name": lambda x: x * globals()["SCALE"],
    "unbound name": lambda x: x * SCALE if SCALE else SETTINGS.missing,
}


@pytest.fixture
def set_scale(monkeypatch):
    def change(scale):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setattr(SETTINGS.inner, "scale", scale)
        TABLE["scale"] = ARRAY[0] = scale

    change(2)
    return change


@pytest.mark.parametrize("name", GUARDED | UNGUARDED)
def test_a_changed_value_is_seen(name, set_scale):
    function = (GUARDED | UNGUARDED)[name]
    elementwise, monoid = Elementwise(function), Monoid(operator.add, 0, function)
    positive = monoid.only(lambda x: x > 0)
    for scale in (2, 3, 2):
        set_scale(scale)
        assert prims.map(elementwise, X).tolist() == [scale] * 3
        assert prims.reduce(monoid, X, (0,)) == prims.scan(positive, X, 0)[-1] == 3 * scale


@pytest.mark.parametrize("name", GUARDED)
def test_an_unchanged_function_is_traced_once(name):
    for kept in Elementwise(GUARDED[name]), Monoid(operator.add, 0, GUARDED[name]):
        assert kept.trace(DTYPES) is kept.trace(DTYPES)


def test_every_part_is_guarded():
    limit, shift, slope = 5, 0, 1
    monoid = Monoid(
        operator.add, 0, finish=lambda s: s + shift, derivative=lambda x, s, g: g * slope
    ).only(lambda x: x < limit)
    x = torch.arange(3.0, requires_grad=True)

    def outcome():
        total = prims.reduce(monoid, x, (0,))
        return total.item(), torch.autograd.grad(total, x)[0].tolist()

    assert outcome() == (3, [1, 1, 1])
    limit = 2
    assert outcome() == (1, [1, 1, 0])
    shift = 10
    assert outcome() == (11, [1, 1, 0])
    slope = 4
    assert outcome() == (11, [4, 4, 0])


def test_equal_numbers_of_other_types_are_told_apart(set_scale):
    elementwise, x = Elementwise(scaled), torch.arange(3)
    assert prims.map(elementwise, x).dtype == torch.int64
    set_scale(2.0)
    assert prims.map(elementwise, x).dtype == torch.float32


def test_the_methods_of_a_state_are_guarded(set_scale):
    monoid = Monoid(
        lambda p, q: (p[0] + q[0], 0), Pair(0, 0), lambda x: (x, 0), lambda s: s.scaled()
    )
    assert prims.reduce(monoid, X, (0,)) == 6
    set_scale(3)
    assert prims.reduce(monoid, X, (0,)) == 9


def test_what_has_been_traced_can_be_pickled():
    for kept in Elementwise(scaled), Monoid(operator.add, 0, scaled):
        traced = kept.trace(DTYPES)
        assert pickle.loads(pickle.dumps(kept)).trace(DTYPES) == traced


def test_a_part_cannot_be_swapped_under_its_traces():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Monoid(operator.add, 0).identity = 1


def test_our_own_monoids_have_no_guards_to_check(portable):
    x = torch.rand(4, 3, requires_grad=True)
    for name, calls in ARGUMENTS.items():
        for kwargs in calls[:: len(calls) // 5 + 1]:
            results = attempt(ref_of(name), x, **kwargs)
            if not isinstance(results, Exception) and results[0].requires_grad:
                results[0].real.sum().backward()
    for name in filter(lambda name: name.startswith("numpy."), REFS):
        attempt(ref_of(name), x, where=x > 0)
        attempt(ref_of(name), x, 1)
    refs.numpy.quantile(x, 0.5, method="inverted_cdf", weights=x)

    def is_ours(kept):
        parts = [part for part in vars(kept).values() if hasattr(part, "__globals__")]
        return parts and all(part.__module__.startswith("primrefs.refs") for part in parts)

    ours = [x for x in gc.get_objects() if type(x) in (Monoid, Elementwise) and is_ours(x)]
    traces = [(kept, guards) for kept in ours for _, guards in kept._traces.values()]
    assert len(traces) > 50
    assert not [kept for kept, guards in traces if guards]
