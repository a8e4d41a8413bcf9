import pytest
from faults import FAULTS, KINDS

from primrefs import refs


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_direct_calls_are_right(fault, portable):
    fault.check(refs)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, marks=() if kind == "length" else pytest.mark.slow, id=fault.name)
        for kind, faults in KINDS.items()
        for fault in faults
    ],
)
def test_direct_calls_are_right_by_kernels(fault, kernels):
    fault.check(refs)
