import pytest

from primrefs.prims.kernels.triton.static_cost import analyze_sass

LOAD, ADD = "LDG.E.128 R4, desc[UR4][R2.64]", "FADD R0, R0, R4"
BARRIER, SHUFFLE = "BAR.SYNC.DEFER_BLOCKING 0x0", "SHFL.BFLY PT, R3, R0, 0x10, 0x1f"


def analyze_listing(*lines):
    """Assemble `lines`, in which "name:" defines a label and "{name}" is its address."""
    addresses, code = {}, []
    for line in (*lines, "trap:", "BRA {trap}", "NOP"):
        if line.endswith(":"):
            addresses[line[:-1]] = hex(16 * len(code))
        else:
            code.append(line)
    listing = [f"   /*{16 * i:04x}*/   {x.format(**addresses)} ;" for i, x in enumerate(code)]
    return analyze_sass("\n".join(["  REG:40 STACK:24 SHARED:1024 LOCAL:0", *listing]))


def get_counts(cost):
    return cost.instructions, cost.bytes_per_thread, cost.barriers, cost.is_loop


def test_counts_the_first_loop_that_moves_the_most_bytes():
    cost = analyze_listing(
        *("small:", LOAD, "@P0 BRA {small}"),
        *("first:", LOAD, LOAD, ADD, SHUFFLE, "@!UP0 BRA.U {first}"),
        *("second:", LOAD, LOAD, BARRIER, "@P0 BRA {second}", "EXIT"),
    )
    assert get_counts(cost) == (5, 32, 0, True)
    assert (cost.instructions_per_byte, cost.shuffles) == (0.16, 1)
    assert (cost.registers, cost.spilled_bytes) == (40, 24)


@pytest.mark.parametrize(
    ("mnemonic", "expected"),
    [("LDG.E", 4), ("LDG.E.U16.CONSTANT", 2), ("STG.E.64", 8), ("STG.E.U8", 1), ("LDS.128", 0)],
)
def test_access_width(mnemonic, expected):
    assert analyze_listing(f"@P1 {mnemonic} R0, [R2.64]", "EXIT").bytes_per_thread == expected


def test_an_outer_loop_does_not_include_its_inner_loop():
    inner_loop = "inner:", LOAD, LOAD, "@P0 BRA {inner}"
    cost = analyze_listing("outer:", BARRIER, *inner_loop, "STG.E R0", "@P1 BRA {outer}", "EXIT")
    assert get_counts(cost) == (3, 32, 0, True)


def test_peeled_tiles_do_not_hide_the_loop():
    tile = LOAD, LOAD
    cost = analyze_listing(*tile, "loop:", *tile, "@P0 BRA {loop}", *tile, BARRIER, "EXIT")
    assert get_counts(cost) == (3, 32, 0, True)


def test_leaves_out_a_fallback_and_subroutines_but_not_a_bounds_check():
    cost = analyze_listing(
        *("@P2 BRA {end}", LOAD, LOAD, ADD, "resume:", "@P0 BRA {end}"),
        *("fallback:", LOAD, "@P1 BRA {fallback}", BARRIER),
        *("end:", "EXIT"),
        *(ADD, "BRA {resume}", ADD, "RET.REL.NODEC R2 0x0"),
    )
    assert get_counts(cost) == (6, 32, 0, False)


def test_a_loop_may_contain_the_final_exit():
    cost = analyze_listing("loop:", LOAD, "@P0 EXIT", ADD, "BRA {loop}")
    assert get_counts(cost) == (4, 16, 0, True)
