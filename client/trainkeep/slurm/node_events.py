"""Reads from `sacctmgr` when nodes were drained or down, and why."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainkeep.hostlist import HostlistError, expand
from trainkeep.slurm import commands
from trainkeep.slurm.accounting import Complain, Row
from trainkeep.slurm.states import NODE_FAILURES

PLANNED_REASONS = (
    r"^(?!.*\b(fail|fault|error|broken|xid|ecc)).*\b(maint|planned|scheduled|upgrad|updating"
    r"|patching|reimag|reinstall|decommission|reserved|reboot (asap|requested|issued))"
)
_SECONDS = 120.0
# From slurm.h: a node's base state, and two of its flags.
_BASE, _DOWN, _MAINTENANCE = 0xF, 1, 0x8000
_DRAIN_OR_FAIL = 0x200 | 0x2000
_NOT_RESPONDING = 0x800
# Slurm ends a job in the same second in which it marks one of its nodes down, or in the next.
_SLACK_SECONDS = 2


@dataclass(frozen=True)
class NodeEvent:
    node: str
    started_at: int
    # None while the node is out.
    ended_at: int | None
    reason: str
    # A drained node finishes its job. One that is down does not.
    is_down: bool
    unresponsive: bool
    planned: bool


class NodeEvents:
    """All events that had not ended by `since`."""

    def __init__(self, since: float, planned: re.Pattern[str], complain: Complain) -> None:
        self._planned, self._complain = planned, complain
        self._maintenance = self._reservations(since)
        self._by_node: dict[str, list[NodeEvent]] = defaultdict(list)
        for cells in _table("event", "NodeName,Start,End,StateRaw,Reason", since, "event=Node"):
            try:
                if event := self._event(*cells):
                    self._by_node[event.node].append(event)
            except (TypeError, ValueError):
                complain(f"Skipped the node event {'|'.join(cells)!r:.100}: it cannot be read.")
        for events in self._by_node.values():
            events.sort(key=lambda event: event.started_at)
        self._in_service = self._add_present_states()

    def is_back_unnoticed(self, node: str, out_since: float) -> bool:
        """Whether it is in service, and no event says since when."""
        ends = (event.ended_at or math.inf for event in self._by_node.get(node, ()))
        return node in self._in_service and all(end < out_since for end in ends)

    def outages(self, since: float) -> list[NodeEvent]:
        """From each drain or down to the return to service. Each new reason is a new event."""
        joined: list[NodeEvent] = []
        for events in self._by_node.values():
            joined.append(events[0])
            for event in events[1:]:
                last = joined[-1]
                # A repair during maintenance is still a repair.
                is_same_kind = event.planned or not last.planned
                if event.started_at <= (last.ended_at or math.inf) and is_same_kind:
                    joined[-1] = replace(last, ended_at=event.ended_at)
                else:
                    joined.append(event)
        return [outage for outage in joined if (outage.ended_at or math.inf) >= since]

    def lost_under(self, row: Row) -> dict[str, int]:
        """The job's nodes that went down while it ran, and when."""
        if row.ended_at is None or row.state not in (
            *NODE_FAILURES,
            "RESIZING",
            "REQUEUED",
            "FAILED",
        ):
            return {}
        nodes, until = expand(row.cells["NodeList"]), row.ended_at + _SLACK_SECONDS
        is_certain = row.state in NODE_FAILURES
        lost = {}
        for event in (each for node in nodes for each in self._by_node.get(node, ())):
            if not event.is_down or event.started_at > until:
                continue
            # When a draining node goes down, Slurm may keep the event's earlier start.
            if (event.ended_at or math.inf) >= row.ended_at and is_certain:
                lost[event.node] = row.ended_at
            elif event.started_at >= row.started_at:
                lost[event.node] = min(event.started_at, row.ended_at)
        named = expand(row.cells.get("FailedNode", ""))
        if is_certain and not (lost or named) and len(nodes) == 1:
            named = nodes
        return dict.fromkeys(named, row.ended_at) | lost

    def _event(self, node: str, start: str, end: str, raw: str, reason: str) -> NodeEvent | None:
        started_at, state = commands.seconds(start), int(raw)
        is_down = state & _BASE == _DOWN
        # The rest are nodes that are powered down to save energy, or that do not exist yet.
        if started_at is None or not (is_down or state & _DRAIN_OR_FAIL):
            return None
        is_reserved = any(first <= started_at <= last for first, last in self._maintenance[node])
        return NodeEvent(
            node=node,
            started_at=started_at,
            ended_at=commands.seconds(end),
            reason=reason.strip(),
            is_down=is_down,
            unresponsive=bool(
                state & _NOT_RESPONDING or re.match("(?i)not resp|node unexp", reason)
            ),
            planned=bool(state & _MAINTENANCE or is_reserved or self._planned.search(reason)),
        )

    def _add_present_states(self) -> set[str]:
        """Add what the controller knows and the accounting does not. Returns the nodes in service.

        The accounting hears of a drain only when the node's job has ended, if it still stands.
        And when the cluster's size changes, it ends every event a moment before it opens it again.
        """
        query = ("sinfo", "--all", "--noheader", "--Node", "--format=%N|%T|%H|%E")
        in_service = set()
        for line in dict.fromkeys(commands.read_lines(*query, timeout=_SECONDS)):
            node, state, since, reason = [*line.rstrip("\n").split("|", 3), "", "", ""][:4]
            events = self._by_node.get(node, [])
            if not state.startswith(("drain", "down", "fail")):
                in_service.add(node)
            elif not since.isdecimal():
                continue
            elif events and int(since) <= (events[-1].ended_at or math.inf):
                events[-1] = replace(events[-1], ended_at=None)
            elif state.startswith(("draining", "failing")):
                event = self._event(node, since, "", str(_DRAIN_OR_FAIL), reason)
                self._by_node[node] += [event] if event else []
        return in_service

    def _reservations(self, since: float) -> dict[str, list[tuple[float, float]]]:
        """When each node was reserved for maintenance."""
        reserved: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for cells in _table("reservation", "Flags,Start,End,NodeName", since):
            try:
                flags, start, end, nodes = cells
                if "MAINT" in flags.split(","):
                    span = (commands.seconds(start) or 0, commands.seconds(end) or math.inf)
                    for node in expand(nodes):
                        reserved[node].append(span)
            except (ValueError, HostlistError):
                self._complain(f"Skipped the reservation {'|'.join(cells)!r:.100}.")
        return reserved


def _table(kind: str, columns: str, since: float, *conditions: str) -> Iterator[list[str]]:
    """Only the last column may hold the separator."""
    # By default the list ends just before this second, and so lacks what began in it.
    until = time.time() + 86_400
    lines = commands.read_lines(
        *("sacctmgr", "--noheader", "--parsable2", "show", kind, f"format={columns}"),
        *(f"start={commands.as_argument(since)}", f"end={commands.as_argument(until)}"),
        *conditions,
        timeout=_SECONDS,
    )
    return (line.rstrip("\n").split("|", columns.count(",")) for line in lines if line.strip())
