"""Every Xid, by its immediate action in NVIDIA's catalogue of October 2025."""

import pytest

from trainkeep.causes import GPU_CAUSES
from trainkeep.diagnose import diagnose

IGNORE = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157}
IGNORE |= {160, 161}
RESTART_APPLICATION = {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80}
RESTART_APPLICATION |= {82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139}
UPDATE_SOFTWARE = {78}
RESET_OR_REBOOT = {46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}
# Those with a procedure of their own that ends in a reset, and those too new to have an action.
OTHER_FAULTS = {48, 54, 74, *range(144, 151), 154, 159, 167, 169, 171, 172}
# These mean memory errors on GPUs older than the catalogue covers, or a halted controller.
OLDER_FAULTS = {57, 58, 61}
# Where the message says more than its action: an application's fault, or errors in memory.
EXCEPTIONS = {43: "software", 137: "software", 92: "gpu_memory", 94: "gpu_memory"}


def report(code, process=1):
    return f"gpu7 kernel: NVRM: Xid (PCI:0000:3b:00): {code}, pid={process}, name=python\n"


def verdicts(codes):
    return {code: diagnose(report(code)) for code in sorted(codes)}


@pytest.mark.parametrize(
    ("codes", "cause"), [(IGNORE, "none"), (RESTART_APPLICATION | UPDATE_SOFTWARE, "software")]
)
def test_an_xid_that_needs_no_reset_accuses_no_gpu(codes, cause):
    for code, found in verdicts(codes).items():
        assert (found.cause, found.xids[0].code) == (EXCEPTIONS.get(code, cause), code)
        assert found.node is None or found.cause == "gpu_memory"


def test_an_xid_that_needs_a_reset_accuses_its_node():
    for code, found in verdicts(RESET_OR_REBOOT | OTHER_FAULTS).items():
        assert (code, found.cause in GPU_CAUSES, found.node) == (code, True, "gpu7")


def test_no_other_xid_is_sure_of_a_node():
    others = set(range(1, 200)) - RESET_OR_REBOOT - OTHER_FAULTS - OLDER_FAULTS - {94}
    assert [code for code, found in verdicts(others).items() if found.sure and found.node] == []


def test_an_engine_that_fails_under_one_process_after_another_is_the_gpus_fault():
    found = diagnose("".join(report(71, process) for process in (11, 22, 33)))
    assert (found.cause, found.node, found.sure) == ("gpu", "gpu7", False)
