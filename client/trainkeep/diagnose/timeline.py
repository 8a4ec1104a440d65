"""Puts events in the order they happened, and sets aside those that the job recovered from."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from trainkeep.causes import HARDWARE_CAUSES
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.lines import shape_of
from trainkeep.diagnose.progress import read_progress

FAILURES = frozenset({"fault", "timeout", "symptom", "echo"})
MILD = frozenset({"warning", "notice"})

# Ranks buffer their output, so one step logged after a crash proves nothing.
_STEPS_TO_RECOVER = 2
# A collective waits 10 to 30 minutes, so an older event cannot be the cause of its timeout.
_RECENT = timedelta(minutes=35)
_STALE = timedelta(hours=3)
# Further apart than any two time zones.
_BEFORE_THE_JOB = timedelta(hours=36)
_SLOW_START = timedelta(minutes=5)
_KERNEL_LINE = re.compile(r"\bkernel: |NVRM: |^\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\]")
_TASK_EXITED = re.compile(r"srun: error: \S+ tasks? [\d,-]+: ")
_VAGUE = ("unknown", "software")
_FLAPS = 3
_LINES_TO_START = 3
_SHELL_LINE = re.compile(r": line \d+: ")
_NOT_LETTERS = re.compile(r"\d[eE][+-]|[^A-Za-z]")
_DEVICE = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}|mlx\d_\d+|server \S+|-OST[0-9a-f]{4}")
_LAST = datetime.max.replace(tzinfo=timezone.utc)


@dataclass
class History:
    # Failures that the job had not recovered from when the log ended.
    standing: list[Event]
    # Failures before a restart that never began training. They may explain its failure too.
    before_restart: list[Event]
    # Failures after which training went on. Transient errors are in none of the three lists.
    overcome: list[Event]


def in_order(logs: list[list[Event]]) -> list[Event]:
    """Merge logs by time. An event with no time stays behind the one above it."""
    timed = []
    for events in logs:
        time = next((event.time for event in events if event.time), _LAST)
        for event in events:
            time = event.time or time
            # Stamps differ in precision, so within a second the order of the lines decides.
            timed.append((time.replace(microsecond=0) if len(logs) == 1 else time, event))
    return [event for _, event in sorted(timed, key=lambda pair: pair[0])]


def sort_out(events: list[Event]) -> History:
    by_file: dict[str | None, list[Event]] = defaultdict(list)
    for event in events:
        by_file[event.file].append(event)
    fates: dict[Event, str] = {}
    for own in by_file.values():
        fates |= _fates(own)
    # A kernel log has no training steps, so those of another file show whether the job recovered.
    stepless = {name for name, own in by_file.items() if all(e.role != "progress" for e in own)}
    if len(by_file) > len(stepless) > 0:
        timed = [event for event in events if event.time]
        fates |= {event: fate for event, fate in _fates(timed).items() if event.file in stepless}
    for event in predating_the_job(events):
        fates[event] = "before_restart" if event.role in FAILURES else "passed"

    standing = [event for event in events if event not in fates]
    failed_at = next((event.time for event in standing if event.role in FAILURES), None)
    passed = _called_off(standing)
    for event in standing:
        age = failed_at - event.time if failed_at and event.time else None
        if event in passed and age is not None and timedelta() <= age <= _RECENT:
            event.role = "notice"
        elif event in passed or (event.role in MILD and not event.lasts and age and age > _STALE):
            fates[event] = "passed"
    return History(
        [event for event in events if event not in fates],
        [event for event in events if fates.get(event) == "before_restart"],
        [event for event in events if fates.get(event) == "overcome"],
    )


def predating_the_job(events: list[Event]) -> set[Event]:
    """Return the kernel's lines that are dated days before the first of the job's own."""
    kernel = {e for e in events if e.uptime is not None or _KERNEL_LINE.search(e.text[:300])}
    own = [event for event in events if event not in kernel]
    first = next((event for event in own if event.time), None)
    if not first or not first.time or not any(e.role in {*FAILURES, "progress"} for e in own):
        return set()
    is_launchers = first.role == "echo" and "Traceback" not in first.text
    if is_launchers or first.role == "timeout" or first.cause == "preemption":
        return set()  # Only the job's end is there, and it may have hung for days.
    ages = {event: first.time - event.time for event in kernel if event.time}
    # A gap of whole years comes from a stamp whose year had to be guessed.
    return {e for e, age in ages.items() if age > _BEFORE_THE_JOB and not _is_whole_years(age)}


def _is_whole_years(age: timedelta) -> bool:
    return age.days > 360 and (age.days + 2) % 365 < 5


def _fates(events: list[Event]) -> dict[Event, str]:
    """Classify each event that is no longer in effect, by the lines that follow it."""
    fates = {}
    # The steps that follow. Lines with no step number are counted for each wording apart.
    seen: dict[str, set[str]] = defaultdict(set)
    steps = 0
    finished = restarted = failed_again = failed = failed_since = False
    optional = _done_without(events) | _long_outlived(events)
    superseded = _of_earlier_launches(events)
    for event in reversed(events):
        if event.role == "progress":
            step = read_progress(event.text)
            alike = seen["" if step else _NOT_LETTERS.sub("", event.text[:300])[:40]]
            alike.add(str(step.step) if step else event.text)
            steps = max(steps, len(alike))
        elif event.role == "finish":
            finished = True
        elif event.role == "restart":
            restarted, failed_again = True, failed
        elif event.role in FAILURES | MILD and not event.lasts:
            failed |= event.role in FAILURES
            failed_since |= event.role in FAILURES and event not in superseded
            if event.cause == "numerics" and not steps:
                finished = False  # A run that ends on NaN has not ended well.
            grave = event.role == "fault" or (event.role in FAILURES and "Error" in event.text)
            outlived = finished or steps >= (_STEPS_TO_RECOVER if grave else 1)
            broken = event.role == "fault" and event.cause in HARDWARE_CAUSES
            if event in superseded and not broken:
                fates[event] = "before_restart" if event.role in FAILURES else "passed"
            elif event.cause == "preemption" and event.role in FAILURES:
                # A job keeps training after it is warned of its end, and then saves normally.
                if restarted and (outlived or failed_again):
                    fates[event] = "passed"
            elif event in optional:
                fates[event] = "passed"
            elif outlived:
                harmed = event.role in FAILURES and (restarted or broken)
                fates[event] = "overcome" if harmed else "passed"
            elif failed_again or (event in superseded and failed_since):
                fates[event] = "before_restart"
    return fates


def _of_earlier_launches(events: list[Event]) -> set[Event]:
    """Return the events that come before a launch's opening line, if it begins a new launch.

    It does if it is there a second time, or if srun has reported the end of the one before.
    """
    openings: set[tuple[object, ...]] = set()
    exits: dict[str | None, Event] = {}
    trained: set[str | None] = set()
    last = None
    for index, event in enumerate(events):
        if event.role == "progress":
            trained.add(event.file)
        elif _TASK_EXITED.search(event.text[:300]):
            exits[event.file] = event
        elif event.role == "launch":
            # A slow node may still be starting when another's task has already exited.
            if ended := exits.pop(event.file, None):
                is_late = event.time and ended.time and event.time - ended.time > _SLOW_START
                last = index if is_late or event.file in trained else last
            # Each node of one launch may write it.
            opening = (event.file, event.writer, event.writer_rank, shape_of(event.matched))
            last = index if opening in openings else last
            openings.add(opening)
    if last is None:
        return set()
    return {event for event in events[:last] if event.file == events[last].file}


def _done_without(events: list[Event]) -> set[Event]:
    """Return the missing commands and modules that the job started without.

    The job then ran, or failed for another reason. Vague complaints before them pass too.
    """
    found, calm, failed_otherwise, ranks_ran = set(), 0, False, False
    for event in reversed(events):
        ranks_ran |= event.writer_rank is not None and event.role not in FAILURES
        if event.role == "routine":
            calm += 1
        elif event.signature.id == "bad-installation":
            # A shell goes on to its next line, which may be the one that starts the job.
            went_on = ranks_ran and _SHELL_LINE.search(event.text[:300])
            started = went_on or (failed_otherwise and calm >= _LINES_TO_START)
            if started and event.writer_rank is None:
                found.add(event)
        elif found and event.loose:
            found.add(event)
        elif event.role in FAILURES:
            calm = 0
            # The peers of a rank that never started cannot connect, and wait until the time limit.
            failed_otherwise |= event.cause not in ("unknown", "hang", "network", "preemption")
    return found


def _long_outlived(events: list[Event]) -> set[Event]:
    """Return the vague errors hours after which the program still wrote ordinary lines."""
    alive = max((e.time for e in events if e.signature.id == "routine" and e.time), default=None)
    vague = (event for event in events if event.signature.id == "error" or event.loose)
    return {e for e in vague if alive and e.time and alive - e.time > _STALE and e.cause in _VAGUE}


def _called_off(events: list[Event]) -> set[Event]:
    """Return the events that a later line resolved before any failure, unless they recur."""
    ended: set[Event] = set()
    pending: list[Event] = []
    for event in events:
        if event.role == "recovery":
            ended.update(earlier for earlier in pending if _ends(event, earlier))
            pending = [earlier for earlier in pending if earlier not in ended]
        elif event.role in FAILURES and not event.signature.fallback:
            pending = [] if event.role == "echo" else [event]
        elif event.role in MILD:
            pending.append(event)
    links = [event for event in ended if event.cause == "network"]
    repeats = Counter((event.writer, event.matched) for event in links)
    return ended - {event for event in links if repeats[event.writer, event.matched] >= _FLAPS}


def _ends(recovery: Event, event: Event) -> bool:
    devices = [match[0] for one in (recovery, event) if (match := _DEVICE.search(one.text))]
    writers = {recovery.writer, event.writer} - {None}
    same_place = len(set(devices)) <= 1 and len(writers) <= 1
    return event.signature.id in recovery.signature.clears and same_place
