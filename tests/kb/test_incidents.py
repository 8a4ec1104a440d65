import json
import uuid
from datetime import timedelta

import pytest
from django.apps import apps

from kb.fleet.budgets import set_budget
from kb.fleet.inventory import ensure_fleet
from kb.fleet.nodes import record_check
from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.run import Run
from tests.kb.helpers import WATCHDOG, at, ok, refused, start_attempt, url


def test_phases_are_measured_against_their_budgets(log_incident):
    incident = log_incident(
        cause="gpu",
        occurred_at=at(0),
        detected_at=at(90),
        localized_at=at(120),
        restarted_at=at(300),
        recovered_at=at(1000),
    )
    assert [tuple(phase.values()) for phase in incident["phases"]] == [
        ("detect", 90, 60, True),
        ("localize", 30, 300, False),
        ("restart", 180, 300, False),
        ("recover", 700, 600, True),
    ]
    assert incident["status"] == "resolved"


def test_a_skipped_stamp_hides_no_time(log_incident):
    phases = log_incident(detected_at=at(0), recovered_at=at(900))["phases"]
    assert [phase["seconds"] for phase in phases] == [0, None, None, 900]
    assert phases[0]["budget_seconds"] == 300 and phases[3]["over"]


def test_a_planned_stop_has_no_budget(log_incident):
    phases = log_incident(kind="planned", occurred_at=at(0), recovered_at=at(9000))["phases"]
    assert not any(phase["over"] or phase["budget_seconds"] for phase in phases)


def test_an_incident_keeps_the_budget_of_its_time(api, log_incident):
    old = log_incident(cause="gpu", occurred_at=at(0), detected_at=at(90))
    set_budget(ensure_fleet(), phase="detect", seconds=20, actor="ana")
    set_budget(ensure_fleet(), phase="detect", cause="storage", seconds=900, actor="ana")

    def detect(incident):
        return incident["phases"][0]["budget_seconds"]

    assert detect(ok(api.get(url(old)))) == 60
    assert detect(ok(api.patch(url(old), {"cause": "storage"}))) == 300
    assert detect(log_incident(cause="hang")) == 20
    assert detect(log_incident(cause="gpu")) == 60
    assert detect(log_incident(cause="storage")) == 900
    assert detect(log_incident(cause="gpu", fleet="other")) == 60


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"title": " "}, "title"),
        ({"title": "a\0b"}, "title"),
        ({"cause": "none"}, "cause"),
        ({"occurred_at": at(60), "detected_at": at(0)}, "detected_at"),
        ({"detected_at": at(60), "recovered_at": at(0)}, "recovered_at"),
        ({"suspect_since": at(60), "suspect_until": at(0)}, "suspect_until"),
        ({"nodes": ["gpu[1-"]}, "nodes"),
        ({"nodes": ["a", "-rf"]}, "nodes"),
        ({"run": "a/b"}, "run"),
        ({"log": 5}, "log"),
        ({"source": "import"}, "source"),
        ({"caus": "gpu"}, "caus"),
    ],
)
def test_a_malformed_incident_is_refused_by_field_and_stores_nothing(api, body, field):
    body = {"title": "t", "run": "r", "nodes": ["n1"], **body}
    assert refused(api.post("/api/v1/incidents/", body)) == [field]
    assert not (Incident.objects.exists() or Run.objects.exists() or Node.objects.exists())


def test_an_edit_out_of_order_blames_the_edited_time(api, log_incident):
    incident = log_incident(occurred_at=at(0), recovered_at=at(60))
    assert refused(api.patch(url(incident), {"detected_at": at(61)})) == ["detected_at"]


@pytest.mark.parametrize("source", ["api", "crash"])
def test_an_id_makes_a_post_safe_to_repeat(api, source):
    body = {"id": str(uuid.uuid4()), "title": "t", "run": "r", "source": source}
    first = ok(api.post("/api/v1/incidents/", body), 201)
    assert ok(api.post("/api/v1/incidents/", body)) == first
    ok(api.post("/api/v1/incidents/", body | {"title": "other"}), 409)
    assert (first["id"], Incident.objects.count()) == (body["id"], 1)


def test_every_edit_and_comment_is_on_the_timeline(api, api_as, log_incident):
    incident = log_incident(nodes="gpu[01-02]")
    ok(api_as("oncall").patch(url(incident), {"cause": "network", "nodes": ["gpu02"]}))
    ok(api.patch(url(incident), {"cause": "network"}))
    comment = {"id": str(uuid.uuid4()), "text": "Cable reseated"}
    ok(api.post(url(incident, "comments"), comment), 201)
    ok(api.post(url(incident, "comments"), comment), 200)

    created, edit, said = ok(api.get(url(incident, "timeline")))["results"]
    assert (created["kind"], edit["actor"], said["text"]) == ("created", "oncall", "Cable reseated")
    assert edit["changes"] == {
        "cause": ["unknown", "network"],
        "nodes": [["gpu01", "gpu02"], ["gpu02"]],
    }


