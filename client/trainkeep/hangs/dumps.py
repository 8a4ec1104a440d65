"""Find the flight recorder's dumps among a job's files, and name the culprits from them."""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from trainkeep.formats.layout import Malformed
from trainkeep.formats.pickle_calls import Calls
from trainkeep.formats.sources import InMemory
from trainkeep.formats.stand_ins import Blob
from trainkeep.formats.unpickler import Unpickler
from trainkeep.hangs.ranks import DEFAULT_GROUP, Frame, Rank
from trainkeep.hangs.recorder import summarise
from trainkeep.hangs.report import HangReport
from trainkeep.hangs.skimming import shown_entry, skim
from trainkeep.hangs.verdict import judge

# torch puts the rank after a prefix of the user's choice.
_NAME = re.compile(r"(.*?)(\d{1,6})(\.(?:json|pkl|pickle))?", re.ASCII)
_BEGINNING = re.compile(rb"(\x80|\s*\{).*(pg_config|comm_lib_version|entries)", re.DOTALL)
_LARGEST_DUMP = 256 << 20
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Dumps:
    report: HangReport
    # Every file that is a dump, or is named like the dumps beside it.
    files: frozenset[Path]
    read: int
    unreadable: list[Path]
    # Whether the waits were inferred from the counts, and not recorded.
    is_inferred: bool

    def to_dict(self) -> dict[str, Any]:
        counts = {"dumps_read": self.read, "dumps_unreadable": len(self.unreadable)}
        return {**self.report.to_dict(), **counts}


def read_dumps(paths: Iterable[Path]) -> Dumps | None:
    """Judge the dumps among `paths`. None if there are none."""
    numbers = _find(paths)
    latest = _latest(numbers)
    ranks: dict[int, Rank] = {}
    finals: dict[Rank, tuple[str, str]] = {}
    unreadable = []
    # Where a rank has both forms, the pickle is the one with stacks.
    for path in sorted(latest, key=lambda path: path.suffix == ".json"):
        if numbers[path] in ranks:
            continue
        try:
            dump = _load(path)
            rank = _rank(numbers[path], dump)
            if dump["entries"] and (last := dump["entries"][-1]).get("state") != "completed":
                finals[rank] = last["process_group"][0], last["profiling_name"].rpartition(":")[0]
            ranks[rank.number] = rank
        except (OSError, Malformed, *_DAMAGE):
            unreadable.append(path)
    if not ranks:
        return None
    size = max(numbers[path] for path in latest) + 1
    size = max(size, *(rank.world_size or 0 for rank in ranks.values()))
    for rank in ranks.values():
        rank.world_size = size
    is_inferred = not any(rank.is_waiting for rank in ranks.values())
    if is_inferred:
        _infer_waits(list(ranks.values()), finals, are_all_there=len(ranks) == size)
    report = judge(list(ranks.values()), absence="left no readable dump")
    return Dumps(report, frozenset(numbers), len(ranks), unreadable, is_inferred)


def _find(paths: Iterable[Path]) -> dict[Path, int]:
    """The rank of each dump. An empty or damaged one is known by its name and its neighbours."""
    families: dict[tuple[Any, ...], dict[Path, int]] = defaultdict(dict)
    for path in paths:
        if name := _NAME.fullmatch(path.name):
            families[path.parent, name[1], name[3]][path] = int(name[2])
    return {
        path: number
        for family in families.values()
        if any(map(_begins_like_a_dump, family))
        for path, number in family.items()
    }


def _begins_like_a_dump(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_BEGINNING.match(file.read(256)))
    except OSError:
        return False


def _latest(numbers: dict[Path, int]) -> list[Path]:
    """Folders that hold the same rank are of different attempts: keep only the newest of them."""
    folders = defaultdict(list)
    for path in numbers:
        folders[path.parent].append(path)
    if len({(path.parent, rank) for path, rank in numbers.items()}) == len({*numbers.values()}):
        return list(numbers)
    return max(folders.values(), key=lambda paths: max(path.stat().st_mtime for path in paths))


def _load(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_DUMP:
        raise ValueError("too large for a dump")
    data = path.read_bytes()
    try:
        return skim(data)
    except (struct.error, *_DAMAGE):
        return read_whole(data)


def read_whole(data: bytes) -> dict[str, Any]:
    """The slow way, for dumps that another program or another version of torch laid out."""
    if data.startswith(b"\x80"):
        dump = Unpickler(InMemory(data), 0, len(data), Calls()).load()
    else:
        dump = json.loads(data)
    if not isinstance(dump, dict) or "pg_config" not in dump:
        raise ValueError("not a dump")
    return {"entries": [], **dump}


def _rank(number: int, dump: dict[str, Any]) -> Rank:
    rank = Rank.from_sample({"rank": number, "recorder": summarise([dump])}, None)
    rank.stack_is_current = False
    if dump["entries"]:
        rank.stack = tuple(
            Frame(_text(frame["filename"]), int(frame["line"]), _text(frame["name"]))
            for frame in shown_entry(dump["entries"]).get("frames", [])
        )
    for name, group in dump["pg_config"].items():
        # gloo gives its groups no names here, and NCCL may list no ranks for the default group.
        if name and (span := _span(_text(group["ranks"]))):
            rank.member_of[_text(name)] = span
    rank.world_size = rank.member_of.get(DEFAULT_GROUP, (0, None))[1]
    return rank


def _text(value: Any) -> str:
    if isinstance(value, Blob):
        return value.source.read(value.offset, value.length).decode(errors="replace")
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


@lru_cache(maxsize=64)
def _span(listed: str) -> tuple[int, int] | None:
    ranks = list(map(int, re.findall(r"\d+", listed)))
    return (min(ranks), len(ranks)) if ranks else None


def _infer_waits(
    ranks: list[Rank], finals: dict[Rank, tuple[str, str]], are_all_there: bool
) -> None:
    """gloo retires a collective that times out, so a dump taken afterwards shows no wait.

    A rank then waited in its final collective if another rank has not got that far.
    """
    lowest: dict[tuple[str, str], int] = {}
    for rank in ranks:
        for key, last in rank.last.items():
            lowest[key] = min(last.number, lowest.get(key, last.number))
    ahead = {rank: key for rank, key in finals.items() if rank.last[key].number > lowest[key]}
    for rank, key in (ahead if ahead or are_all_there else finals).items():
        rank.waiting[key] = rank.last[key]
