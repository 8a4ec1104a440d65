"""A real service with two real workers, drilling real training runs."""

import json
import signal
import sys

import psutil
import pytest

from tests.client.drill import lab
from tests.workers.drills.service import finished, start

# Its first run starts a child in a session of its own, as torchrun does, and hangs.
HANGS_ONCE = """
import os, pathlib, subprocess, sys, time
note = pathlib.Path(sys.argv[1])
if note.exists():
    os.execv(sys.argv[2], sys.argv[2:])
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
note.write_text(f"{os.getpid()} {child.pid}")
time.sleep(600)
"""


@pytest.fixture(scope="module")
def note(tmp_path_factory):
    return tmp_path_factory.mktemp("note") / "pids"


@pytest.fixture(scope="module")
def service(start_server, note):
    recipes = {
        "toy": lab.SCRIPT,
        "hangs-once": [sys.executable, "-c", HANGS_ONCE, str(note), *lab.SCRIPT],
    }
    config = "[recipes]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in recipes.items())
    with start_server(config=config, env={"TRAINKEEP_NODE": "node-a"}) as server:
        yield server


def register(service, saved, run, **fields):
    checkpoint = service.post("checkpoints/", {**saved.registration(run), **fields}).json()["id"]
    assert service.put(f"checkpoints/{checkpoint}/witness/", saved.witness).status_code == 204
    service.wait_until(lambda: state(service, checkpoint)["status"] != "pending")
    return checkpoint


def trained(service, run, *options):
    return lab.train(service.storage_root / run, *options)[0]


def state(service, checkpoint):
    return service.get(f"checkpoints/{checkpoint}/").json()


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def hanging(service, note, run):
    note.unlink(missing_ok=True)
    drill = start(service, register(service, trained(service, run), run), "resume", "hangs-once")
    pids = service.wait_until(lambda: note.exists() and note.read_text().split())
    return drill, [int(pid) for pid in pids]


@pytest.mark.parametrize(
    ("damage", "part"),
    [
        ("optimizer", "optimizer"),
        ("scheduler", "scheduler"),
        ("rng", "rng"),
        ("data", "data"),
        ("step", "step"),
        ("layer", "weights"),
        ("low_bit", "weights"),
    ],
)
def test_what_was_not_restored_is_named_and_leaves_resume(service, damage, part):
    checkpoint = register(service, trained(service, damage, "--damage", damage), damage)
    drill = finished(service, start(service, checkpoint, "resume"))
    assert drill["status"] == "failed", drill
    assert [finding["part"] for finding in drill["result"]["findings"]] == [part]
    assert state(service, checkpoint)["drill"] == "failed"
    assert service.get(f"runs/{damage}/resume/").json()["checkpoint"] is None
    assert service.get(f"incidents/{drill['incident']}/").json()["cause"] == "checkpoint"


def test_a_killed_worker_leaves_nothing_once_it_is_back_and_the_drill_runs_again(service, note):
    drill, pids = hanging(service, note, "killed")
    (scratch,) = (service.data_dir / "scratch").glob("drill-*")
    service.child("worker").send_signal(signal.SIGKILL)

    assert finished(service, drill)["status"] == "passed"
    assert not any(map(alive, pids))
    assert not list(scratch.parent.glob("drill-*"))


def test_cancelling_ends_every_process_of_the_recipe(service, note):
    drill, pids = hanging(service, note, "cancelled")
    assert service.get(f"drills/{drill}/").json()["status"] == "running"
    assert service.post(f"drills/{drill}/cancel/").json()["status"] == "cancelled"
    service.wait_until(lambda: not any(map(alive, pids)))
    service.wait_until(lambda: not list((service.data_dir / "scratch").glob("drill-*")))


def test_a_fault_of_one_worker_is_pinned_on_it_and_moves_the_resume_point(service):
    checkpoint = register(service, trained(service, "double"), "double")
    second = service.spawn("worker", "--name", "second", env={"TRAINKEEP_NODE": "node-b"})
    service.wait_until(lambda: "second" in service.get("recipes/").text)
    attempt = service.post("runs/victim/attempts/", {"nodes": ["node-b"]}).json()["id"]
    early, late = lab.train(service.storage_root / "victim", steps=11)
    before_check = register(service, early, "victim", attempt=attempt)

    clean = finished(service, start(service, checkpoint, "double_run"))
    assert clean["status"] == "passed", clean
    assert sorted(run["nodes"] for run in clean["runs"]) == [["node-a"], ["node-b"]]
    after_check = register(service, late, "victim", attempt=attempt)

    inject = {"target": "weight", "step": 2, "bit": 3, "worker": "second"}
    drill = finished(service, start(service, checkpoint, "double_run", inject=inject))
    second.terminate()
    assert (drill["status"], drill["code"], drill["injection"]) == ("failed", "bad_device", inject)
    assert drill["result"]["accused"]["worker"] == "second"
    difference = drill["result"]["difference"]
    assert (difference["step"], difference["elements"], difference["bits"]) == (6, 1, [3])
    assert difference["tensor"] == drill["runs"][0]["injected"]["tensor"]

    incident = service.get(f"incidents/{drill['incident']}/").json()
    assert (incident["cause"], incident["nodes"]) == ("sdc", ["node-b"])
    assert state(service, checkpoint)["drill"] != "failed"
    # The fault was injected, so the node is as sound as it was.
    resume = service.get("runs/victim/resume/").json()
    assert (resume["checkpoint"]["id"], resume["exclude_nodes"]) == (after_check, [])
    assert service.get("nodes/node-b/").json()["state"] == "in_service"

    # The same finding, had it been real, would reach back to the node's last clean double-run.
    service.patch(f"incidents/{incident['id']}/", {"taints_nothing": False}).raise_for_status()
    assert service.get("runs/victim/resume/").json()["checkpoint"]["id"] == before_check
