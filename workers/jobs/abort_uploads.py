"""Aborts the multipart uploads that dead jobs left in the storage roots."""

from registry.replication.sweeping import abort_dead_uploads
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    abort_dead_uploads()
