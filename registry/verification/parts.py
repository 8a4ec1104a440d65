"""Spreading the files of a large copy over workers."""

from collections.abc import Sequence

from registry.models.checkpoint import Copy
from registry.models.verification import ScanPart
from trainkeep.manifest import FileRecord
from trainkeep.storage import FileInfo
from trainkeep_site.core import jobs
from trainkeep_site.core.config import config

File = FileInfo | FileRecord


def shares(files: Sequence[File]) -> list[list[File]]:
    """The files in groups, each closed once it has reached the size of a part."""
    part_bytes = config().verify_part_bytes
    groups: list[list[File]] = []
    filled = part_bytes
    for file in files:
        if filled >= part_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(file)
        filled += file.size
    return groups


def hand_out(copy: Copy, groups: list[list[File]], priority: int) -> None:
    for group in groups:
        part = ScanPart.objects.create(
            copy=copy,
            paths=[file.path for file in group],
            size_bytes=sum(file.size for file in group),
        )
        jobs.enqueue("scan_part", key=str(part.pk), priority=priority)
