"""A merge loses nothing, is shown first, and can be undone."""

import re

import pytest

from kb.models.incident import Incident
from registry.models.checkpoint import Checkpoint
from tests.kb.helpers import XID_79, at, listed, ok, start_attempt, state_of, url
from trainkeep_site.accounts.users import create_user


def merge(api, duplicate, kept, status=200, **more):
    return ok(api.post(url(duplicate, "merge"), {"into": kept["id"], **more}), status)


def seconds(incident):
    return [phase["seconds"] for phase in incident["phases"]]


@pytest.mark.parametrize("cause", ["sdc", "numerics"])
@pytest.mark.parametrize("kept_first", [True, False])
def test_two_reports_two_minutes_apart_merge(api, log_incident, settings, cause, kept_first):
    attempt = start_attempt(api, started_at=at(0))
    for step in (100, 1_060):
        save = {"run": "llama", "step": step, "attempt": attempt, "saved_at": at(step)}
        ok(
            api.post("/api/v1/checkpoints/", save | {"uri": f"{settings.STORAGE_ROOTS[0]}/{step}"}),
            201,
        )
    both = [
        log_incident(cause=cause, run="llama", nodes=["gpu1"], occurred_at=at(time))
        for time in (1_000, 1_120)
    ]
    merged = merge(api, *both[:: -1 if kept_first else 1])
    assert merged["occurred_at"] == both[0]["occurred_at"]
    assert Checkpoint.objects.filter(tainted=True).count() == 2


def test_the_other_remedy_cause_and_node_are_kept(api, log_incident):
    kept = log_incident(cause="sdc", nodes=["a"], remedy="rollback", kind="planned")
    merged = merge(api, log_incident(cause="hang", nodes=["b"], remedy="swap"), kept)
    assert (merged["nodes"], merged["kind"], merged["remedy"]) == (
        ["a", "b"],
        "unplanned",
        "rollback",
    )
    assert merged["root_cause"] == "Also reported as: Hang."
    assert merged["recovery_action"] == "Swapped the node."


def test_no_time_is_moved_to_fit(api, log_incident):
    kept = log_incident(occurred_at=at(0), localized_at=at(30), recovered_at=at(900))
    merged = merge(api, log_incident(occurred_at=at(10), detected_at=at(60)), kept)
    assert seconds(merged) == [60, None, None, 840]


@pytest.mark.parametrize(("cause", "state"), [("gpu", "suspect"), ("sdc", "quarantined")])
def test_a_node_is_not_cleared_before_its_fault_began(api, log_incident, cause, state):
    over = log_incident(cause="gpu", nodes=["a"], occurred_at=at(0))
    ok(api.post(url(over, "clear"), {"at": at(50)}))
    ok(api.patch(url(over), {"recovered_at": at(60)}))
    merged = merge(api, log_incident(cause=cause, nodes=["a", "b"], occurred_at=at(600)), over)
    assert (merged["status"], merged["cleared_nodes"]) == ("open", {})
    assert state_of("a") == state_of("b") == state


def test_a_preview_is_the_result_and_changes_nothing(api, log_incident):
    kept, duplicate = log_incident(nodes=["a"]), log_incident(cause="sdc", nodes=["b"])
    before = listed(api)
    preview = merge(api, duplicate, kept, preview=True)
    assert (listed(api), state_of("a")) == (before, "in_service")
    assert merge(api, duplicate, kept) == preview


def test_undoing_restores_both_and_keeps_later_edits(api, log_incident):
    kept = log_incident("Job died", nodes=["a"], occurred_at=at(60), recovered_at=at(900))
    duplicate = log_incident("Zebra", log=XID_79, run="llama", root_cause="Riser", remedy="swap")
    ok(api.post(url(duplicate, "comments"), {"text": "Called the vendor"}), 201)
    merge(api, duplicate, kept)
    assert [one["id"] for one in listed(api, merged_into=kept["id"])] == [duplicate["id"]]
    ok(api.patch(url(kept), {"remedy": "fix"}))

    ok(api.post(url(duplicate, "unmerge")))
    ok(api.post(url(duplicate, "unmerge")), 409)
    for before, edits in ((duplicate, {}), (kept, {"remedy": "fix"})):
        now = ok(api.get(url(before)))
        assert now == before | edits | {"version": now["version"], "kept_apart": True}
    assert [one["id"] for one in listed(api, q="vendor fallen")] == [duplicate["id"]]
    assert (state_of("a"), state_of("gpu017")) == ("in_service", "suspect")
    merge(api, duplicate, kept)


def test_the_page_shows_the_result_first_and_links_what_was_merged(client, log_incident):
    client.force_login(create_user(username="ana", role="oncall", password=None, actor="t"))
    kept, duplicate = log_incident("First"), log_incident("Second", root_cause="Loose cable")
    address = f"/incidents/{duplicate['id']}/merge/"
    shown = client.post(address, {"into": kept["id"]}).text
    assert shown.count("Loose cable") == 2 and not Incident.objects.filter(status="merged")

    agreed = {"into": kept["id"], "shown": re.search(r'name="shown" value="(.+?)"', shown)[1]}
    assert (
        f"/incidents/{duplicate['id']}/unmerge/" in client.post(address, agreed, follow=True).text
    )
    client.post(f"/incidents/{duplicate['id']}/unmerge/")
    assert Incident.objects.filter(status="open").count() == 2


def test_undoing_one_merge_leaves_a_node_that_a_later_one_names(api, log_incident):
    kept, first, second = (
        log_incident(cause="gpu", nodes=nodes, occurred_at=at(0))
        for nodes in (["g1"], ["g2", "g3"], ["g2"])
    )
    merge(api, first, kept)
    merge(api, second, kept)

    ok(api.post(url(first, "unmerge")))
    ok(api.post(url(first, "dismiss")))
    assert ok(api.get(url(kept)))["nodes"] == ["g1", "g2"]
    assert (state_of("g2"), state_of("g3")) == ("suspect", "in_service")
    ok(api.post(url(second, "unmerge")))
    assert ok(api.get(url(kept)))["nodes"] == ["g1"]


def test_whoever_had_the_duplicate_in_hand_has_the_merged_incident(api, log_incident):
    kept, duplicate = log_incident(), log_incident()
    ok(api.post(url(duplicate, "acknowledge")))

    merged = merge(api, duplicate, kept)
    assert (merged["owner"], merged["acknowledged_by"]) == ("admin", "admin")

    assert ok(api.post(url(duplicate, "unmerge")))["owner"] == "admin"
    assert ok(api.get(url(kept)))["acknowledged_at"] is None
