"""The summary of a checkpoint that is kept, as JSON, to judge its descendants by."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from trainkeep.errors import TrainkeepError
from trainkeep.formats import orbax
from trainkeep.formats.dtypes import item_size
from trainkeep.verify.file_result import FileResult, TensorStats
from trainkeep.verify.steps import counters_of

Profile = Mapping[str, Any]

_VERSION = 1
_SECTOR = 512
_PARALLELISM = (
    "data_parallel", "model_parallel", "pipeline_parallel", "processes", "tensor_parallel",
    "world_size",
)  # fmt: skip
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+|__\d+_\d+(?=\.distcp)")


class Summary(NamedTuple):
    """One tensor or shard. Stored as a list, without the last fields where they are empty."""

    name: str
    dtype: str
    shape: Any  # Of the whole, for a shard.
    magnitude: float
    fingerprint: int
    corner: Any = None
    zero_bytes: int = 0
    is_sparse: bool = False
    holes: Any = ()  # Each is the start, the stop, and whether both lie on sectors of the file.

    @property
    def key(self) -> str:
        return f"{self.name}@{list(self.corner)}" if self.corner else self.name


class Part(NamedTuple):
    """A file, or a group of shards treated as one file because tensors move between them."""

    paths: list[str]
    tensors: dict[str, tuple[str, Sequence[Any]]]  # By key: the file and the stored summary.
    is_state: bool  # As against a readme or a tokenizer.


def make_profile(scans: Sequence[FileResult], registered_step: int | None) -> dict[str, Any]:
    settings = {k: v for scan in scans for k, v in scan.facts.settings.items() if k in _PARALLELISM}
    decay_rates = {pair for scan in scans for pair in scan.facts.decay_rates.items()}
    rates = [scan.facts.learning_rate for scan in scans if scan.facts.learning_rate is not None]
    return {
        "version": _VERSION,
        "registered_step": registered_step,
        "counters": asdict(counters_of(scans)),
        "has_optimizer": any("optimizer" in scan.facts.parts for scan in scans),
        "has_rng": any("rng" in scan.facts.parts for scan in scans),
        "optimizers": _optimizer_steps(scans),
        "decay_rates": dict(sorted(decay_rates, reverse=True)),  # The lowest of each role stays.
        "learning_rate": max(rates, default=None),
        "parallelism": settings,
        "files": {
            scan.path: {
                "format": scan.format,
                "is_whole": bool(scan.digest) and not scan.is_damaged,
                "tensors": [_summarise(tensor) for tensor in scan.tensors],
                "outliers": [tensor.name for tensor in scan.tensors if _has_outlier(tensor)],
            }
            for scan in scans
            if not orbax.DATA_FILE.fullmatch(scan.path)
        },
    }


def lists_its_files(scans: Sequence[FileResult]) -> bool:
    """Whether the save itself shows that it is whole, or that it was meant to have no optimizer."""
    return any(
        scan.format == "dcp_metadata"
        or "orbax_committed" in scan.facts.settings
        or scan.facts.settings.get("save_only_model")
        for scan in scans
    )


def _optimizer_steps(scans: Sequence[FileResult]) -> dict[str, int]:
    """Each optimizer's count of updates, under a name that is the same in the next checkpoint."""
    counts: dict[str, int] = {}
    for scan in scans:
        for optimizer, count in scan.facts.optimizer_steps.items():
            name = optimizer_key(scan.path, optimizer)
            counts[name] = max(count, counts.get(name, 0))
    return counts


def optimizer_key(path: str, optimizer: str) -> str:
    return optimizer or _SHARD_NUMBER.sub("", posixpath.basename(path))


def _has_outlier(tensor: TensorStats) -> bool:
    """Whether a vector's largest value stands far above its others, as in no running total.

    Counts, which are never negative, may be very uneven.
    """
    ratio = 100 if tensor.low < 0 < tensor.high else 1e7
    return len(tensor.shape) == 1 and tensor.magnitude > ratio * tensor.typical > 0