def test_two_people_saving_whole_forms_lose_nothing(api, log_incident):
    incident = log_incident()
    form = {"version": incident["version"], "root_cause": "", "recovery_action": ""}
    ok(api.patch(url(incident), form | {"root_cause": "Bad cable"}))
    both = ok(api.patch(url(incident), form | {"recovery_action": "Replaced it"}))
    assert (both["root_cause"], both["recovery_action"]) == ("Bad cable", "Replaced it")

    clash = ok(api.patch(url(incident), form | {"root_cause": "Bad switch", "step": 4}), 409)
    assert "admin changed root_cause" in clash["error"]["message"]
    assert ok(api.get(url(incident))) == both


@pytest.mark.parametrize(
    "change",
    [
        {"cause": "gpu"},
        {"cause": "numerics"},
        {"suspect_since": at(20)},
        {"suspect_since": None},
        {"suspect_until": at(30)},
        {"nodes": []},
        {"run": "elsewhere"},
        {"occurred_at": at(90)},
        {"detected_at": None},
    ],
)
def test_a_trainer_cannot_lift_taint(api_as, log_incident, change):
    incident = log_incident(
        cause="sdc", run="r", nodes=["n1"], suspect_since=at(10), detected_at=at(100)
    )
    ok(api_as("trainer").patch(url(incident), change), 403)
    ok(api_as("oncall").patch(url(incident), change))


def test_a_trainer_may_widen_taint_but_not_dismiss_merge_or_clear(api_as, log_incident):
    trainer = api_as("trainer")
    incident = log_incident(cause="sdc", run="r", nodes=["n1"], suspect_since=at(10))
    ok(trainer.patch(url(incident), {"suspect_since": at(0), "nodes": ["n1", "n2"]}))
    for action in ("dismiss", "merge", "clear"):
        ok(trainer.post(url(incident, action), {}), 403)


def test_a_token_for_one_run_sees_and_writes_only_that_run(api_as, log_incident):
    own, other = log_incident(run="a"), log_incident(run="b")
    limited = api_as("trainer", runs=["a"])
    assert [one["id"] for one in ok(limited.get("/api/v1/incidents/"))["results"]] == [own["id"]]
    ok(limited.get(url(other)), 403)
    ok(limited.patch(url(own), {"run": "b"}), 403)
    ok(limited.post("/api/v1/incidents/", {"title": "t"}), 403)


@pytest.mark.parametrize(
    ("recovery", "warned"),
    [
        ({"remedy": "restart"}, True),
        ({"recovery_action": "Restarted the job"}, True),
        ({"recovery_action": "Swapped gpu3 for a spare and restarted"}, False),
        ({"remedy": "swap", "recovery_action": "restart"}, False),
    ],
)
def test_merely_restarting_for_a_slow_node_draws_a_warning(api, log_incident, recovery, warned):
    incident = log_incident(cause="fail_slow")
    assert bool(ok(api.patch(url(incident), recovery))["warnings"]) is warned


def test_the_node_filter_takes_a_host_list(api, log_incident):
    both = log_incident(nodes=["gpu[1-2]"])
    log_incident(nodes=["gpu9"])
    found = ok(api.get("/api/v1/incidents/", {"node": "gpu[1-3]"}))["results"]
    assert [one["id"] for one in found] == [both["id"]]
    scattered = ",".join(f"gpu{number}" for number in range(2, 1000, 2))
    assert ok(api.get("/api/v1/incidents/", {"node": scattered}))["results"] == found
    assert ok(api.get("/api/v1/incidents/", {"node": "gpu[1-"}))["results"] == []


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ('{"title": "t", "step": NaN}', "step"),
        ('{"title": "t", "details": {"loss": [0.5, -Infinity]}}', "details.loss.1"),
        ('{"details": {"loss": 1e999}}', "details.loss"),
    ],
)
def test_a_number_that_json_lacks_is_refused_by_field(api, text, field):
    assert refused(api.generic("POST", "/api/v1/incidents/", text, "application/json")) == [field]


def test_a_pasted_secret_is_stored_nowhere(api, log_incident):
    pasted = f"Upload fails with HF_TOKEN=hf_{'a1' * 17}"
    incident = log_incident(pasted, root_cause=pasted, cause="gpu", nodes=["n1"])
    ok(api.patch(url(incident), {"title": f"{pasted} again", "recovery_action": pasted}))
    ok(api.post(url(incident, "comments"), {"text": pasted}), 201)
    ok(api.post(url(incident, "evidence"), {"title": pasted, "url": "http://wiki/"}), 201)
    ok(api.post(url(incident, "clear"), {"reason": pasted}))
    ok(api.patch("/api/v1/nodes/n1/", {"state": "in_repair", "reason": pasted}))
    ok(api.post(url(incident, "dismiss"), {"reason": pasted}))
    table = f"occurred_at,title,root_cause\n2025-03-01,{pasted},{pasted}\n"
    ok(api.generic("POST", "/api/v1/imports/csv/", table, "text/csv"))

    assert incident["title"] == "Upload fails with HF_TOKEN=[masked]"
    for model in apps.get_app_config("kb").get_models():
        assert "a1a1a1" not in str(list(model.objects.values_list())), model


