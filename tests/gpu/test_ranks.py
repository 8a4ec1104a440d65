"""Collectives. NCCL takes one rank for each GPU, so two ranks on one GPU talk over gloo."""

import json
import runpy
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client import optimizer_cases as cases
from tests.client.processes import Launcher
from trainkeep.distributed.channel import Channel
from trainkeep.distributed.ranks import Ranks
from trainkeep.hangs.recorder import summarise


def test_the_channel_combines_on_the_jobs_own_backend(device, one_rank):
    channel = Channel()
    channel.makes_tree = False
    backend = dist.group.WORLD._get_backend(device)
    usual, objects = backend.options._timeout, [None]

    with channel.waiting_up_to(timedelta(hours=2)), channel.on_own_device():
        assert backend.options._timeout == timedelta(hours=2)
        numbers = channel.start(np.array([0.1, 2**53 - 1]), np.array([-1.0]))()
        message = channel.start(np.zeros(0, np.uint8), np.array([0, 255], np.uint8))()
        dist.all_gather_object(objects, "a")

    assert [each.tolist() for each in (*numbers, *message)] == [
        [0.1, 2**53 - 1],
        [-1],
        [],
        [0, 255],
    ]
    assert (objects, backend.options._timeout) == (["a"], usual)
    assert (channel.device.type, channel.is_behind_device) == (device.type, device.type == "cuda")


def test_the_probe_reads_the_backends_flight_recorder(device, one_rank, monkeypatch):
    monkeypatch.delenv("TRAINKEEP_PROBE_SIGNAL", raising=False)
    probe = runpy.run_path(str(Path(trainkeep.__file__).parent / "hangs/site/sitecustomize.py"))
    numbers = torch.ones(3, device=device)
    dist.all_reduce(numbers)
    assert numbers.tolist() == [1, 1, 1]

    summary = summarise([json.loads(each) for each in probe["_recorders"]()])

    ours = [each["last"] for each in summary["groups"] if each["backend"] == dist.get_backend()]
    assert ("all_reduce", "Float[3]") in [(each["operation"], each["input"]) for each in ours]


def on_each_rank(kind, directory):
    rank, shares_a_gpu = dist.get_rank(), kind == "cuda" and torch.cuda.device_count() < 2
    device = (
        torch.device("cpu") if kind == "cpu" else torch.device(kind, 0 if shares_a_gpu else rank)
    )
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.destroy_process_group()
    backend = "gloo" if kind == "cpu" or shares_a_gpu else "nccl"
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=2)

    ranks, passed = Ranks(), torch.full((4,), rank)
    assert (ranks.total(rank + 1), ranks.gather(rank)) == ([3], [0, 1])
    ranks.send(passed, 0) if rank else ranks.receive(passed, 1)
    assert passed.tolist() == [1] * 4

    cases.check("a parameter that never had a gradient", "ddp", device, directory / "replicas")
    if not shares_a_gpu:
        cases.check("a layer thawed before the save", "fsdp", device, directory / "shards")
        cases.check("a layer thawed before the save", "flat", device, directory / "flat")

    case = cases.Case()
    model, optimizers = cases.build(case, "ddp", device)
    options = {"armed": True, "guards": trainkeep.Guards(replicas_every=2)}
    tripped = pytest.raises(trainkeep.GuardTripped, match="step 4, .* on expert.weight")
    with tripped, trainkeep.start(directory / "flipped", model, optimizers, **options) as session:
        for step in range(6):
            session.end_step(cases.take_step(case, model, optimizers, step, device))
            if rank and step == 2:
                model.module.expert.weight.data.view(torch.int32)[0, 3] ^= 1 << 8
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_agree_resume_exactly_and_notice_a_flipped_bit(
    device, processes, visible, tmp_path
):
    launch = Launcher(processes, tmp_path / "logs")
    try:
        launch(on_each_rank, device.type, tmp_path, ranks=2, env=visible).wait()
    finally:
        launch.kill_all()
