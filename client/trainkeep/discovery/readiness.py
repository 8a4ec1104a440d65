"""Whether a save has finished, and at which step, from its headers alone."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainkeep.discovery.candidates import Candidate
from trainkeep.formats import orbax
from trainkeep.formats.detect import LayoutReader
from trainkeep.manifest import MANIFEST_NAME, ManifestError, read_manifest
from trainkeep.storage import Location, NotFound, open_location
from trainkeep.verify.completeness import directories, judge_completeness
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.frameworks import format_of
from trainkeep.verify.outline import outline
from trainkeep.verify.steps import counters_of

# Other damage is no sign of a save under way, and is left for the verifier to report.
_UNFINISHED = ("truncated", "empty_file", "bad_header", "bad_json", "bad_pickle")
_ENDS_WITH_A_MARK = ("torch_zip", "torch_legacy", "lightning")
_POINTER = "latest_checkpointed_iteration.txt"


class Readiness(NamedTuple):
    waiting_for: str | None = None
    step: int | None = None
    is_committed: bool = False  # Its writer marked the end, so there is no need to let it settle.


def examine(location: Location, candidate: Candidate) -> Readiness:
    layouts = LayoutReader(location)
    scans = [outline(location, layouts, info.path) for info in candidate.files]
    names = {scan.name for scan in scans}
    is_one_file = [info.path for info in candidate.files] == [candidate.path]
    if reason := next(_unfinished(location, candidate, scans, is_one_file), None):
        return Readiness(reason)
    format_name = format_of(scans)
    if is_one_file:
        is_committed = format_name in _ENDS_WITH_A_MARK and not re.search(
            r"model|optim|rank", scans[0].name
        )
    else:
        is_committed = bool(names & {MANIFEST_NAME, orbax.SAVE_FILE})
    return Readiness(None, _step(location, candidate, scans, format_name), is_committed)


def _unfinished(
    location: Location, candidate: Candidate, scans: list[FileResult], is_one_file: bool
) -> Iterator[str]:
    for scan in scans:
        if any(finding.code in _UNFINISHED for finding in scan.findings):
            yield f"the rest of {scan.name}"
    if is_one_file:
        return
    for directory in directories(scans, {scan.path for scan in scans}):
        if not f"{directory.path}/".startswith(f"{candidate.path}/".lstrip("/")):
            continue
        for finding in judge_completeness(directory):
            if finding.severity == "error":
                yield posixpath.basename(finding.file or "")
        if directory.path != candidate.path or MANIFEST_NAME in directory.present:
            continue
        # These are the last that Trainer and Accelerate write.
        if directory.lacks_trainer_state:
            yield "trainer_state.json"
        if "optimizer.bin" in directory.present and not directory.has(r"(random_states|trainer).*"):
            yield "random_states_0.pkl"
    iteration = re.search(r"(?:^|/)iter_(\d{7})$", candidate.path)
    if iteration and format_of(scans) == "megatron":
        latest = _latest_iteration(location, posixpath.dirname(candidate.path))
        if latest < int(iteration[1]):
            yield _POINTER


def _latest_iteration(location: Location, directory: str) -> int:
    try:
        with location.open(posixpath.join(directory, _POINTER)) as file:
            text = file.read(0, 32).strip()
    except NotFound:
        return -1
    return int(text) if text.isdigit() else -1


def _step(
    location: Location, candidate: Candidate, scans: list[FileResult], format_name: str
) -> int | None:
    if any(scan.path == posixpath.join(candidate.path, MANIFEST_NAME) for scan in scans):
        try:
            manifest = read_manifest(open_location(f"{location.uri}/{candidate.path}"))
        except ManifestError:
            manifest = None
        if manifest and manifest.step is not None:
            return manifest.step
    counters = counters_of(scans)
    if counters.step is not None:
        return counters.step
    name = (posixpath.basename(candidate.label) or location.name).lower()
    if named := re.search(r"(?:step|iter|update)\D{0,8}(\d+)", name):
        return int(named[1])
    numbers = re.findall(r"\d+", re.sub(r"(rank|shard)\D?\d+|\d+\.\d+", "", name))
    counts_something_else = "epoch" in name or format_name == "accelerate"
    if counters.optimizer is not None and (counts_something_else or not numbers):
        return counters.optimizer
    return int(numbers[-1]) if numbers else None
