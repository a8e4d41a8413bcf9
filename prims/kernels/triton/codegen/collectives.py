"""Reductions and scans across the lanes of a row: the only communication within a program."""

import itertools
from collections.abc import Sequence

import torch

from .....meta import dtypes
from ....scalar import Expr, Function
from ....scalar.expr import apply, arguments, cast, const
from .builder import KernelBuilder
from .expr import get_type_name
from .indexing import Indexer
from .state import get_storage_dtype
from .unrolling import State, Unroller


def flatten_states(states: Sequence[State]) -> list[Expr]:
    return [component for state in states for component in state]


def unflatten_states(components: Sequence[Expr], state_size: int) -> list[State]:
    return [list(state) for state in itertools.batched(components, state_size)]


def bitcast_value(builder: KernelBuilder, value: Expr, dtype: torch.dtype) -> Expr:
    (name,) = builder.emit_exprs([value])
    return builder.bind_leaf(f"{name}.to({get_type_name(dtype)}, bitcast=True)", dtype)


class Lanes:
    """Groups of `count` threads that are `stride` apart."""

    def __init__(self, builder: KernelBuilder, count: int, stride: int) -> None:
        self.builder, self.count = builder, count
        self._shape = [builder.thread_count // (count * stride), count] + [stride] * (stride > 1)
        self._index = f"tl.arange(0, {builder.thread_count}) // {stride} % {count}"

    @classmethod
    def from_indexer(cls, indexer: Indexer) -> "Lanes":
        """Return the lanes of each row."""
        tiling = indexer.tiling
        return cls(indexer.builder, tiling.lane_count, 1 if tiling.is_inner else tiling.row_threads)

    def is_lane(self, index: int) -> Expr:
        return self.builder.bind_leaf(f"{self._index} == {index}", torch.bool)

    def _reshape_values(self, values: Sequence[Expr]) -> list[str]:
        return [f"{name}.reshape({self._shape})" for name in self.builder.emit_exprs(values)]

    def _emit_collective(
        self, template: str, values: Sequence[Expr], combine: Function
    ) -> list[Expr]:
        builder, operands = self.builder, self._reshape_values(values)
        packed = f"({', '.join(operands)})" if len(operands) > 1 else operands[0]
        call = template.format(f"{packed}, 1, {builder.get_helper(combine)}")
        return [
            builder.bind_leaf(
                f"{name}.broadcast_to({self._shape}).reshape({builder.shape})", x.dtype
            )
            for name, x in zip(builder.emit_assignment(call, len(values)), values, strict=True)
        ]

    def _reduce_values(self, values: Sequence[Expr], combine: Function) -> list[Expr]:
        return self._emit_collective("tl.reduce({}, keep_dims=True)", values, combine)

    def fold_values(self, ops: Sequence[str], values: Sequence[Expr]) -> list[Expr]:
        """Return each of `values`, folded across the lanes by its op. All lanes get the result."""
        if self.count == 1:
            return list(values)
        totals: dict[tuple[str, Expr], Expr] = {}
        pending: list[tuple[str, Expr]] = []
        for op, value in dict.fromkeys(zip(ops, values, strict=True)):
            if not value.is_const() or op in ("mul", "xor"):
                pending.append((op, value))
            elif op == "add":
                totals[op, value] = apply("mul", value, const(self.count, value.dtype))
            else:
                totals[op, value] = value
        if pending:
            words = [cast(value, get_storage_dtype(value.dtype)) for _, value in pending]
            args = arguments([word.dtype for word in words] * 2)
            pairs = zip(pending, args, args[len(words) :], strict=False)
            combine = Function.over(
                args, [apply(op, left, right) for (op, _), left, right in pairs]
            )
            for key, total in zip(pending, self._reduce_values(words, combine), strict=True):
                totals[key] = cast(total, key[1].dtype)
        return [totals[key] for key in zip(ops, values, strict=True)]

    def combine_states(self, unroller: Unroller, states: Sequence[State]) -> list[State]:
        """Return each of `states`, combined across the lanes in any order."""
        if self.count == 1:
            return list(states)
        totals = self._reduce_values(flatten_states(states), _make_combine(unroller, len(states)))
        return unflatten_states(totals, len(unroller.identity))

    def _scan_values(self, values: Sequence[Expr], combine: Function) -> list[Expr]:
        return self._emit_collective("tl.associative_scan({})", values, combine)

    def _shuffle_values(self, values: Sequence[Expr], source_lane: str) -> list[Expr]:
        index = self.builder.name_value(f"({source_lane}).reshape({self._shape})")
        return [
            self.builder.bind_leaf(
                f"tl.gather({name}, {index}, 1).reshape({self.builder.shape})", x.dtype
            )
            for name, x in zip(self._reshape_values(values), values, strict=True)
        ]

    def _broadcast_last(self, values: Sequence[Expr]) -> list[Expr]:
        """Return the last lane's `values` in every lane, bit for bit."""
        is_last, bits = self.is_lane(self.count - 1), []
        for value in values:
            word = bitcast_value(self.builder, value, dtypes.bits_dtype(value.dtype))
            bits.append(apply("where", is_last, word, const(0, word.dtype)))
        totals = self.fold_values(["or"] * len(bits), bits)
        return [
            bitcast_value(self.builder, x, y.dtype) for x, y in zip(totals, values, strict=True)
        ]

    def scan_states(
        self, unroller: Unroller, states: Sequence[State], is_within_warp: bool = False
    ) -> tuple[list[State], list[State]]:
        """Return for each of `states` the exclusive prefix over the lanes, and their total."""
        size, count = len(unroller.identity), len(states)
        identities = [unroller.identity] * count
        if self.count == 1:
            return identities, list(states)
        if is_within_warp:
            inclusive = self._scan_values(flatten_states(states), _make_combine(unroller, count))
            previous = self._shuffle_values(
                inclusive, f"({self._index} + {self.count - 1}) % {self.count}"
            )
            has_previous = apply("not", self.is_lane(0))
            prefixes = [
                unroller.mask_state(has_previous, x) for x in unflatten_states(previous, size)
            ]
            totals = self._shuffle_values(inclusive, f"{self._index} * 0 + {self.count - 1}")
            return prefixes, unflatten_states(totals, size)
        # Between warps a shift costs two barriers for each value, so scan both prefixes at once.
        combine = _make_combine(unroller, 2 * count, count)
        both = self._scan_values(flatten_states([*states, *identities]), combine)
        totals = self._broadcast_last(both[: count * size])
        return unflatten_states(both[count * size :], size), unflatten_states(totals, size)


def _make_combine(unroller: Unroller, count: int, period: int | None = None) -> Function:
    """Return the function that combines two lists of `count` states, index by index.

    With `period`, state `i` of the second list is combined with state `i % period` of the first.
    """
    args = arguments(unroller.reduction.state * 2 * count)
    states = unflatten_states(args, len(unroller.identity))
    results = [
        unroller.combine_states(states[index % (period or count)], states[count + index])
        for index in range(count)
    ]
    return Function(tuple(x.dtype for x in args), tuple(flatten_states(results)))
