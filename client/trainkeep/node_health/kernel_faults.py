"""Decide which of the kernel's lines are faults of this node."""

import re

from trainkeep.causes import MACHINE_CAUSES
from trainkeep.node_health.fault import Fault
from trainkeep.node_health.gpus import JobGpus

# After these no job that uses the device goes on. The others that diagnosis knows may pass, as a
# GSP timeout or a CPU's soft lockup does, or may concern a part that the job does not use.
_FATAL_SIGNATURES = frozenset({"xid-79", "xid-48", "xid-95", "xid-140", "xid-62", "sxid-fatal"})
# Other lines about the network tell of other machines, or of links that come and go.
_ADAPTER_SIGNATURES = frozenset({"adapter-failed", "transmit-hung"})
_GPU_ADDRESS = re.compile(r"NVRM: .*?\b([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})\b", re.IGNORECASE)
_MOST_LINES_QUOTED = 40


class KernelFaults:
    """Reports each kind of fault once for a GPU, however often the kernel repeats it."""

    def __init__(self) -> None:
        self._reported: set[tuple[str | None, str | None]] = set()
        self._gpus = JobGpus()

    def load_rules(self) -> None:
        """Pay for loading the signatures now, and not when a fault is waiting."""
        from trainkeep.diagnose import diagnose

        diagnose("NVRM: Xid (PCI:0000:00:00): 79, pid=1, name=python, GPU has fallen off the bus.")

    def find(self, lines: list[str]) -> list[Fault]:
        if not lines:
            return []
        # Loading the signatures takes a while, which a job that is starting should not wait for.
        from trainkeep.diagnose import diagnose, mask_secrets

        faults = []
        # Line by line, so that neither a bug's Xid nor an older fault hides a new one.
        for index in _suspect_lines(lines):
            diagnosis = diagnose(lines[index])
            if not _is_about_the_node(diagnosis.cause, diagnosis.signature):
                continue
            gpu = _gpu_in(lines[index])
            is_fatal = (
                diagnosis.signature in _FATAL_SIGNATURES
                and diagnosis.cause_is_sure
                and self._gpus.surely_include(gpu)
            )
            if (diagnosis.signature, gpu) not in self._reported:
                self._reported.add((diagnosis.signature, gpu))
                log = mask_secrets("\n".join(lines[index : index + _MOST_LINES_QUOTED]))
                title = diagnosis.title.removesuffix(f" on {diagnosis.node}")
                faults.append(Fault(diagnosis.cause, title, log, is_fatal))
        return faults


def _suspect_lines(lines: list[str]) -> list[int]:
    """A quick first pass, which leaves one line for each signature and GPU."""
    from trainkeep.diagnose.catalogue import Catalogue

    catalogue = Catalogue()
    first: dict[tuple[object, ...], int] = {}
    for index, line in enumerate(lines):
        matching = catalogue.matching(line.encode())
        if any(_is_about_the_node(one.cause, one.id) and not one.fallback for one in matching):
            first.setdefault((_gpu_in(line), *(one.id for one in matching)), index)
    return list(first.values())


def _is_about_the_node(cause: str, signature: str | None) -> bool:
    return cause in MACHINE_CAUSES or signature in _ADAPTER_SIGNATURES


def _gpu_in(line: str) -> str | None:
    address = _GPU_ADDRESS.search(line)
    return address[1].lower() if address else None
