import hashlib
import io
import json
import sys
import zipfile

import pytest

from kb.fleet.inventory import ensure_fleet
from kb.fleet.nodes import record_check
from kb.incidents import PastIncident, store_history
from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.notification import Notification
from tests.kb.helpers import XID_79, at, listed, ok, refused, state_of, url


def assign(api, node, state, status=200, **more):
    return ok(api.patch(f"/api/v1/nodes/{node}/", {"state": state, **more}), status)


def test_a_fault_that_stopped_no_job_makes_a_node_suspect_until_it_recovers(api, log_incident):
    incident = log_incident(cause="gpu", nodes=["gpu[01-03]"], occurred_at=at(0))
    log_incident(cause="software", nodes=["gpu04"])
    assert ok(api.get("/api/v1/excluded-nodes/"))["hostlist"] == "gpu[01-03]"

    recovered = ok(api.patch(url(incident), {"recovered_at": at(60)}))
    assert recovered["cleared_nodes"]["gpu01"] == recovered["recovered_at"]
    assert ok(api.get("/api/v1/excluded-nodes/"))["nodes"] == []

    assert ok(api.patch(url(incident), {"recovered_at": None}))["cleared_nodes"] == {}
    assert state_of("gpu01") == "suspect"


def test_sdc_quarantines_a_node_until_it_is_cleared(api, log_incident):
    incident = log_incident(cause="sdc", nodes=["a", "b"], occurred_at=at(0), recovered_at=at(60))
    assert (state_of("a"), incident["cleared_nodes"]) == ("quarantined", {})
    assign(api, "a", "spare", 409)

    assert refused(api.post(url(incident, "clear"), {"nodes": ["c"]})) == ["nodes"]
    ok(api.post(url(incident, "clear"), {"nodes": ["a"]}))
    assert (state_of("a"), state_of("b")) == ("in_service", "quarantined")
    assert assign(api, "b", "in_service")["state"] == "in_service"
    assert sorted(ok(api.get(url(incident)))["cleared_nodes"]) == ["a", "b"]


def test_finding_out_later_that_it_was_sdc_takes_the_node_back(api, log_incident):
    incident = log_incident(cause="gpu", nodes=["a"], occurred_at=at(0), recovered_at=at(60))
    assert ok(api.patch(url(incident), {"cause": "sdc"}))["cleared_nodes"] == {}
    assert state_of("a") == "quarantined"


@pytest.mark.parametrize("undo", [{"cause": "software"}, {"nodes": []}, "dismiss"])
def test_a_correction_releases_a_node_unless_something_else_holds_it(api, log_incident, undo):
    assign(api, "spare", "spare")
    incident = log_incident(cause="sdc", nodes=["free", "twice", "kept", "spare"])
    log_incident(cause="network", nodes=["twice"])
    assign(api, "kept", "in_repair")

    ok(api.post(url(incident, undo), {}) if undo == "dismiss" else api.patch(url(incident), undo))
    states = [state_of(name) for name in ("free", "twice", "kept", "spare")]
    assert states == ["in_service", "suspect", "in_repair", "spare"]


def test_undoing_a_dismissal_holds_the_node_again(api, log_incident):
    incident = log_incident(cause="sdc", nodes=["a"], recovered_at=at(0))
    ok(api.post(url(incident, "dismiss"), {"reason": "A flaky test"}))
    assert ok(api.post(url(incident, "restore")))["status"] == "resolved"
    assert state_of("a") == "quarantined"


def test_the_outage_of_a_node_in_repair_lasts_until_it_is_back(api, log_incident):
    incident = log_incident(cause="gpu", nodes=["a"], occurred_at=at(0))
    assign(api, "a", "in_repair", reason="RMA 17")
    assert ok(api.patch(url(incident), {"recovered_at": at(60)}))["cleared_nodes"] == {}
    assign(api, "a", "in_service")

    assert ok(api.get(url(incident)))["cleared_nodes"]["a"] > at(60).isoformat()
    history = ok(api.get("/api/v1/nodes/a/history/"))["results"]
    assert [event["state"] for event in history] == ["in_service", "in_repair", "suspect"]
    assert (history[1]["reason"], history[2]["incident"]) == ("RMA 17", incident["id"])


def test_history_holds_no_node_tells_no_one_and_gains_its_endings_later(api):
    def store(end):
        fault = Incident(
            id="00000000-0000-0000-0000-000000000001", title="Old riser", cause="gpu",
            source="import", occurred_at=at(0), recovered_at=end,
        )  # fmt: skip
        fault.clean_fields(exclude=["fleet"])
        return vars(store_history(ensure_fleet(), [PastIncident(fault, {"a": end})], actor="ana"))

    assert store(None) == {"created": 1, "updated": 0, "unchanged": 0}
    assert store(None) == {"created": 0, "updated": 0, "unchanged": 1}
    assert state_of("a") == "in_service"
    assert store(at(60)) == {"created": 0, "updated": 1, "unchanged": 0}
    assert list(listed(api, q="riser")[0]["cleared_nodes"]) == ["a"]
    assert not Notification.objects.exists()


