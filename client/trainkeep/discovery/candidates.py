"""Group the files under a trainer's output directory into checkpoints."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainkeep.formats.detect import holds_data
from trainkeep.manifest import MANIFEST_NAME, is_checkpoint_file
from trainkeep.storage import FileInfo

_NUMBERED = re.compile(r"\d+|.*(checkpoint|ckpt|chkpt|step|iter|epoch|update)\D{0,8}\d.*|.*\.ckpt")
_MARKER = re.compile(
    rf"{re.escape(MANIFEST_NAME)}|(__\d+)?\.metadata|[^/]*\.distcp|[^/]*_(model|optim)_states\.pt"
    r"|mp_rank_[\d_]+/.*|trainer_state\.json|training_args\.bin|random_states_\d+\.pkl"
    r"|(adapter_)?config\.json|(optimizer|optim|scheduler)\.(pt|pth|bin)|_(CHECKPOINT_)?METADATA"
)
_SAVED_ALONE = re.compile(r"[^/]*\.(pt|pth|ckpt|safetensors|pth\.tar)")
_STAGING = re.compile(
    r"(^|/)(\.[^/]*|te?mp[-_][^/]*|[^/]*[._-](tmp(-\d+)?|partial|incomplete))/|/\.tmp"
)
_RANK = re.compile(r"(rank|shard)\D?\d+|\d+-of-\d+")


@dataclass(frozen=True)
class Candidate:
    path: str  # Of its file or its directory; empty for the directory that is scanned.
    files: tuple[FileInfo, ...]  # With paths relative to the directory that is scanned.
    shares_directory: bool = False  # Such as model_100.pt and optim_100.pt, among other saves.

    @property
    def label(self) -> str:
        return self.files[0].path if self.shares_directory else self.path

    @property
    def saved_at(self) -> float:
        """A readme that is added later does not make a checkpoint newer."""
        return max(info.modified_at for info in self.files if holds_data(info.path))


def settled_files(files: Sequence[FileInfo]) -> list[FileInfo]:
    """Without logs, locks and the directories in which saves are staged."""
    return [
        info
        for info in files
        if not _STAGING.search("/" + info.path)
        and (is_checkpoint_file(info.path) or info.path.endswith(MANIFEST_NAME))
    ]


def find_candidates(files: Sequence[FileInfo], directory_name: str) -> list[Candidate]:
    """In the order in which they were saved. Where times are equal, numbers in names decide."""
    found = _within("", directory_name, settled_files(files))
    return sorted(found, key=lambda candidate: (candidate.saved_at, _padded(candidate.label)))


def _padded(label: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), label)


def _within(prefix: str, name: str, files: list[FileInfo]) -> Iterator[Candidate]:
    if not any(holds_data(info.path) for info in files):
        return
    children: dict[str, list[FileInfo]] = defaultdict(list)
    for info in files:
        child, slash, _ = info.path[len(prefix) :].partition("/")
        children[child if slash else ""].append(info)
    loose = children.pop("", [])
    is_marked = any(_MARKER.fullmatch(info.path[len(prefix) :]) for info in files)
    holds_saves = any(
        _NUMBERED.fullmatch(child) and any(holds_data(info.path) for info in inside)
        for child, inside in children.items()
    )
    series = list(_loose_saves(prefix, loose))
    is_numbered = bool(_NUMBERED.fullmatch(name.lower()))
    # A run's output directory may hold a final model, and a save may hold DeepSpeed's own.
    is_one_save = (is_numbered and (is_marked or bool(prefix))) or (is_marked and not holds_saves)
    if is_one_save and not _is_series(series):
        yield Candidate(prefix.rstrip("/"), tuple(files))
        return
    if not is_marked or _is_series(series):
        yield from series
    for child, inside in children.items():
        yield from _within(f"{prefix}{child}/", child, inside)


def _is_series(saves: list[Candidate]) -> bool:
    """Whether loose files are saves in their own right, not the parts of one."""
    names = [save.label.rpartition("/")[2].lower() for save in saves]
    parts = ("custom_checkpoint", "layer_", "expp_", "rng_state")
    return any(
        name.endswith(".ckpt") or _NUMBERED.fullmatch(name.partition(".")[0])
        for name in names
        if not name.startswith(parts)
    )


def _loose_saves(prefix: str, files: list[FileInfo]) -> Iterator[Candidate]:
    groups: dict[object, list[FileInfo]] = defaultdict(list)
    for info in files:
        name = info.path[len(prefix) :]
        if _SAVED_ALONE.fullmatch(name) and not name.startswith("."):
            numbers = tuple(re.findall(r"\d+", _RANK.sub("", name)))
            is_part = (numbers or _RANK.search(name)) and not name.endswith(".ckpt")
            groups[numbers if is_part else name].append(info)
    for group in groups.values():
        if len(group) == 1:
            yield Candidate(group[0].path, tuple(group))
        else:
            yield Candidate(prefix.rstrip("/"), tuple(group), shares_directory=True)
