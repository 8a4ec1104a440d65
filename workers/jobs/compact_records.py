"""Shrinks the records of deleted checkpoints."""

from kb.jobs import Lease
from registry.compaction import compact, uncompacted


def run(lease: Lease) -> None:
    for checkpoint_id in list(uncompacted().values_list("id", flat=True)):
        with lease.held():
            compact(checkpoint_id)
