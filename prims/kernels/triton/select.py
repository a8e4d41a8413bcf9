"""Generates the launches of `kth` on a GPU. The kernels are in `select_*_kernels`."""

import torch

from ..interface import SelectSpec
from ..layout import ceil_div, footprint, round_up_to_power_of_2
from .config import WARP_SIZE, TritonConfig
from .program import Buffer, KernelProgram, Launch, LibraryKernel, ProgramBuilder
from .select_plan import (
    MAX_BATCH_AXES,
    SECTOR_BYTES,
    PlanesPlan,
    RegisterPlan,
    Rows,
    SelectPlan,
    Tile,
    TopPlan,
    choose_group_tile,
    choose_plan,
    choose_resident_tile,
    get_batch_axes,
    get_candidates,
    get_rank_bound,
    get_rows,
)

__all__ = ["SelectPlan", "choose_plan", "generate_program"]

type Arguments = dict[str, Buffer | int]

_RANK_KERNELS = f"{__package__}.select_rank_kernels"
_TOP_KERNELS = f"{__package__}.select_top_kernels"
_DIGIT_BITS = 4  # of the key, that one launch over split rows resolves
_INDEX_BYTES, _WORD_BYTES = 8, 4


def _name_axes(prefix: str, values: tuple[int, ...], count: int = MAX_BATCH_AXES) -> Arguments:
    return {f"{prefix}{axis}": values[axis] if axis < len(values) else 0 for axis in range(count)}


def _get_size_arguments(rows: Rows) -> Arguments:
    sizes = _name_axes("size", rows.batch_sizes, MAX_BATCH_AXES - 1)
    return {"row_count": rows.count, "length": rows.length, **sizes}


def _get_input_arguments(buffer: Buffer, rows: Rows) -> Arguments:
    strides = {"x_stride": rows.stride, **_name_axes("x_stride", rows.batch_strides)}
    return {"x_ptr": buffer, **_get_size_arguments(rows), **strides}


def _get_layout_constants(rows: Rows) -> dict[str, int]:
    return {"AXES": len(rows.batch_sizes), "IS_CONTIGUOUS": rows.stride == 1}


