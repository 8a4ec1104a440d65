"""Verify a checkpoint in one call, or in two halves that can run on different machines."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from trainkeep.manifest import FileRecord
from trainkeep.storage import (
    FileInfo,
    NotFound,
    RateLimiter,
    StorageError,
    open_location,
)
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.inventory import Inventory
from trainkeep.verify.profiles import Profile
from trainkeep.verify.reader_pool import Progress, ReaderPool
from trainkeep.verify.report import Finding, Report, storage_finding, warning
from trainkeep.verify.verdict import judge

Uri = str | os.PathLike[str]


def verify_checkpoint(
    uri: Uri,
    *,
    expected: Iterable[FileRecord] | None = None,
    roots: Sequence[str] | None = None,
    baseline: Uri | Profile | None = None,
    step: int | None = None,
    same_layout: bool = True,
    accepted: Collection[str] = (),
    algorithm: str = "blake3",
    threads: int | None = None,
    limiter: RateLimiter | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check a file or a directory. Damage and failing storage are reported, never raised.

    expected: the files as they were saved; by default the directory's manifest, if it has one.
        Files that are not among them are ignored.
    roots: the only places that may be read; None allows any.
    baseline: the last good ancestor, or its `Report.profile`.
    step: the step under which the checkpoint was registered.
    same_layout: False makes a note of tensors and files that vanished or changed shape.
    accepted: keys of findings that an operator accepted, which become notes.
    progress: called with bytes done and bytes in all, from the calling thread; may raise to stop.
    """
    try:
        inventory = Inventory(open_location(uri, roots, limiter), expected)
    except StorageError as problem:
        return _unread(uri, problem)
    profile = _profile(baseline, roots, threads=threads, limiter=limiter, progress=progress)
    scans = _scan(inventory, inventory.files, algorithm, threads, progress)
    return _judge(inventory, scans, profile, step, same_layout, accepted)


def files_to_scan(
    uri: Uri, *, expected: Iterable[FileRecord] | None = None, roots: Sequence[str] | None = None
) -> list[FileInfo]:
    """The files to share out among `scan_files` calls. Raises the errors of `trainkeep.storage`."""
    return Inventory(open_location(uri, roots), expected).files


def scan_files(
    uri: Uri,
    paths: Iterable[str],
    *,
    expected: Iterable[FileRecord] | None = None,
    roots: Sequence[str] | None = None,
    algorithm: str = "blake3",
    threads: int | None = None,
    limiter: RateLimiter | None = None,
    progress: Progress | None = None,
) -> list[dict[str, Any]]:
    """Read some of a checkpoint's files, and return JSON for `judge_scans`, one for each."""
    try:
        inventory = Inventory(open_location(uri, roots, limiter), expected)
    except NotFound:
        return [FileResult(path, is_absent=True).to_dict() for path in paths]
    except StorageError as problem:
        return [
            FileResult(path, findings=[storage_finding(problem, path)]).to_dict() for path in paths
        ]
    listed = {info.path: info for info in inventory.files}
    files = [listed.get(path) or FileInfo(path, 0, "", 0.0) for path in paths]
    return [scan.to_dict() for scan in _scan(inventory, files, algorithm, threads, progress)]


def judge_scans(
    uri: Uri,
    scans: Iterable[dict[str, Any]],
    *,
    expected: Iterable[FileRecord] | None = None,
    roots: Sequence[str] | None = None,
    baseline: Uri | Profile | None = None,
    step: int | None = None,
    same_layout: bool = True,
    accepted: Collection[str] = (),
) -> Report:
    """The report that `verify_checkpoint` would give, from the scans of all the files."""
    try:
        inventory = Inventory(open_location(uri, roots), expected)
    except StorageError as problem:
        return _unread(uri, problem)
    by_path = {scan.path: scan for scan in map(FileResult.from_dict, scans)}
    for path in {info.path for info in inventory.files} - by_path.keys():
        unread = warning("still_changing", path, "It appeared after the others were read.")
        by_path[path] = FileResult(path, findings=[unread])
    ordered = [by_path[path] for path in sorted(by_path)]
    return _judge(inventory, ordered, _profile(baseline, roots), step, same_layout, accepted)


def _scan(
    inventory: Inventory,
    files: Sequence[FileInfo],
    algorithm: str,
    threads: int | None,
    progress: Progress | None,
) -> list[FileResult]:
    pool = ReaderPool(
        inventory.location, inventory.expected, inventory.published, algorithm, threads
    )
    return pool.scan(files, progress)


def _judge(
    inventory: Inventory,
    scans: Sequence[FileResult],
    baseline: Profile | Finding | None,
    step: int | None,
    same_layout: bool,
    accepted: Collection[str],
) -> Report:
    if any(scan.is_absent for scan in scans):
        # Files went while they were read: most likely the trainer is rotating it all away.
        try:
            inventory = Inventory(inventory.location, inventory.expected.values())
        except StorageError as problem:
            return _unread(inventory.location.uri, problem)
    return judge(inventory, scans, baseline, step, same_layout, accepted)


def _profile(
    baseline: Uri | Profile | None, roots: Sequence[str] | None, **reading: Any
) -> Profile | Finding | None:
    if baseline is None or isinstance(baseline, Mapping):
        return baseline
    report = verify_checkpoint(baseline, roots=roots, **reading)
    if report.status == "verified":
        return report.profile
    reason = report.findings[0].message.partition(". ")[0]
    message = f"The baseline {report.uri} is {report.status}, so nothing was compared: {reason}."
    return warning("no_baseline", None, message)


def _unread(uri: Uri, problem: StorageError) -> Report:
    return Report(os.fspath(uri), findings=[storage_finding(problem)])
