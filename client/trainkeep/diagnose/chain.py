"""Traces a job's first failure back to its root cause."""

import re

from trainkeep.causes import HARDWARE_CAUSES
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.loss_trends import ROSE
from trainkeep.diagnose.signatures import Signature
from trainkeep.diagnose.silence import silent_beside_monitor, silent_until_limit
from trainkeep.diagnose.timeline import FAILURES
from trainkeep.diagnose.trends import SLIGHTLY_SLOWED

_ONE_GPU = Signature(
    "xid-recurs", "", "gpu", "Kernels of several jobs fault on one GPU only", sure=False
)
_XID_PLACE = re.compile(r"Xid \(([^)]{0,40})\): \d+, pid=(\d+)")
# Worth reporting by themselves, but too slight to have stopped a job.
_SLIGHT = (ROSE, SLIGHTLY_SLOWED)
# What a launch can leave behind for the next one to trip over.
_PERSISTENT = HARDWARE_CAUSES | {"storage"}


def explain(events: list[Event], earlier: list[Event]) -> list[Event]:
    """Return the first failure, then what explains it, and so on down to the root cause.

    `earlier` are events of an attempt before, which count only as explanations.
    """
    first = next((e for e in events if e.role in FAILURES and e.role != "echo"), None)
    first = first or _first_echo(events)
    if not first:
        # A slowdown only shows that something is wrong; another line may name the cause.
        warnings = [event for event in events if event.role == "warning"]
        return sorted(warnings, key=_doubt)[:1] or silent_beside_monitor(events)
    chain, known = [first], earlier + events
    timed_out = {event.writer_rank for event in events if event.role == "timeout"}
    while True:
        effect = chain[-1]
        place = known.index(effect)
        candidates = [
            event
            for index, event in enumerate(known)
            if event not in chain
            and _explains(event, effect)
            and (index >= len(earlier) or _outlives_restart(event, effect))
            and (index < place or not _is_aftermath(event, effect, timed_out))
        ]
        if not candidates:
            ended = effect.cause == "preemption" or effect.role == "echo"
            watched = silent_beside_monitor(events[: events.index(first)]) if ended else []
            silent = silent_until_limit(effect, events) or watched
            return chain + (silent or _recurrence(effect, known))
        chain.append(min(candidates, key=_doubt))


def _first_echo(events: list[Event]) -> Event | None:
    """In one output the order of the lines decides, as the scheduler may use another zone."""
    echoes = [event for event in events if event.role == "echo"]
    if len({(event.file, event.section) for event in echoes}) == 1:
        return min(echoes, key=lambda event: event.line)
    return next(iter(echoes), None)


def _outlives_restart(event: Event, effect: Event) -> bool:
    """Whether a fault from before a restart can be what the next start failed on."""
    return event.cause in _PERSISTENT and effect.cause in _PERSISTENT | {"checkpoint"}


def _vague(event: Event) -> bool:
    return event.signature.id in ("steps-slowed", SLIGHTLY_SLOWED.id) or event.cause == "hang"


def _explains(event: Event, effect: Event) -> bool:
    if not event.signature.names_cause or event.signature.id == effect.signature.id:
        return False
    if event.signature in _SLIGHT:
        return False
    # A match on keywords alone is too weak to overrule a line that names a cause itself.
    telling = effect.cause not in ("unknown", "hang") or effect.signature.explained_by
    weighty = event.signature.blames_writer or event.cause == "gpu_oom"
    if event.loose and (event.cause == "unknown" or (telling and not weighty)):
        return False
    if event.cause in effect.signature.explained_by:
        surer = event.role == "fault" or (effect.signature.fallback and event.role != "notice")
        return event.role != "timeout" and (event.cause != effect.cause or surer)
    if effect.role == "echo":
        return event.role in FAILURES or (event.role == "warning" and event.cause != "fail_slow")
    if effect.role != "timeout" or event.role == "timeout" or event.cause in ("unknown", "hang"):
        return False
    return event.role != "notice" or event.cause in HARDWARE_CAUSES | {"storage"}


def _is_aftermath(event: Event, effect: Event, timed_out: set[int | None]) -> bool:
    """Whether an event that comes after another merely follows from the job's end."""
    if effect.role == "echo":
        return False
    if event.cause == "preemption":
        return effect.role == "timeout"
    elsewhere = (event.file, event.section) != (effect.file, effect.section)
    # The rank that the others waited for is the one that did not time out.
    awaited = event.signature.fallback and event.writer_rank not in {None, *timed_out}
    # A file that a crashed job never wrote makes the next command fail as well.
    late = event.signature.teardown or (effect.role != "timeout" and "No such file" in event.text)
    return late and not elsewhere and not (effect.role == "timeout" and awaited)


def _doubt(event: Event) -> int:
    by_role = {"warning": 1, "notice": 3}.get(event.role, 0)
    if event.loose:
        # Any part of a system can be called missing or invalid, so those words say little.
        by_role += 1 + {"software": 1, "unknown": 4}.get(event.cause, 0)
    return by_role + 2 * (event.cause == "fail_slow") + 2 * _vague(event)


def _recurrence(root: Event, events: list[Event]) -> list[Event]:
    """Detect a bad GPU: it fails under one process after another, whereas a bug hits any GPU."""
    faults = [event for event in events if event.signature.id in ("xid-application", "xid-restart")]
    places = [(e.writer, *m.groups()) for e in faults if (m := _XID_PLACE.search(e.text))]
    gpus, processes = {place[:2] for place in places}, {place[2] for place in places}
    if root.cause in ("software", "unknown") and len(gpus) == 1 and len(processes) >= 3:
        return [faults[0].read_as(_ONE_GPU)]
    return []
