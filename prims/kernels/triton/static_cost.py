"""Counts the SASS instructions in a kernel's main loop. It needs Triton, but no GPU.

An H100 issues about 10 thread-instructions for each byte that its memory delivers, and an H200
about 7. A kernel with more cannot reach memory bandwidth.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .config import VECTOR_BYTES
from .program import KernelProgram
from .runtime import compile_launch

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(@\S+\s+)?([\w.]+)(.*?);", re.MULTILINE)
_GLOBAL_ACCESSES = ("LDG", "STG", "LDGSTS")
_MODIFIER_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class StaticCost(NamedTuple):
    """Counts for one thread. `registers` and `spilled_bytes` are those of the whole kernel."""

    instructions_per_byte: float
    instructions: int
    bytes_per_thread: int  # loaded from and stored to global memory
    barriers: int
    shuffles: int
    registers: int
    spilled_bytes: int
    is_loop: bool  # False if the counts are those of the code outside all loops


class _Instruction(NamedTuple):
    address: int
    opcode: str
    is_predicated: bool
    access_bytes: int
    branch_target: int | None


def _parse_instruction(address: str, predicate: str, mnemonic: str, operands: str) -> _Instruction:
    opcode, *modifiers = mnemonic.split(".")
    width = next((_MODIFIER_BYTES[x] for x in modifiers if x in _MODIFIER_BYTES), 4)
    return _Instruction(
        int(address, 16),
        opcode,
        bool(predicate),
        width if opcode in _GLOBAL_ACCESSES else 0,
        int(operands.split()[-1], 16) if opcode == "BRA" else None,
    )


def _parse_body(sass: str) -> list[_Instruction]:
    """Return the instructions up to the final EXIT, without the subroutines that follow it."""
    code = [_parse_instruction(*fields) for fields in _INSTRUCTION.findall(sass)]
    end = max(index for index, x in enumerate(code) if x.opcode == "EXIT")
    # A predicated final EXIT is inside a loop, which an unconditional branch closes.
    while code[end].is_predicated or code[end].opcode not in ("EXIT", "BRA"):
        end += 1
    return [x for x in code[: end + 1] if x.opcode != "NOP"]


def _count_bytes(code: Iterable[_Instruction]) -> int:
    return sum(x.access_bytes for x in code)


def _exclude_ranges(code: Iterable[_Instruction], ranges: Sequence[range]) -> list[_Instruction]:
    return [x for x in code if not any(x.address in addresses for addresses in ranges)]


def _contains_range(outer: range, inner: range) -> bool:
    return outer != inner and outer.start <= inner.start and inner.stop <= outer.stop


def _find_main_code(body: Sequence[_Instruction]) -> tuple[list[_Instruction], bool]:
    """Return the instructions to count, and whether they are a loop's."""
    branches = [(x.address, x.branch_target) for x in body if x.branch_target is not None]
    loop_ends = {target: address for address, target in branches if target < address}
    loops = [range(start, end + 1) for start, end in sorted(loop_ends.items())]
    loop_bodies = [
        _exclude_ranges(
            (x for x in body if x.address in loop), [x for x in loops if _contains_range(loop, x)]
        )
        for loop in loops
    ]
    main_loop = max(loop_bodies, key=_count_bytes, default=[])

    loop_free = _exclude_ranges(body, loops)
    skipped_ranges = [range(address + 1, target) for address, target in branches]
    # A branch over most of the traffic is a bounds check, not the guard of a fallback.
    cold_ranges = [
        skipped
        for skipped in skipped_ranges
        if any(_contains_range(skipped, loop) for loop in loops)
        and 2 * _count_bytes(x for x in loop_free if x.address in skipped)
        <= _count_bytes(loop_free)
    ]
    loop_free = _exclude_ranges(loop_free, cold_ranges)
    loop_bytes = _count_bytes(main_loop)
    # A loop over tiles outweighs its peeled first and last tiles, and the stores of the results.
    weight = 3 if loop_bytes > VECTOR_BYTES else 1
    is_loop = weight * loop_bytes >= max(_count_bytes(loop_free), 1)
    return (main_loop if is_loop else loop_free), is_loop


def analyze_sass(sass: str) -> StaticCost:
    """Return the cost of one kernel, given the output of `cuobjdump -sass -res-usage`.

    It counts the loop that moves the most bytes, without the loops nested in it; on a tie, the
    first. If the code outside all loops moves more, it counts that, without any region that a
    forward branch skips and that contains a loop, such as the fallback of a Monoid's shortcut.
    Against a loop of more than one vector, that code must move over three times as many bytes.
    """
    code, is_loop = _find_main_code(_parse_body(sass))
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", sass)}
    opcodes, byte_count = [x.opcode for x in code], _count_bytes(code)
    return StaticCost(
        instructions_per_byte=round(len(code) / max(byte_count, 1), 2),
        instructions=len(code),
        bytes_per_thread=byte_count,
        barriers=opcodes.count("BAR"),
        shuffles=opcodes.count("SHFL"),
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        is_loop=is_loop,
    )


def disassemble_kernel(kernel: "CompiledKernel") -> str:
    """Return the SASS and the resource usage of `kernel`."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.kernel)
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        return subprocess.check_output(command, text=True)


def compute_static_cost(kernel: "CompiledKernel") -> StaticCost:
    """Return the cost of a compiled kernel, as `analyze_sass` defines it."""
    return analyze_sass(disassemble_kernel(kernel))


def compute_program_costs(program: KernelProgram) -> list[StaticCost]:
    """Compile each launch of `program` for sm_90, and return their costs in launch order."""
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    return [compute_static_cost(compile_launch(program, x, target)) for x in program.launches]