def check_version(profile: Profile) -> None:
    if profile.get("version") != _VERSION:
        raise TrainkeepError("this profile was made by a later release of trainkeep")


def _summarise(tensor: TensorStats) -> list[Any]:
    corner, shape = tensor.shard or (None, tensor.shape)
    magnitude = float(f"{min(tensor.magnitude, 1e308):.3g}")
    row = [tensor.name, tensor.dtype, list(shape), magnitude, tensor.fingerprint]
    if tensor.holes or tensor.is_sparse:
        holes = [_hole(tensor, start, stop) for start, stop in tensor.holes]
        return [*row, corner and list(corner), tensor.zero_bytes, tensor.is_sparse, holes]
    return [*row, list(corner)] if corner else row


def _hole(tensor: TensorStats, start: int, stop: int) -> list[Any]:
    size = item_size(tensor.dtype)
    start, stop = start + -start % size, stop - stop % size  # A neighbour's bytes may be zero too.
    on_sectors = tensor.offset >= 0 and not any(
        (tensor.offset + edge) % _SECTOR for edge in (start, stop)
    )
    return [start, stop, on_sectors]


def _parts(profile: Profile) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for path, file in profile.get("files", {}).items():
        is_state = file["format"] not in ("bytes", "json", "dcp_metadata")
        part = parts.setdefault(_SHARD_NUMBER.sub("", path), Part([], {}, is_state))
        part.paths.append(path)
        part.tensors.update((Summary(*row).key, (path, row)) for row in file["tensors"])
    return parts


def paired_parts(profile: Profile, earlier: Profile) -> Iterator[tuple[Part | None, Part]]:
    """Pair each part of the earlier checkpoint with its later counterpart, if it has one.

    The later part comes first.
    """
    now, before = _parts(profile), _parts(earlier)
    pairs = {name: now.pop(name) for name in before if name in now}
    renamed: dict[str, list[str]] = {}
    for name in now:
        renamed.setdefault(without_steps(name), []).append(name)
    for name in before:
        if name not in pairs and (candidates := renamed.get(without_steps(name))):
            pairs[name] = now.pop(candidates.pop(0))
    for name, part in before.items():
        if name not in pairs and part.tensors and now:
            best = max(now, key=lambda other: len(part.tensors.keys() & now[other].tensors.keys()))
            is_only = len(before) == len(now) == 1
            if is_only or part.tensors.keys() & now[best].tensors.keys():
                pairs[name] = now.pop(best)
        yield pairs.get(name), part


def without_steps(path: str) -> str:
    """The name of a file with its rank, but without the step or the tag of its save."""
    directory, name = posixpath.split(path)
    if name.endswith("_states.pt"):
        directory = ""
    return re.sub(r"(rank\D?[\d_]+)|\d+", lambda m: m[1] or "#", posixpath.join(directory, name))


def differs(summary: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two summaries of a tensor differ in dtype, shape, magnitude or fingerprint."""
    return summary[1:5] != other[1:5]


def changed_tensors(profile: Profile, earlier: Profile) -> tuple[int, int]:
    """How many of the earlier checkpoint's tensors are now different or gone, and of how many.

    A tensor over 1 MiB is compared by a sample, which tells a new save from an old one but may
    miss a single changed value.
    """
    changed = total = 0
    for part, before in paired_parts(profile, earlier):
        for key, (_, row) in before.tensors.items():
            total += 1
            changed += not part or key not in part.tensors or differs(part.tensors[key][1], row)
    return changed, total


def have_same_magnitudes(profile: Profile, earlier: Profile) -> bool:
    """Whether every tensor kept its magnitude, which a few bad values rarely move."""
    return all(
        part and key in part.tensors and part.tensors[key][1][3] == row[3]
        for part, before in paired_parts(profile, earlier)
        for key, (_, row) in before.tensors.items()
    )
