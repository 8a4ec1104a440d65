"""A watched trainer rotates its checkpoints, and the ones that matter stay by hard link."""

import os
import shutil
import sys

import pytest
import torch

from tests.support.server import trainkeep as command
from trainkeep.discovery.hard_links import why_not_linkable


def scan(run, keep=8):
    command("scan", run.directory, "--settle=0s", f"--keep={keep}", env=dict(os.environ))
    run.verified()


def save_and_rotate(run, step, *, keep=8, value=None):
    """As a trainer does that keeps one checkpoint."""
    weights = torch.randn(8, 8) if value is None else torch.full((8, 8), value)
    old = list(run.directory.glob("step-*"))
    (run.directory / f"step-{step}").mkdir(parents=True)
    torch.save({"step": step, "model": {"w": weights}}, run.directory / f"step-{step}/model.pt")
    for folder in old:
        shutil.rmtree(folder)
    scan(run, keep)


def live_steps(run):
    return [each["step"] for each in run.verified() if each["status"] == "verified"]


@pytest.mark.parametrize(("keep", "steps"), [(8, [1, 3, 4, 5]), (2, [1, 5])])
def test_the_pinned_and_the_last_safe_ones_outlast_a_divergence(run, keep, steps):
    save_and_rotate(run, 1, keep=keep)
    run.server.patch(f"checkpoints/{run.checkpoints()[0]['id']}/", {"pinned": True})
    for step in range(2, 8):
        save_and_rotate(run, step, keep=keep, value=float("nan") if step > 5 else None)
        scan(run, keep)

    assert live_steps(run) == steps
    assert len(list(run.directory.glob(".trainkeep/.kept/*/*"))) == len(steps)

    shown = "import os; print(os.environ['TRAINKEEP_RESUME_FROM'])"
    options = ("--checkpoint-dir", run.directory, "--", sys.executable, "-c", shown)
    given = command("run", *options, env=dict(os.environ)).stdout.strip()
    assert given == str(run.directory / "step-5")
    assert torch.load(f"{given}/model.pt")["step"] == 5


def test_storage_with_no_hard_links_is_named():
    assert why_not_linkable("s3://bucket/run") == "S3 has no hard links"
