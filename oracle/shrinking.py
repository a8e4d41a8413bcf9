"""From a case that fails to a small one that fails the same way."""

from dataclasses import replace

import torch

from .cases import Case
from .inputs import Input
from .report import Finding
from .trial import Trial, Unjudged

_MOST_TRIALS, _MOST_ELEMENTS = 60, 3_000_000  # for one finding


class _Shrinker:
    def __init__(self, case: Case, finding: Finding, trial: Trial) -> None:
        self.case, self.finding, self.trial, self.space = case, finding, trial, trial.space
        self.trials, self.elements = 0, 0

    def takes(self, case: Case) -> bool:
        """Move to `case` if it fails too, and there is the time to find out."""
        self.trials += 1
        self.elements += self.space.elements(case.sizes)
        if self.trials > _MOST_TRIALS or self.elements > _MOST_ELEMENTS:
            return False
        try:
            finding = self.trial(case)
        except Unjudged:
            return False
        if finding is None or finding.kind != self.finding.kind:
            return False
        self.case, self.finding = case, finding
        return True

    def window(self, whole: Case, size: int, start: int, length: int) -> Case:
        """`whole` with every dim that stands for `size` cut down."""
        inputs = []
        for x, example in zip(whole.inputs, self.space.examples, strict=True):
            for dim in (dim for dim, given in enumerate(example.shape) if given == size):
                cut = (dim, start, length)
                x = x.then(lambda data, cut=cut: data.narrow(*cut), f".narrow{cut}")
            inputs.append(x)
        return replace(whole, sizes={**whole.sizes, size: length}, inputs=tuple(inputs))

    def shorten(self, size: int) -> None:
        """Drop ever smaller pieces from either end."""
        whole, start, length = self.case, 0, self.case.sizes[size]
        step = length // 2
        while step:
            shorter = self.space.nearest(size, length - step)
            starts = (start, start + length - shorter) if 0 < shorter < length else ()
            for candidate in starts:
                if self.takes(self.window(whole, size, candidate, shorter)):
                    start, length = candidate, shorter
                    break
            else:
                step //= 2
            step = min(step, length // 2)

    def change(self, place: int, x: Input) -> None:
        inputs = self.case.inputs
        self.takes(replace(self.case, inputs=(*inputs[:place], x, *inputs[place + 1 :])))


def shrink(case: Case, finding: Finding, trial: Trial) -> tuple[Case, Finding]:
    """A plain layout, fewer rows, shorter rows and round values, each if the fault survives it."""
    shrinker, space = _Shrinker(case, finding, trial), trial.space
    for place, x in enumerate(case.inputs):
        if x.layout != "contiguous":
            shrinker.change(place, replace(x, layout="contiguous"))
    for size in (*space.counts, *space.lengths):
        shrinker.shorten(size)
    for place, x in enumerate(shrinker.case.inputs):
        if x.data.is_floating_point() and place not in space.bounds:
            shrinker.change(place, x.then(torch.round, ".round()"))
    return shrinker.case, shrinker.finding
