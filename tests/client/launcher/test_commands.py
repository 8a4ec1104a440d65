"""`trainkeep run`, `trainkeep resume` and the launch templates."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.client.loop import train
from tests.client.processes import EXAMPLES
from trainkeep.cli import main

SHOW = 'echo "[$TRAINKEEP_RESUME_FROM][$TRAINKEEP_RESUME_STEP][$TRAINKEEP_ATTEMPT]"'


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wrap(script, *flags, env=None):
    command = [sys.executable, "-m", "trainkeep", "run", *map(str, flags), "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, text=True, **pipes)


def taint(run, **fields):
    incident = {"title": "Bad weights", "cause": "numerics", "run": run.name, **fields}
    assert run.server.post("incidents/", incident).status_code == 201


def test_resume_tells_its_four_answers_apart(run, capsys, tmp_path):
    assert main(["resume", run.name]) == 3
    train(run.directory, 5)
    assert main(["resume", run.name, "--wait=2m"]) == 0
    assert main(["resume", run.name, "--json"]) == 0
    taint(run)
    assert main(["resume", run.name]) == 1
    run.disconnect()
    assert main(["resume", run.name, "--wait=0"]) == 2

    uri, facts = capsys.readouterr().out.splitlines()
    assert uri == json.loads(facts)["uri"] == str(run.directory / "step-00000005")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TRAINKEEP_TOKEN", "wrong"), ("TRAINKEEP_URL", ""), ("TRAINKEEP_URL", "{url}/elsewhere")],
)
def test_a_misconfigured_client_never_says_that_there_is_no_checkpoint(
    run, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value.format(url=run.server.url))

    assert main(["resume", run.name, "--wait=0"]) == 2


def test_resume_does_not_say_no_checkpoint_beside_saves_that_are_not_registered(run):
    (run.directory / "step-3").mkdir(parents=True)
    assert main(["resume", run.name, f"--checkpoint-dir={run.directory}"]) == 3
    torch.save({"weight": torch.randn(8)}, run.directory / "step-3/model.pt")
    assert main(["resume", run.name, f"--checkpoint-dir={run.directory}"]) == 2


def test_run_gives_the_resume_point_and_records_the_attempt(run):
    train(run.directory, 5)

    wrapper = wrap(SHOW, env={"SLURM_JOB_NODELIST": f"{run.name}-[01-02]"})
    output, _ = wrapper.communicate()

    attempt, [checkpoint] = run.attempts()[1], run.checkpoints()
    assert (wrapper.returncode, output) == (0, f"[{checkpoint['uri']}][5][{attempt['id']}]\n")
    assert (attempt["resumed_from"], attempt["reason"]) == (checkpoint["id"], "completed")
    assert attempt["nodes"] == [f"{run.name}-01", f"{run.name}-02"]
    assert run.incidents() == []


@pytest.mark.parametrize(("end", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_a_crash_files_one_incident_with_the_end_of_the_log(run, end, status):
    last_words = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    wrapper = wrap(f"seq 100000; echo '{last_words}' >&2; {end}")
    output, errors = wrapper.communicate()

    assert (wrapper.returncode, len(output.splitlines()), errors) == (
        status,
        100000,
        last_words + "\n",
    )
    assert [each["reason"] for each in run.attempts()] == ["failed"]
    assert [each["cause"] for each in run.incidents()] == ["gpu_oom"]


def test_a_kernel_line_of_another_host_does_not_blame_the_wrappers_node(run):
    line = "Dec 31 00:00:00 gpu99 kernel: NVRM: Xid (PCI:0000:3b:00): 79, fell off the bus"
    wrap(f"echo '{line}'; exit 1").communicate()
    assert [(each["cause"], each["nodes"]) for each in run.incidents()] == [("gpu", [])]


@pytest.mark.parametrize(
    ("env", "reason"), [({}, "cancelled"), ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "preempted")]
)
def test_a_stop_from_outside_is_passed_on_and_is_no_failure(run, env, reason):
    wrapper = wrap("trap 'echo saving; exit 5' TERM; echo up; while :; do sleep 0.1; done", env=env)
    assert wrapper.stdout.readline() == "up\n"

    wrapper.send_signal(signal.SIGTERM)

    assert (wrapper.communicate()[0], wrapper.returncode) == ("saving\n", 5)
    assert [each["reason"] for each in run.attempts()] == [reason]
    assert run.incidents() == []


def test_no_signal_keeps_the_wrapper_from_reporting_the_end_and_the_last_save(run, tmp_path):
    """Slurm signals every process of a job, and sends SIGTERM twice."""
    torch.save({"weight": torch.randn(8)}, tmp_path / "weights.pt")
    save = f"mkdir -p {run.directory}/step-3; cp weights.pt {run.directory}/step-3/model.pt"
    script = f"trap '' USR1 TERM; echo up; until test -e go; do sleep 0.1; done; {save}"
    wrapper = wrap(script, "--watch", "--checkpoint-dir", run.directory)
    assert wrapper.stdout.readline() == "up\n"

    family = psutil.Process(wrapper.pid)
    for process in [*family.children(), family]:
        process.send_signal(signal.SIGUSR1)
        process.terminate()
    run.server.wait_until(lambda: run.attempts()[0]["reason"] == "cancelled")
    (tmp_path / "go").touch()
    while not run.checkpoints() and wrapper.poll() is None:
        wrapper.terminate()
        time.sleep(0.05)

    wrapper.wait()
    assert [each["step"] for each in run.checkpoints()] == [3]


def test_the_command_is_not_started_without_an_answer(run, tmp_path):
    assert main(["run", "--", "no-such-trainer"]) == 127
    train(run.directory, 5)
    taint(run)
    assert main(["run", "--", "touch", "started"]) == 1
    run.disconnect()
    assert main(["run", "--wait=0", "--", "touch", "started"]) == 2

    assert not (tmp_path / "started").exists()


def test_one_wrapper_on_each_node_makes_one_attempt(run):
    train(run.directory, 5)

    def node(index):
        place = {"SLURM_PROCID": str(index), "SLURM_STEP_NUM_TASKS": "3"}
        name = {"TRAINKEEP_NODE": f"{run.name}-{index}"}
        return wrap(SHOW, "--checkpoint-dir", run.directory, env=place | name)

    outputs = {wrapper.communicate()[0] for wrapper in [node(2), node(0), node(1)]}

    _, attempt = run.attempts()
    assert outputs == {f"[{run.directory}/step-00000005][5][{attempt['id']}]\n"}
    assert attempt["nodes"] == [f"{run.name}-{index}" for index in range(3)]


@pytest.mark.parametrize(
    ("template", "folder", "flags"),
    [
        ("megatron.sh", "iter_{step:07d}", "--save {0} --load {0} --ckpt-step 5 --exit-on-missing"),
        ("torchtitan.sh", "checkpoint/step-{step}", "--output-dir {0} --resume-step 5"),
    ],
)
def test_a_template_points_past_a_tainted_checkpoint(run, monkeypatch, template, folder, flags):
    """The checkpoints are real DCP ones, laid out as that trainer does; `echo` stands in for it."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for step in (5, 10):
        place = run.directory / folder.format(step=step)
        dcp.save({"model": {"weight": torch.randn(8)}}, checkpoint_id=place, no_dist=True)
        for file in place.iterdir():
            os.utime(file, (time.time() - 600 + step,) * 2)
    (run.directory / "latest_checkpointed_iteration.txt").write_text("10")
    assert main(["scan", str(run.directory), "--settle=0"]) == 0
    taint(run, suspect_since=run.verified()[1]["saved_at"])

    done = subprocess.run(
        [EXAMPLES / template, run.directory, "echo"], capture_output=True, text=True
    )

    assert flags.format(run.directory) in done.stdout, done.stderr
    assert [each["tainted"] for each in run.checkpoints()] == [False, True]


def test_the_watcher_registers_what_the_command_saves_under_its_attempt(run, tmp_path):
    torch.save({"weight": torch.randn(8)}, tmp_path / "weights.pt")
    save = f"mkdir -p {run.directory}/step-3 && cp weights.pt {run.directory}/step-3/model.pt"

    wrapper = wrap(save, "--watch", "--checkpoint-dir", run.directory)

    assert wrapper.wait() == 0, wrapper.communicate()
    assert [(each["step"], each["attempt"]) for each in run.checkpoints()] == [
        (3, run.attempts()[0]["id"])
    ]


def test_importing_the_library_loads_nothing_heavy():
    check = "import sys, trainkeep, trainkeep.cli.run, trainkeep.cli.resume; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", check], text=True).split()

    assert not {"torch", "django", "boto3", "numpy"} & set(modules)
