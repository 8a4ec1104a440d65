"""Facts that arrive late, clocks that are wrong, and windows that hold no save."""

import itertools
import uuid
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from kb import incidents
from kb.models.incident import Incident


@pytest.mark.parametrize("order", list(itertools.permutations(["incident", "end", "spool"])))
def test_an_incident_falls_on_an_attempt_whose_reports_were_still_in_the_spool(story, order):
    first = story.start(0)
    clean = story.save(100, 1, first)
    facts = {
        "incident": lambda: story.incident("numerics", 4.5),
        "end": lambda: story.end(first, 2),
        "spool": lambda: story.save(200, 4, story.start(3, resumed_from=clean)),
    }

    stored = {name: facts[name]() for name in order}

    assert (story.resume_id(), story.tainted()) == (clean, {stored["spool"]})


@pytest.mark.parametrize("reports_attempts", [True, False])
def test_a_window_between_two_saves_taints_all_that_follow(story, reports_attempts):
    attempt = story.start(0) if reports_attempts else None
    saves = {step: story.save(step, step / 100, attempt) for step in (100, 200, 300, 400)}

    story.incident("numerics", 2.6, suspect_since=2.2, suspect_until=2.6)

    assert story.resume_id() == saves[200]


def test_clearing_the_node_before_the_next_save_does_not_clean_that_save(story):
    attempt = story.start(0)
    clean = story.save(200, 2, attempt)
    incident = story.incident("sdc", 2.4, nodes=["n1"], suspect_since=2.2)
    cleared_at = story.origin + timedelta(hours=2.6)
    incidents.clear_nodes(Incident.objects.get(id=incident), at=cleared_at, actor="test")

    story.save(300, 3, attempt)

    assert story.resume_id() == clean


@pytest.mark.parametrize("hour", [0.5, 2.5, 9])
def test_editing_when_sdc_struck_a_run_with_no_attempts_keeps_its_taint(story, hour):
    saves = {story.save(100, 1), story.save(200, 2)}
    incident = story.incident("sdc", 3)

    story.send("patch", f"incidents/{incident}/", {"occurred_at": story.at(hour)})

    assert story.tainted() == saves


def test_an_incident_can_say_that_it_taints_nothing(story):
    saved = story.save(100, 1, story.start(0))
    incident = story.incident("numerics", 2, taints_nothing=True)
    assert story.resume_id() == saved

    story.send("patch", f"incidents/{incident}/", {"suspect_since": story.at(0.5)})
    assert story.tainted() == {saved}


def test_a_guard_on_a_slow_clock_does_not_taint_what_its_attempt_loaded(story):
    minute = 1 / 60
    loaded = story.save(100, 1, story.start(0))
    slow = story.start(1 - 2 * minute, resumed_from=loaded)
    spoiled = story.save(101, 1 - minute, slow)

    story.incident("numerics", 1.1, source="guard", attempt=slow, suspect_since=1 - 1.5 * minute)

    assert (story.resume_id(), story.tainted()) == (loaded, {spoiled})


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("incident_first", [False, True])
def test_a_save_dated_before_its_ancestor_does_not_escape_a_window(story, restarts, incident_first):
    story.origin = timezone.now() - timedelta(hours=5)
    attempt = story.start(0)
    clean = story.save(100, 1, attempt)
    if incident_first:
        story.incident("sdc", 4.9, run=None, nodes=["n1"], suspect_since=2)
    if restarts:
        attempt = story.start(-20, resumed_from=clean)
    behind = {story.save(200, -19, attempt), story.save(300, -18, attempt)}
    if restarts:
        story.end(attempt, -17)
    if not incident_first:
        story.incident("sdc", 4.9, run=None, nodes=["n1"], suspect_since=2)

    assert (story.resume_id(), story.tainted()) == (clean, behind)


@pytest.mark.parametrize("ended", [False, True])
@pytest.mark.parametrize(("idle_days", "is_tainted"), [(5, True), (50, False)])
def test_sdc_on_an_idle_node_falls_only_on_a_recent_user(story, ended, idle_days, is_tainted):
    attempt = story.start(0)
    saved = story.save(100, 1, attempt)
    if ended:
        story.end(attempt, 2, reason="completed")

    story.incident("sdc", 24 * idle_days, run=None, nodes=["n1"])

    assert story.tainted() == ({saved} if is_tainted else set())


def test_an_attempt_on_a_fast_clock_does_not_pin_the_resume_point(story):
    story.origin = timezone.now()
    fast = story.start(2 / 60)
    early = story.save(3, 2.1 / 60, fast)
    story.origin = timezone.now()
    successor = story.start(0, resumed_from=early)
    live = [story.save(step, 0, successor) for step in (8_000, 9_000, 10_000)]

    assert story.resume_id() == live[-1]
    assert not {row["id"] for row in story.get("runs/llm/retention/")["delete"]} & set(live)


@pytest.mark.parametrize("reports_attempts", [True, False])
def test_a_save_stamped_a_year_ahead_is_kept_and_does_not_pin_it(story, reports_attempts):
    attempt = story.start(0) if reports_attempts else None
    ahead = story.save(3, 24 * 425, attempt)
    live = [story.save(step, step / 1_000, attempt) for step in (8_000, 9_000, 10_000)]

    assert story.resume_id() == live[-1]
    assert story.checkpoint(ahead)["status"] == "verified"
    assert not {row["id"] for row in story.get("runs/llm/retention/")["delete"]} & set(live)


def test_an_attempt_that_fell_silent_long_ago_is_not_still_running(story):
    story.save(100, 1, story.start(0, "silent"), "silent")
    for day in range(1, 6):
        attempt = story.start(24 * day, f"done{day}")
        story.save(100, 24 * day + 1, attempt, f"done{day}")
        story.end(attempt, 24 * day + 2, f"done{day}", "completed")
    current = story.save(100, 24 * 59 + 1, story.start(24 * 59))

    story.incident("sdc", 24 * 59 + 2, run=None, nodes=["n1"])

    assert story.tainted() == {current}


def queries_of(action):
    with CaptureQueriesContext(connection) as queries:
        action()
    return len(queries)


def test_a_save_under_suspicion_costs_the_same_however_many_runs_are(story):
    def cost_with(runs, node):
        names = [f"{node}-{index}" for index in range(runs)]
        attempts = [story.start(0, name, [node]) for name in names]
        for name, attempt in zip(names, attempts, strict=True):
            story.save(100, 1, attempt, name, verify=False)
        story.incident("sdc", 2, run=None, nodes=[node], suspect_since=0.5)
        return queries_of(lambda: story.save(200, 3, attempts[0], names[0], verify=False))

    assert cost_with(20, "n2") == cost_with(2, "n1")


@pytest.mark.slow
def test_a_restart_costs_the_same_however_long_the_crash_loop(story):
    hours = itertools.count()

    def restart():
        attempt = story.start(hour := next(hours), id=str(uuid.uuid4()))
        story.end(attempt, hour + 0.5)
        story.resume()

    costs = [queries_of(restart) for _ in range(30)]

    assert costs[-1] == costs[4]
