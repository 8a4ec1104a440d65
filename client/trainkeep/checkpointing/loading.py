"""Checks a checkpoint's digests where it is about to be loaded, at the pace that was asked for."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainkeep.api.client import route
from trainkeep.api.errors import ResumeUndecided
from trainkeep.api.reporter import Reporter
from trainkeep.checkpointing import uploads
from trainkeep.checkpointing.resume import Resolver
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.distributed.launch import node_name
from trainkeep.distributed.team import Alone, Team
from trainkeep.manifest import FileRecord, ManifestError, hash_files, read_manifest
from trainkeep.storage import NotFound, RateLimiter, StorageError, is_s3, open_location

# Ours, DCP's, the Transformers Trainer's and DeepSpeed ZeRO's.
_RANK_IN_NAME = re.compile(r"(?:^|/)(?:rank-|__|rng_state_|\w*zero_pp_rank_)(\d+)[._][^/]*$")


@dataclass
class Inspection:
    node: str
    problem: str | None = None
    found: list[FileRecord] = field(default_factory=list)  # Of a copy on the nodes' own disks.


def owner_of(path: str, world_size: int) -> int | None:
    """The rank that alone writes and reads this file, if its name says so."""
    match = _RANK_IN_NAME.search(path)
    return int(match[1]) % world_size if match else None


def wait_for_turn(point: ResumePoint, node: str) -> None:
    time.sleep(point.delays.get(node, 0))


def problem_with(point: ResumePoint, team: Team, reporter: Reporter, scratch: Path) -> str | None:
    """Check the digests and return the problem found, if any. This is a collective.

    S3 is fetched into `scratch`, which must be the same for all ranks of a node.
    """

    def inspect() -> Inspection | None:
        """Only what there is to tell, since every rank is sent all of it."""
        found = _inspect(point, team, scratch)
        return found if found.problem or point.hosts else None

    inspections: list[Inspection] = list(filter(None, team.on_each(inspect)))
    problem = next(
        (f"{each.problem} (on {each.node})" for each in inspections if each.problem), None
    )
    if point.hosts:
        leaders = {each.node: each for each in reversed(inspections) if each.node in point.hosts}
        if team.rank == 0:
            for each in leaders.values():
                report_copy(reporter, point.id, point.copy, each.node, each.found)
        found = {record.path for each in leaders.values() for record in each.found}
        absent = [each["path"] for each in point.files if each["path"] not in found]
        if absent and not isinstance(team, Alone):
            problem = problem or f"no node has {absent[0]}."
    return problem


def report_copy(
    reporter: Reporter, checkpoint: str | None, copy: str | None, host: str, found: list[FileRecord]
) -> None:
    path = route("checkpoints", checkpoint, "copies", copy, "report")
    reporter.send("POST", path, host=host, files=[record.to_dict() for record in found])


def local_path(point: ResumePoint, scratch: Path) -> Path:
    """Where the checkpoint can be opened, once `problem_with` has found none."""
    if not is_s3(point.uri):
        return Path(point.uri)
    location = open_location(point.uri)
    folder = download_folder(point, scratch)
    return folder / location.name if location.is_file else folder


def choose_for_command(resolver: Resolver, reporter: Reporter) -> ResumePoint | None:
    """Choose the resume point for a trainer that checks nothing itself.

    Whatever the registry could not check is checked here.
    """
    while (point := resolver.choose()) and (point.check_on_load or point.hosts):
        if point.uri == point.fast_uri:
            break  # Only a session loads it, and checks it. This process may not see its mounts.
        problem = problem_with(point, Alone(), reporter, Path())
        if problem is None:
            point.delays.pop(node_name(), None)  # Already waited for.
            break
        resolver.reject(point, problem)
    if point is None and resolver.was_offline:
        # Such a trainer notes no saves in the offline index, so an empty one proves nothing.
        raise ResumeUndecided(
            "The server does not answer, and its last answer named no checkpoint."
        )
    return point


def _inspect(point: ResumePoint, team: Team, scratch: Path) -> Inspection:
    wait_for_turn(point, team.node)
    inspection = Inspection(team.node)
    try:
        for each in (point, *point.bases):
            if each.hosts:
                expected = _expected(each)
                if team.rank == team.neighbours[0]:
                    inspection.found = hash_present(each.uri, expected)
                found = inspection.found
            else:
                expected = _share_of(each, team)
                found = _read(each, expected, team, limiter_of(point, team), scratch)
            wanted = {record.path: record for record in expected}
            for record in found:
                if record != wanted[record.path]:
                    inspection.problem = f"{record.path} does not match its digest."
    except (StorageError, ManifestError) as error:
        inspection.problem = f"{error}."
    return inspection


def _expected(point: ResumePoint) -> list[FileRecord]:
    if point.files:
        return [FileRecord.from_dict(each) for each in point.files]
    manifest = read_manifest(point.uri)
    return manifest.files if manifest else []


def _share_of(point: ResumePoint, team: Team) -> list[FileRecord]:
    """Each node checks what it will load, so the load itself is served from its page cache."""
    fetching = is_s3(point.uri)  # Then a node needs every file: DCP may read any shard.
    records = _expected(point)
    owners = {each.path: None if fetching else owner_of(each.path, team.size) for each in records}
    common = [each for each in records if owners[each.path] is None]
    place = team.neighbours.index(team.rank)
    own = [each for each in records if owners[each.path] == team.rank]
    return own + common[place :: len(team.neighbours)]


def limiter_of(point: ResumePoint, team: Team) -> RateLimiter | None:
    rate = point.bytes_per_second
    return RateLimiter(rate / len(team.neighbours)) if rate else None


def _read(
    point: ResumePoint,
    records: list[FileRecord],
    team: Team,
    limiter: RateLimiter | None,
    scratch: Path,
) -> list[FileRecord]:
    source: str | Path = point.uri
    if is_s3(point.uri) and not isinstance(team, Alone):
        paths: list[str] | None = [record.path for record in records]
        if team.rank == team.neighbours[0] and not _expected(point):
            paths = None  # Nobody recorded its files.
        location = open_location(point.uri, limiter=limiter, patience=uploads.patience())
        source, limiter = location.copy_to(download_folder(point, scratch), paths), None
    return hash_records(source, records, limiter)


def hash_records(
    source: str | Path, records: list[FileRecord], limiter: RateLimiter | None = None
) -> list[FileRecord]:
    found = []
    for algorithm in {record.algorithm for record in records}:
        paths = [record.path for record in records if record.algorithm == algorithm]
        found += hash_files(source, paths, algorithm=algorithm, limiter=limiter)
    return found


def hash_present(uri: str, records: list[FileRecord]) -> list[FileRecord]:
    try:
        present = {info.path for info in open_location(uri).files()}
    except NotFound:
        return []
    return hash_records(uri, [record for record in records if record.path in present])


def download_folder(point: ResumePoint, scratch: Path) -> Path:
    return scratch / "fetched" / (point.id or "chosen")
