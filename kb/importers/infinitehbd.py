"""The InfiniteHBD fault trace: the start and end of each fault of each server, in days."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError

from kb.importers.base import Options, Problems, quote, record_id, refuse
from kb.importers.causes import cause_from_words
from kb.importers.json_records import JsonRecords
from kb.importers.staging import Staging
from kb.importers.storing import add_sample
from kb.importers.tables import TimeReader, key_of
from kb.importers.text import decode
from kb.incidents import PastIncident
from kb.incidents.rules import clean_title
from kb.models.incident import Incident
from trainkeep_site.core.names import check_node_name
from trainkeep_site.core.text import counted, storable

OPTIONS = ("fleet", "nodes", "start", "end", "zone", "dates", "encoding")
_MAX_DAYS = 36_500


@dataclass
class _Event:
    line: int
    node: str
    day: float
    starts: bool
    # Level, class and description.
    fault: tuple[str, ...]


@dataclass
class _Fault:
    start: _Event
    end_day: float | None = None


def read(data: bytes, options: Options, staging: Staging) -> None:
    start = options.time("start")
    if options.nodes is None:
        raise ValidationError(
            {"nodes": "Give the fleet's size: servers that never failed are not in the trace."}
        )
    if start is None:
        raise ValidationError({"start": "Give the date of day 0: the trace has only day numbers."})
    events = _read_events(decode(data, options))
    faults = _pair(events)
    seen = len({event.node for event in events})
    if options.nodes < seen:
        raise ValidationError({"nodes": f"The trace alone names {seen:,} nodes."})
    end, outcome = _time(start, events[-1].day), staging.outcome
    TimeReader(options, ()).check_past(end, "start")
    outcome.summary = (
        f"{counted(len(faults), 'fault')} on {counted(seen, 'node')} "
        f"make {counted(_outages(events), 'outage')}."
    )
    if unended := sum(fault.end_day is None for fault in faults):
        outcome.notes.append(f"{counted(unended, 'fault')} had not ended when the trace did.")
    fleet = staging.fleet(options.fleet)
    records, repeats = [], Counter[tuple[object, ...]]()
    for fault in faults:
        marks = (fault.start.node, fault.start.day, *map(key_of, fault.start.fault))
        repeats[marks] += 1
        record = _record(fault, start)
        record.incident.id = record_id("infinitehbd", fleet.name, *marks, repeats[marks])
        records.append(record)
        add_sample(outcome, fault.start.line, record)
    if not staging.source.replaces:
        _check_same_start(records, start)
    staging.effects.set_size(fleet, start, options.nodes)
    staging.effects.cover(fleet, start, end, options)
    staging.add_incidents(fleet, records)


def _read_events(text: str) -> list[_Event]:
    problems, events = Problems(), []
    for line, record in JsonRecords(text, "events"):
        with problems.at(line):
            events.append(_event(line, record))
    problems.raise_if_any()
    if not events:
        raise refuse("The trace has no events.")
    # Stable, so that an outage of no length still starts before it ends.
    return sorted(events, key=lambda event: event.day)


def _event(line: int, record: Any) -> _Event:
    fields = _by_key(record)
    for name in ("node_id", "event_time", "event_type"):
        if fields.get(key_of(name)) in (None, ""):
            raise ValidationError({name: "It is missing. Is this fault_trace.json?"})
    try:
        day = float(str(fields["eventtime"]))
    except ValueError:
        day = -1
    if not 0 <= day <= _MAX_DAYS:
        shown = quote(fields["eventtime"])
        raise ValidationError({"event_time": f"{shown} is not a number of days, 0 or more."})
    kind = key_of(str(fields["eventtype"]))
    if kind not in ("faultstart", "faultend"):
        shown = quote(fields["eventtype"])
        raise ValidationError({"event_type": f"{shown} is neither fault_start nor fault_end."})
    described = _by_key(fields.get("faulttype"))
    words = (str(described.get(key) or "")[:150] for key in ("level", "class", "desc"))
    fault = tuple(" ".join(storable(text).split()) for text in words)
    node = check_node_name(str(fields["nodeid"]).strip(), "node_id")
    return _Event(line, node, day, kind == "faultstart", fault)


def _by_key(record: Any) -> dict[str, Any]:
    return {key_of(key): value for key, value in record.items()} if isinstance(record, dict) else {}


def _pair(events: list[_Event]) -> list[_Fault]:
    """No id links an end to its start, so it goes to the node's oldest open fault of its type."""
    problems, faults = Problems(), []
    unended: dict[tuple[str, ...], deque[_Fault]] = defaultdict(deque)
    for event in events:
        same = unended[(event.node, *map(key_of, event.fault))]
        if event.starts:
            faults.append(_Fault(event))
            same.append(faults[-1])
        elif same:
            same.popleft().end_day = event.day
        else:
            problems.add(event.line, f"a fault of {event.node} ends, but none of its type is open.")
    problems.raise_if_any()
    return faults


def _outages(events: list[_Event]) -> int:
    outages, open_faults = 0, Counter[str]()
    for event in events:
        outages += event.starts and not open_faults[event.node]
        open_faults[event.node] += 1 if event.starts else -1
    return outages


def _record(fault: _Fault, start: datetime) -> PastIncident:
    level, group, description = fault.start.fault
    ended_at = None if fault.end_day is None else _time(start, fault.end_day)
    cause = cause_from_words(f"{group} {description}")
    if cause == "unknown":
        cause = cause_from_words(level)
    incident = Incident(
        title=clean_title(": ".join(dict.fromkeys(filter(None, (group, description)))) or "Fault"),
        cause=cause,
        source=Incident.Source.IMPORT,
        occurred_at=_time(start, fault.start.day),
        recovered_at=ended_at,
        details={"imported_from": "infinitehbd", "level": level, "class": group},
    )
    return PastIncident(incident, {fault.start.node: ended_at})


def _time(start: datetime, day: float) -> datetime:
    return start + timedelta(milliseconds=round(day * 86_400_000))


def _check_same_start(records: list[PastIncident], start: datetime) -> None:
    some = {record.incident.id: record.incident.occurred_at for record in records[:500]}
    stored = Incident.objects.filter(id__in=some).exclude(timeline__kind="edit").first()
    if stored and (shift := stored.occurred_at - some[stored.id]):
        raise ValidationError(
            {
                "start": f"This fleet already has the trace, starting at "
                f"{(start + shift).isoformat()}. Use that start, or replace that import."
            }
        )
