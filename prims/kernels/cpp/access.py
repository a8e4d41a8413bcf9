"""Prints the loads and stores of one array along the axis that the lanes run over."""

from typing import NamedTuple

import torch

from ....meta import dtypes
from ...scalar import Expr
from ...scalar.text import SHORT_NAMES
from .vector import Block, Value, lane_type

# Up to here, dense loads and shuffles beat loading lane by lane.
KNOWN_STEPS = range(-1, 8)


class Array(NamedTuple):
    """What a kernel is specialised on, for one array. Sizes and other strides come at run time."""

    index: int
    dtype: torch.dtype
    step: int | None  # the stride from lane to lane, if it is among KNOWN_STEPS
    is_virtual: bool  # it has no memory, and an element's value is its offset
    is_per_row: bool  # it does not vary along the reduced axes
    is_shared: bool  # many rows read the same elements, so they are in the cache
    is_repeated: bool  # those rows are adjacent
    turn: int  # if its rows are transposed to lie across lanes, the stride along them: 1 or -1
    is_streamed: bool = False  # see `streaming`

    @property
    def element(self) -> str:
        stored = {torch.bool: torch.uint8, **dict.fromkeys(dtypes.HALVES, torch.uint16)}
        return SHORT_NAMES[stored.get(self.dtype, self.dtype)]

    @property
    def lane_stride(self) -> str:
        return f"lane_stride{self.index}" if self.step is None else str(self.step)

    def _addresses(self, block: Block, lane: str, offset: str) -> list[str]:
        base = f"p{self.index} + {offset}"
        return [f"{base} + {start} * {self.lane_stride}" for start in block.starts(lane)]

    def load(self, block: Block, offset: str) -> Value:
        """The lanes that start `offset` elements past the array's pointer."""
        lane = lane_type(self.dtype)
        if self.is_virtual:
            kind = block.type(lane)
            ramp = f"build<{kind}>([](int i) {{ return i; }}) * {lane}({self.lane_stride})"
            firsts = self._addresses(block, lane, offset)
            return block.let(lane, [f"{ramp} + {lane}({first})" for first in firsts])
        if self.dtype == torch.float16 and self.step == 1 and not block.uniform:
            addresses = self._addresses(block, lane, offset)
            return block.let(lane, [f"load_f16<{block.type(lane)}>({at})" for at in addresses])
        raw = "i32" if self.dtype in dtypes.HALVES else lane
        value = self._load_raw(block, raw, offset)
        if self.dtype in dtypes.HALVES:
            return block.each(lane, f"from_{SHORT_NAMES[self.dtype]}({{0}})", value)
        return block.each(lane, "{0} != 0", value) if self.dtype == torch.bool else value

    def _load_raw(self, block: Block, lane: str, offset: str) -> Value:
        kind = block.type(lane)
        if self.step == 0 or block.uniform:
            return block.splat(lane, f"p{self.index}[{offset}]")
        if self.step == 1:
            return block.let(
                lane, [f"load<{kind}>({at})" for at in self._addresses(block, lane, offset)]
            )
        if self.step is None or self.step > block.lanes:
            addresses = self._addresses(block, lane, offset)
            return block.let(
                lane, [f"gather<{kind}>({at}, {self.lane_stride})" for at in addresses]
            )
        # Dense loads, of which none reaches past the elements wanted, and shuffles.
        step, lanes = self.step, block.lanes
        low, high = sorted([0, step * (lanes - 1)])
        starts = [min(start, high + 1 - lanes) for start in range(low, high + 1, lanes)]
        loaded = [self._replace(step=1)._load_raw(block, lane, f"{offset} + {at}") for at in starts]
        held = [start + place for start in starts for place in range(lanes)]
        return block.rearranged(loaded, lambda i: held.index(i * step))

    def store(self, block: Block, offset: str, value: Value) -> None:
        if self.dtype == torch.bfloat16 and self.step == 1 and not block.uniform:
            addresses = self._addresses(block, value.lane, offset)
            block.lines += map("store({}, pack_bf16({}));".format, addresses, value.registers)
            return
        if self.dtype in dtypes.HALVES:
            value = block.each("i32", f"to_{SHORT_NAMES[self.dtype]}({{0}})", value)
        elif self.dtype == torch.bool:
            value = block.each("i32", "{0} & 1", value)
        if self.step == 0 or block.uniform:
            block.lines.append(f"p{self.index}[{offset}] = {value.registers[0]}[0];")
            return
        array = self
        if self.step == -1:
            value = block.rearranged([value], lambda i: block.lanes - 1 - i)
            array, offset = self._replace(step=1), f"{offset} - {block.lanes - 1}"
        call = "store({}, {});" if array.step == 1 else f"scatter({{}}, {self.lane_stride}, {{}});"
        block.lines += map(
            call.format, array._addresses(block, value.lane, offset), value.registers
        )


def unrounded(result: Expr) -> Expr:
    """What to compute for a result that is about to be stored, since the store rounds to half."""
    is_rounding = result.op == "cast" and result.dtype in dtypes.HALVES
    return result.args[0] if is_rounding and result.args[0].dtype == torch.float32 else result
