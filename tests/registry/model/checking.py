"""Plays one seeded history in several orders, and holds a registry's answers against the truth."""

import random

from tests.registry.model.reports import ORDERS, deliveries, reports_of
from tests.registry.model.world import HOUR, MOVED_RUN, NEVER, SILENT_RUN, World, is_bad

RUNS = (1, 2, SILENT_RUN, MOVED_RUN)
# Unconfirmed taint may stop a start only past 6 hours. This allows for the clocks.
_SURELY_WITHIN_THE_LIMIT = 5.5 * HOUR


def check_history(seed, open_registry, *, looks=2):
    """`open_registry(world)` is a context with an empty registry. Retention is asked `looks` times
    on the way in each order, or after every report if that is None."""
    world = World(seed)
    reports = reports_of(world)
    states = {each.id: each for each in world.saves} | {each.id: each.of for each in world.copies}
    answers = []
    for order in ORDERS:
        where = f"seed {seed}, {order}"
        arrivals = deliveries(world, reports, order, seed)
        moments = range(len(arrivals))
        if looks is not None:
            moments = random.Random(where).choices(moments, k=looks)
        with open_registry(world) as registry:
            for index, (at, report) in enumerate(arrivals):
                registry.receive(report, at)
                if index in moments:
                    _check_retention(world, registry, [r for _, r in arrivals[: index + 1]], where)
            bad = {key for key, save in states.items() if is_bad(save, world.real_faults)}
            tainted = registry.tainted()
            assert bad <= tainted, f"{where}: a bad checkpoint is not tainted"
            assert tainted <= bad, f"{where}: a good checkpoint is tainted"
            answers.append([_resume(world, registry, run, states, reports, where) for run in RUNS])
    assert all(each == answers[0] for each in answers), f"seed {seed}: the order matters"


def _resume(world, registry, run, states, reports, where):
    outcome, key = registry.resume(run)
    given, truth = states.get(key), world.resume_point(run)
    assert not is_bad(given, world.real_faults), f"{where}: run {run} resumes from a bad state"
    if outcome == "undecided":
        lost = [each for each in world.lineage(run) if truth is None or each.at > truth.at]
        hours = sum(each.at - each.trained_since for each in lost)
        assert any("source" in each.fields for each in reports), f"{where}: nothing to confirm"
        assert hours > _SURELY_WITHIN_THE_LIMIT or not lost, f"{where}: a short rollback waits"
        return truth
    assert given is truth, f"{where}: run {run} resumes from {_name(given)}, not {_name(truth)}"
    return given


def _check_retention(world, registry, received, where):
    """What the run would resume from must stay, whether its alarms stand or are dismissed."""
    known = {each.subject.id for each in received if each.kind in ("start", "save")}
    told = [each for each in received if each.kind in ("incident", "edit")]
    alarms = {each.subject for each in told if each.fields["cause"] != "software"}
    alarms -= {each.subject for each in received if each.kind == "dismiss"}
    # Until its check has arrived, nobody knows how far back such a fault reaches.
    checked = {each.subject for each in received if each.kind == "check"}
    alarms -= {
        each.subject
        for each in told
        if not each.fields["suspect_since"]
        and each.subject.since != each.subject.seen_in.start
        and each.subject not in checked
    }
    # Nor until the attempt whose start opens the window has been reported.
    alarms -= {
        each.subject
        for each in told
        if not each.fields["suspect_since"]
        and each.subject.node
        and each.subject.seen_in.id not in known
        and each.subject not in checked
    }
    completed = [each.subject for each in received if each.kind == "end"]
    # Even a week of waiting must cost nothing. But a copy of an unreported checkpoint cannot be
    # told from new training, and there the week's grace is what gives the report time to arrive.
    originals = {each.subject.of.id for each in received if each.kind == "copy"}
    savers = {each.subject.attempt for each in received if each.kind == "save"}
    for run in RUNS[:3]:
        doomed = registry.deletable(run, days=8 if originals <= known else 6)
        if not doomed:
            continue
        on_disk = [each for each in world.lineage(run, known) if each.overwritten_at == NEVER]
        if any(each.id not in known for each in savers if each.run == run != SILENT_RUN):
            on_disk = on_disk[:1]  # Nothing yet says what an unreported attempt went on from.
        needed = [
            next((each for each in on_disk if not is_bad(each, faults)), None)
            for faults in (alarms, [each for each in alarms if not each.imagined])
        ]
        if not originals <= known:
            # Such a copy shows that training went on, so these may be old checkpoints by now.
            needed = [each for each in needed if each is world.resume_point(run)]
        needed += [
            each.saves[-1] for each in completed if each.reason == "completed" and each.saves
        ]
        for save in filter(None, needed):
            for each in filter(None, (save, save.base)):
                if save.id in known:
                    assert each.id not in doomed, f"{where}: {_name(each)} would be deleted"


def _name(save):
    return f"step {save.step} of hour {save.at / HOUR:.2f}" if save else "nothing"
