from datetime import timedelta

from kb import incidents
from kb.models.fleet import Node, NodeCheck
from kb.models.incident import Incident
from kb.models.notification import Notification


def test_taint_ends_after_a_rollback(story):
    first = story.start(0)
    clean, spoiled = story.save(100, 1, first), story.save(200, 2, first)
    story.incident("numerics", 2.5, suspect_since=1.5)
    answer = story.resume()
    assert answer["checkpoint"]["id"] == clean
    assert [(row["id"], row["reason"]) for row in answer["skipped"]] == [(spoiled, "tainted")]

    story.end(first, 2.5)
    second = story.start(3, resumed_from=clean)
    fresh = story.save(200, 4, second)
    story.end(second, 4.5)
    story.incident("gpu", 4.5)

    assert story.resume_id() == fresh
    assert story.tainted() == {spoiled}


def test_taint_ends_after_a_rollback_that_reports_no_attempts(story):
    clean = story.save(100, 1)
    spoiled = {story.save(200, 2), story.save(300, 3)}
    story.incident("numerics", 2.5, suspect_since=1.5)
    assert story.resume_id() == clean

    story.save(200, 4)
    fresh = story.save(300, 5)

    assert story.resume_id() == fresh
    assert story.tainted() == spoiled


def test_the_window_opens_at_the_start_of_the_attempt_by_default(story):
    clean = story.save(100, 1, story.start(0))
    second = story.start(2, resumed_from=clean)
    spoiled = {story.save(200, 3, second), story.save(300, 4, second)}

    story.incident("numerics", 4.5)

    assert story.tainted() == spoiled


def test_an_earlier_suspect_since_reaches_what_the_attempt_inherited(story):
    first = story.start(0)
    clean, inherited = story.save(100, 1, first), story.save(200, 2, first)
    story.save(300, 4, story.start(3, resumed_from=inherited))

    story.incident("numerics", 4.5, suspect_since=1.5)

    assert story.resume_id() == clean


def test_what_is_saved_after_the_incident_by_the_same_attempt_is_tainted(story):
    attempt = story.start(0)
    story.save(100, 1, attempt)
    story.incident("numerics", 2, suspect_since=1.5)

    assert story.checkpoint(story.save(200, 3, attempt))["tainted"]


def test_a_late_registration_in_the_window_is_tainted(story):
    attempt = story.start(0)
    later = story.save(300, 3, attempt)
    story.incident("numerics", 2.5, suspect_since=1.5, suspect_until=2.5)
    assert story.tainted() == {later}

    in_window = story.save(200, 2, attempt)

    assert story.tainted() == {in_window, later}


def test_taint_reaches_forks_and_fine_tunes(story):
    spoiled = story.save(100, 1, story.start(0))
    fork = story.save(110, 3, story.start(2, "fork", ["n3"], resumed_from=spoiled), "fork")
    story.incident("numerics", 1.5)
    tuned = story.save(5, 5, story.start(4, "tune", ["n4"], weights_from=fork), "tune")

    assert story.tainted() == {spoiled, fork, tuned}
    assert story.resume("tune")["outcome"] == "unsafe"


def test_a_parent_named_later_passes_on_its_taint(story):
    spoiled = story.save(100, 1, story.start(0))
    story.incident("numerics", 1.5)
    second = story.start(2)
    child = story.save(200, 3, second)

    story.send("patch", f"runs/llm/attempts/{second}/", {"resumed_from": spoiled})

    assert story.tainted() == {spoiled, child}


def test_sdc_taints_every_run_on_the_node_since_its_last_clean_check(story):
    ours, theirs = story.start(0), story.start(0, "other", ["n2", "n3"])
    elsewhere = story.start(0, "third", ["n4"])
    before = story.save(100, 1, ours)
    NodeCheck.objects.create(
        node=Node.objects.get(name="n2"),
        kind="selfcheck",
        passed=True,
        checked_at=story.origin + timedelta(hours=1.5),
    )
    spoiled = {story.save(200, 2, ours), story.save(50, 2, theirs, "other")}
    story.save(50, 2, elsewhere, "third")

    story.incident("sdc", 3, run=None, nodes=["n2"])

    assert story.tainted() == spoiled
    assert story.resume_id() == before
    assert story.resume()["exclude_nodes"] == ["n2"]


