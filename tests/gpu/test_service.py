"""From beat, through the gpu queue, to a sampled drill and double-run. Every process is real."""

import json
import subprocess
import sys

import pytest

from tests.support.server import Server, trainkeep

pytestmark = pytest.mark.slow

TRAINER = [sys.executable, "-m", "trainkeep.examples.tiny_transformer"]


@pytest.fixture
def service(tmp_path):
    """Its own worker has no GPU and no recipe."""
    server = Server(tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "TRAINKEEP_NODE": "head"})
    try:
        yield server.start()
    finally:
        server.stop()


def test_beat_has_a_gpu_worker_drill_a_sample_and_double_run_it(device, visible, service, tmp_path):
    def listed(path):
        return service.get(path).json()["results"]

    def never(test):
        return [each["name"] for each in listed(f"drills/nodes/?never={test}")]

    def finished_drills():
        drills = listed("drills/?run=tiny")
        return len(drills) == 3 and all(each["finished_at"] for each in drills) and drills

    config = tmp_path / "gpu-node.toml"
    config.write_text(f"[recipes]\ntiny = {json.dumps([*TRAINER, '--output-dir', '{scratch}'])}")
    on_node = {**service.env, **visible, "TRAINKEEP_NODE": "gpu-1"}
    service.spawn("worker", "--queues=gpu", env={**on_node, "TRAINKEEP_CONFIG": str(config)})
    service.post("runs/other/attempts/", {"nodes": ["gpu-2"]}).raise_for_status()
    training = [f"--output-dir={service.storage_root}", "--steps=11", "--save-every=4", "--armed"]
    patient = {"TRAINKEEP_RUN": "tiny", "TRAINKEEP_CLOSING_WAIT": "4m"}
    subprocess.run([*TRAINER, *training], env=on_node | patient, check=True)
    service.wait_until(lambda: len(listed("checkpoints/?run=tiny&status=verified")) == 2)
    service.wait_until(lambda: listed("recipes/"))
    assert never("any") == ["gpu-1", "gpu-2"]

    for days in (0, 30):  # Turned off and on again, they are due at once.
        days = {"every_days": days, "double_run_every_days": days}
        service.patch("runs/tiny/drill-schedule/", days).raise_for_status()
    service.child("beat").terminate()  # Its successor looks at once, and not in a minute.
    drills = service.wait_until(finished_drills, 500)

    assert {each["kind"]: (each["status"], each["code"]) for each in drills} == {
        "load": ("passed", "loaded"),
        "resume": ("passed", "bitwise"),
        "double_run": ("passed", "agreed"),
    }, drills
    for each in drills:
        assert (each["trigger"], each["worker"]) == ("schedule", "gpu-1")
        assert each["device"].startswith(device.type) and each["seed"] and each["step"] in (4, 8)
    assert never("double_run") == never("drill") == ["gpu-2"]

    only = [f"--device={device}", *(["--memory=1"] if device.type == "cpu" else [])]
    report = json.loads(trainkeep("selfcheck", "--json", "--rounds=2", *only, env=on_node).stdout)
    assert (report["node"], report["reported"]) == ("gpu-1", True)
    assert report["devices"][0]["faults"] == []
