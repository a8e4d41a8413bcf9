"""Turns a fused reduction or a scan into the launches of a `KernelProgram`.

One launch runs every stage, unless the rows are split. Then a stage's launch leaves the state of
each split in a temporary, and those states are reduced in turn, so the order is fixed.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ....meta import dense_strides, other_dims
from ...reduction import Reduction
from ...scalar import Function
from ...scalar.expr import arguments
from ...summation import guard_sums
from ..fused_reduction import FusedReduction
from ..interface import FusedReductionSpec, ScanSpec
from ..layout import over_rows
from .codegen.builder import KernelBuilder
from .codegen.indexing import has_int32_positions
from .codegen.lookback import count_workspace_entries
from .codegen.reduce import generate_fused_kernel
from .codegen.scan import generate_scan_kernel
from .codegen.state import legalize_function, prepare_reduction
from .config import TritonConfig
from .heuristics import choose_tiling
from .program import KernelProgram, Launch, ProgramBuilder
from .space import Array, IterationSpace
from .tiling import Tiling
from .workload import Kind, Workload


def _list_passes(fused: FusedReduction) -> list[list[Function]]:
    """Return, for each pass over the elements, the functions that it applies to them."""
    early, late = map(fused.elements.select_results, fused.partition_elements())
    passes = [[stage.lift] for stage in fused.stages] + [[late]] * bool(late.results)
    passes[0].append(early)
    passes[-1] = passes[-1] + ([fused.columns.lift] if fused.columns else [])
    return passes


def _list_element_functions(fused: FusedReduction) -> list[Function]:
    return [function for functions in _list_passes(fused) for function in functions]


def _list_inputs(space: IterationSpace, functions: Sequence[Function]) -> list[Array]:
    used = {index for function in functions for index in function.used}
    return [array for index, array in enumerate(space.inputs) if index in used]


def _make_workload(
    kind: Kind,
    space: IterationSpace,
    functions: Sequence[Function],
    reductions: Sequence[Reduction],
) -> Workload:
    loaded = tuple(array for array in _list_inputs(space, functions) if not array.is_per_row)
    state_words = [sum(dtype.itemsize // 4 for dtype in x.state) for x in reductions]
    return Workload(kind, space, loaded, max(state_words, default=0))


def _choose_fused_tiling(
    fused: FusedReduction, space: IterationSpace, config: TritonConfig
) -> Tiling | None:
    functions, reductions = _list_element_functions(fused), fused.stages
    kind = Kind.MULTI_PASS if len(_list_passes(fused)) > 1 else Kind.ONE_PASS
    if fused.columns:
        kind, reductions = Kind.COLUMNS, [fused.columns]
    elif not fused.stages:
        kind = Kind.MAP
    return choose_tiling(_make_workload(kind, space, functions, reductions), config)


def _choose_map_axes(space: IterationSpace, config: TritonConfig) -> list[int]:
    """Return the axes along which the rows of a map run."""
    last = len(space.batch_sizes) - 1
    for array in (*space.outputs, *space.inputs):
        strides = array.batch_strides
        if all(strides) and 1 in strides[:last]:  # it is transposed
            return [strides.index(1)]
    return [last] if space.batch_sizes[last] >= config.min_map_length else [*range(last + 1)]


def _prepare_fused(
    spec: FusedReductionSpec, config: TritonConfig
) -> tuple[FusedReduction, IterationSpace]:
    fused, shape = spec.fused, spec.operands[0].shape
    row_count, element_count = len(fused.rows.results), len(fused.elements.results)
    tensors = [
        *spec.operands,
        *(over_rows(x, shape, spec.dims) for x in spec.results[:row_count]),
        *spec.results[row_count : row_count + element_count],
        *(
            over_rows(x, shape, other_dims(spec.dims, len(shape)))
            for x in spec.results[row_count + element_count :]
        ),
    ]
    reads_position = any(function.reads_position for function in _list_element_functions(fused))
    space = IterationSpace.from_tensors(
        tensors, len(spec.operands), spec.misalignments, spec.dims, reads_position
    )
    if not (fused.stages or spec.dims or fused.columns):
        space = space.regroup_axes(_choose_map_axes(space, config))
    is_one_pass = len(_list_passes(fused)) == 1 and not fused.columns
    stages = map(guard_sums, fused.stages) if is_one_pass else fused.stages
    prepared = FusedReduction(
        tuple(prepare_reduction(stage, has_int32_positions(space)) for stage in stages),
        legalize_function(fused.rows),
        legalize_function(fused.elements),
        fused.columns and prepare_reduction(fused.columns, False),
    )
    return prepared, space


def _prepare_scan(spec: ScanSpec) -> tuple[Reduction, IterationSpace]:
    tensors, reads_position = (*spec.operands, *spec.results), spec.reduction.lift.reads_position
    space = IterationSpace.from_tensors(
        tensors, len(spec.operands), spec.misalignments, (spec.dim,), reads_position
    )
    return prepare_reduction(spec.reduction, has_int32_positions(space)), space


def choose_spec_tiling(spec: FusedReductionSpec | ScanSpec, config: TritonConfig) -> Tiling | None:
    """Return the tiling of the first launch for `spec`, or None if there is no kernel."""
    if isinstance(spec, FusedReductionSpec):
        return _choose_fused_tiling(*_prepare_fused(spec, config), config)
    reduction, space = _prepare_scan(spec)
    work = _make_workload(Kind.SCAN, space, [reduction.lift], [reduction])
    return choose_tiling(replace(work, combine_ops=len(reduction.pairwise.nodes)), config)


def _make_launch(
    name: str,
    builder: KernelBuilder,
    space: IterationSpace,
    tiling: Tiling,
    loaded: Sequence[Array],
    split_count: int = 1,
) -> Launch:
    kernel, arguments = builder.build_kernel(f"primrefs_{name}")
    stored = [space.count_bytes(x) * (split_count if x.split_stride else 1) for x in space.outputs]
    return Launch(
        kernel,
        tiling.count_programs(space),
        tiling.num_warps,
        arguments,
        loaded_bytes=sum(map(space.count_bytes, loaded)),
        stored_bytes=sum(stored),
    )


class _FusedPlanner:
    def __init__(self, program: ProgramBuilder, config: TritonConfig) -> None:
        self._program, self._config = program, config

    def add_launches(
        self, fused: FusedReduction, space: IterationSpace, tiling: Tiling | None = None
    ) -> None:
        """Add the launches that compute `fused`."""
        tiling = tiling or _choose_fused_tiling(fused, space, self._config)
        assert tiling is not None
        if fused.columns:
            self._add_with_columns(fused, fused.columns, space, tiling)
        elif fused.stages and tiling.count_splits(space) > 1:
            self._add_split_stage(fused, space, tiling)
        else:
            self._add_launch(fused, space, tiling)

    def _add_launch(
        self, fused: FusedReduction, space: IterationSpace, tiling: Tiling, split_count: int = 1
    ) -> None:
        loaded = _list_inputs(space, [*_list_element_functions(fused), fused.rows])
        if tiling.has_loop:  # each pass loads the row again
            again = [x for functions in _list_passes(fused) for x in _list_inputs(space, functions)]
            loaded = [x for x in loaded if x.is_per_row] + [x for x in again if not x.is_per_row]
        builder = generate_fused_kernel(fused, space, tiling)
        name = "reduce" if fused.stages else "map"
        self._program.launches.append(
            _make_launch(name, builder, space, tiling, loaded, split_count)
        )

    def _allocate_rows(
        self, space: IterationSpace, dtypes: Sequence[torch.dtype], split_count: int = 0
    ) -> list[Array]:
        """Return temporaries with a value for each row or, with `split_count`, for each split."""
        # Contiguous splits give each row its own threads in the launch that reduces them.
        row_stride, split_stride = 1, space.row_count * bool(split_count)
        if split_count > space.row_count:
            row_stride, split_stride = split_count, 1
        strides = tuple(row_stride * stride for stride in dense_strides(space.batch_sizes))
        no_strides, count = (0,) * len(space.reduced_sizes), space.row_count * max(split_count, 1)
        return [
            Array(
                self._program.allocate(count, x), x, strides, no_strides, split_stride=split_stride
            )
            for x in dtypes
        ]

    def _add_state_reduction(
        self,
        reduction: Reduction,
        outputs: Function,
        space: IterationSpace,
        states: Sequence[Array],
        split_count: int,
    ) -> None:
        """Reduce the `states` of the splits of each row, and store `outputs`.

        `outputs` takes the inputs of `space`, then the results of `reduction`.
        """
        operands, results = outputs.args[: len(space.inputs)], outputs.args[len(space.inputs) :]
        components = arguments(reduction.state, len(outputs.params))
        lift = Function.over([*operands, *components], components)
        rows = Function.over([*operands, *components, *results], outputs.results)
        stage = replace(reduction, lift=lift, shortcut=None)
        inputs = [replace(array, reduced_strides=(0,)) for array in space.inputs]
        inputs += [replace(x, reduced_strides=(x.split_stride,), split_stride=0) for x in states]
        arrays = tuple(replace(array, reduced_strides=(0,)) for array in space.outputs)
        self.add_launches(
            FusedReduction((stage,), rows, Function(rows.params, ())),
            IterationSpace(space.batch_sizes, (split_count,), tuple(inputs), arrays, (0,)),
        )

    def _add_split_stage(
        self, fused: FusedReduction, space: IterationSpace, tiling: Tiling
    ) -> None:
        """Add the launches of the first stage. Its results are more inputs for the others."""
        (stage, *later), split_count = fused.stages, tiling.count_splits(space)
        row_count, (early, late) = len(fused.rows.results), fused.partition_elements()
        row_arrays, element_arrays = space.outputs[:row_count], space.outputs[row_count:]

        states = self._allocate_rows(space, stage.state, split_count)
        partial = FusedReduction.from_reduction(
            replace(stage, finish=Function(stage.state, tuple(stage.finish.args)))
        )
        stored = replace(fused.elements.select_results(early), params=partial.elements.params)
        partial_space = replace(space, outputs=(*states, *(element_arrays[i] for i in early)))
        self._add_launch(replace(partial, elements=stored), partial_space, tiling, split_count)

        params = stage.lift.params + stage.finish.dtypes
        passed = arguments(params)[len(space.inputs) :] if later or late else []
        results = self._allocate_rows(space, [x.dtype for x in passed])
        finished = () if later else fused.rows.results
        state_space = replace(space, outputs=(*row_arrays[: len(finished)], *results))
        outputs = Function(params, (*finished, *passed))
        self._add_state_reduction(stage, outputs, state_space, states, split_count)

        if later or late:
            rows = fused.rows if later else Function(params, ())
            arrays = (*row_arrays[len(finished) :], *(element_arrays[i] for i in late))
            self.add_launches(
                FusedReduction(tuple(later), rows, fused.elements.select_results(late)),
                replace(space, inputs=(*space.inputs, *results), outputs=arrays),
            )

    def _add_with_columns(
        self, fused: FusedReduction, columns: Reduction, space: IterationSpace, tiling: Tiling
    ) -> None:
        """Add the launch that leaves partial states of the columns, and those that reduce them."""
        row_arrays = space.outputs[: -len(columns.finish.results)]
        results = [
            replace(x, batch_strides=x.reduced_strides) for x in space.outputs[len(row_arrays) :]
        ]
        column_space = IterationSpace(space.reduced_sizes, (1,), (), tuple(results), (0,))
        split_count, no_strides = tiling.count_programs(space), (0,) * len(space.batch_sizes)
        states = self._allocate_rows(column_space, columns.state, split_count)
        partials = [
            replace(x, batch_strides=no_strides, reduced_strides=x.batch_strides) for x in states
        ]
        self._add_launch(
            fused, replace(space, outputs=(*row_arrays, *partials)), tiling, split_count
        )
        identity = Function(columns.finish.dtypes, tuple(arguments(columns.finish.dtypes)))
        self._add_state_reduction(columns, identity, column_space, states, split_count)


def generate_fused_reduction(
    spec: FusedReductionSpec, tiling: Tiling, config: TritonConfig
) -> KernelProgram:
    program = ProgramBuilder(spec.operands, spec.results)
    _FusedPlanner(program, config).add_launches(*_prepare_fused(spec, config), tiling)
    return program.build()


def generate_scan(spec: ScanSpec, tiling: Tiling) -> KernelProgram:
    program, (reduction, space) = ProgramBuilder(spec.operands, spec.results), _prepare_scan(spec)
    workspace = None
    if tiling.count_splits(space) > 1:
        entry_count = count_workspace_entries(reduction, space, tiling)
        workspace = program.allocate(entry_count, torch.int64, is_zeroed=True)
    builder = generate_scan_kernel(
        reduction, space, tiling, spec.reverse, spec.exclusive, workspace
    )
    loaded = _list_inputs(space, [reduction.lift])
    program.launches.append(_make_launch("scan", builder, space, tiling, loaded))
    return program.build()
