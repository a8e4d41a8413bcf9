"""Loads and stores of a thread's elements, by the widest aligned instructions.

Each Triton load or store covers as many of a thread's accesses as it can, because Triton's
compile time is proportional to their number times the size of the kernel.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ....scalar import Expr
from ...layout import round_down_to_power_of_2
from ..space import Array
from .builder import KernelBuilder
from .indexing import Element, Indexer


class _Access(NamedTuple):
    address: str
    mask: str | None
    elements: tuple[Element, ...]  # consecutive in memory


def _drop_broadcast(array: Array, element: Element) -> Element:
    """Return the first element that has the same address in `array` as `element`."""
    row = element.row if array.batch_strides[-1] else 0
    if array.is_per_row:
        return Element(row)
    return Element(row, element.vector, element.offset if array.reduced_strides[-1] else 0)


def _find_neighbors(indexer: Indexer, array: Array, element: Element) -> tuple[Element, ...]:
    """Return the elements that the instruction which accesses `element` covers."""
    tiling, (row, vector, offset) = indexer.tiling, element
    if vector and (width := array.get_access_width(vector.length, True, tiling.peeled_array)) > 1:
        return tuple(Element(row, vector, offset - offset % width + i) for i in range(width))
    width = array.get_access_width(tiling.rows_per_thread, False)
    return tuple(Element(row - row % width + i, vector, offset) for i in range(width))


def _plan_accesses(
    indexer: Indexer, array: Array, elements: Iterable[Element], mask: str | None = None
) -> Iterator[list[_Access]]:
    """Yield batches of accesses that have one width. A batch's size is a power of two."""
    builder, by_width = indexer.builder, dict[int, list[_Access]]()
    groups = dict.fromkeys(_find_neighbors(indexer, array, element) for element in elements)
    addresses = indexer.get_addresses(array, [neighbors[0] for neighbors in groups])
    for neighbors, address in zip(groups, addresses, strict=True):
        first, masks = neighbors[0], [mask] if mask else []
        if first.vector and first.vector.is_valid:
            masks += builder.emit_exprs([first.vector.is_valid])
        access = _Access(
            address, builder.name_value(" & ".join(masks)) if masks else None, neighbors
        )
        by_width.setdefault(len(neighbors), []).append(access)
    for accesses in by_width.values():
        while accesses:
            size = round_down_to_power_of_2(len(accesses))
            yield accesses[:size]
            accesses = accesses[size:]


def _join_values(values: Sequence[str]) -> str:
    if len(values) == 1:
        return values[0]
    return f"tl.join({_join_values(values[::2])}, {_join_values(values[1::2])})"


def _split_values(builder: KernelBuilder, joined: str, count: int) -> list[str]:
    if count == 1:
        return [builder.name_value(joined)]
    even, odd = (
        _split_values(builder, x, count // 2)
        for x in builder.emit_assignment(f"tl.split({joined})", 2)
    )
    return [value for pair in zip(even, odd, strict=True) for value in pair]


def _pack_values(builder: KernelBuilder, values: Sequence[str], width: int = 1) -> str:
    """Return `values` in the shape [accesses * threads, width], or flat if `width` is 1.

    Triton lays that shape out with each row in the thread that has its values, so none moves.
    """
    if len(values) == 1:
        return values[0]
    count, threads = len(values) // width, builder.thread_count
    by_thread = f"{_join_values(values)}.reshape({threads}, {count}, {width})"
    shape = [count * threads, width] if width > 1 else [count * threads]
    return builder.name_value(f"{by_thread}.permute(1, 0, 2).reshape({shape})")


def _unpack_values(builder: KernelBuilder, packed: str, count: int, width: int) -> list[str]:
    """The inverse of `_pack_values`, for `count` accesses."""
    threads, value_count = builder.thread_count, count * width
    shape = [threads] + [2] * (value_count.bit_length() - 1)
    by_thread = f"{packed}.reshape({count}, {threads}, {width}).permute(1, 0, 2).reshape({shape})"
    return _split_values(builder, by_thread if value_count > 1 else packed, value_count)


def _format_operands(
    builder: KernelBuilder, array: Array, accesses: Sequence[_Access]
) -> tuple[str, str]:
    """Return the pointers and the mask of a batch."""
    width = len(accesses[0].elements)
    pointers, mask = _pack_values(builder, [x.address for x in accesses]), "None"
    if any(x.mask for x in accesses):
        always = f"tl.full({builder.shape}, True, tl.int1)"
        mask = _pack_values(builder, [x.mask or builder.name_value(always) for x in accesses])
        mask += "[:, None]" * (width > 1)
    if width > 1:
        alignment = [array.dtype.itemsize, width * array.dtype.itemsize]
        pointers = (
            f"tl.multiple_of({pointers}[:, None] + tl.arange(0, {width})[None, :], {alignment})"
        )
    return pointers, mask


def load_elements(
    indexer: Indexer, array: Array, elements: Sequence[Element], eviction_policy: str = ""
) -> list[Expr]:
    """Return the values of `elements`, which are unspecified in an invalid vector.

    A value that the current scope has already loaded stays in its register.
    """
    builder = indexer.builder
    elements = [_drop_broadcast(array, element) for element in elements]
    missing = [x for x in elements if (array, x) not in builder.cached_values]
    options = f', eviction_policy="{eviction_policy}"' * bool(eviction_policy)
    for accesses in _plan_accesses(indexer, array, missing):
        pointers, mask = _format_operands(builder, array, accesses)
        (packed,) = builder.emit_assignment(f"tl.load({pointers}, {mask}{options})")
        names = _unpack_values(builder, packed, len(accesses), len(accesses[0].elements))
        for element, name in zip((x for a in accesses for x in a.elements), names, strict=True):
            builder.cached_values[array, element] = builder.bind_leaf(name, array.dtype)
    return [builder.cached_values[array, element] for element in elements]


def store_elements(
    indexer: Indexer,
    array: Array,
    values: Mapping[Element, Expr],
    mask: str | None,
    eviction_policy: str = "",
) -> None:
    """Store the `values` of valid vectors where `mask` is true."""
    builder = indexer.builder
    options = f', eviction_policy="{eviction_policy}"' * bool(eviction_policy)
    for accesses in _plan_accesses(indexer, array, values, mask):
        names = builder.emit_exprs([values[x] for access in accesses for x in access.elements])
        packed = _pack_values(builder, names, len(accesses[0].elements))
        pointers, packed_mask = _format_operands(builder, array, accesses)
        builder.write_line(f"tl.store({pointers}, {packed}, {packed_mask}{options})")
