"""Shrinks the records of deleted checkpoints."""

from registry.checkpoints.compaction import compact, uncompacted
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    for checkpoint_id in list(uncompacted().values_list("id", flat=True)):
        with lease.held():
            compact(checkpoint_id)
