"""Copies: adding them, losing them to an overwrite or a rotation, and what nodes report."""

import uuid
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.models.run import Run
from registry.checkpoints import locations
from registry.checkpoints.contents import algorithm_of
from registry.checkpoints.ownership import require_own_place
from registry.checkpoints.status import lock_checkpoint, set_copy_status, settle
from registry.history import lineage
from registry.models.checkpoint import Checkpoint, Copy, HostReport, Status
from registry.verification.queue import (
    URGENT_PRIORITY,
    queue_first_verification,
    queue_verification,
)
from trainkeep.verify import Finding
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history

# Many checkpoints can share a directory. Only the latest can still be overwritten unnoticed.
_NEIGHBOURS = 20
_MAX_FINDINGS = 100
SAID_TO_BE_GONE = (
    "The trainer says that it has removed it. The checkpoint is pinned, so a worker will check."
)


def at_same_place(copy: Copy) -> list[Copy]:
    """Return the latest other copies at this copy's location that are not deleted."""
    latest = Copy.objects.filter(place=copy.place).order_by("-created_at")[:_NEIGHBOURS]
    ids = [
        key
        for key, status in latest.values_list("id", "status")
        if status != Status.DELETED and key != copy.id
    ]
    if not ids:
        return []
    return list(
        Copy.objects.filter(id__in=ids)
        .select_related("checkpoint__manifest", "checkpoint__run", "checkpoint__attempt")
        .defer("checkpoint__manifest__profile")
        .order_by("checkpoint_id")
    )


def store_new(copy: Copy) -> None:
    """Store a copy and queue its verification."""
    copy.save(force_insert=True)
    if not copy.hosts:
        queue_first_verification(copy)


def retire_overwritten(copy: Copy, files: list[dict[str, Any]], neighbours: list[Copy]) -> None:
    """When two checkpoints claim the same files, mark the one that was saved first as gone.

    If the registrations cannot settle that, a worker reads the files to decide. This applies to
    another run's checkpoint, and to a step that may only have been registered twice.
    """
    for other in neighbours:
        theirs = other.checkpoint.manifest.files
        if not _overlap(files, theirs):
            continue
        may_be_same = other.checkpoint.step == copy.checkpoint.step and not (
            files and theirs and algorithm_of(files) == algorithm_of(theirs)
        )
        if other.checkpoint.run == copy.checkpoint.run and not may_be_same:
            older, newer = (other, copy) if _was_saved_before(other, copy) else (copy, other)
            _retire(older, f"Overwritten by {newer.checkpoint}.")
        elif not other.hosts:
            queue_verification(other, priority=URGENT_PRIORITY)


def recheck_overwritten(copy: Copy) -> None:
    """Verify again the copies that this one was thought to have overwritten.

    The files turned out not to be this copy's, so they may still be the earlier ones.
    """
    earlier = Copy.objects.filter(place=copy.place, checkpoint__run=copy.checkpoint.run_id)
    for other in earlier.exclude(id=copy.id).order_by("-created_at")[:1]:
        if other.status == Status.DELETED:
            queue_verification(other, priority=URGENT_PRIORITY)


def _was_saved_before(first: Copy, second: Copy) -> bool:
    ours, theirs = first.checkpoint, second.checkpoint
    if ours.attempt_id == theirs.attempt_id:
        segment = lineage.Segment(ours.attempt)
        return segment.rank(ours) <= segment.rank(theirs)
    if ours.reported_saved_at or theirs.reported_saved_at:
        return ours.attempt.started_at <= theirs.attempt.started_at
    return ours.saved_at <= theirs.saved_at


def _retire(copy: Copy, detail: str) -> None:
    """Mark a copy as gone, as its trainer reported.

    A pinned copy keeps its status until a worker has checked.
    """
    if copy.checkpoint.pinned and not copy.hosts:
        Copy.objects.filter(id=copy.id).update(detail=SAID_TO_BE_GONE)
        queue_verification(copy, priority=URGENT_PRIORITY)
    else:
        set_copy_status(copy, Status.DELETED, detail)


