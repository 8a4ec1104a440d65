"""What trainers and people tell the registry about a world, and the orders in which it arrives."""

import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from tests.registry.model.world import DAY, HOUR, MINUTE, NEVER, SILENT_RUN, is_bad

_ORIGIN = datetime(2024, 1, 1, tzinfo=UTC)
ORDERS = ("live", "from spools", "shuffled")


def moment(seconds):
    return None if seconds in (None, NEVER) else _ORIGIN + timedelta(seconds=seconds)


@dataclass(eq=False)
class Report:
    kind: str
    subject: object
    sent_at: float
    fields: dict = field(default_factory=dict)
    # The reports that the API needs before this one.
    after: list = field(default_factory=list)


def reports_of(world):
    """In the order in which they were sent."""
    by_subject, reports = {}, []
    for attempt in world.attempts:
        for report in _of_attempt(world, attempt, by_subject):
            by_subject.setdefault(report.subject, report)
            reports.append(report)
    for copy in world.copies:
        reports.append(Report("copy", copy, copy.at + 1, {"saved_at": copy.at}))
    for fault in world.faults:
        reports += _of_fault(world, fault)
    return sorted(reports, key=lambda each: each.sent_at)


def deliveries(world, reports, order, seed):
    """Each report with the time at which it arrives, some of them twice."""
    chance, arrivals, outages = random.Random(f"{seed} {order}"), {}, {}
    for report in reports:
        at = report.sent_at
        if order == "from spools":
            sender = getattr(report.subject, "attempt", None) if report.kind == "save" else None
            delays = [0, 0, 10 * MINUTE, 3 * HOUR, 20 * HOUR]
            at += outages.setdefault(sender or report.subject, chance.choice(delays))
        elif order == "shuffled":
            at = max(world.end, at) + 10 * MINUTE + chance.random() * HOUR
        arrivals[report] = max([at, *(arrivals[each] + 1e-3 for each in report.after)])
    listed = [(at, report) for report, at in arrivals.items()]
    repeatable = [
        (at, each) for at, each in listed if each.kind in ("start", "save", "copy", "end")
    ]
    listed += [(at + HOUR, each) for at, each in repeatable if chance.random() < 0.05]
    return sorted(listed, key=lambda each: each[0])


def _of_attempt(world, attempt, by_subject):
    chance, skew, opening = world.chance, attempt.skew, []
    if attempt.run != SILENT_RUN:
        needs = [by_subject[attempt.parent]] if attempt.parent else []
        fields = {"started_at": attempt.start + skew}
        opening = [Report("start", attempt, attempt.start + 1, fields, needs)]
        yield opening[0]
        if attempt.reason:
            yield Report("end", attempt, attempt.end + 1, {"ended_at": attempt.end + skew}, opening)
    # Without its attempt's name, only a right clock and a clear gap can place a checkpoint.
    crowded = any(0 < abs(each.start - attempt.start) < 5 * MINUTE for each in world.attempts)
    is_named = bool(opening) and (skew != 0 or crowded or chance.random() < 0.8)
    for save, following in zip(attempt.saves, [*attempt.saves[1:], None], strict=False):
        stamp = save.at + skew
        # A save with a wild stamp could lie on either side of a fault that follows it at once.
        faults = world.faults
        is_datable = following and all(
            is_bad(save, [each]) == is_bad(following, [each]) for each in faults
        )
        if is_named and is_datable and chance.random() < 0.1:
            stamp += 365 * DAY
        needs = [*(opening if is_named else []), *([by_subject[save.base]] if save.base else [])]
        fields = {"saved_at": stamp, "attempt": attempt.id if is_named else None}
        yield Report("save", save, save.at + 1, fields, needs)


def _of_fault(world, fault):
    chance, seen_in = world.chance, fault.seen_in
    logged_at = fault.noticed_at + chance.choice([2 * MINUTE, HOUR])
    fields = {
        "cause": "sdc" if fault.node else "numerics",
        "occurred_at": fault.noticed_at,
        "run": seen_in.run,
        "attempt": seen_in.id if seen_in.run != SILENT_RUN and chance.random() < 0.3 else None,
        "nodes": [fault.node] if fault.node else [],
        "suspect_since": None if fault.since == seen_in.start else fault.since,
        "suspect_until": None if fault.until == NEVER else fault.until,
    }
    reports, later = [], []
    if fault.node:
        if fields["suspect_since"] and chance.random() < 0.4:
            fields["suspect_since"] = None
            reports.append(Report("check", fault, fault.since + 1, {"checked_at": fault.since}))
        if fields["suspect_until"] and chance.random() < 0.6:
            fields["suspect_until"] = None
            later.append(("clear", fault.until, {"at": fault.until}))
        is_plain = fault.since != seen_in.start or _was_plainly_alone(world, fault)
        if is_plain and chance.random() < 0.6:
            fields["run"] = fields["attempt"] = None
    logged_at = max(logged_at, (fields["suspect_until"] or 0) + 1)

    first = dict(fields)
    twist = chance.choice(["none", "none", "edit", "merge", "automatic"])
    if twist == "edit":
        first |= {"cause": "software", "suspect_since": None, "suspect_until": None}
        later.insert(0, ("edit", logged_at + HOUR, fields))
    elif twist == "merge" and fields["attempt"]:
        later.insert(0, ("merge", logged_at + HOUR, fields))
    elif twist == "automatic" and fields["run"] and not fault.node:
        first["source"] = "guard"
    if fault.imagined:
        later.append(("dismiss", logged_at + 2 * HOUR, {}))
    reports.append(Report("incident", fault, logged_at, first))
    for kind, at, values in later:
        reports.append(Report(kind, fault, max(at, reports[-1].sent_at) + 1, values, reports[-1:]))
    return reports


def _was_plainly_alone(world, fault):
    """Whether anyone could tell that no job which began earlier was still on the node."""
    for other in world.attempts:
        if fault.node in other.nodes and other.start <= fault.since and other is not fault.seen_in:
            followed = any(
                each.run == other.run and other.start < each.start <= fault.since
                for each in world.attempts
            )
            is_known_dead = other.reason or followed or other.end < fault.since - 30 * DAY
            if other.end > fault.since or not is_known_dead:
                return False
    return True
