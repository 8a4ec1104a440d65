"""The guards of `trainkeep run` and `trainkeep supervise`, on lines as the trainers write them."""

import math
import os
import subprocess
import sys

import psutil
import pytest

from tests.client.launcher.megatron_on_cpu import line
from tests.client.loop import train
from tests.support.waiting import wait_until
from trainkeep.api.client import Client
from trainkeep.api.clock import now
from trainkeep.api.disk import read_record
from trainkeep.api.run_context import RunContext
from trainkeep.diagnose.progress import read_figures
from trainkeep.guards.judging import Guards, Judge
from trainkeep.launcher import logged_losses
from trainkeep.launcher.log_guards import LogGuards
from trainkeep.launcher.wrapper import _whole_lines

HEALTHY = [line(step, 3 - step / 10_000) for step in range(100, 4001, 100)]
NAN = [line(step, math.nan, math.nan) for step in (4100, 4200, 4300)]
RISEN = [line(step, 6.0) for step in range(4100, 7001, 100)]


def titan(step, loss, norm=0.5, name="step"):
    return (
        f"[rank0]:[titan] 2026-08-22 15:22:22,123 - root - INFO - \x1b[31m{name}: {step:2}  "
        f"\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm: {norm:7.4f}  "
        "\x1b[38;2;54;234;195mmemory: 42.10GiB(53.20%)  \x1b[34mtps: 6,120  "
        "\x1b[36mtflops: 354.41  \x1b[35mmfu: 35.84%\x1b[39m"
    )


