"""Brings each node the files of a session's checkpoint that it loads, each from the nearest tier.

Nearest is the node's own fast directory, then another node's, then shared storage or S3. Every
file's digest is checked where it is first read.
"""

import logging
import shutil
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainkeep.api.client import route
from trainkeep.api.reporter import Reporter
from trainkeep.checkpointing import uploads
from trainkeep.checkpointing.copying import WrongDigest, copy_file
from trainkeep.checkpointing.loading import (
    download_folder,
    hash_present,
    hash_records,
    limiter_of,
    owner_of,
    report_copy,
    wait_for_turn,
)
from trainkeep.checkpointing.peers import Parcel, Piece, exchange
from trainkeep.checkpointing.rank_state import rank_file
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.checkpointing.state import STATE_FILE
from trainkeep.distributed.ranks import Ranks
from trainkeep.manifest import FileRecord
from trainkeep.storage import RateLimiter, StorageError, is_s3, open_location

logger = logging.getLogger("trainkeep")

_FILES_AT_ONCE = 4
_ANOTHER_NODE = "another node"


def comes_in_pieces(point: ResumePoint) -> bool:
    """Whether a session wrote it, and it does not simply lie in one directory that all can see."""
    paths = {each["path"] for each in point.files}
    is_flat = all("/" not in path for path in paths)
    is_ours = {STATE_FILE, rank_file(0)} <= paths and is_flat and not point.bases
    return is_ours and bool(point.fast_uri or is_s3(point.uri))


@dataclass
class _Fetched:
    sources: dict[str, str] = field(default_factory=dict)  # By path.
    complaints: list[str] = field(default_factory=list)
    problem: str | None = None


