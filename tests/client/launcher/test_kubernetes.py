"""Pods as separate processes, each with the variables that its operator's source sets."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.client.loop import train
from tests.client.processes import EXAMPLES
from tests.support.waiting import free_port, wait_until
from trainkeep.training import restarts

TOOLS = Path(sys.executable).parent
SHOW = 'echo "$TRAINKEEP_ATTEMPT [$TRAINKEEP_RESUME_STEP]"'
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
ANY_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


def pytorch_job(index, pods):
    """training-operator 1.9, `pytorch/envvar.go` and `master.go`, with `nprocPerNode: 8`."""
    master = {"MASTER_ADDR": "gpt-master-0", "MASTER_PORT": "23456"}
    return {
        **master,
        **{f"PET_{name}": value for name, value in master.items()},
        "PYTHONUNBUFFERED": "1",
        "WORLD_SIZE": str(pods * 8),
        "RANK": str(index),
        "PET_NODE_RANK": str(index),
        "PET_NPROC_PER_NODE": "8",
        "PET_NNODES": str(pods),
    }


def train_job(index, pods):
    """Kubeflow Trainer 2, `plugins/torch/torch.go`. It runs as a JobSet."""
    return {
        "JOB_COMPLETION_INDEX": str(index),
        "PET_NNODES": str(pods),
        "PET_NPROC_PER_NODE": "auto",
        "PET_NODE_RANK": str(index),
        "PET_MASTER_ADDR": "gpt-node-0-0.gpt",
        "PET_MASTER_PORT": "29500",
    }


def indexed_job(index, pods):
    """Kubernetes sets only the index, for an Indexed Job and for each job of a JobSet."""
    return {"JOB_COMPLETION_INDEX": str(index)}


def elastic_job(port):
    """training-operator 1.9, `pytorch/elastic.go`, with workers only."""
    return {
        "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}",
        "PET_RDZV_BACKEND": "c10d",
        "PET_NNODES": "1:2",
        "PET_MAX_RESTARTS": "100",
    }


@pytest.fixture(scope="module")
def server(private_network, start_server):
    """torchrun listens on every address."""
    with start_server() as running:
        yield running


@pytest.fixture
def pod(run, monkeypatch, tmp_path):
    monkeypatch.delenv("TRAINKEEP_NODE")
    started = []

    def start(index, variables, *command):
        own = {"NODE_NAME": f"{run.name}-{index}", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
        started.append(
            subprocess.Popen(
                [*map(str, command)],
                env={**os.environ, **ANY_POD, **own, **variables},
                cwd=tmp_path,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
        process.stdout.close()


def wrapped(run, script, *flags):
    return [
        "trainkeep",
        "run",
        f"--checkpoint-dir={run.directory}",
        *flags,
        "--",
        "sh",
        "-c",
        script,
    ]


@pytest.mark.parametrize("operator", [pytorch_job, train_job, indexed_job])
def test_the_pods_of_a_job_are_one_attempt(run, pod, operator):
    script = f"{SHOW} # torchrun --nnodes=3 train.py" if operator is indexed_job else SHOW
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    pods = [pod(index, operator(index, 3) | gpus, *wrapped(run, script)) for index in (2, 0, 1)]

    outputs = {each.communicate(timeout=120)[0] for each in pods}

    [attempt] = run.attempts()
    assert outputs == {f"{attempt['id']} []\n"}
    assert attempt["nodes"] == [f"{run.name}-{index}" for index in range(3)]
    assert (attempt["reason"], attempt["gpus"]) == ("completed", 12)


def test_the_example_manifest_runs_with_the_real_torchrun(run, pod, tmp_path):
    manifest = yaml.safe_load((EXAMPLES / "jobset.yaml").read_text())
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    [container] = job["template"]["spec"]["containers"]
    (tmp_path / "train.py").write_text("import os; print(os.environ['TRAINKEEP_ATTEMPT'])")
    here = {
        "/checkpoints/llama-7b": run.directory,
        "llama-7b-node-0-0.llama-7b": "127.0.0.1",
        "29500": free_port(),
        "per-node=8": "per-node=1",
    }

    def command(index):
        words = "\0".join(container["command"] + container["args"])
        for theirs, ours in {**here, "$(JOB_COMPLETION_INDEX)": index}.items():
            words = words.replace(theirs, str(ours))
        return words.split("\0")

    pods = [pod(n, indexed_job(n, 2), *command(n)) for n in range(job["completions"])]

    outputs = [each.communicate(timeout=240)[0] for each in pods]
    [attempt] = run.attempts()
    assert (outputs, attempt["node_count"]) == ([f"{attempt['id']}\n"] * 2, 2)


def test_an_elastic_job_is_told_where_its_wrapper_goes(run, pod):
    assert pod(0, elastic_job(free_port()), *wrapped(run, SHOW)).wait(120) == 2
    assert run.server.get(f"runs/{run.name}/").status_code == 404


def test_a_change_of_torchruns_members_does_not_start_from_step_0_again(run, pod, tmp_path):
    torch.save({"weight": torch.randn(8)}, tmp_path / "weights.pt")
    save = f"mkdir -p {run.directory}/step-3; cp weights.pt {run.directory}/step-3/model.pt"
    script = f'{SHOW}; test "$WORLD_SIZE" = 2 || {{ {save}; exec sleep 600; }}'
    # Outside Kubernetes too, so that only torchrun's own identity can tell.
    command = ["env", "-u", "KUBERNETES_SERVICE_HOST", "torchrun", "--no-python"]
    command += ["--local-addr=127.0.0.1", "--rdzv-conf=last_call_timeout=1"]
    command += wrapped(run, script, "--no-resume", "--watch")
    # Without this, torchrun's own restart often fails on its shared store.
    variables = elastic_job(free_port()) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    first = pod(0, variables, *command)
    assert first.stdout.readline().endswith(" []\n")
    wait_until(lambda: run.checkpoints())

    second = pod(1, variables, *command)

    assert first.stdout.readline().endswith(" [3]\n") and second.stdout.readline().endswith(
        " [3]\n"
    )


@pytest.mark.parametrize("keeps_its_disk", [True, False])
def test_a_recreated_pod_goes_on_from_what_its_job_saved(
    run, monkeypatch, tmp_path, keeps_its_disk
):
    def start(steps, **options):
        spool = tmp_path / ("spool" if keeps_its_disk else f"spool-{steps}")
        return train(run.directory, steps, spool_dir=spool, **options).first_step

    monkeypatch.setattr(os, "isatty", lambda _: False)
    for name, value in (ANY_POD | train_job(0, 1)).items():
        monkeypatch.setenv(name, value)
    start(5)
    assert [start(10, resume=False), start(15, resume=False), start(20, resume=False)] == [
        0,
        10,
        15,
    ]
    monkeypatch.setenv("TRAINKEEP_JOB_ID", "another uid")
    assert start(25, resume=False) == 0
    monkeypatch.delenv("TRAINKEEP_JOB_ID")
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert restarts.launchers() == []


def test_a_recreated_wrapper_starts_over_only_until_its_job_has_saved(run, pod):
    def step_offered():
        output = pod(0, train_job(0, 1), *wrapped(run, SHOW, "--no-resume")).communicate()[0]
        return output.split()[1]

    def save(step, **more):
        (saved := run.directory / f"step-{step}").mkdir(parents=True)
        torch.save({"weight": torch.randn(8)}, saved / "model.pt")
        body = {"run": run.name, "step": step, "uri": str(saved), **more}
        assert run.server.post("checkpoints/", body).status_code == 201

    save(5)
    assert [step_offered(), step_offered()] == ["[]", "[]"]
    save(2, attempt=run.attempts()[-1]["id"])
    assert step_offered() == "[2]"


WAITS = "echo up; exec sleep 600"
LOSES_PEER = (
    "echo up; until test -e go; do sleep 0.1; done; echo 'Connection closed by peer'; exit 1"
)


def test_the_pod_that_crashed_names_its_node_though_it_was_not_the_first_to_exit(
    run, pod, tmp_path
):
    crash = f"echo up; until test -e later; do sleep 0.1; done; echo '{ECC}'; exit 1"
    scripts = [WAITS, LOSES_PEER, crash, LOSES_PEER]
    pods = [pod(n, pytorch_job(n, 4), *wrapped(run, script)) for n, script in enumerate(scripts)]
    assert [each.stdout.readline() for each in pods] == ["up\n"] * 4

    (tmp_path / "go").touch()
    pods[1].wait(), pods[3].wait()
    (tmp_path / "later").touch()
    pods[2].wait()
    pods[0].terminate()
    pods[0].wait()

    assert [each["reason"] for each in run.attempts()] == ["failed"]
    assert [(i["cause"], i["nodes"]) for i in run.incidents()] == [
        ("gpu_memory", [f"{run.name}-2"])
    ]


def test_an_evicted_pod_is_no_failure_of_its_peers(run, pod, tmp_path):
    pods = [pod(n, train_job(n, 2), *wrapped(run, s)) for n, s in enumerate([LOSES_PEER, WAITS])]
    assert [each.stdout.readline() for each in pods] == ["up\n"] * 2

    pods[1].terminate()
    pods[1].wait()
    (tmp_path / "go").touch()
    pods[0].wait()

    assert ([each["reason"] for each in run.attempts()], run.incidents()) == (["preempted"], [])


def test_a_job_whose_pod_vanished_is_not_called_preempted(run, pod):
    scripts = [WAITS, "echo up; kill -9 $PPID"]
    pods = [pod(n, train_job(n, 2), *wrapped(run, s)) for n, s in enumerate(scripts)]
    assert pods[0].stdout.readline() == "up\n" and pods[1].wait() == -signal.SIGKILL

    pods[0].terminate()
    pods[0].wait()

    assert [each["reason"] for each in run.attempts()] == ["lost"]