def test_sdc_taints_new_attempts_until_the_node_is_cleared(story):
    clean = story.save(100, 1, story.start(0))
    incident = story.incident("sdc", 2, nodes=["n2"], suspect_since=1.5)
    on_bad_node = story.save(200, 4, story.start(3, resumed_from=clean))
    story.save(200, 6, story.start(5, nodes=["n1", "n3"], resumed_from=clean))
    cleared_at = story.origin + timedelta(hours=7)
    incidents.clear_nodes(Incident.objects.get(id=incident), at=cleared_at, actor="test")
    after_repair = story.save(200, 9, story.start(8, resumed_from=clean))

    assert story.tainted() == {on_bad_node}
    assert story.resume_id() == after_repair


def test_correcting_the_cause_lifts_the_taint_and_offers_the_abandoned_branch(story):
    first = story.start(0)
    clean, suspect = story.save(100, 1, first), story.save(200, 2, first)
    incident = story.incident("sdc", 2.5, nodes=["n2"], suspect_since=1.5)
    story.start(3, nodes=["n1", "n3"], resumed_from=clean)
    assert story.resume()["abandoned"] is None

    story.send("patch", f"incidents/{incident}/", {"cause": "software"})

    answer = story.resume()
    assert (answer["abandoned"]["id"], answer["exclude_nodes"]) == (suspect, [])
    assert story.tainted() == set()


def test_a_checkpoint_stays_tainted_until_its_last_incident_goes(story):
    spoiled = story.save(100, 1, story.start(0))
    first, second = (Incident.objects.get(id=story.incident("numerics", 2)) for _ in range(2))

    incidents.dismiss_incident(first, reason="A duplicate", actor="test")
    assert story.tainted() == {spoiled}
    incidents.dismiss_incident(second, reason="A false alarm", actor="test")
    assert story.tainted() == set()


def test_reporting_an_old_save_again_does_not_clean_it(story):
    spoiled = story.save(100, 1, story.start(0))
    story.incident("numerics", 2)
    known = story.checkpoint(spoiled)

    body = {name: known[name] for name in ("run", "step", "uri", "saved_at")}
    again = story.send("post", "checkpoints/", body | {"attempt": story.start(3)})

    assert again["id"] == spoiled


def _found_by_a_worker(story, hour):
    return incidents.create_incident(
        title="A double-run differs",
        cause="sdc",
        source="double_run",
        run="llm",
        nodes=["n1"],
        occurred_at=story.origin + timedelta(hours=hour),
        actor="worker",
    )[0]


def test_a_small_rollback_raised_by_a_worker_holds_at_once(story):
    spoiled = story.save(100, 1, story.start(0))
    _found_by_a_worker(story, 2)
    assert story.tainted() == {spoiled}


def test_a_large_rollback_raised_by_a_worker_shows_its_cost_and_waits(story):
    clean = story.save(50, 0, story.start(-1, nodes=["n3"]))
    spoiled = story.save(100, 10, story.start(0, resumed_from=clean))
    incident = _found_by_a_worker(story, 11)

    scope = story.get(f"incidents/{incident.id}/taint/")
    assert (scope["approval"], scope["gpu_hours"]) == ("waiting", 10 * 2 * 8)
    answer = story.resume()
    assert (answer["outcome"], answer["checkpoint"]) == ("undecided", None)
    assert "160.0 GPU-hours" in answer["warnings"][0]
    assert story.tainted() == {spoiled}

    story.send("post", f"incidents/{incident.id}/taint/confirm/")
    assert story.resume_id() == clean


def test_dismissing_an_alarm_that_waits_offers_the_newest_checkpoint_again(story):
    newest = story.save(100, 10, story.start(0))
    incident = _found_by_a_worker(story, 11)
    assert story.resume()["outcome"] == "undecided"

    incidents.dismiss_incident(incident, reason="A false alarm", actor="test")

    assert story.resume_id() == newest


def test_taint_raised_by_a_worker_is_in_force_at_once_in_every_run(story):
    ours = story.save(100, 1, story.start(0))
    theirs = story.save(100, 1, story.start(0, "other"), "other")

    incident = _found_by_a_worker(story, 2)

    assert story.get(f"incidents/{incident.id}/taint/")["runs"] == ["llm", "other"]
    assert story.tainted() == {ours, theirs}


