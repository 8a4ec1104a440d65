"""Carrying out a plan: after a grace period, and after a second look under the lock."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from kb.models.run import Run
from registry.checkpoints import pins, removals
from registry.checkpoints.compaction import compact_soon
from registry.checkpoints.status import set_copy_status
from registry.models.checkpoint import STORED, Checkpoint, Copy, Status
from registry.policies import policy_of
from registry.replication.choosing import kept_copies
from registry.retention.claims import unclaimed
from registry.retention.planning import plan
from registry.rules.retention import MIN_KEPT
from registry.verification.queue import queue_verification, readable_copies
from trainkeep.manifest import MANIFEST_NAME, ManifestError, read_manifest
from trainkeep.storage import Location, NotFound, open_location
from trainkeep_site.core.locks import lock_history


@dataclass
class Removal:
    """The paths that were left on the storage, by the reason."""

    changed: list[str] = field(default_factory=list)
    claimed: list[str] = field(default_factory=list)
    # Deleted, but the bucket holds on to their versions.
    versioned: list[str] = field(default_factory=list)


def runs_with_surplus() -> QuerySet[Run]:
    """The runs that have enough checkpoints for a plan to drop one, or one that did not count."""
    stored = Checkpoint.objects.filter(status__in=STORED).values("run")
    counts = stored.annotate(total=Count("id"), dated=Count("uncounted_since"))
    return Run.objects.filter(
        id__in=counts.filter(Q(total__gt=MIN_KEPT) | Q(dated__gt=0)).values("run")
    )


@transaction.atomic
def enforce(run: Run) -> int:
    """Start or end the grace period of each copy that the plan drops.

    Returns how many were deleted.

    Taint, verdicts, pins and drills all take the same lock, so the plan cannot be out of date.
    """
    lock_history()
    run = Run.objects.get(pk=run.pk)
    policy, now = policy_of(run), timezone.now()
    surplus = plan(run, store_dates=True).delete
    dropped = {each.id for each in surplus} if policy.delete_enabled else set()
    # Without versions, nothing says that the files there are the ones that were registered.
    known = readable_copies().filter(checkpoint__run=run).exclude(versions={})
    deleted, spared = 0, kept_copies(policy)
    for copy in known.defer("versions", "findings"):
        due = copy.delete_after
        if copy.checkpoint_id not in dropped or copy.id in spared:
            due = None
        elif due is None:
            due = now + timedelta(seconds=policy.grace_seconds)
        elif due <= now:
            set_copy_status(copy, Status.DELETED, "Retention is about to remove its files.")
            removals.queue(copy)
            deleted += 1
        if due != copy.delete_after:
            Copy.objects.filter(id=copy.id).update(delete_after=due)
    return deleted


def delete_files(copy: Copy) -> Removal:
    """Remove a copy's files, except those that another claims. If one has changed, remove none."""
    location = open_location(copy.uri, settings.STORAGE_ROOTS)
    try:
        present = _present(copy, location)
    except NotFound:
        return Removal()
    if changed := _changed(copy, present):
        return Removal(changed=changed)
    paths = unclaimed(copy, {path: location.uri_of(path) for path in present})
    claimed = sorted(present.keys() - paths)
    with suppress(ManifestError):
        written = read_manifest(location)
        described = {file.path for file in written.files} if written else None
        if described == _registered(copy) - {MANIFEST_NAME} and not claimed:
            paths.append(MANIFEST_NAME)
    return Removal(claimed=claimed, versioned=location.delete(paths))


def changed_files(copy: Copy) -> list[str]:
    """The paths that would stop `delete_files`. Raises the errors of `trainkeep.storage`."""
    try:
        return _changed(copy, _present(copy, open_location(copy.uri, settings.STORAGE_ROOTS)))
    except NotFound:
        return []


def _registered(copy: Copy) -> set[str]:
    # Where no sound reading gave a list, the files are the ones that were read.
    return {file["path"] for file in copy.checkpoint.manifest.files} or set(copy.versions)


def _present(copy: Copy, location: Location) -> dict[str, str]:
    """{path: version} of the registered files that are there."""
    registered = _registered(copy)
    return {info.path: info.version for info in location.files() if info.path in registered}


def _changed(copy: Copy, present: dict[str, str]) -> list[str]:
    return [path for path, version in present.items() if version != copy.versions.get(path)]


def record_removal(copy: Copy, removal: Removal) -> None:
    """Say what became of the files. Needs the shared history lock."""
    if removal.changed:
        kind = "kept"
        text = f"Did not delete {copy.uri}: {_some(removal.changed)} changed after the last check."
        # Only a reading that finds the registered bytes gives it versions again.
        Copy.objects.filter(id=copy.id).update(versions={})
        set_copy_status(copy, Status.PENDING, text, revive=True)
        queue_verification(copy)
    else:
        kind, text = "deleted", f"Deleted {copy.uri}."
        if removal.claimed:
            kind = "retired"
            text = (
                f"Retired {copy.uri}, and left {_some(removal.claimed)} there, "
                "which another checkpoint has registered too."
            )
        if removal.versioned:
            text += (
                f" That freed no space for {_some(removal.versioned)}: the bucket keeps versions, "
                "and does not let trainkeep remove them. Allow s3:ListBucketVersions and "
                "s3:DeleteObjectVersion, or expire old versions with a lifecycle rule."
            )
        detail = text if removal.claimed or removal.versioned else "Deleted by retention."
        set_copy_status(copy, Status.DELETED, detail, revive=True)
        compact_soon()
    pins.record(copy.checkpoint, kind, text, actor="retention")


def record_failure(copy: Copy, error: str) -> None:
    """The files could not be removed. Needs the shared history lock."""
    text = f"Could not delete {copy.uri}: {error}"
    set_copy_status(copy, Status.PENDING, text, revive=True)
    queue_verification(copy)
    pins.record(copy.checkpoint, "kept", text, actor="retention")


def _some(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