@pytest.fixture
def wrap(run, tmp_path):
    started = []

    def start(lines, *flags, script="cat log", command="run", **env):
        (tmp_path / "log").write_text("\n".join(lines) + "\n")
        words = [sys.executable, "-m", "trainkeep", command, f"--checkpoint-dir={run.directory}"]
        words += [*flags, "--", "sh", "-c", script]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(words, cwd=tmp_path, env={**os.environ, **env}, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
        process.stderr.close()


def titles(run):
    return [each["title"] for each in run.incidents()]


def test_nan_stops_all_that_the_command_started_and_a_repeat_halts_the_run(run, wrap, tmp_path):
    script = "sleep 600 & echo $! > child; cat log; wait"

    assert wrap(HEALTHY + NAN, script=script).wait(120) == 1

    child = int((tmp_path / "child").read_text())
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")
    [incident] = run.incidents()
    assert (incident["cause"], incident["step"]) == ("numerics", 4100) and incident["suspect_since"]
    assert [each["reason"] for each in run.attempts()] == ["failed"]
    assert wrap(HEALTHY + NAN).wait(120) == 1
    refused = wrap(HEALTHY)
    assert "is halted" in refused.communicate()[1] and refused.returncode == 1
    assert wrap(HEALTHY + NAN, "--log-guards=off").wait(120) == 0
    assert [each["reason"] for each in run.attempts()] == ["failed", "failed", "completed"]


@pytest.mark.parametrize("after", [[], [line(4200, 2.5)]], ids=["ends", "heals"])
def test_a_nan_that_does_not_last_is_only_reported(tmp_path, after):
    context = RunContext("llm", Client("http://127.0.0.1:1", "token"), tmp_path)
    guards = LogGuards(context, "on", 0, logged_losses.LoggedLosses(lambda: True), pytest.fail)
    for text in [*HEALTHY, NAN[0], *after]:
        guards.see(now(), text, read_figures(text))
    assert len(context.spool.waiting()) == len(after)

    guards.finish()

    [incident] = (read_record(path)["body"] for path in context.spool.waiting())
    assert (incident["step"], incident["taints_nothing"]) == (4100, True)


@pytest.mark.parametrize(("mode", "status"), [("on", 0), ("armed", 1)])
def test_a_divergence_taints_and_stops_only_an_armed_job(run, wrap, mode, status):
    assert wrap(HEALTHY + RISEN, TRAINKEEP_LOG_GUARDS=mode).wait(120) == status

    [change] = run.server.get(f"runs/{run.name}/loss-changes/").json()["results"]
    assert (change["onset_step"], change["step"], change["outcome"]) == (4100, 6500, "")
    assert run.incidents()[0]["suspect_since"]


def test_a_resume_is_judged_by_the_losses_before_its_checkpoint(run, wrap):
    train(run.directory, 30)
    assert wrap([titan(step, 3 - step / 100) for step in range(1, 41)]).wait(120) == 0

    assert wrap([titan(step, 6.0) for step in range(31, 70)], "--wait=2m").wait(120) == 0

    assert titles(run)[0].startswith("The loss has diverged since step 31: it is 6, up from 2.8")


def test_what_a_healthy_job_prints_trips_no_armed_guard_and_is_drawn(run, wrap):
    lines = [line(1, 0.0, math.inf, scale=65536, skipped=1)]
    for step in range(10, 801, 10):
        # A pipeline's first stage, its last on two nodes, and an evaluation.
        lines += [titan(step, -4), titan(step, 2.5, 0), titan(step, 2.5, 0)]
        lines += [titan(step + 1, math.nan, name="validate step")]
    lines += [line(810, 2.25, math.nan, scale=1024, skipped=1)]
    lines += [" validation loss at iteration 820 | lm loss value: 9.1E+01 | lm loss PPL: 1E+09 |"]

    assert wrap(lines, "--log-guards=armed").wait(120) == 0

    points = run.server.get(f"runs/{run.name}/loss/").json()["points"]
    expected = [(step, 2.5, 0) for step in range(10, 801, 10)] + [(810, 2.25, None)]
    assert [(each["step"], each["loss"], each["grad_norm"]) for each in points] == expected
    assert titles(run) == []


def test_the_next_model_of_a_script_has_a_baseline_of_its_own(run, wrap):
    lines = [titan(step, 1.5) for step in range(1, 40)] + [titan(s, 9.5) for s in range(1, 99)]

    assert wrap(lines, "--log-guards=armed").wait(120) == 0


def test_the_last_nodes_lines_stop_the_first_node_too(run, wrap):
    script = 'test "$SLURM_PROCID" = 1 && cat log; exec sleep 600'
    job = {"SLURM_STEP_NUM_TASKS": "2"}

    wrappers = [
        wrap(HEALTHY + NAN, script=script, SLURM_PROCID=n, TRAINKEEP_NODE=f"{run.name}-{n}", **job)
        for n in "01"
    ]

    assert [each.wait(120) for each in wrappers] == [1, 1]
    assert [each["cause"] for each in run.incidents()] == ["numerics"]


def test_a_supervisor_rolls_back_once_though_two_nodes_print(run, wrap):
    script = "test -e started.$NODE_RANK && exit; touch started.$NODE_RANK; "
    script += "until test -e started.0 -a -e started.1; do sleep 0.1; done; cat log; exec sleep 600"
    flags = ("--no-selfcheck", f"--rehearse-on={run.name}-[1-2]")

    assert wrap(HEALTHY + NAN, *flags, script=script, command="supervise").wait(240) == 0

    assert [each["reason"] for each in run.attempts()] == ["failed", "completed"]
    assert [each["cause"] for each in run.incidents()] == ["numerics"]
    events = run.server.get(f"runs/{run.name}/events/").json()["results"]
    assert any("Rolling back" in each["text"] for each in events)


def read_all(lines, monkeypatch):
    """`lines` are pairs of a time and a line."""
    monkeypatch.setattr(logged_losses, "now", lambda: 0)
    losses = logged_losses.LoggedLosses(lambda: True)
    return losses, [losses.read(at, text, read_figures(text)) for at, text in lines]


@pytest.mark.parametrize(("apart", "stops_at"), [(1, 10), (2, 6), (10, 3), (1000, 3)])
def test_nan_must_last_for_ten_steps_and_three_lines(monkeypatch, apart, stops_at):
    _, read = read_all([(1, titan(n * apart, math.nan)) for n in range(1, 12)], monkeypatch)
    judge = Judge(Guards())

    assert [next(judge.judge(each)).stops for each in read].index(True) + 1 == stops_at


def test_taint_begins_before_a_line_that_may_have_come_late(monkeypatch):
    times = {10: 100, 20: 200, 30: 500, 40: 500, 50: 500}
    losses, _ = read_all([(at, titan(step, 2.5)) for step, at in times.items()], monkeypatch)

    assert [losses.end_of(step) for step in (9, 19, 20, 39)] == [0, 99, 199, 200]


def test_a_line_that_comes_in_pieces_is_read_whole():
    lines, rest = _whole_lines(b"", b"step 1 loss 2.5\nstep 2 loss 2")

    assert (lines, _whole_lines(rest, b"4.5\n")) == (
        b"step 1 loss 2.5\n",
        (b"step 2 loss 24.5\n", b""),
    )