class Assembly:
    """A folder on each node, with links to what lies within its reach and copies of the rest."""

    def __init__(self, point: ResumePoint, ranks: Ranks, scratch: Path) -> None:
        self._point, self._ranks = point, ranks
        self._folder = self.path = download_folder(point, scratch)
        self._records = {each["path"]: FileRecord.from_dict(each) for each in point.files}
        self._leaders = {node: rank for rank, node in reversed(list(enumerate(ranks.nodes)))}
        # For each node, where each file that it has whole came from.
        self._held: dict[str, dict[str, str]] = {node: {} for node in self._leaders}
        self._is_all_shared = False

    def prepare(self, reporter: Reporter) -> str | None:
        """A collective. Returns the problem, or None once `path` can be loaded on every node."""
        wanted = self._wanted()
        try:
            self._ranks.on_each(self._clear)
            if self._point.fast_uri:
                self._take_stock(self._point.fast_uri, reporter)
            near = {path for held in self._held.values() for path in held}
            if problem := self._fetch(sorted(wanted[self._ranks.node] - near), reporter):
                return problem
            self._pass(self._spread(wanted))
        except StorageError as error:
            return f"{error}."
        self._settle_path()
        return None

    def complete(self, pieces: list[Piece]) -> None:
        """A collective: get the parts of other nodes' shards that this rank is about to read.

        DCP stores a replicated value once, in any rank's file.
        """
        if self._is_all_shared:
            return
        lacking = [each for each in pieces if each.path not in self._held[self._ranks.node]]
        holders = self._holders()
        by_pair: dict[tuple[int, int], set[Piece]] = defaultdict(set)
        for node, asked in zip(self._ranks.nodes, self._ranks.gather(lacking), strict=True):
            receiver = self._leaders[node]
            for piece in asked:
                senders = holders[piece.path]
                by_pair[senders[receiver % len(senders)], receiver].add(piece)
        self._pass([Parcel(0, *pair, sorted(asked)) for pair, asked in by_pair.items()])

    def _wanted(self) -> dict[str, set[str]]:
        """The files that each node needs whole: its ranks' own, and those that all ranks read."""
        nodes, records = self._ranks.nodes, self._records
        owners = {path: owner_of(path, len(nodes)) for path in records}
        common = {path for path, owner in owners.items() if owner is None}
        wanted = {node: set(common) for node in self._leaders}
        for path, owner in owners.items():
            if owner is not None:
                wanted[nodes[owner]].add(path)
        saved_ranks = sum(path.startswith("rank-") for path in records)
        for rank, node in enumerate(nodes):  # In a larger world, ranks take turns at those files.
            wanted[node] |= {rank_file(rank % saved_ranks)} & records.keys()
        return wanted

    def _own_share(self, paths: list[str]) -> list[FileRecord]:
        """The ranks of a node divide its work."""
        neighbours = self._ranks.neighbours
        share = paths[neighbours.index(self._ranks.rank) :: len(neighbours)]
        return [self._records[path] for path in share]

    def _clear(self) -> None:
        if self._ranks.leads_node:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(parents=True)

    def _link(self, directory: str, path: str) -> None:
        (self._folder / path).unlink(missing_ok=True)
        (self._folder / path).symlink_to(Path(directory, path))

    def _take_stock(self, fast: str, reporter: Reporter) -> None:
        def look() -> list[FileRecord]:
            found = []
            with suppress(StorageError):  # A failed disk is a tier without the files.
                present = sorted({each.name for each in Path(fast).glob("*")} & {*self._records})
                found = hash_present(fast, self._own_share(present))
            for record in found:
                if record == self._records[record.path]:
                    self._link(fast, record.path)
            return found

        by_node: dict[str, list[FileRecord]] = defaultdict(list)
        for node, found in zip(self._ranks.nodes, self._ranks.on_each(look), strict=True):
            by_node[node] += found
            sound = (each.path for each in found if each == self._records[each.path])
            self._held[node] |= dict.fromkeys(sound, fast)
        if self._ranks.is_first:
            self._report(fast, by_node, reporter)

    def _report(self, fast: str, found: dict[str, list[FileRecord]], reporter: Reporter) -> None:
        """Tell the registry if one of these nodes lacks a sound file that it is on record for."""
        point = self._point
        seen = {(node, each.path) for node, records in found.items() for each in records}
        lacking = [
            (host, path)
            for path, host in point.fast_hosts.items()
            if host in found and path not in self._held[host]
        ]
        if damaged := [host for host, path in lacking if (host, path) in seen]:
            report_copy(reporter, point.id, point.id, damaged[0], found[damaged[0]])
        elif lacking:
            # A reboot or the scheduler's clean-up empties a fast tier. That calls for no alarm.
            reporter.rotated(fast)

    def _fetch(self, paths: list[str], reporter: Reporter) -> str | None:
        def fetch() -> _Fetched:
            fetched, limiter = _Fetched(), limiter_of(self._point, self._ranks)
            if records := self._own_share(paths):
                wait_for_turn(self._point, self._ranks.node)
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(lambda each: self._fetch_one(each, limiter, fetched), records))
            return fetched

        outcomes = list(zip(self._ranks.nodes, self._ranks.on_each(fetch), strict=True))
        for node, fetched in outcomes:
            self._held[node] |= fetched.sources
        complaints = [text for _, fetched in outcomes for text in fetched.complaints]
        if complaints and self._ranks.is_first:
            logger.warning(
                "A copy of step %s failed its check: %s", self._point.step, complaints[0]
            )
            reporter.send("POST", route("checkpoints", self._point.id, "verify"))
        problems = (f"{each.problem} (on {node})" for node, each in outcomes if each.problem)
        return next(problems, None)

    def _fetch_one(
        self, record: FileRecord, limiter: RateLimiter | None, fetched: _Fetched
    ) -> None:
        problem = f"no node has a sound {record.path}."
        for uri in self._point.shared:
            try:
                if is_s3(uri):
                    # Another copy is better than a long wait.
                    patience = uploads.patience() if uri == self._point.shared[-1] else 0
                    source = open_location(uri, limiter=limiter, patience=patience)
                    copy_file(source, record, self._folder, flush=False)
                elif hash_records(uri, [record], limiter) == [record]:
                    self._link(uri, record.path)
                else:
                    raise WrongDigest(f"{record.path} does not match its digest")
            except StorageError as error:
                problem = f"{error}."
                fetched.complaints.append(f"{uri}: {problem}")
            else:
                fetched.sources[record.path] = uri
                return
        fetched.problem = problem

    def _holders(self) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for node, held in self._held.items():
            for path in held:
                holders[path].append(self._leaders[node])
        return holders

    def _spread(self, wanted: dict[str, set[str]]) -> list[Parcel]:
        """Plan who sends what. Each node that gets a file passes it on, so the rounds are few."""
        needy = defaultdict(list)
        for node, paths in wanted.items():
            for path in paths - self._held[node].keys():
                needy[path].append(node)
        parcels, holders = [], self._holders()
        for path in sorted(needy):
            whole, waiting = [Piece(path, 0, self._records[path].size)], needy[path]
            senders, turn = holders[path], 0
            while waiting:
                served, waiting = waiting[: len(senders)], waiting[len(senders) :]
                for sender, node in zip(list(senders), served, strict=False):
                    parcels.append(Parcel(turn, sender, self._leaders[node], whole))
                    senders.append(self._leaders[node])
                    self._held[node][path] = _ANOTHER_NODE
                turn += 1
        return parcels

    def _pass(self, parcels: list[Parcel]) -> None:
        if parcels:
            self._ranks.on_each(lambda: exchange(self._ranks, self._folder, parcels))

    def _settle_path(self) -> None:
        """Where all of it lies in one directory, that is what gets loaded."""
        own = self._held[self._ranks.node]
        everywhere = {source for held in self._held.values() for source in held.values()}
        (source, *others) = sources = Counter(own.values())
        if not others and source != _ANOTHER_NODE and not is_s3(source):
            self._is_all_shared = len(everywhere) == 1 and source != self._point.fast_uri
            if self._is_all_shared or len(own) == len(self._records):
                self.path = Path(source)
        if self._ranks.leads_node:
            told = ", ".join(f"{count} from {source}" for source, count in sources.items())
            logger.info("Files of step %s on %s: %s.", self._point.step, self._ranks.node, told)