class _SelectBuilder(ProgramBuilder):
    def __init__(self, spec: SelectSpec, config: TritonConfig) -> None:
        super().__init__(spec.operands, spec.results)
        self.spec, self.config = spec, config
        self.rows, self.rank_bound = get_rows(spec), get_rank_bound(spec)
        ranks, values, axes = spec.operands[1], spec.results[0], get_batch_axes(spec)
        self.rank_count = ranks.shape[spec.dim]
        self.input_arguments = _get_input_arguments(self.operand_buffers[0], self.rows)
        self.rank_arguments: Arguments = {
            "ranks_ptr": self.operand_buffers[1],
            "rank_count": self.rank_count,
            "rank_bound": self.rank_bound,
            "rank_stride": ranks.strides[spec.dim],
            **_name_axes("rank_stride", tuple(axis.strides[1] for axis in axes)),
        }
        self.result_arguments: Arguments = {
            "values_ptr": self.result_buffers[0],
            "indices_ptr": self.result_buffers[1],
            "result_stride": values.strides[spec.dim],
            **_name_axes("result_stride", tuple(axis.strides[2] for axis in axes)),
        }
        self.rank_bytes = footprint(ranks)
        self.result_bytes = values.numel() * (self.rows.itemsize + _INDEX_BYTES)

    def get_resident_constants(self, rows: Rows, tile: Tile) -> dict[str, int]:
        adjacent_rows = rows.count_adjacent(self.config.select_segment_bytes)
        lane_step = min(max(adjacent_rows, WARP_SIZE // tile.lanes), tile.rows)
        return {
            **_get_layout_constants(rows),
            "ROWS": tile.rows,
            "LANES": tile.lanes,
            "LANE_STEP": lane_step if rows.is_outer else 1,
            "WORDS": tile.words,
            "VECTOR": rows.vector_size,
            "DESCENDING": self.spec.descending,
        }

    def add_register_launch(self, tile: Tile) -> None:
        launch = Launch(
            LibraryKernel("select_ranks_in_registers", _RANK_KERNELS),
            ceil_div(self.rows.count, tile.rows),
            tile.threads // WARP_SIZE,
            self.input_arguments | self.rank_arguments | self.result_arguments,
            self.get_resident_constants(self.rows, tile),
            self.rows.byte_count + self.rank_bytes,
            self.result_bytes,
        )
        self.launches.append(launch)

    def add_store_planes(self, tile: Tile) -> tuple[Arguments, int]:
        """Return the arguments that describe the planes, and their size in bytes."""
        rows = self.rows
        tile_count = ceil_div(rows.count, tile.rows)
        split_count = ceil_div(rows.length, tile.length)
        plane_size = split_count * tile.threads
        word_count = tile_count * 8 * rows.itemsize * plane_size
        planes = {"planes_ptr": self.allocate(word_count, torch.int32), "plane_size": plane_size}
        constants = {"ROWS": tile.rows, "LANES": tile.lanes, "VECTOR": rows.vector_size}
        launch = Launch(
            LibraryKernel("store_planes", _RANK_KERNELS),
            tile_count * split_count,
            tile.threads // WARP_SIZE,
            self.input_arguments | planes,
            _get_layout_constants(rows) | constants | {"DESCENDING": self.spec.descending},
            rows.byte_count,
            word_count * _WORD_BYTES,
        )
        self.launches.append(launch)
        return planes, word_count * _WORD_BYTES

    def add_planes_launches(self, plan: PlanesPlan) -> None:
        """The loaded bytes are those of the worst case, in which every word keeps a tie."""
        rows, tile, width = self.rows, plan.search_tile, 8 * self.rows.itemsize
        planes, stored_bytes = self.add_store_planes(plan.store_tile)
        plane_bytes = stored_bytes * self.rank_count
        query_count = ceil_div(rows.count, tile.rows) * self.rank_count
        split_count = ceil_div(rows.length, tile.length)
        constants = {
            "AXES": len(rows.batch_sizes),
            "ROWS": tile.rows,
            "LANES": tile.lanes,
            "WORDS": tile.words,
            "INTERLEAVE": plan.store_tile.lanes,
            "VECTOR": rows.vector_size,
            "WIDTH": width,
            "DIGIT_BITS": _DIGIT_BITS if split_count > 1 else 0,
        }
        ties = totals = counts = planes["planes_ptr"]  # one split does not use them
        digit_count = width // _DIGIT_BITS if split_count > 1 else 0
        tie_words = query_count * split_count * tile.threads * tile.words
        if digit_count:
            value_count = 1 << _DIGIT_BITS
            ties = self.allocate(tie_words, torch.int32)
            total_count = query_count * digit_count * (value_count + 1) * tile.rows
            totals = self.allocate(total_count, torch.int64, is_zeroed=True)
            counts = self.allocate(query_count * split_count * value_count * tile.rows, torch.int32)
        splits = {"ties_ptr": ties, "totals_ptr": totals, "counts_ptr": counts}
        shared = planes | splits | {"split_count": split_count}
        count_arguments = self.rank_arguments | _get_size_arguments(rows) | shared
        for digit_index in range(digit_count):
            digit_bytes, tie_bytes = plane_bytes // digit_count, tie_words * _WORD_BYTES
            launch = Launch(
                LibraryKernel("count_digits", _RANK_KERNELS),
                query_count * split_count,
                tile.threads // WARP_SIZE,
                count_arguments | {"digit_index": digit_index},
                constants,
                2 * digit_bytes + tie_bytes if digit_index else digit_bytes + self.rank_bytes,
                tie_bytes,
            )
            self.launches.append(launch)
        split_bytes = (1 + _DIGIT_BITS) * tie_words * _WORD_BYTES // split_count
        launch = Launch(
            LibraryKernel("select_rank_from_planes", _RANK_KERNELS),
            query_count,
            tile.threads // WARP_SIZE,
            self.input_arguments | self.rank_arguments | self.result_arguments | shared,
            constants,
            split_bytes if digit_count else plane_bytes + self.rank_bytes,
            self.result_bytes,
        )
        self.launches.append(launch)

    def add_reduce_groups(self, buffer: Buffer, rows: Rows, group_size: int) -> Buffer:
        groups = rows.reduce_groups(group_size)
        tile = choose_group_tile(rows, group_size, self.config)
        output = self.allocate(groups.count * groups.length, self.spec.operands[0].dtype)
        strides = {"group_stride": groups.stride, "group_row_stride": groups.batch_strides[0]}
        constants = {
            **_get_layout_constants(rows),
            "ROWS": tile.rows,
            "LANES": tile.lanes,
            "THREADS": tile.threads,
            "GROUPS": tile.groups,
            "GROUP_SIZE": group_size,
            "VECTOR": tile.vector_size,
            "DESCENDING": self.spec.descending,
        }
        launch = Launch(
            LibraryKernel("reduce_groups", _TOP_KERNELS),
            ceil_div(rows.count, tile.rows) * ceil_div(groups.length, tile.groups),
            tile.threads // WARP_SIZE,
            _get_input_arguments(buffer, rows) | {"groups_ptr": output} | strides,
            constants,
            rows.byte_count,
            groups.byte_count,
        )
        self.launches.append(launch)
        return output

    def add_top_launches(
        self, buffer: Buffer, rows: Rows, group_sizes: tuple[int, ...], is_final: bool
    ) -> Buffer:
        """Select the first `rank_bound` elements of `rows`. Return the buffer of their indices."""
        k, slot_count = self.rank_bound, round_up_to_power_of_2(self.rank_bound)
        indices = self.result_buffers[1] if is_final else self.allocate(rows.count * k, torch.int64)
        candidates, loaded_bytes, group_size = rows, rows.byte_count, 1
        parents = self.operand_buffers[1]  # not used without groups
        if group_sizes:
            group_size, groups = group_sizes[0], rows.reduce_groups(group_sizes[0])
            group_buffer = self.add_reduce_groups(buffer, rows, group_size)
            parents = self.add_top_launches(group_buffer, groups, group_sizes[1:], is_final=False)
            candidates = get_candidates(rows, k, group_size)
            element_bytes = min(max(rows.stride, 1) * rows.itemsize, SECTOR_BYTES)
            loaded_bytes = rows.count * k * (group_size * element_bytes + _INDEX_BYTES)
        tile = choose_resident_tile(candidates, self.config, slot_count)
        program_count = ceil_div(rows.count, tile.rows)
        positions = self.allocate(program_count * tile.rows * slot_count, torch.int32)
        arguments = _get_input_arguments(buffer, rows) | self.rank_arguments | self.result_arguments
        arguments |= {"indices_ptr": indices, "parents_ptr": parents, "positions_ptr": positions}
        constants = {"SLOTS": slot_count, "GROUP_SIZE": group_size, "IS_FINAL": is_final}
        stored_bytes = self.result_bytes if is_final else rows.count * k * _INDEX_BYTES
        launch = Launch(
            LibraryKernel("select_top", _TOP_KERNELS),
            program_count,
            tile.threads // WARP_SIZE,
            arguments,
            self.get_resident_constants(candidates, tile) | constants,
            loaded_bytes + self.rank_bytes * is_final,
            stored_bytes + rows.count * k * _WORD_BYTES,
        )
        self.launches.append(launch)
        return indices


def generate_program(spec: SelectSpec, plan: SelectPlan, config: TritonConfig) -> KernelProgram:
    builder = _SelectBuilder(spec, config)
    match plan:
        case RegisterPlan():
            builder.add_register_launch(plan.tile)
        case PlanesPlan():
            builder.add_planes_launches(plan)
        case TopPlan():
            builder.add_top_launches(
                builder.operand_buffers[0], builder.rows, plan.group_sizes, is_final=True
            )
    return builder.build()
