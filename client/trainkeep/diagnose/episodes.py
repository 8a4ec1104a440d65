"""A kernel log covers weeks. Split it into its separate faults, and diagnose each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from trainkeep.diagnose.catalogue import Catalogue
from trainkeep.diagnose.diagnosis import Diagnosis
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.excerpt import Excerpt
from trainkeep.diagnose.lines import split_lines
from trainkeep.diagnose.reading import Source, read_blocks
from trainkeep.diagnose.scan import Scan
from trainkeep.diagnose.signatures import Signature
from trainkeep.diagnose.verdict import judge

# Lines further apart than this belong to different faults.
QUIET = timedelta(minutes=10)
_EVENTS_AT_EACH_END = 100


@dataclass
class Episode:
    host: str | None
    diagnosis: Diagnosis
    # If a message floods the log, only its first and last lines are kept.
    events: list[Event]


def telling_events(
    log: Source, signatures: Iterable[Signature], now: datetime, limit: int, encoding: str | None
) -> Iterator[Event]:
    """Yield an event for each line that shows a fault, or the end of one."""
    catalogue, number = Catalogue(signatures), 1
    for block in read_blocks(log, limit, whole=True, encoding=encoding):
        if any(map(_tells, catalogue.matching(block))):
            excerpt = Excerpt(list(split_lines(block, number)), None, now)
            yield from (excerpt.event(h) for h in excerpt.hits(catalogue) if _tells(h.signature))
        number += block.count(b"\n")


def _tells(signature: Signature) -> bool:
    # A system log is full of daemons' errors, which the loose signatures would take for faults.
    exact = signature.names_cause and not signature.fallback
    return exact or signature.role == "recovery" or "xid" in signature.id


def split_episodes(events: Iterable[Event]) -> list[Episode]:
    """Group events, which must have times, by machine and by time; leave out what passed."""
    groups: dict[str | None, list[list[Event]]] = defaultdict(list)
    for event in events:
        own = groups[event.writer]
        last = own[-1][-1].time if own else None
        if not (last and event.time and abs(event.time - last) <= QUIET):
            own.append([])
        if len(own[-1]) >= 2 * _EVENTS_AT_EACH_END:
            del own[-1][_EVENTS_AT_EACH_END]
        own[-1].append(event)
    episodes = [
        Episode(host, judge([Scan(group, [], [])]), group)
        for host, own in groups.items()
        for group in own
    ]
    faults = [episode for episode in episodes if episode.diagnosis.cause != "none"]
    return sorted(faults, key=lambda episode: episode.events[0].line)
