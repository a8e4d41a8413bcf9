"""Short rows: lanes run across rows that are dense, so the rows are transposed in registers.

A turned array's elements `lo` to `hi` pass through a buffer on the stack, one vector for each.
Rows are taken in squares or, if they are very short and adjacent, all of a slot's at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from .access import Array
from .vector import Block, Value, lane_type

SHORTEST_SIDE = 8  # of a square
LONGEST_SPAN = 64


def _cells(block: Block, array: Array, place: str) -> list[str]:
    registers = range(len(block.starts(lane_type(array.dtype))))
    return [f"turned{array.index}[{place} - lo][{register}]" for register in registers]


def buffered(block: Block, array: Array, place: str) -> Value:
    return block.let(lane_type(array.dtype), _cells(block, array, place))


def buffer(block: Block, array: Array, place: str, value: Value) -> None:
    block.lines += map("{} = {};".format, _cells(block, array, place), value.registers)


def _transposed(block: Block, vectors: list[Value]) -> list[Value]:
    """Interleaving the first half of the vectors with the second, once for each bit of a lane."""
    lanes, half = block.lanes, block.lanes // 2
    for _ in range(lanes.bit_length() - 1):
        vectors = [
            block.rearranged(pair, lambda i, start=start: start + i // 2 + lanes * (i % 2))
            for pair in zip(vectors[:half], vectors[half:], strict=True)
            for start in (0, half)
        ]
    return vectors


def _regrouped(block: Block, vectors: list[Value], source: Callable[[int], int]) -> list[Value]:
    """As many vectors, in which element `i` of them all is element `source(i)` of these."""
    starts = range(0, len(vectors) * block.lanes, block.lanes)
    return [block.rearranged(vectors, lambda i, start=start: source(start + i)) for start in starts]


def _pieces(block: Block, array: Array) -> tuple[Array, list[str], list[str]]:
    """A way to move one vector, the offsets of the vectors in memory, and the places of columns."""
    if array.step is None:
        rows = [
            f"{r} * lane_stride{array.index} + corner * {array.turn}" for r in range(block.lanes)
        ]
        return array._replace(step=array.turn), rows, [f"corner + {k}" for k in range(block.lanes)]
    first = 0 if array.turn > 0 else 1 - array.step
    offsets = [str(first + k * block.lanes) for k in range(array.step)]
    return array._replace(step=1), offsets, [str(k) for k in range(array.step)][:: array.turn]


def _fill(array: Array, block: Block) -> None:
    (dense, offsets, places), lanes, length = _pieces(block, array), block.lanes, array.step
    vectors = [dense.load(block, offset) for offset in offsets]
    if length is None:
        columns = _transposed(block, vectors)
    else:
        columns = _regrouped(block, vectors, lambda i: i % lanes * length + i // lanes)
    for place, column in zip(places, columns, strict=True):
        buffer(block, array, place, column)


def _flush(array: Array, block: Block) -> None:
    (dense, offsets, places), lanes, length = _pieces(block, array), block.lanes, array.step
    columns = [buffered(block, array, place) for place in places]
    if length is None:
        vectors = _transposed(block, columns)
    else:
        vectors = _regrouped(block, columns, lambda i: i % length * lanes + i // length)
    for offset, vector in zip(offsets, vectors, strict=True):
        dense.store(block, offset, vector)


def _each_piece(
    block: Block, array: Array, move: Callable[[Block], None], condition: str = ""
) -> None:
    piece, lanes, header = block.inner(block.lanes), block.lanes, condition
    if array.step is None:
        piece.lines.append(f"const i64 corner = least(next, hi - {lanes});")
        header += f"for (i64 next = lo; next < hi; next += {lanes})"
    move(piece)
    block.nest(header, piece)


def _declare(block: Block, array: Array) -> None:
    lane = lane_type(array.dtype)
    shape = f"[{array.step or LONGEST_SPAN}][{len(block.starts(lane))}]"
    block.lines.append(f"{block.type(lane)} turned{array.index}{shape};")


def read(block: Block, arrays: Sequence[Array]) -> None:
    """Fill the buffers of those `arrays` that are turned."""
    for array in (array for array in arrays if array.turn):
        _declare(block, array)
        _each_piece(block, array, functools.partial(_fill, array))


@contextlib.contextmanager
def writing(block: Block, arrays: Sequence[Array], condition: str = "") -> Iterator[None]:
    """Offer buffers for those `arrays` that are turned, and write them out afterwards."""
    turned = [array for array in arrays if array.turn]
    for array in turned:
        _declare(block, array)
    yield
    for array in turned:
        _each_piece(block, array, functools.partial(_flush, array), condition)
