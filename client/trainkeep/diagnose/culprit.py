"""Which node and rank are at fault, and whether the log proves it."""

import re
from typing import NamedTuple

from trainkeep.diagnose.events import Event

_ADDRESS = re.compile(r"[\d.]{7,15}")
# srun's task number and torchrun's local rank need not be the rank in the job.
_OTHER_NUMBERING = re.compile(r" *\d+: |\[default\d")
_JOB_RANK = re.compile(r"(?i)\[rank ?\d")

Placements = list[tuple[int | str, str]]


class Culprit(NamedTuple):
    node: str | None = None
    rank: int | None = None
    # A line that proves the cause also places it on that node.
    proven: bool = False


def find_culprit(agreeing: list[Event], standing: list[Event], placements: Placements) -> Culprit:
    """Return who is at fault, from the root event (the first) or else those that agree with it."""
    root, hosts = agreeing[0], dict(placements)
    if root.role == "echo":
        return Culprit()
    node, rank, proven = None, None, False
    for event in agreeing:
        own = event.signature.blames_writer
        accuses = event.accused is not None or event.accused_rank is not None
        its_node = event.accused if accuses or not own else event.writer
        its_rank = event.accused_rank if accuses else event.writer_rank
        proves = event.signature.proves_cause
        if not accuses and (event.signature.local is False or event.role == "timeout"):
            its_rank = None
        if its_node and _ADDRESS.fullmatch(its_node) and accuses:
            its_node, proves = _common_peer(agreeing, hosts), False
        elif not its_node and its_rank is not None and (own or accuses):
            its_node = hosts.get(its_rank)
            proves = proves and _has_one_place(event, its_rank, placements)
        if rank is None and (node is None or its_node in (None, node)):
            rank = its_rank
        node = node or its_node
        proven |= proves and node is not None and its_node == node
    if node is None and root.signature.blames_writer:
        node = _only_one_to_die(standing)
    return Culprit(node, rank, proven)


def _has_one_place(event: Event, rank: int, placements: Placements) -> bool:
    """Whether a rank can be on only one host. A restart may have moved it."""
    renumbered = _OTHER_NUMBERING.match(event.text) and not _JOB_RANK.search(event.text)
    return not renumbered and len({host for key, host in placements if key == rank}) == 1


def _only_one_to_die(standing: list[Event]) -> str | None:
    """Before anything times out, the only process to die is the one that met the fault."""
    if any(event.role == "timeout" for event in standing):
        return None
    died = {event.accused for event in standing if event.role == "echo" and event.accused}
    return died.pop() if len(died) == 1 else None


def _common_peer(complaints: list[Event], hosts: dict[int | str, str]) -> str | None:
    """A transfer has two ends. The one at fault is the end that all failed transfers share."""
    ends = [{hosts.get(e.accused, e.accused), e.writer} for e in complaints if e.accused]
    shared = set.intersection(*ends) - {None}
    host = shared.pop() if len(shared) == 1 else None
    return None if host is None or _ADDRESS.fullmatch(host) else host
