"""Every tuning constant of the Triton backend."""

from dataclasses import dataclass, field

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest load or store of a thread
CACHE_LINE_BYTES = 128

_GENERATED = ("reduce", "softmax", "scan")


def _make_tunable(default: int, *alternatives: int, families: tuple[str, ...]) -> int:
    """Return a field for which the sweep times `alternatives` on the kernels of `families`."""
    return field(default=default, metadata={"alternatives": alternatives, "families": families})


@dataclass(frozen=True, kw_only=True)
class TritonConfig:
    """No constant is read from the device, so a call gives the same bits on every GPU.

    The families are "reduce", "softmax" (a fused reduction with element outputs), "scan" and
    "select".
    """

    # Every generated kernel. A word is a 32-bit register.
    num_warps: int = _make_tunable(4, 2, 8, families=_GENERATED)  # unless a row needs more lanes
    max_elements_per_thread: int = 32  # of a tile: it bounds the unrolled code
    max_sequential_tiles: int = 128  # bounds the rounding error of a thread's state
    min_peeled_vectors: int = 16  # a shorter misaligned row is loaded element by element

    # Outer layouts
    max_rows_per_thread: int = _make_tunable(8, 2, families=("reduce",))
    max_state_words: int = 48  # of a thread's rows together
    min_outer_steps: int = _make_tunable(4, 8, families=("reduce",))  # of a row, in a thread's tile
    max_outer_threads: int = _make_tunable(256, 512, families=("reduce", "scan"))
    # The consecutive bytes that a program accesses: in one pass, and in a scan or several passes.
    min_outer_bytes: int = _make_tunable(128, 64, families=("reduce",))
    min_narrow_outer_bytes: int = _make_tunable(64, 32, 128, families=("softmax", "scan"))

    # Maps
    map_bytes: int = _make_tunable(32, 16, 64, families=("softmax",))  # that a thread loads
    min_map_length: int = 512  # if the innermost axis is shorter, a row spans all the axes

    # Reductions in one pass
    reduce_bytes: int = _make_tunable(64, 32, 128, families=("reduce",))  # of a thread's tile
    # Rows get more lanes until the launch has this many threads: inner rows, then outer rows.
    target_threads: int = _make_tunable(2**19, 2**17, 2**21, families=("reduce",))
    outer_threads: int = _make_tunable(2**18, 2**16, 2**19, families=("reduce",))
    min_threads: int = 2**15  # or this many, once a lane has only two tiles
    max_loop_threads: int = _make_tunable(512, 256, families=("reduce",))
    # Rows are split if there are fewer programs than this, and each would load more than that.
    min_programs: int = 256
    max_unsplit_bytes: int = 256 << 10
    split_warps: int = _make_tunable(8, 4, 16, families=("reduce",))
    split_threads: int = _make_tunable(2**18, 2**17, 2**20, families=("reduce",))  # of the launch
    min_split_tiles: int = 2

    # Reductions in several passes
    resident_words: int = _make_tunable(32, 16, families=("softmax",))  # of a row, in one thread
    max_resident_threads: int = _make_tunable(512, 256, families=("softmax",))
    max_resident_words: int = _make_tunable(32 << 10, 52 << 10, families=("softmax",))  # of a row
    multi_pass_threads: int = _make_tunable(1024, 512, families=("softmax",))  # for a longer row
    # With a reduction of columns
    column_words: int = 64  # of a row and of the columns' states, in one thread
    column_threads: int = 132 * 512  # of the launch: one wave on 132 multiprocessors
    column_stages: int = 1  # of software pipelining

    # Scans
    scan_words: int = _make_tunable(16, 8, 32, families=("scan",))  # of a thread's tile
    outer_scan_words: int = _make_tunable(32, 16, families=("scan",))
    scan_run_length: int = _make_tunable(8, 4, 16, families=("scan",))  # consecutive, in one thread
    costly_run_length: int = _make_tunable(
        16, 8, families=("scan",)
    )  # if `combine` has more ops than
    cheap_combine_ops: int = 20
    max_scan_rows: int = _make_tunable(1, 4, families=("scan",))  # of a thread, in an outer layout
    scan_threads: int = _make_tunable(
        2**17, 2**15, 2**19, families=("scan",)
    )  # as `target_threads`
    max_scan_threads: int = 512
    scan_stages: int = _make_tunable(1, 3, families=("scan",))  # of software pipelining
    min_scan_programs: int = _make_tunable(128, 512, families=("scan",))  # as `min_programs`
    lookback_warps: int = _make_tunable(8, 4, 16, families=("scan",))  # of a split scan's program
    lookback_words: int = _make_tunable(32, 16, families=("scan",))  # of a thread's tile in it

    # Selection
    select_max_ranks: int = 32  # each is a search of its own; more take a sort
    select_max_searches: int = _make_tunable(
        2, 1, 4, families=("select",)
    )  # where a top-k is possible
    select_max_k: int = 1024
    select_max_sorted_length: int = 64  # up to which a top-k may be the whole row
    # Rows in registers
    select_plane_registers: int = _make_tunable(128, 64, families=("select",))  # of one thread
    select_resident_threads: int = _make_tunable(256, 128, families=("select",))  # at most
    select_min_tile_elements: int = _make_tunable(4096, 2048, 8192, families=("select",))
    select_segment_bytes: int = _make_tunable(
        32, 16, 64, families=("select",)
    )  # across adjacent rows
    select_sort_slots: int = _make_tunable(8, 4, families=("select",))  # of one thread, at most
    # Rows stored as bit planes
    select_plane_segment_bytes: int = _make_tunable(32, 64, families=("select",))
    select_store_threads: int = _make_tunable(256, 128, families=("select",))
    select_search_words: int = _make_tunable(16, 8, families=("select",))  # of one thread, at most
    select_search_threads: int = _make_tunable(
        512, 256, families=("select",)
    )  # or the row is split
    select_split_words: int = _make_tunable(4, 2, families=("select",))
    # Top-k by groups
    select_ungrouped_length: int = _make_tunable(32768, 2048, 8192, families=("select",))
    select_max_group_size: int = 1024
    select_strided_cost: int = _make_tunable(
        4, 1, 16, families=("select",)
    )  # of reloading an element
    select_group_threads: int = _make_tunable(256, 128, families=("select",))
    select_group_elements: int = _make_tunable(32, 16, families=("select",))  # of one thread
    select_group_lanes: int = _make_tunable(8, 4, 16, families=("select",))  # at least, along a row
    select_group_segment_bytes: int = _make_tunable(128, 64, families=("select",))
