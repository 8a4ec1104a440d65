"""Saves of Megatron and torchtitan that look whole while they are under way."""

import os
import time

import torch
import torch.distributed.checkpoint as dcp

from trainkeep.cli import main


def scan(run):
    assert main(["scan", str(run.directory), "--settle=0"]) == 0
    return [each["step"] for each in run.checkpoints()]


def test_megatrons_first_file_alone_is_no_checkpoint(run):
    (folder := run.directory / "iter_0000005").mkdir(parents=True)
    torch.save({"iteration": 5}, folder / "common.pt")
    (run.directory / "latest_checkpointed_iteration.txt").write_text("10")  # As after a rollback.

    assert scan(run) == []


def test_a_step_that_is_saved_again_counts_once_its_metadata_is_new(run):
    folder = run.directory / "step-5"
    dcp.save({"model": {"weight": torch.randn(8)}}, checkpoint_id=folder, no_dist=True)
    for file in folder.iterdir():
        os.utime(file, (time.time() - 600,) * 2)
    assert scan(run) == [5]

    os.utime(folder / "__0_0.distcp", (time.time(),) * 2)
    assert scan(run) == [5]

    os.utime(folder / ".metadata", (time.time(),) * 2)
    assert scan(run) == [5, 5]
