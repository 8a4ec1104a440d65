"""The lines of a log that are read one by one, and the events in them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from trainkeep.diagnose import origins, stamps, tracebacks
from trainkeep.diagnose.catalogue import Catalogue
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.fallback_rules import alarms, topics_of
from trainkeep.diagnose.lines import FRAME, Line, searchable
from trainkeep.diagnose.signatures import Signature, compile_pattern
from trainkeep.diagnose.timeline import FAILURES, MILD
from trainkeep.diagnose.trends import find_trends

_EVENTS_AT_EACH_END = 40
_STAMP_LINES = 100
# Roles that do not rule out an error printed on the same line.
_BACKGROUND = ("handled", "progress", "routine")
_OPTIONAL = ("software", "unknown", "checkpoint", "dataloader")
_EXCEPTIONS = ("exception", "exception-relayed")
# Roles that are less informative than a line's topic.
_VAGUE = ("handled", "routine")
# The ranks of a pipeline's stages do different work, so their times cannot be compared.
_STAGES = re.compile(r"pipeline.(?:model.)?parallel.(?:size|degree)[ .:=]+(?:[2-9]|[1-9]\d)")
# A longer line that does not begin with an alarm is prose, such as a model's output.
_LONGEST_COMPLAINT = 1000
_START_UP_LINES = 2


class Hit(NamedTuple):
    position: int
    signature: Signature
    role: str


class Excerpt:
    """Lines of one log, in order, perhaps with gaps."""

    def __init__(self, lines: list[Line], name: str | None, now: datetime) -> None:
        self._lines, self._name, self._now = lines, name, now
        self._file_host, self._file_rank = origins.file_origin(name)
        # For the lines asked about so far: the nearest line above with a time, and that time.
        self._stamped: dict[int, tuple[int, datetime | None]] = {}
        self._last_context: tuple[int, tracebacks.Context] | None = None
        # For each line: where its section of a pasted log begins, and whose output that is.
        self._sections: list[tuple[int, str | None]] = []
        section = (0, self._file_host)
        for position, line in enumerate(lines):
            starts, host = origins.starts_section(line, lines[position - 1])
            if starts:
                section = (position, host or self._file_host)
            self._sections.append(section)

    def events(self, catalogue: Catalogue, sample: list[Line]) -> list[Event]:
        """Return the events; of a signature that floods the log, the first and the last few."""
        found: dict[str, list[Hit]] = defaultdict(list)
        for hit in _near_failures(list(self.hits(catalogue)), self._lines):
            found[hit.signature.id].append(hit)
        chosen = sorted((hit for own in found.values() for hit in _ends(own)), key=lambda h: h[0])
        events = [(hit.position, self.event(hit)) for hit in chosen]
        staged = any(_STAGES.search(line.text) for line in self._lines if "aralle" in line.text)
        trends = find_trends(self._lines, sample, _last_start(chosen), comparable=not staged)
        for position, signature, node, rank in trends:
            event = self.event(Hit(position, signature, signature.role))
            event.accused, event.accused_rank = node, rank
            events.append((position, event))
        return [event for _, event in sorted(events, key=lambda pair: pair[0])]

    def hits(self, catalogue: Catalogue) -> Iterator[Hit]:
        """Yield each line that matches a signature, with the signature that takes precedence."""
        for position, line in enumerate(self._lines):
            text = searchable(line.text)
            fitting = [s for s in catalogue.matching(text) if self._fits(s, position, text)]
            telling = [s for s in fitting if s.role not in _BACKGROUND]
            signature = next(iter(telling or fitting), None)
            if hit := self._worded(position, text, signature, fitting):
                yield hit
                continue
            if signature is None:
                continue
            role = signature.role
            # No program recovers from a broken GPU or its own eviction, whatever it logs next.
            final = signature.cause == "preemption" or (role == "fault" and signature.blames_writer)
            if any(s.role == "handled" for s in fitting) and role in FAILURES and not final:
                exact = signature.names_cause and not signature.fallback
                # A program that catches an error in its own set-up has a way round it.
                role = (
                    ("notice" if signature.cause == "software" else "warning")
                    if exact
                    else "benign"
                )
            yield Hit(position, signature, role)

    def _worded(
        self, position: int, text: bytes, best: Signature | None, fitting: list[Signature]
    ) -> Hit | None:
        """Classify a line by its topic, unless a more specific signature matches it."""
        raised = best is not None and best.id in _EXCEPTIONS
        if best and not raised and best.role not in _VAGUE and best.id != "error":
            return None
        if not raised and position and FRAME.search(self._lines[position - 1].text[:600]):
            return None  # Source code, as a traceback quotes it.
        if not raised and len(text) > _LONGEST_COMPLAINT and not alarms(text[:200]):
            return Hit(position, best, "benign") if best else None
        topic = self._topic(position, text, raised)
        if raised and (topic is None or topic.cause == "unknown"):
            topic = self._topic_nearby(position)
        elif raised and topic and topic.cause == "software" and b"NoneType" in text:
            # Something that failed earlier, and said so, returned nothing.
            topic = self._topic_nearby(position) or topic
        if topic is None or (topic.cause == "unknown" and best and best.role in FAILURES):
            return None
        if not any(signature.role == "handled" for signature in fitting):
            return Hit(position, topic, topic.role if raised else "warning")
        # Programs log these as mere warnings, because they cannot do anything about them.
        grave = topic.cause == "numerics" or (topic.blames_writer and topic.cause != "host_oom")
        return Hit(position, topic, "warning" if grave else "notice")

    def _topic(self, position: int, text: bytes, raised: bool) -> Signature | None:
        fitting = (t for t in topics_of(text, raised) if self._fits(t, position, text))
        topic = next(fitting, None)
        if topic and topic.id == "programming-error":
            return next((framed for framed in fitting if framed.after), topic)
        return topic

    def _topic_nearby(self, position: int) -> Signature | None:
        """Find an exception's topic in its next lines, its `assert` or the lines before it."""
        context = self._context(position)
        message = " ".join(context.lines[-1:] + tracebacks.continuation(self._lines, position))
        clues = [(message, True), (f"AssertionError: {context.assertion}", True)]
        for text, raised in clues + [(text, False) for text in reversed(context.introduction)]:
            topic = self._topic(position, searchable(text), raised)
            if topic and topic.cause not in ("software", "unknown", "hang") and not topic.after:
                return topic
        return None

    def _context(self, position: int) -> tracebacks.Context:
        if not self._last_context or self._last_context[0] != position:
            self._last_context = (position, tracebacks.context(self._lines, position))
        return self._last_context[1]

    def _fits(self, signature: Signature, position: int, text: bytes) -> bool:
        if signature.beside and not compile_pattern(signature.beside).search(text):
            return False
        if signature.unless and compile_pattern(signature.unless).search(text):
            return False
        if not signature.after:
            return True
        context = "\n".join(self._context(position).lines)
        return bool(compile_pattern(signature.after).search(context.encode()))

    def event(self, hit: Hit) -> Event:
        line = self._lines[hit.position]
        section, section_host = self._sections[hit.position]
        rank = origins.rank_of(line)
        shown = line.shown or line.text
        event = Event(hit.signature, hit.role, self._name, line.number, line.text, shown, section)
        event.writer = origins.host_of(line) or section_host
        event.writer_rank = self._file_rank if rank is None else rank
        event.time = self._time(hit.position)
        if uptime := stamps.UPTIME.search(line.text[:100]):
            event.uptime = float(uptime[1]) if uptime[1] else int(uptime[2]) / 1e6
        if hit.signature.pattern and hit.role not in _BACKGROUND:
            _read_groups(event)
        return event

    def _time(self, position: int) -> datetime | None:
        start = max(self._sections[position][0], position - _STAMP_LINES)
        source: tuple[int, datetime | None] = (start, None)
        for above in range(position, start - 1, -1):
            line = self._lines[above]
            if above in self._stamped:
                source = self._stamped[above]
                break
            time = stamps.stamp(line.stamp or line.text, self._now, self._dated)
            after_gap = above and line.number - self._lines[above - 1].number > _STAMP_LINES
            if time or after_gap or stamps.UPTIME.match(line.text):
                source = (above, time)
                break
        self._stamped[position] = source
        return source[1] if source[0] >= start else None

    @cached_property
    def _dated(self) -> datetime | None:
        """A time with a full date, from which stamps that lack one take theirs."""
        lines = islice(reversed(self._lines), 2000)
        found = (stamps.full_stamp(line.stamp or line.text, self._now) for line in lines)
        return next(filter(None, found), None)