def add_copy(
    checkpoint: Checkpoint,
    *,
    uri: str,
    tier: str,
    hosts: dict[str, str] | None = None,
    id: uuid.UUID | None = None,
    primary: bool = False,
) -> tuple[Copy, bool]:
    """Record another location of the checkpoint. Returns the copy and whether it is new.

    A `primary` one gives the checkpoint its `uri` and `tier`, in place of a node-local copy.
    """
    hosts = hosts or {}
    if primary and (hosts or not checkpoint.copies.filter(~Q(hosts={}), id=checkpoint.id).exists()):
        message = "Only a shared copy of a checkpoint that was registered on nodes can be primary."
        raise ValidationError({"primary": message})
    files = checkpoint.manifest.files
    if hosts:
        locations.check_hosts(hosts, files, "hosts")
    locations.check_uri(uri, node_local=bool(hosts))
    if not hosts:
        require_own_place(uri)
    digest = request_digest({"of": checkpoint.id, "uri": uri, "tier": tier, "hosts": hosts})
    place = locations.place_of(uri, hosts.values())

    with transaction.atomic():
        lock_history()
        live = checkpoint.copies.filter(place=place).exclude(status=Status.DELETED).first()
        if live and not (id and Copy.objects.filter(id=id).exists()):
            return live, False

        def create() -> Copy:
            copy = Copy(
                id=id or uuid.uuid4(),
                request_digest=digest,
                checkpoint=checkpoint,
                uri=uri,
                place=place,
                tier=tier,
                hosts=hosts,
            )
            store_new(copy)
            if primary:
                Checkpoint.objects.filter(id=checkpoint.id).update(uri=uri, tier=tier)
            retire_overwritten(copy, files, at_same_place(copy))
            settle(lock_checkpoint(checkpoint))
            return copy

        return create_once(Copy, id, digest, create)


@transaction.atomic
def mark_rotated(run: Run, uri: str, at: datetime | None = None) -> int:
    """The trainer removed what it had saved there, which is not a loss. Returns how many copies."""
    spellings = {uri, locations.check_uri(uri, node_local=True)}
    lock_history()
    live = Copy.objects.exclude(status=Status.DELETED).filter(
        checkpoint__run=run, checkpoint__saved_at__lte=at or timezone.now()
    )
    rotated = list(live.filter(place=locations.place_of(uri)))
    if not rotated:
        rotated = list(live.filter(~Q(hosts={}), uri__in=spellings))
    for copy in rotated:
        _retire(copy, "The trainer rotated it away.")
    return sum(copy.status == Status.DELETED for copy in rotated)


@transaction.atomic
def report_host(copy: Copy, host: str, found: list[dict[str, Any]]) -> None:
    """Judge what one host found on its own disk against the registered digests."""
    if not copy.hosts:
        raise Conflict("This copy is on shared storage, where a worker checks it.")
    if copy.status == Status.DELETED:  # Its list of hosts may have been cut short.
        return
    if host not in copy.hosts.values():
        raise ValidationError({"host": f"No shard of this copy lies on {host!r}."})
    lock_history(shared=True)
    lock_checkpoint(copy.checkpoint)
    expected = [file for file in copy.checkpoint.manifest.files if copy.hosts[file["path"]] == host]
    findings = _differences(expected, {file["path"]: file for file in found}, host)
    status = Status.VERIFIED
    if findings:
        gone = all(finding["code"] == "missing_file" for finding in findings)
        status = Status.MISSING if gone else Status.CORRUPT
    HostReport.objects.update_or_create(
        copy=copy,
        host=host,
        defaults={"status": status, "findings": findings, "reported_at": timezone.now()},
    )

    failed = list(copy.reports.exclude(status=Status.VERIFIED)[:_MAX_FINDINGS])
    silent = len(set(copy.hosts.values())) - copy.reports.count()
    findings = [finding for report in failed for finding in report.findings][:_MAX_FINDINGS]
    if failed:
        corrupt = any(report.status == Status.CORRUPT for report in failed)
        set_copy_status(copy, Status.CORRUPT if corrupt else Status.MISSING, "", findings)
    elif silent:
        set_copy_status(copy, Status.PENDING, f"{silent} of its hosts have yet to report.", [])
    else:
        set_copy_status(copy, Status.VERIFIED, "Its hosts checked the digests.", [])


def _differences(
    expected: list[dict[str, Any]], found: dict[str, dict[str, Any]], host: str
) -> list[dict[str, Any]]:
    findings = []
    for file in expected:
        seen = found.get(file["path"])
        if seen and _algorithm(seen) != _algorithm(file):
            message = f"Hash {file['path']} with {_algorithm(file)}, as it was registered."
            raise ValidationError({"files": message})
        if seen != file:
            code, state = ("digest_mismatch", "differs") if seen else ("missing_file", "is absent")
            message = f"The shard on {host} {state}. Resume from another copy."
            findings.append(Finding("error", code, file["path"], None, message).to_dict())
    return findings[:_MAX_FINDINGS]


def _algorithm(file: dict[str, Any]) -> str:
    return str(file["digest"]).partition(":")[0]


def _overlap(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> bool:
    """Whether the two lists may give one path different contents."""
    if not ours or not theirs:
        return True
    by_path = {file["path"]: file for file in theirs}
    return any(by_path.get(file["path"], file) != file for file in ours)
