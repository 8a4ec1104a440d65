"""Recipes that a real Slurm runs."""

import pytest

from tests.client.drill import lab
from tests.support.waiting import wait_until

SLURM_NODES = 1


@pytest.fixture(autouse=True)
def inside(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setattr("workers.drills.replaying._SQUEUE_SECONDS", 0.1)
    with slurm.entered():
        yield
    slurm.cancel_all()


@pytest.fixture
def checkpoint(bench, healthy):
    return bench.register(healthy)


def occupy(slurm, seconds):
    job = slurm.submit(f"sleep {seconds}", "--output=/dev/null")
    wait_until(lambda: slurm.states(job) == ["RUNNING"])
    return job


def test_the_wait_in_the_queue_is_left_out_and_the_allocation_is_given_back(
    bench, checkpoint, slurm
):
    bench.recipe(["srun", "sleep", "600"], time_limit="1s")
    occupy(slurm, 6)
    drill = bench.drill(checkpoint)
    assert drill["code"] == "time_limit"
    assert drill["timings"]["queue_seconds"] > 1
    wait_until(lambda: not slurm.run("squeue", "--noheader"))


def test_a_job_that_never_leaves_the_queue_is_cancelled(bench, checkpoint, slurm):
    bench.recipe(["srun", "true"], queue_limit="2s")
    other = occupy(slurm, 600)
    assert bench.drill(checkpoint)["code"] == "queue_limit"
    wait_until(lambda: slurm.run("squeue", "--noheader", "--format=%A") == other)


def test_a_script_behind_srun_passes(bench, checkpoint):
    bench.recipe(["srun", *lab.SCRIPT])
    assert bench.drill(checkpoint)["code"] == "bitwise"


@pytest.mark.parametrize(
    ("options", "trained_on_gpu", "device"),
    [
        (["--gres=gpu:1"], False, "cuda"),
        (["-G1"], False, "cuda"),
        ([], True, "cuda"),
        ([], False, "cpu"),
    ],
)
def test_the_device_is_that_of_the_nodes_and_not_of_the_worker(
    bench, healthy, options, trained_on_gpu, device
):
    checkpoint = bench.register(healthy, witness=False)
    on_gpu = {"device": "NVIDIA H100", "toolkit": "13.0, cuDNN 91000", "tf32": "none"}
    fingerprint = healthy.witness["fingerprint"] | (on_gpu if trained_on_gpu else {})
    witness = {**healthy.witness, "fingerprint": fingerprint}
    assert bench.api.put(f"/api/v1/checkpoints/{checkpoint}/witness/", witness).status_code == 204
    bench.recipe(["srun", *options, "echo", "on {device}"])
    assert f"on {device}" in bench.drill(checkpoint)["runs"][0]["log"]
