"""Works out the `contents` of files that were read, in a form that compares with known ones."""

from dataclasses import dataclass
from typing import Any

from registry.checkpoints.contents import algorithm_of, contents_of
from registry.models.checkpoint import Checkpoint, Copy, Status
from trainkeep.manifest import ALGORITHMS, hash_files
from trainkeep.storage import RateLimiter
from trainkeep.verify import Report

# One list of a checkpoint's files may leave out a few small ones that another has.
_SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Identity:
    """`contents` is empty unless the files were found sound."""

    contents: str = ""
    algorithm: str = ""


def files_of(report: Report) -> list[dict[str, Any]]:
    return [
        {"path": file.path, "size": file.size, "digest": file.digest}
        for file in sorted(report.files, key=lambda file: file.path)
    ]


def identify(copy: Copy, report: Report, limiter: RateLimiter | None) -> Identity:
    """Raises the errors of `trainkeep.storage`.

    The same bytes have other digests under another algorithm. So if a checkpoint of this step and
    size was registered with one, the files are hashed again, and take its `contents` if they match.
    """
    checkpoint, files = copy.checkpoint, files_of(report)
    if report.status != "verified":
        return Identity()
    if checkpoint.contents and checkpoint.has_optimizer is not None and checkpoint.manifest.files:
        return Identity(checkpoint.contents, checkpoint.contents_algorithm)

    own = Identity(contents_of(files), algorithm_of(files))
    size = sum(file["size"] for file in files)
    alike = Checkpoint.objects.filter(
        step=checkpoint.step,
        size_bytes__range=(size * (1 - _SIZE_TOLERANCE), size * (1 + _SIZE_TOLERANCE) + 1),
    )
    for algorithm in sorted(set(ALGORITHMS) - {own.algorithm}):
        known = alike.filter(contents_algorithm=algorithm)
        if copy.status != Status.DELETED:
            known = known.exclude(id=checkpoint.id)
        if known.exists():
            paths = [file["path"] for file in files]
            records = hash_files(copy.uri, paths, algorithm=algorithm, limiter=limiter)
            contents = contents_of([record.to_dict() for record in records])
            if known.filter(contents=contents).exists():
                return Identity(contents, algorithm)
    if checkpoint.contents and checkpoint.manifest.files:
        return Identity(checkpoint.contents, checkpoint.contents_algorithm)
    return own
