"""Real jobs, killed with SIGKILL while training and while saving, resume from the registry."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.client import faults
from tests.support.waiting import free_port
from trainkeep.cli import main

KILLED = -signal.SIGKILL
ALONE = {"TRAINKEEP_URL": ""}


@pytest.mark.parametrize(
    ("flags", "ranks", "in_save"),
    [
        ([], 1, partial(faults.kill_in_save, "optimizer.pt", 2)),
        (["--async-save"], 2, partial(faults.kill_in_save, "rank-00001.pt", 2)),
        (["--fsdp"], 2, partial(faults.kill_in_shard_write, 2)),
        (["--fsdp", "--async-save"], 2, partial(faults.kill_in_shard_write, 2)),
    ],
    ids=["plain", "ddp-async", "fsdp", "fsdp-async"],
)
def test_a_plain_loop_ends_as_if_never_interrupted(run, launch, tmp_path, flags, ranks, in_save):
    def start(directory, **options):
        arguments = ("--output-dir", directory, "--steps", 30, "--save-every", 5, *flags)
        return launch("train.py", *arguments, ranks=ranks, **options)

    uninterrupted = start(tmp_path / "reference", env=ALONE).wait()
    start(run.directory, before=partial(faults.kill_after_updates, 13)).wait(KILLED)
    second = start(run.directory, before=in_save).wait_for_a_death()
    third = start(run.directory).wait()

    assert "starting at step 10 " in second.output
    assert "starting at step 15 " in third.output
    assert third.digest == uninterrupted.digest
    checkpoints = run.verified()
    assert [each["step"] for each in checkpoints] == [5, 10, 15, 20, 25, 30]
    assert {each["status"] for each in checkpoints} == {"verified"}
    assert not [f for each in checkpoints for f in each["findings"] if f["severity"] != "info"]
    assert all(each["blocking_seconds"] > 0 for each in checkpoints)
    attempts = run.attempts()
    assert [each["resumed_from"] for each in attempts] == [
        None,
        *(c["id"] for c in checkpoints[1:3]),
    ]
    assert [attempts[0]["reason"], attempts[2]["reason"]] == ["lost", "completed"]
    assert len(attempts[2]["nodes"]) == ranks
    assert not list(run.directory.glob(".trainkeep/*/staging/*"))
    assert run.refusals() == []
    assert ("replicas are not compared" in third.output) == ("--fsdp" in flags)


@pytest.mark.parametrize(
    ("example", "in_save"),
    [
        ("train_transformers.py", partial(faults.kill_in_save, "optimizer.pt", 3)),
        ("train_lightning.py", partial(faults.kill_in_save, "global_step", 3)),
    ],
    ids=["transformers", "lightning"],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_framework_ends_as_if_never_interrupted(run, launch, tmp_path, example, in_save, ranks):
    def start(directory, **options):
        arguments = ("--output-dir", directory, "--steps", 55, "--save-every", 5)
        return launch(example, *arguments, ranks=ranks, **options)

    uninterrupted = start(tmp_path / "reference", env=ALONE).wait()
    start(run.directory, before=partial(faults.kill_after_updates, 18)).wait(KILLED)
    # It saves steps 20 and 25, which ends an epoch, and dies while saving step 30.
    start(run.directory, before=in_save).wait_for_a_death()
    last = start(run.directory).wait()

    checkpoints = run.verified()
    steps = {each["id"]: each["step"] for each in checkpoints}
    assert [steps.get(each["resumed_from"]) for each in run.attempts()] == [None, 15, 25]
    assert [each["reason"] for each in run.attempts()] == ["lost", "lost", "completed"]
    assert list(steps.values()) == list(range(5, 60, 5))
    assert {each["status"] for each in checkpoints} == {"verified"}
    assert last.digest == uninterrupted.digest
    assert run.refusals() == []


def test_a_kill_between_the_rename_and_the_registration_loses_nothing(run, launch):
    arguments = ("--output-dir", run.directory, "--steps", 12, "--save-every", 5)
    launch("train.py", *arguments, before=partial(faults.kill_before_registering, 2)).wait(KILLED)

    assert "starting at step 10 " in launch("train.py", *arguments).wait().output


def test_a_kill_while_a_frameworks_checkpoint_is_hashed_loses_nothing(run, launch):
    arguments = ("train_transformers.py", "--output-dir", run.directory, "--steps", 10)
    launch(*arguments, ranks=2, before=faults.kill_while_hashing).wait_for_a_death()

    assert main(["resume", run.name, f"--checkpoint-dir={run.directory}", "--wait=2m"]) == 0


def test_torchrun_ranks_inside_the_wrapper_share_one_attempt(run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    trainer = ["-m", "trainkeep.examples.tiny_transformer", "--output-dir", run.directory]
    wrapper = [sys.executable, "-m", "trainkeep", "run", "--checkpoint-dir", run.directory, "--"]

    done = subprocess.run(
        [*wrapper, *torchrun, *trainer, "--steps=10"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    [attempt] = run.attempts()
    assert (attempt["world_size"], attempt["reason"]) == (2, "completed")
    assert [each["attempt"] for each in run.checkpoints()] == [attempt["id"]]
    assert run.refusals() == []
