"""Finds what looks like a checkpoint, but is in no format that trainkeep knows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainkeep.discovery.candidates import Candidate, settled_files
from trainkeep.storage import Changed, FileInfo, Location, NotFound

_NAMED_LIKE_A_SAVE = re.compile(
    r"\d+|.*(checkpoint|ckpt|chkpt|snapshot|step|iter|epoch|update|model|weights|state)\D{0,8}\d.*"
    r"|(.*[._-])?(checkpoint|ckpt|last|latest)([._-].*)?"
)
# What runs write beside their checkpoints: samples, data, traces, source code, and the shards of
# a final model.
_SOMETHING_ELSE = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|pdf|mp[34]|wav|flac|arrow|parquet|jsonl?|csv|tsv|txt|md|html|pyc?"
    r"|ya?ml|nsys-rep|prof|wandb|sqlite|db)(\.(gz|zst|xz|bz2))?"
    r"|.*model-\d+-of-\d+\.(safetensors|bin)"
)
# Numbered files that are no series of saves: the parts of one thing, data, dumps and caches.
_PART_NUMBER = re.compile(
    r"\d+-of-\d+|(?<![a-z])(rank|shard|part|chunk|split|fold|seed|node|gpu|worker|proc|pid|layer"
    r"|consolidated|version|v)[-_.=]?\d+"
)
_NOT_A_SERIES = re.compile(
    r"(?<![a-z])(data(set)?|train|val(id|idation)?|test|eval|token(izer)?|corpus|cache|core|dump"
    r"|trace|profiler?|log|event|tfevent|sample|image|img|video|pred(iction)?|rollout|episode"
    r"|batch|feature|embedding|activation|result|metric)s?(?![a-z])"
    r"|\.(bmp|tiff?|exr|avi|mov|mkv|webm|ogg|ply|npy|idx|mds|tfrecords?|whl|so(\.\d+)*)$"
)
_HEAD = 4096


def is_named_like_a_save(name: str) -> bool:
    return bool(_NAMED_LIKE_A_SAVE.fullmatch(name.lower()))


def find_lookalikes(
    location: Location, files: Sequence[FileInfo], candidates: Sequence[Candidate]
) -> list[str]:
    """The files and directories that are named or numbered like saves, and hold binary data."""
    known = {info.path for candidate in candidates for info in candidate.files}
    groups: dict[str, list[FileInfo]] = defaultdict(list)
    others: list[FileInfo] = []
    for info in settled_files(files):
        parts = info.path.split("/")
        if (
            info.path in known
            or parts[-1][0] == "."
            or _SOMETHING_ELSE.fullmatch(info.path.lower())
        ):
            continue
        if depths := [at for at, part in enumerate(parts, 1) if is_named_like_a_save(part)]:
            groups["/".join(parts[: depths[0]])].append(info)
        else:
            others.append(info)
    for path, info in _numbered_siblings(others):
        groups[path].append(info)
    largest = {path: max(group, key=lambda info: info.size) for path, group in groups.items()}
    return [path for path, info in sorted(largest.items()) if _is_binary(location, info.path)]


def _numbered_siblings(files: Sequence[FileInfo]) -> Iterator[tuple[str, FileInfo]]:
    """Files whose paths differ in one number, each with the file or directory that bears it."""
    series: dict[tuple[str, str], list[tuple[str, FileInfo]]] = defaultdict(list)
    for info in files:
        path = info.path
        if _NOT_A_SERIES.search(path.lower()):
            continue
        masked = _PART_NUMBER.sub(lambda part: "#" * len(part[0]), path.lower())
        for number in re.finditer(r"\d+", masked):
            before, after = path[: number.start()], path[number.end() :]
            series[before, after].append((before + number[0] + after.partition("/")[0], info))
    for siblings in series.values():
        if len(siblings) > 1:
            yield from siblings


def _is_binary(location: Location, path: str) -> bool:
    try:
        with location.open(path) as file:
            head = file.read(0, _HEAD)
    except (NotFound, Changed):
        return False
    # The last bytes may be a character that is cut in two.
    return b"\0" in head or "\ufffd" in head.decode("utf-8", "replace")[:-1]
