"""Chooses a `Tiling` from the layout of a call. It never reads a property of the device."""

import math
from dataclasses import replace

from ..layout import ceil_div, round_down_to_power_of_2, round_up_to_power_of_2
from .config import CACHE_LINE_BYTES, WARP_SIZE, TritonConfig
from .space import Array
from .tiling import Tiling
from .workload import Kind, Workload


def _list_powers_of_two(first: int, last: int) -> list[int]:
    """Return those from `first` to `last`, and at least `first`."""
    return [first << shift for shift in range(max(last // first, 1).bit_length())]


def _choose_elements_per_thread(work: Workload, config: TritonConfig) -> int:
    match work.kind:
        case Kind.MAP:
            count = config.map_bytes / work.element_bytes
        case Kind.ONE_PASS:
            count = config.reduce_bytes / work.element_bytes
        case Kind.MULTI_PASS:
            count = config.resident_words / work.element_words
        case Kind.COLUMNS:
            count = config.column_words / work.element_words
        case Kind.SCAN:
            words = config.scan_words if work.is_inner else config.outer_scan_words
            count = words / work.element_words
    return min(max(round_down_to_power_of_2(count), 4), config.max_elements_per_thread)


def _choose_vector(work: Workload, config: TritonConfig) -> tuple[int, Array | None]:
    """Return the vector length along a row, and the array whose rows are peeled to align it."""
    space = work.space
    contiguous = [array for array in work.accessed if array.reduced_strides[-1] == 1]
    if not contiguous:
        return 1, None
    main = contiguous[0]
    width = main.max_width
    if any(array.dtype.itemsize == 2 for array in contiguous):
        width = max(width, 8)
    aligned = math.gcd(width, space.reduced_sizes[-1])
    if (access_width := main.get_access_width(aligned, True)) == main.max_width:
        return aligned, None
    can_peel = work.is_inner and work.kind is not Kind.COLUMNS and len(space.reduced_sizes) == 1
    if can_peel and space.length >= config.min_peeled_vectors * width:
        return width, main
    return access_width, None


def _choose_thread_work(work: Workload, config: TritonConfig) -> Tiling:
    """Return a tiling with the rows and vectors of one thread, whose lanes are yet to be set."""
    vector_length, peeled_array = _choose_vector(work, config)
    vector_count = max(_choose_elements_per_thread(work, config) // vector_length, 1)
    row_count = 1
    if not work.is_inner:
        max_rows = config.max_scan_rows if work.kind is Kind.SCAN else config.max_rows_per_thread
        max_rows = min(
            max_rows, round_down_to_power_of_2(config.max_state_words / max(work.state_words, 1))
        )
        max_rows = math.gcd(work.space.batch_sizes[-1], max_rows)
        row_count = work.main_array.get_access_width(max_rows, False)
        min_steps = 1 if work.kind is Kind.MAP else config.min_outer_steps
        vector_count = max(vector_count // row_count, ceil_div(min_steps, vector_length))
    is_costly = work.combine_ops > config.cheap_combine_ops
    run_length = config.costly_run_length if is_costly else config.scan_run_length
    return Tiling(
        is_inner=work.is_inner,
        thread_count=WARP_SIZE,
        lane_count=1,
        stripe_lanes=1,
        rows_per_thread=row_count,
        vector_length=vector_length,
        vectors_per_tile=vector_count,
        vectors_per_run=max(run_length // vector_length, 1) if vector_length > 1 else 2,
        tiles_per_split=1,
        peeled_array=peeled_array,
    )


class _Chooser:
    def __init__(self, work: Workload, config: TritonConfig) -> None:
        self.work, self.config, self.space = work, config, work.space
        self.base = base = _choose_thread_work(work, config)
        self.is_scan = work.kind is Kind.SCAN
        self.default_threads = WARP_SIZE * config.num_warps
        self.max_row_threads = round_up_to_power_of_2(self.space.row_count / base.rows_per_thread)
        # With more lanes than this, a thread has fewer vectors than it should.
        self.useful_lanes = round_up_to_power_of_2(self.space.length / base.tile_length)
        # An edge of a peeled row has one element a lane.
        self.min_lanes = base.vector_length if base.peeled_array else 1
        self.min_row_threads = 1
        if not base.is_inner:
            thread_bytes = base.rows_per_thread * work.main_array.dtype.itemsize
            is_narrow = work.kind in (Kind.SCAN, Kind.MULTI_PASS)  # these cannot split cheaply
            min_bytes = config.min_narrow_outer_bytes if is_narrow else config.min_outer_bytes
            coalescing = min(round_up_to_power_of_2(min_bytes / thread_bytes), WARP_SIZE)
            self.min_row_threads = min(coalescing, self.max_row_threads)

    def set_lanes(self, base: Tiling, lane_count: int, thread_count: int) -> Tiling:
        """Return `base` with these lanes, unsplit, and with no vector that is never valid."""
        thread_count = min(thread_count, self.max_row_threads * lane_count)
        thread_count = max(thread_count, lane_count * self.min_row_threads, WARP_SIZE)
        row_vectors = ceil_div(self.space.length, base.vector_length * lane_count)
        vector_count = min(row_vectors, base.vectors_per_tile)
        stripe_lanes, vectors_per_run = lane_count, 1
        if self.is_scan:  # a stripe scans by shuffles
            stripe_lanes = min(lane_count, WARP_SIZE) if base.is_inner else 1
            vectors_per_run = vector_count if stripe_lanes == 1 else base.vectors_per_run
        line_length = CACHE_LINE_BYTES // self.work.main_array.dtype.itemsize
        return replace(
            base,
            thread_count=thread_count,
            lane_count=lane_count,
            stripe_lanes=stripe_lanes,
            vectors_per_tile=vector_count,
            vectors_per_run=vectors_per_run,
            tiles_per_split=ceil_div(row_vectors, vector_count),
            peel_alignment=max(base.vector_length, min(lane_count, line_length)),
        )

    def list_lane_counts(self, max_threads: int) -> list[int]:
        """Return the lane counts at which a warp's accesses coalesce and no thread is idle."""
        coalescing = (
            WARP_SIZE if self.base.is_inner else self.default_threads // self.max_row_threads
        )
        first = max(min(coalescing, self.useful_lanes), self.min_lanes)
        return _list_powers_of_two(
            first, min(self.useful_lanes, max_threads // self.min_row_threads)
        )

    def choose_for_map(self) -> Tiling:
        lane_counts = self.list_lane_counts(self.default_threads)
        lane_count = lane_counts[-1 if self.base.is_inner else 0]
        tiling = self.set_lanes(self.base, lane_count, self.default_threads)
        return replace(tiling, tiles_per_split=1)

    def choose_resident(self) -> Tiling | None:
        """Return a tiling whose one tile is the whole row, if the registers can hold that."""
        config = self.config
        max_lanes = config.max_resident_threads // self.min_row_threads
        unbounded = replace(self.base, vectors_per_tile=self.space.length)

        def make_tiling(lane_count: int) -> Tiling:
            return self.set_lanes(unbounded, max(lane_count, self.min_lanes), self.default_threads)

        if self.useful_lanes <= max_lanes:
            # Half the lanes may leave fewer of them masked, at up to 1.5 times the registers.
            wide, narrow = make_tiling(self.useful_lanes), make_tiling(self.useful_lanes // 2)
            fits = 2 * narrow.vectors_per_tile <= 3 * self.base.vectors_per_tile
            return narrow if fits and narrow.tile_length < wide.tile_length else wide
        tiling = make_tiling(max_lanes)
        words = tiling.tile_length * tiling.rows_per_block * self.work.element_words
        return tiling if tiling.is_inner and words <= config.max_resident_words else None

    def choose_for_columns(self) -> Tiling | None:
        tiling = self.choose_resident() if self.base.is_inner else None
        if tiling is None:
            return None
        program_count = max(self.config.column_threads // tiling.thread_count, 1)
        block_count = ceil_div(tiling.count_row_blocks(self.space), program_count)
        stages = self.config.column_stages
        return replace(tiling, row_blocks_per_program=block_count, pipeline_stages=stages)

    def choose_split(self) -> Tiling:
        config, base = self.config, self.base
        thread_count = WARP_SIZE * (config.lookback_warps if self.is_scan else config.split_warps)
        row_threads = (
            1 if base.is_inner else min(self.max_row_threads, WARP_SIZE, thread_count // 2)
        )
        lane_count = thread_count // max(row_threads, self.min_row_threads * (not self.is_scan))
        if self.is_scan:  # each program takes one tile
            words = base.rows_per_thread * base.vector_length * self.work.element_words
            base = replace(
                base, vectors_per_tile=round_down_to_power_of_2(config.lookback_words / words)
            )
            return replace(self.set_lanes(base, lane_count, thread_count), tiles_per_split=1)
        tiling = self.set_lanes(base, lane_count, thread_count)
        unsplit_threads = tiling.count_row_blocks(self.space) * tiling.thread_count
        tile_count = ceil_div(
            tiling.tiles_per_split, ceil_div(config.split_threads, unsplit_threads)
        )
        tile_count = min(max(tile_count, config.min_split_tiles), config.max_sequential_tiles)
        return replace(tiling, tiles_per_split=min(tile_count, tiling.tiles_per_split))

    def choose_looped(self, max_threads: int, target_threads: float) -> Tiling:
        """Add lanes until the launch has `target_threads`, and split the rows if it stays small."""
        config, space, tiling = self.config, self.space, self.base
        max_threads = max_threads if tiling.is_inner else config.max_outer_threads
        for lane_count in self.list_lane_counts(max_threads):
            full_warps = min(WARP_SIZE * lane_count, max_threads) * (not tiling.is_inner)
            tiling = self.set_lanes(self.base, lane_count, max(self.default_threads, full_warps))
            thread_count = tiling.count_row_blocks(space) * tiling.thread_count
            # At two tiles, more lanes would only move work from the loop to the combine after it.
            is_short = tiling.tiles_per_split <= 2 and thread_count >= config.min_threads
            is_full = is_short or thread_count >= target_threads
            if is_full and tiling.tiles_per_split <= config.max_sequential_tiles:
                break
        program_elements = min(tiling.rows_per_block, space.row_count) * space.length
        is_large = program_elements * self.work.element_bytes > config.max_unsplit_bytes
        min_programs = config.min_scan_programs if self.is_scan else config.min_programs
        has_few_programs = tiling.count_row_blocks(space) < min_programs
        if (is_large and has_few_programs) or tiling.tiles_per_split > config.max_sequential_tiles:
            return self.choose_split()
        return replace(tiling, pipeline_stages=config.scan_stages if self.is_scan else 1)


def choose_tiling(work: Workload, config: TritonConfig) -> Tiling | None:
    """Return the tiling for `work`. None only for COLUMNS, if a row does not fit in registers."""
    chooser = _Chooser(work, config)
    match work.kind:
        case Kind.MAP:
            return chooser.choose_for_map()
        case Kind.COLUMNS:
            return chooser.choose_for_columns()
        case Kind.SCAN:
            return chooser.choose_looped(config.max_scan_threads, config.scan_threads)
        case Kind.ONE_PASS:
            target_threads = config.target_threads if work.is_inner else config.outer_threads
            return chooser.choose_looped(config.max_loop_threads, target_threads)
        case Kind.MULTI_PASS:
            if resident := chooser.choose_resident():
                return resident
            # With many lanes, few rows are in flight, and later passes find them in the L2 cache.
            one_pass = _Chooser(replace(work, kind=Kind.ONE_PASS), config)
            return one_pass.choose_looped(config.multi_pass_threads, math.inf)