def test_secrets_in_links_details_labels_and_checks_are_masked(api, log_incident):
    secret = "a1a1a1b2b2b2"
    details = {
        "env": {"DB_PASSWORD": f"two {secret}", "eos_token": "<|endoftext|>"},
        "argv": ["train.py", "--api-key", secret, "--lr", "0.1"],
        "error": f"GET https://store/a?sig={secret} gave 403",
        "ranks": 8,
    }
    incident = log_incident(details=details, nodes=["gpu1"])
    ok(api.patch(url(incident), {"details": {"password": secret}}))
    ok(api.post(url(incident, "evidence"), {"url": f"http://grafana/d?token={secret}"}), 201)
    rows = [{"occurred_at": "2025-03-01", "details": details, "source": f"password={secret}"}]
    ok(api.generic("POST", "/api/v1/imports/json/", json.dumps(rows), "application/json"))
    alert = {"labels": {"alertname": "NodeDown", "api_key": secret}, "startsAt": at(0)}
    assert ok(api.post("/api/v1/alerts/alertmanager/", {"alerts": [alert]}))["incidents"]
    record_check(Node.objects.get(), kind="manual", passed=True, summary=f"password={secret}")

    assert incident["details"] == {
        "env": {"DB_PASSWORD": "[masked]", "eos_token": "<|endoftext|>"},
        "argv": ["train.py", "--api-key", "[masked]", "--lr", "0.1"],
        "error": "GET https://store/a?sig=[masked] gave 403",
        "ranks": 8,
    }
    for model in apps.get_app_config("kb").get_models():
        assert secret not in str(list(model.objects.values_list())), model


def test_details_too_deep_to_mask_are_refused(api):
    table = "occurred_at;details\n2025-03-01;" + '{"a":' * 600 + "1" + "}" * 600
    assert refused(api.generic("POST", "/api/v1/imports/csv/", table, "text/csv")) == ["details"]


STAMPED = (
    "2025-03-01T03:10:00Z gpu017 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus"
    f"\n2025-03-01T03:20:00Z {WATCHDOG}\n"
)


@pytest.mark.parametrize(
    ("stated", "occurred", "detected"),
    [
        ({}, 600, 1_200),
        ({"detected_at": at(630)}, 600, 630),
        ({"restarted_at": at(900)}, 600, None),
        ({"occurred_at": at(30)}, 30, None),
        ({"detected_at": at(300)}, 300, 300),
        ({"suspect_since": at(700), "recovered_at": at(5_000)}, 5_000, None),
    ],
)
def test_a_log_gives_the_times_that_agree_with_those_stated(
    log_incident, stated, occurred, detected
):
    stored = Incident.objects.get(id=log_incident(log=STAMPED, **stated)["id"])
    assert (stored.occurred_at, stored.detected_at) == (at(occurred), detected and at(detected))


def test_a_log_from_before_the_run_or_from_the_future_gives_no_time(api, log_incident):
    start_attempt(api, started_at=at(7_200))
    log_incident(run="llama", log=STAMPED)
    log_incident(log=STAMPED.replace("2025", "2099"))
    for stored in Incident.objects.all():
        assert abs(stored.occurred_at - stored.created_at) < timedelta(minutes=1)


def test_an_incident_takes_the_run_of_its_attempt_and_no_other(api, api_as, log_incident):
    attempt = start_attempt(api)
    assert log_incident(attempt=attempt)["run"] == "llama"
    assert ok(api.patch(url(log_incident()), {"attempt": attempt}))["run"] == "llama"

    limited = api_as("trainer", runs=["other"])
    spike = {"title": "t", "cause": "numerics", "run": "other", "attempt": attempt}
    assert refused(limited.post("/api/v1/incidents/", spike)) == ["attempt"]
    assert refused(limited.patch(url(log_incident(run="other")), {"attempt": attempt})) == [
        "attempt"
    ]


@pytest.mark.parametrize("since", ["T05:00:30+02:00", "T05:00:30.5%2B02:00", " 03:00:30"])
def test_a_zone_in_a_query_string_needs_no_escaping(api, log_incident, since):
    log_incident(occurred_at=at(0))
    later = log_incident(occurred_at=at(60))
    found = ok(api.get(f"/api/v1/incidents/?since=2025-03-01{since}"))["results"]
    assert [one["id"] for one in found] == [later["id"]]


def test_a_window_that_has_yet_to_open_draws_a_warning(api_as, log_incident):
    spike = {"cause": "numerics", "run": "llama"}
    assert log_incident(**spike, suspect_since=at(0))["warnings"] == []
    spike |= {"title": "Spike", "suspect_since": "2100-01-01T00:00:00"}
    (warning,) = ok(api_as("trainer").post("/api/v1/incidents/", spike), 201)["warnings"]
    assert "future" in warning
