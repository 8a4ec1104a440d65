"""One round of `trainkeep slurm sync`: from Slurm's accounting to the server.

The server remembers how far the rounds have got, and takes a row that is sent again only once.
"""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainkeep.api.client import Client, parse_timestamp, route, timestamp
from trainkeep.diagnose import mask_secrets
from trainkeep.hostlist import HostlistError
from trainkeep.slurm import commands
from trainkeep.slurm.accounting import Accounting, Complain, Row
from trainkeep.slurm.node_events import NodeEvent, NodeEvents
from trainkeep.slurm.output_files import read_output
from trainkeep.slurm.states import ending_of

_DAY = 86_400.0
# The controller holds records back while it cannot reach the accounting, so each round looks back.
_JOBS_OVERLAP_SECONDS, _EVENTS_OVERLAP_SECONDS = 900.0, _DAY
# The server stores a batch of reported jobs one by one, and a batch of others at once.
_REPORTED_AT_ONCE, _OTHERS_AT_ONCE, _OUTAGES_AT_ONCE = 100, 2_000, 2_000
_LOG_CHARACTERS_AT_ONCE = 2_000_000
_KEPT_COLUMNS = ("User", "Account", "Partition", "ExitCode", "JobName")
# The controller forgets a job 5 minutes after its end, by default.
_REMEMBERED_SECONDS = 900

Body = dict[str, Any]


@dataclass
class Round:
    """`since` is a Unix time to go back to. `planned` matches the reasons of planned outages."""

    client: Client
    complain: Complain
    planned: re.Pattern[str]
    since: float | None = None
    all_jobs: bool = False
    fleet: str | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def run(self) -> None:
        """Raises if Slurm or the server does not answer. The next round then does the rest."""
        self._path = route("clusters", _cluster_name())
        place = self.client.get(self._path, since=self.since and timestamp(self.since))
        offset = self.client.offset.seconds or 0.0
        self._offset = round(offset) if abs(offset) >= 2 else 0
        now = time.time()
        events_since = self._resume_at(place["synced_until"], _EVENTS_OVERLAP_SECONDS, now)
        jobs_since = self._resume_at(place["all_jobs_until"], _JOBS_OVERLAP_SECONDS, now)

        accounting = Accounting(self._skip)
        jobs = list(accounting.of_jobs(place["unsettled_jobs"]))
        ends = [row.ended_at for rows in jobs for row in rows if row.ended_at]
        earliest = min(events_since, jobs_since if self.all_jobs else now, *ends)
        self._events = NodeEvents(earliest - 1, self.planned, self._skip)

        self._send("jobs", map(self._starts_of, jobs), _REPORTED_AT_ONCE)
        reached = {"synced_until": timestamp(now + self._offset)}
        if self.all_jobs:
            rows = accounting.ended_between(jobs_since, now)
            others = (self._starts_of([row]) for row in rows)
            self._send("other-jobs", others, _OTHERS_AT_ONCE, fleet=self.fleet)
            reached["all_jobs_until"] = reached["synced_until"]
        # Last, so that a node's outage finds the incident of the job that it stopped.
        outages = sorted(self._events.outages(events_since), key=lambda each: each.started_at)
        rows_of_outages = ([self._outage(each)] for each in outages)
        self._send("outages", rows_of_outages, _OUTAGES_AT_ONCE, fleet=self.fleet)
        returns = (
            [{"node": node, "started_at": since, "ended_at": reached["synced_until"]}]
            for node, since in place["nodes_out"].items()
            if self._events.is_back_unnoticed(node, parse_timestamp(since) - self._offset)
        )
        self._send("outages", returns, _OUTAGES_AT_ONCE)
        self.client.patch(self._path, reached)

    def _resume_at(self, reached: str | None, overlap: float, now: float) -> float:
        if reached is None:
            return self.since or now - _DAY
        return min(parse_timestamp(reached) - self._offset - overlap, self.since or now)

    def _starts_of(self, rows: list[Row]) -> list[Body]:
        starts = []
        for row in rows:
            try:
                starts.append(self._job(row, is_last=row is rows[-1]))
            except HostlistError as error:
                self._skip(f"Skipped job {row.id!r:.60}: {error}.")
        return starts

    def _job(self, row: Row, *, is_last: bool) -> Body:
        lost, cells = self._events.lost_under(row), row.cells
        body = {
            "id": row.id,
            "raw_id": row.raw_id,
            "restart": row.restart,
            "name": cells["JobName"][:1_000].replace("\0", ""),
            "state": row.state,
            "queued_at": self._time(row.queued_at),
            "started_at": self._time(row.started_at),
            "ended_at": self._time(row.ended_at),
            "nodes": cells["NodeList"],
            "gpus": commands.gpus_in(cells["AllocTRES"]),
            "lost_nodes": {node: self._time(at) for node, at in lost.items()},
            "had_failed_step": cells["DerivedExitCode"] not in ("0:0", ""),
            "facts": {name.lower(): cells[name][:200] for name in _KEPT_COLUMNS},
        }
        has_failed = ending_of(row.state)[0] == "failed"
        has_failed |= row.state == "COMPLETED" and bool(body["had_failed_step"])
        # A later start of the job has written over the output, or added to it.
        if row.ended_at and has_failed and is_last and not lost:
            is_remembered = time.time() - row.ended_at < _REMEMBERED_SECONDS
            body["log"] = mask_secrets(read_output(row, ask_controller=is_remembered))
        return body

    def _outage(self, event: NodeEvent) -> Body:
        return {
            "node": event.node,
            "started_at": self._time(event.started_at),
            "ended_at": self._time(event.ended_at),
            "reason": event.reason[:2_000],
            "planned": event.planned,
            "unresponsive": event.unresponsive,
        }

    def _time(self, seconds: int | None) -> str | None:
        return None if seconds is None else timestamp(seconds + self._offset)

    def _send(self, kind: str, groups: Iterable[list[Body]], size: int, **more: Any) -> None:
        for rows in _batches(groups, size):
            answer = self.client.post(self._path + route(kind), {"rows": rows, **more})
            self.counts.update(answer["counts"])
            for skipped in answer["skipped"]:
                row = rows[skipped["index"]]
                name = f"job {row['id']!r:.60}" if "id" in row else f"node {row['node']!r:.60}"
                self._skip(f"Skipped {name}: {skipped['reason']}")

    def _skip(self, message: str) -> None:
        self.counts["skipped"] += 1
        self.complain(message)


def _batches(groups: Iterable[list[Body]], size: int) -> Iterator[list[Body]]:
    """The rows of one group stay together."""
    rows: list[Body] = []
    characters = 0
    for group in groups:
        rows += group
        characters += sum(len(row.get("log", "")) for row in group)
        if len(rows) >= size or characters >= _LOG_CHARACTERS_AT_ONCE:
            yield rows
            rows, characters = [], 0
    if rows:
        yield rows


def _cluster_name() -> str:
    settings = commands.ask("scontrol", "show", "config", timeout=60)
    if found := re.search(r"^ClusterName\s*= *(\S+)", settings, re.MULTILINE):
        return found[1]
    raise commands.SlurmUnavailable("`scontrol show config` names no cluster.")
