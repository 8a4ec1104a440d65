import os
import subprocess
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import requests
from django.utils import timezone

from kb.models.fleet import Node
from kb.models.incident import Incident
from tests.support.paths import ROOT
from tests.support.services import NotInstalled, Service, find_program

EXAMPLES = ROOT / "examples/alerts"
START = timezone.now().replace(microsecond=0) - timedelta(hours=1)


def alert(name="InfinibandLinkDown", host="gpu07", minutes=0, resolved=False, **labels):
    start = START + timedelta(minutes=minutes)
    return {
        "status": "resolved" if resolved else "firing",
        "labels": {"alertname": name, "Hostname": host, **labels},
        "annotations": {},
        "startsAt": start.isoformat(),
        "endsAt": (start + timedelta(minutes=5)).isoformat()
        if resolved
        else "0001-01-01T00:00:00Z",
        "fingerprint": f"{name}{host}{labels}",
    }


@pytest.fixture
def deliver(api_as):
    client = api_as("trainer")

    def post(*alerts, **more):
        body = {"version": "4", "status": "firing", "alerts": alerts, "new_field": 1, **more}
        answer = client.post("/api/v1/alerts/alertmanager/", body)
        assert answer.status_code == 200, answer.json()
        return answer.json()

    return post


def test_firing_repeating_resolving_and_firing_again(deliver):
    assert deliver(alert()) == deliver(alert())
    incident = Incident.objects.get()
    assert (incident.cause, incident.status, incident.occurred_at) == ("network", "open", START)
    assert Node.objects.get(name="gpu07").state == "suspect"

    deliver(alert(resolved=True))
    entries = incident.timeline.count()
    deliver(alert(resolved=True), alert())
    incident.refresh_from_db()
    assert (incident.recovered_at, incident.timeline.count()) == (
        START + timedelta(minutes=5),
        entries,
    )
    assert Node.objects.get(name="gpu07").state == "in_service"

    deliver(alert(minutes=30))
    assert Incident.objects.count() == 2


def test_an_incident_lasts_until_its_last_alert_ends(deliver):
    deliver(alert(port="1"), alert(port="2"))
    deliver(alert(port="1", resolved=True), alert(port="2"))
    assert Incident.objects.get().status == "open"
    deliver(alert(port="2", resolved=True))
    assert Incident.objects.get().status == "resolved"


def test_the_end_of_an_xid_alert_is_no_repair(deliver):
    deliver(alert("GpuXid", xid="48", resolved=True))
    incident = Incident.objects.get()
    assert (incident.cause, incident.status) == ("gpu_memory", "open")
    assert incident.title == "Double-bit ECC error (Xid 48) on gpu07"
    assert Node.objects.get(name="gpu07").state == "suspect"


def test_eight_nodes_and_the_crash_are_one_interruption(deliver, api):
    started_at = (START - timedelta(hours=1)).isoformat()
    api.post("/api/v1/runs/llama/attempts/", {"nodes": ["g[1-16]"], "started_at": started_at})
    deliver(*(alert(host=f"g{n}.cluster.example") for n in range(1, 9)), alert("GpuIdle", "g12"))
    crash = {"title": "Crash", "run": "llama", "source": "crash", "cause": "hang"}
    api.post("/api/v1/incidents/", {**crash, "occurred_at": START + timedelta(minutes=10)})
    incident = Incident.objects.get()
    assert (incident.cause, incident.run.name) == ("network", "llama")
    assert {node.name for node in incident.nodes.all()} == {f"g{n}" for n in range(1, 9)}


def test_a_shared_fault_blames_none_of_the_nodes_that_see_it(deliver):
    deliver(*(alert("StorageBandwidthLow", f"g{n}") for n in range(5)))
    assert (Incident.objects.get().cause, Node.objects.count()) == ("storage", 0)


@pytest.mark.parametrize(
    "labels",
    [
        {"Hostname": "", "hostname": "gpu07"},
        {"Hostname": "localhost", "instance": "gpu07:9400"},
        {"Hostname": "nvidia-dcgm-exporter-x7k2p", "kubernetes_node": "gpu07"},
    ],
)
def test_host_labels(deliver, labels):
    deliver(alert(**labels))
    assert Incident.objects.get().nodes.get().name == "gpu07"


def test_odd_alerts_hold_up_no_other(deliver):
    odd = [7, None, {}, alert() | {"startsAt": "x"}, alert("Watchdog"), alert("GpuXid", xid="45")]
    odd.append(alert(host="g1", fleet="a/b"))
    receipt = deliver(*odd, alert(note="\0\ud7ff" * 9000), truncatedAlerts=3)
    assert [one["index"] for one in receipt["ignored"]] == list(range(7))
    assert Incident.objects.get().timeline.filter(text__contains="left 3 more alerts").exists()


def require(name):
    try:
        return find_program(name)
    except NotInstalled as missing:
        if os.environ.get("TRAINKEEP_TEST_REQUIRE_SERVICES"):
            raise
        pytest.skip(str(missing))


class Alertmanager(Service):
    program = "prometheus-alertmanager"
    env = {}

    def arguments(self):
        return [
            "--config.file=alertmanager.yml",
            "--storage.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        ]

    def answers(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{self.port}/-/ready").ok


def test_a_real_alertmanager_fires_and_resolves_one_incident(server):
    require(Alertmanager.program)
    manager = Alertmanager()
    (manager.directory / "token").write_text(server.create_token("trainer") + "\n")
    config = (EXAMPLES / "alertmanager.yml").read_text()
    for example, ours in {
        "http://127.0.0.1:8000": server.url,
        "credentials_file: /etc/alertmanager/trainkeep-token": "credentials_file: token",
        "group_wait: 5s": "group_wait: 0s",
        "group_interval: 10s": "group_interval: 1s",
    }.items():
        assert example in config
        config = config.replace(example, ours)
    (manager.directory / "alertmanager.yml").write_text(config)

    def found():
        return server.get("incidents/?node=alerted-1").json()["results"]

    labels = {"alertname": "InfinibandLinkDown", "instance": "alerted-1:9100", "fleet": "alerted"}
    firing = {"labels": labels, "startsAt": timezone.now().isoformat()}
    with manager:
        url = f"http://127.0.0.1:{manager.port}/api/v2/alerts"
        requests.post(url, json=[firing]).raise_for_status()
        server.wait_until(found)
        assert [(one["cause"], one["status"]) for one in found()] == [("network", "open")]
        requests.post(
            url, json=[firing | {"endsAt": timezone.now().isoformat()}]
        ).raise_for_status()
        server.wait_until(lambda: found()[0]["recovered_at"])
    assert [(one["source"], one["status"]) for one in found()] == [("alert", "resolved")]


def test_the_example_rules_fire_within_their_budgets():
    cases = Path(__file__).with_name("rule_cases.yml")
    result = subprocess.run([require("promtool"), "test", "rules", cases], capture_output=True)
    assert result.returncode == 0, result.stdout.decode() + result.stderr.decode()