def _last_start(hits: list[Hit]) -> int:
    """Return the position at which the last start that did any training begins."""
    trained = max((hit.position for hit in hits if hit.role == "progress"), default=0)
    starts = (hit.position for hit in hits if hit.role in ("launch", "restart"))
    return max((position for position in starts if position < trained), default=0)


def _read_groups(event: Event) -> None:
    matches = compile_pattern(event.signature.pattern).finditer(event.text.encode())
    for match in islice(matches, 5):
        event.matched = event.matched or match[0].decode(errors="replace")
        for group, value in match.groupdict().items():
            text = (value or b"").decode(errors="replace")
            # Each group needs a name of its own, so alternatives use node2, node3 and so on.
            if group.startswith(b"node") and text:
                event.accused = event.accused or text[:200]
            elif group.startswith(b"rank") and text.isdecimal() and len(text) < 8:
                event.accused_rank = int(text)


def _near_failures(hits: list[Hit], lines: list[Line]) -> list[Hit]:
    """Drop a job's keyword-only matches, unless a failure or the end of the log follows soon."""
    kept, failed, went_on, end = [], False, False, len(lines)
    starting = 0
    for hit in reversed(hits):
        text = lines[hit.position].text
        starting += hit.signature.id == "start-up" and "wandb" not in text
        # A program that complains, and then goes on starting up, has coped.
        coped = not failed and starting >= _START_UP_LINES and "Traceback" not in text
        if hit.signature.id == "error" and coped:
            hit = hit._replace(role="benign")
        if hit.role in FAILURES:
            end, failed = hit.position, True
        went_on = not failed and (went_on or hit.role in _BACKGROUND)
        loose = hit.signature.fallback and hit.role in MILD and not hit.signature.blames_writer
        # Programs that start up miss files and settings that they can do without.
        cause = hit.signature.cause if loose and not failed else None
        passed = went_on and cause in ("software", "unknown")
        if passed or (cause in _OPTIONAL and not alarms(searchable(lines[hit.position].text))):
            kept.append(hit._replace(role="benign"))
        elif not loose or end - hit.position <= tracebacks.NEARBY:
            kept.append(hit)
    return kept[::-1]


def _ends(hits: list[Hit]) -> list[Hit]:
    if len(hits) <= 3 * _EVENTS_AT_EACH_END:
        return hits
    # Also those that end a long silence: a flood starts there.
    gaps = sorted(range(1, len(hits)), key=lambda i: hits[i - 1].position - hits[i].position)
    ends = range(-_EVENTS_AT_EACH_END, _EVENTS_AT_EACH_END)
    return [hits[i] for i in {*gaps[:_EVENTS_AT_EACH_END], *(i % len(hits) for i in ends)}]