def test_node_commands_run_in_order_without_a_shell_or_secrets(
    api, log_incident, configure, run_jobs, tmp_path, monkeypatch
):
    calls, script = tmp_path / "calls", tmp_path / "scontrol.py"
    script.write_text(
        "import json, os, sys\n"
        "call = [*sys.argv[1:], os.getenv('TRAINKEEP_TOKEN') or os.getenv('S3_SECRET_KEY')]\n"
        f"print(json.dumps(call), file=open({str(calls)!r}, 'a'))"
    )
    configure(f"""
        [node_commands]
        quarantine = "{sys.executable} {script} NodeName={{node}} State=DRAIN Reason={{reason}}"
        release = ["{sys.executable}", "{script}", "NodeName={{node}}", "State=RESUME"]
        reserve = ["{sys.executable}", "{script}", "reserve", "{{node}}"]
    """)
    monkeypatch.setenv("TRAINKEEP_TOKEN", "secret")
    monkeypatch.setenv("S3_SECRET_KEY", "secret")  # From the Compose stack's .env.
    log_incident("-bad; $(echo {node})", cause="sdc", nodes=["gpu1"])
    assign(api, "gpu1", "in_repair")
    assign(api, "gpu1", "in_service")
    assign(api, "gpu1", "spare")
    run_jobs()

    assert [json.loads(line) for line in calls.read_text().splitlines()] == [
        ["NodeName=gpu1", "State=DRAIN", "Reason=bad echo node", None],
        ["NodeName=gpu1", "State=RESUME", None],
        ["reserve", "gpu1", None],
    ]


@pytest.mark.parametrize(
    ("table", "causes", "commands"),
    [
        ("", ["gpu"], []),
        ('suspect = "true"', ["gpu"], ["suspect", "release"]),
        ("", ["sdc", "gpu"], ["quarantine", "release"]),
    ],
)
def test_a_recovery_releases_only_a_node_that_a_command_took_out(
    api, log_incident, configure, table, causes, commands
):
    configure(f'[node_commands]\nquarantine = "true"\nrelease = "true"\n{table}')
    incident = log_incident(cause=causes[0], nodes=["gpu1"], occurred_at=at(0))
    ok(api.patch(url(incident), {"cause": causes[-1]}))
    ok(api.patch(url(incident), {"recovered_at": at(60)}))

    events = Node.objects.get(state="in_service").events.exclude(command="").order_by("id")
    assert [event.command for event in events] == commands


def test_a_commands_output_is_masked(api, configure, run_jobs):
    configure('[node_commands]\nquarantine = "echo password=a1a1a1b2"')
    assign(api, "gpu1", "quarantined")
    run_jobs()
    assert Node.objects.get().events.get().command_output == "password=[masked]"


def test_a_command_that_fails_is_on_record_and_told(api, configure, run_jobs, tmp_path):
    configure(f'[node_commands]\nquarantine = "{tmp_path}/absent {{node}}"')
    assign(api, "gpu1", "quarantined")
    run_jobs()
    (event,) = ok(api.get("/api/v1/nodes/gpu1/history/"))["results"]
    assert event["command_succeeded"] is False and "Cannot start" in event["command_output"]
    assert Notification.objects.get().event == "node_command_failed"


def test_the_evidence_pack_holds_a_nodes_history_with_checksums(api, log_incident):
    log_incident("GPU lost", log=XID_79)
    ok(api.post(url(log_incident("False alarm", nodes=["gpu017"]), "dismiss"), {}))
    log_incident("Injected", nodes=["gpu017"], game_day=True)
    record_check(Node.objects.get(), kind="selfcheck", passed=False, summary="bf16 differs")

    answer = api.get("/api/v1/nodes/gpu017/evidence-pack/", HTTP_ACCEPT="application/zip")
    pack = zipfile.ZipFile(io.BytesIO(b"".join(answer.streaming_content)))
    sums = dict(line.split("  ")[::-1] for line in pack.read("SHA256SUMS").decode().splitlines())
    assert sums == {
        name: hashlib.sha256(pack.read(name)).hexdigest() for name in pack.namelist()[:-1]
    }
    assert [one["title"] for one in json.loads(pack.read("node.json"))["incidents"]] == ["GPU lost"]
    assert "bf16 differs" in pack.read("README.md").decode()
    assert XID_79.encode() in [pack.read(name) for name in sums]


def test_a_misspelt_fleet_is_not_taken_for_one_with_nothing_to_exclude(api):
    assert refused(api.get("/api/v1/excluded-nodes/?fleet=h10")) == ["fleet"]


def test_a_fleet_keeps_its_sizes_price_and_budgets(api, api_as, log_incident):
    log_incident(fleet="h100", occurred_at=at(0))
    fleet = "/api/v1/fleets/h100/"
    ok(api.post(fleet + "sizes/", {"nodes": 400}))
    ok(api.post(fleet + "sizes/", {"nodes": 512, "since": at(86_400)}))
    stored = ok(api.patch(fleet, {"price_per_gpu_hour": 2.5}))
    assert [(size["since"][:10], size["nodes"]) for size in stored["sizes"]] == [
        ("2025-03-01", 400),
        ("2025-03-02", 512),
    ]
    assert stored["price_per_gpu_hour"] == 2.5
    assert refused(api.patch("/api/v1/fleets/new/", {"ettr_objective": 95})) == ["ettr_objective"]
    ok(api.get("/api/v1/fleets/new/"), 404)

    budget = {"phase": "detect", "cause": "gpu", "seconds": 30}
    ok(api_as("oncall").post(fleet + "budgets/", budget), 403)
    assert ok(api.post(fleet + "budgets/", budget))["budgets"]["gpu"]["detect"] == 30
    assert (
        ok(api.post(fleet + "budgets/", budget | {"seconds": None}))["budgets"]["gpu"]["detect"]
        == 60
    )


def test_a_slip_in_the_configuration_of_a_running_service_loses_no_incident(
    log_incident, configure, caplog
):
    configure('[node_commands]\nsuspect = "true"')
    log_incident(cause="gpu", nodes=["n1"])
    configure('[node_commands]\nsuspect = "true')
    log_incident(cause="gpu", nodes=["n2"])

    assert Node.objects.get(name="n2").events.get().command == "suspect"
    assert "earlier settings stay in force" in caplog.text
