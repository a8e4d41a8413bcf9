"""Which inputs a check tries, from the short rows that find most faults to the long ones."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..meta import dtypes
from .inputs import LAYOUTS, Input
from .patterns import GROUPS, edges, sample
from .space import Sizes, Space, clamped

_SHORT = (
    *(2, 3, 1, 4, 5, 7, 12, 100, 200, 384, 768, 1000),
    *(2**k + step for k in range(3, 11) for step in (-1, 0, 1)),
)
_MIDDLING = (2047, 2048, 2049, 3001, 4096, 4099)
_LONG = {8192: 5, 8193: 11, 16411: 7, 2**15 + 37: 7, 2**16 + 131: 7, 2**18 + 259: 5}  # and rows
_DEGENERATE = ((1, 1), (1, 130), (3, 0), (0, 5))  # rows and length
_TALL = ((64, 32), (131, 17), (1031, 9), (4099, 3))

_MOST_ELEMENTS = 2**21  # in one input
_SPARE_ELEMENTS = 2**22  # in all the inputs that pins and ties make larger than they were meant


@dataclass(frozen=True)
class Case:
    """The arguments of one trial."""

    sizes: Sizes
    inputs: tuple[Input, ...]
    is_extreme: bool = False

    @property
    def data(self) -> list[torch.Tensor]:
        return [x.data for x in self.inputs]


class _Wish(NamedTuple):
    """A case as it would be if the kernel took any sizes."""

    pattern: str
    rows: int
    length: int
    layout: str = "contiguous"


def _wishes(chain: float) -> Iterator[_Wish]:
    finite, others = len(GROUPS["finite"]), len(GROUPS["not finite"])
    for turn, length in enumerate(_SHORT):
        yield _Wish("finite", finite + turn % 3, length)
        yield _Wish("not finite", others, length)
    # Alone, for a kernel that picks its route by looking at the whole input.
    for turn, pattern in enumerate((*GROUPS["finite"], *GROUPS["not finite"])):
        yield _Wish(pattern, 1 + turn % 5, (6, 19, 37)[turn % 3])
    for pattern in ("spikes", "twins", "a nan", "an inf", "a -inf", "leading -inf"):
        for length in (9, 70, 1029):
            yield _Wish(pattern, len(edges(length)), length)
    for layout in LAYOUTS:
        for rows, length in ((3, 5), (8, 8), (finite, 64), (5, 1031)):
            yield _Wish("finite", rows, length, layout)
        yield _Wish("not finite", others, 33, layout)
    for rows, length in (*_DEGENERATE, *_TALL):
        yield _Wish("finite", rows, length)
    for length in (2, 33, 300):
        yield _Wish("extreme", 6, length)
    for length in _MIDDLING:
        yield _Wish("finite", finite, length) if length % 2 else _Wish("long", 11, length)
    yield _Wish("spikes", len(edges(4100)), 4100)
    yield _Wish("a nan", len(edges(2100)), 2100)
    yield _Wish("not finite", others, 4101)
    yield _Wish("long", 9, 4111, "transposed")
    for length, rows in _LONG.items():
        yield _Wish("long", rows, length)
    if chain < max(_LONG):  # drift shows best on constant data
        yield _Wish("constant", 2, 2**20 - 5)


def _sizes(space: Space, wish: _Wish, turn: int) -> Sizes:
    """Of several reduced sizes, or several others, each takes its turn to be the large one."""
    sizes = {}
    for group, wanted in ((space.lengths, wish.length), (space.counts, wish.rows)):
        for place, size in enumerate(group):
            small = 1 + (turn + place) % 3 if wanted <= 1000 else 1
            sizes[size] = space.nearest(size, wanted if place == turn % len(group) else small)
    return sizes


def _bounded(space: Space, place: int, x: Input) -> Input:
    if place not in space.bounds:
        return x
    low, high = space.bounds[place]
    recipe = f"oracle.clamped({x.recipe}, float('{low}'), float('{high}'))"
    return replace(x, data=clamped(x.data, low, high), recipe=recipe)


def _input(space: Space, place: int, sizes: Sizes, wish: _Wish, seed: int, first: int) -> Input:
    like = space.examples[place]
    recipe = (wish.pattern, space.shapes(sizes)[place], like.dtype, space.along[place], seed, first)
    made = Input(sample(*recipe), f"oracle.sample{recipe!r}", like.device, wish.layout)
    return _bounded(space, place, made)


def _with_indices_in_range(space: Space, case: Case) -> Iterator[Case]:
    """The case as drawn comes too, since a reference may clamp or ignore some indices."""
    yield case
    inputs, limits = list(case.inputs), space.index_limits(case.sizes)
    for place, limit in limits.items():
        inputs[place] = inputs[place].then(lambda x, n=limit: x % n, f".remainder({limit})")
    if limits:
        yield replace(case, inputs=tuple(inputs))


def _applies(pattern: str, dtype: torch.dtype, finite_only: bool) -> bool:
    if pattern == "extreme":  # nothing in float16 is extreme to a float32 accumulator
        return dtypes.is_inexact(dtype) and dtype != torch.float16
    is_finite = pattern not in ("not finite", *GROUPS["not finite"])
    return is_finite or (dtype.is_floating_point and not finite_only)


def _example(space: Space) -> Iterator[Case]:
    """The examples as they are, but cut to the pins, and to the rows that a check can afford."""
    sizes = {size: space.nearest(size, size) for size in space.given}
    for size in space.counts:
        excess = space.elements(sizes) / (_MOST_ELEMENTS // 4)
        sizes[size] = space.nearest(size, math.ceil(size / max(excess, 1)))
    if all(sizes[size] <= size for size in sizes):
        inputs = []
        for place, (x, shape) in enumerate(zip(space.examples, space.shapes(sizes), strict=True)):
            data = x.detach()[tuple(map(slice, shape))].cpu().resolve_conj()
            cut = f"[{', '.join(f':{n}' for n in shape)}]" if shape != x.shape else ""
            inputs.append(_bounded(space, place, Input(data, f"examples[{place}]{cut}", x.device)))
        yield Case(sizes, tuple(inputs))


def cases(
    space: Space, seed: int, chain: float, strided: bool, finite_only: bool
) -> Iterator[Case]:
    """The examples, then each wish that suits their dtypes and that a check can afford."""
    yield from _example(space)
    examples, spare, seeds = space.examples, _SPARE_ELEMENTS, itertools.count(seed * 10_000, 2)
    lead = max(range(len(examples)), key=lambda place: examples[place].numel())
    for turn, wish in enumerate(_wishes(chain)):
        # One argument holds the patterns, most often the largest, and the rest are plain.
        special = turn // 3 % len(examples) if turn % 3 == 2 and wish.pattern != "long" else lead
        dtype = examples[special].dtype
        if not _applies(wish.pattern, dtype, finite_only):
            continue
        if wish.pattern == "long" and not _applies("not finite", dtype, finite_only):
            wish = wish._replace(pattern="long and finite")
        wish = wish if strided else wish._replace(layout="contiguous")
        sizes = _sizes(space, wish, turn)
        shape, elements = space.shapes(sizes)[lead], space.elements(sizes)
        length = math.prod(shape[dim] for dim in space.along[lead])
        rows = max(elements // max(length, 1), 1)
        if elements > max(8 * wish.rows * wish.length, 2**13):
            if elements > min(spare, _MOST_ELEMENTS):
                continue
            spare -= elements
        # With fewer rows than patterns, as when all dims are reduced, it takes several calls.
        calls = min(math.ceil(wish.rows / rows), 7 if wish.length > 1100 else 4) or 1
        for call in range(calls):
            first = call * rows + (0 if wish.pattern.startswith("long") else turn * 4)
            plain = wish._replace(pattern="normal")
            inputs = [
                _input(space, place, sizes, wish if place == special else plain, next(seeds), first)
                for place in range(len(examples))
            ]
            case = Case(sizes, tuple(inputs), wish.pattern == "extreme")
            yield from _with_indices_in_range(space, case)