def test_a_window_logged_after_the_rollback_taints_the_attempt_that_it_lies_in(story):
    first = story.start(0)
    clean, spoiled = story.save(100, 1, first), story.save(200, 2, first)
    fresh = story.save(150, 5, story.start(4, resumed_from=clean))

    story.incident("numerics", 9, suspect_since=1.5, suspect_until=3)

    assert story.tainted() == {spoiled}
    assert (story.resume_id(), story.resume()["abandoned"]) == (fresh, None)


def test_a_spike_that_names_only_a_node_taints_the_attempt_on_it(story):
    ours = story.save(100, 1, story.start(0))
    theirs = story.save(100, 1, story.start(0, "other", ["n3"]), "other")

    incident = story.incident("numerics", 2, run=None, nodes=["n1", "n2"])
    assert story.tainted() == {ours}

    story.send("patch", f"incidents/{incident}/", {"nodes": ["n3"]})
    assert story.tainted() == {theirs}


def test_sdc_found_after_the_run_left_the_node_taints_what_was_saved_on_it(story):
    clean = story.save(100, 1, story.start(0, nodes=["n1", "n3"]))
    spoiled = story.save(200, 3, story.start(2, resumed_from=clean))
    fresh = story.save(200, 5, story.start(4, nodes=["n1", "n3"], resumed_from=clean))

    story.incident("sdc", 9, nodes=["n2"])

    assert (story.tainted(), story.resume_id()) == ({spoiled}, fresh)


def test_sdc_spares_what_the_run_saved_before_it_came_to_the_node(story):
    clean = story.save(100, 1, story.start(0, nodes=["n1", "n3"]))
    spoiled = story.save(200, 3, story.start(2, resumed_from=clean))

    story.incident("sdc", 4, nodes=["n2"], suspect_since=0.5)

    assert (story.tainted(), story.resume_id()) == ({spoiled}, clean)


def test_sdc_spares_no_attempt_whose_nodes_are_unknown(story):
    inherited = story.save(100, 1, story.start(0, nodes=[]))
    own = story.save(200, 3, story.start(2, resumed_from=inherited))
    story.incident("sdc", 4, nodes=["n2"], suspect_since=0.5)
    assert story.tainted() == {inherited, own}


def test_sdc_on_a_node_that_the_run_never_named_still_taints_its_attempt(story):
    spoiled = story.save(100, 1, story.start(0))
    story.incident("sdc", 2, nodes=["n2.example.com"])
    assert story.tainted() == {spoiled}


def test_a_window_from_an_attempts_start_holds_a_save_stamped_before_it(story):
    spoiled = story.save(100, 0.9, story.start(1))
    story.incident("sdc", 2, run=None, nodes=["n2"])
    assert story.tainted() == {spoiled}


def test_a_run_that_first_reports_after_its_incident_is_clean(story):
    incident = story.incident("numerics", 1)
    fresh = story.save(100, 3, story.start(2))
    story.send("patch", f"incidents/{incident}/", {"title": "A bad batch"})
    assert story.resume_id() == fresh


def test_history_that_is_filled_in_after_its_incident_is_tainted(story):
    story.incident("numerics", 2)
    spoiled = story.save(100, 1, story.start(0))
    assert story.tainted() == {spoiled}


def test_taint_that_begins_to_wait_only_at_a_later_save_is_announced(story):
    attempt = story.start(0)
    incident = _found_by_a_worker(story, 1)
    told = Notification.objects.filter(event="taint_waiting")
    assert not told.exists()

    story.save(100, 10, attempt, verify=False)

    assert told.get().key == str(incident.id)


def test_a_null_takes_back_only_its_own_kind_of_parent(story):
    spoiled = story.save(100, 1, story.start(0))
    story.incident("numerics", 2)
    tuning = story.start(3, "tuned", weights_from=spoiled)
    tuned = story.save(10, 4, tuning, "tuned")

    story.send("patch", f"runs/tuned/attempts/{tuning}/", {"resumed_from": None})
    assert story.tainted() == {spoiled, tuned}

    story.send("patch", f"runs/tuned/attempts/{tuning}/", {"weights_from": None})
    assert story.tainted() == {spoiled}


def test_an_attempt_reported_after_its_saves_still_answers_for_them(story):
    story.save(50, 1)
    during = story.save(100, 3)
    attempt = story.start(2)
    story.incident("sdc", 4, run=None, nodes=["n1"])
    later = story.save(200, 5)
    assert story.tainted() == {during, later}

    story.end(attempt, 6)
    after_rollback = story.save(100, 7)
    assert story.tainted() == {during, later}
    assert story.resume_id() == after_rollback
