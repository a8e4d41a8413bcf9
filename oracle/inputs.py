"""Input: one argument of one trial, and the lines of Python that make it again."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

LAYOUTS = ("transposed", "strided", "padded")

_LONGEST_LITERAL = 40


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A copy of `x` with other strides. The gaps hold values that change any result.

    >>> oracle.laid_out(torch.zeros(2, 3), "strided").stride()
    (6, 2)
    """
    if layout not in ("contiguous", *LAYOUTS):
        raise ValueError(f"laid_out(): {layout!r} is no layout; use one of {', '.join(LAYOUTS)}")
    if layout == "contiguous" or not x.ndim:
        return x.clone(memory_format=torch.contiguous_format)
    *rows, length = x.shape
    if layout == "transposed":
        return x.new_empty(x.shape[::-1]).permute(*reversed(range(x.ndim))).copy_(x)
    is_strided = layout == "strided"
    storage = x.new_full((*rows, 2 * length if is_strided else length + 3), 111)
    if x.dtype.is_signed:
        storage[..., 1::4] = -111
    return (storage[..., ::2] if is_strided else storage[..., 1:-2]).copy_(x)


def _literal(value: object) -> str:
    return repr(value).replace("nan", "torch.nan").replace("inf", "torch.inf")


@dataclass(frozen=True)
class Input:
    data: Tensor  # on the CPU, and never given to the kernel
    recipe: str  # an expression for `data`
    device: torch.device
    layout: str = "contiguous"

    def made(self) -> Tensor:
        return laid_out(self.data.to(self.device), self.layout)

    def then(self, change: Callable[[Tensor], Tensor], code: str) -> "Input":
        return replace(self, data=change(self.data), recipe=self.recipe + code)

    def _values(self, name: str) -> list[str]:
        x, dtype = self.data, f"dtype={self.data.dtype}"
        if not x.numel():
            return [f"{name} = torch.empty({tuple(x.shape)}, {dtype})"]
        if x.numel() <= _LONGEST_LITERAL:
            return [f"{name} = torch.tensor({_literal(x.tolist())}, {dtype})"]
        usual = x.flatten()[x.numel() // 3]
        others = ((x != usual) & ~(x.isnan() & usual.isnan())).nonzero()
        if len(others) > math.isqrt(_LONGEST_LITERAL):
            return [f"{name} = {self.recipe}{'' if x.is_contiguous() else '.contiguous()'}"]
        places = [tuple(index) for index in others.tolist()]
        return [
            f"{name} = torch.full({tuple(x.shape)}, {_literal(usual.item())}, {dtype})",
            *(f"{name}[{', '.join(map(str, at))}] = {_literal(x[at].item())}" for at in places),
        ]

    def code(self, name: str) -> list[str]:
        """Statements that set `name` to what `made` gives."""
        lines = self._values(name)
        if self.device.type != "cpu":
            lines.append(f"{name} = {name}.to({str(self.device)!r})")
        if self.layout != "contiguous":
            lines.append(f"{name} = oracle.laid_out({name}, {self.layout!r})")
        return lines
