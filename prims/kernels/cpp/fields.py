"""C++ structs of vector registers, for the values that outlive one printed function."""

from collections.abc import Sequence

import torch

from .vector import Block, Value, lane_type


class Struct:
    def __init__(self, name: str, dtypes: Sequence[torch.dtype], block: Block) -> None:
        self.name, self.block = name, block
        self.lanes = [lane_type(dtype) for dtype in dtypes]

    def _count(self, lane: str) -> int:
        """In a uniform block one register stands for all."""
        return 1 if self.block.uniform else len(self.block.starts(lane))

    def declaration(self) -> str:
        fields = (
            f"{self.block.type(lane)} f{index}[{self._count(lane)}];"
            for index, lane in enumerate(self.lanes)
        )
        return f"struct {self.name} {{ {' '.join(fields)} }};"

    def read(self, block: Block, of: str, index: int) -> Value:
        lane = self.lanes[index]
        places = (place % self._count(lane) for place in range(len(block.starts(lane))))
        return block.let(lane, [f"{of}.f{index}[{place}]" for place in places])

    def read_all(self, block: Block, of: str) -> list[Value]:
        return [self.read(block, of, index) for index in range(len(self.lanes))]

    def write(self, block: Block, of: str, values: Sequence[Value], first: int = 0) -> None:
        for index, value in enumerate(values, first):
            registers = block.converted(value, self.lanes[index]).registers
            for place in range(self._count(self.lanes[index])):
                block.lines.append(f"{of}.f{index}[{place}] = {registers[place]};")
