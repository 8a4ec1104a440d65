"""Optimizer state comes back as it was saved, whole or sharded, and saving it changes nothing.

tests/gpu/test_state.py runs every case on one rank.
"""

import io
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import trainkeep
from tests.client import optimizer_cases as cases
from tests.client.optimizer_cases import CASES, Case
from trainkeep.checkpointing import rng
from trainkeep.checkpointing.optimizer_state import load_optimizer
from trainkeep.checkpointing.shards import Shards
from trainkeep.distributed.ranks import Ranks

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def check_on_each_rank(directory):
    for number, name in enumerate(list(CASES)[-2:]):
        cases.check(name, "fsdp", CPU, directory / str(number), async_save=bool(number))
    for number, name in enumerate(cases.FLAT_CASES):
        cases.check(name, "flat", CPU, directory / f"flat-{number}")


@pytest.mark.slow
def test_so_it_is_on_two_ranks_with_either_fsdp(tmp_path, launch):
    launch(check_on_each_rank, tmp_path / "run", ranks=2).wait()


@pytest.mark.parametrize(
    "name", ["plain", "a parameter that never had a gradient", "factored moments", "plain SGD"]
)
def test_shards_as_release_1_0_wrote_them_resume_exactly(tmp_path, monkeypatch, name):
    def write(shards, directory, in_background):
        model, optimizer = get_state_dict(shards._model, shards._optimizers._optimizers)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=directory)

    case = CASES[name]
    model, optimizers = cases.build(case, "fsdp", CPU)
    with monkeypatch.context() as old, trainkeep.start(tmp_path, model, optimizers) as session:
        old.setattr(Shards, "write", write)
        for step in range(case.stop):
            session.end_step(cases.take_step(case, model, optimizers, step, CPU))
        session.save()

    assert cases.attempt(case, "fsdp", CPU, tmp_path) == (3, cases.unbroken(case, "fsdp", CPU))


@pytest.mark.parametrize("wrapping", ["whole", "fsdp"])
def test_an_optimizer_with_other_groups_is_refused_unless_inexact_will_do(tmp_path, wrapping):
    def in_groups(model):
        groups = [{"params": each.parameters()} for each in (model.body, model.expert)]
        return [torch.optim.AdamW(groups)]

    cases.attempt(Case(in_groups), wrapping, CPU, tmp_path)
    body_alone = Case(lambda model: cases.adam(model.body))

    with pytest.raises(trainkeep.StateMismatch, match="saved with .*groups.*requires_grad=False"):
        cases.attempt(body_alone, wrapping, CPU, tmp_path)
    assert cases.attempt(body_alone, wrapping, CPU, tmp_path, exact=False)[0] == 3


def test_a_sharded_model_with_other_layers_is_refused_by_name(tmp_path):
    cases.attempt(Case(), "fsdp", CPU, tmp_path)
    model, optimizers = cases.build(Case(), "fsdp", CPU)
    model.renamed = model.expert
    del model.expert

    with pytest.raises(trainkeep.StateMismatch, match="checkpoint: .'renamed.*model: .'expert"):
        trainkeep.start(tmp_path, model, optimizers)


@pytest.mark.parametrize("wrapping", ["whole", "fsdp"])
def test_moments_follow_a_model_that_goes_on_in_another_type(tmp_path, wrapping):
    cases.attempt(Case(), wrapping, CPU, tmp_path)

    assert cases.attempt(Case(dtype=torch.bfloat16), wrapping, CPU, tmp_path, exact=False)[0] == 3


def test_a_script_that_now_starts_with_a_layer_frozen_keeps_it_so(tmp_path):
    cases.attempt(Case(), "whole", CPU, tmp_path)
    model, optimizers = cases.build(Case(thaw_at=99), "whole", CPU)

    trainkeep.start(tmp_path, model, optimizers).close()

    assert not model.expert.weight.requires_grad


def test_an_optimizer_that_packs_its_state_for_saving_still_gets_it_unpacked():
    class Packing(torch.optim.SGD):
        def state_dict(self):
            state = {0: {"momentum_buffer": torch.ones(2, dtype=torch.bfloat16)}}
            return {**super().state_dict(), "state": state}

    optimizer = Packing([weight := torch.nn.Parameter(torch.ones(2))], momentum=0.9)

    load_optimizer(optimizer, optimizer.state_dict())

    assert optimizer.state[weight]["momentum_buffer"].dtype == torch.float32


def test_the_cuda_generator_is_that_of_the_models_gpu_wherever_that_is_now(monkeypatch):
    def on(*gpus):
        weights = [SimpleNamespace(device=torch.device("cuda", each)) for each in gpus]
        return SimpleNamespace(parameters=lambda: weights)

    generators = {gpu: torch.tensor(10 + gpu) for gpu in range(4)}
    for name, stand_in in {
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_rng_state": lambda device=0: generators[device],
        "set_rng_state": lambda state, device=0: generators.update({device: state}),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)

    saved = rng.capture_rng(on(1, 1))
    generators[0] = torch.tensor(0)
    rng.restore_rng(saved, on(3))

    assert [int(each) for each in generators.values()] == [10, 11, 12, 11]


class Noting(torch.nn.Linear):
    def __init__(self, note=0):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def read_back(directory):
    Shards(Ranks(), model := Noting(), []).read(directory, pytest.fail, None)
    return model.note


@pytest.mark.parametrize("place", ["metadata", "value"])
def test_loading_shards_runs_no_pickle(tmp_path, place):
    payload = MakesFolder(tmp_path / "ran")
    Shards(Ranks(), Noting(payload), []).write(tmp_path, False)
    if place == "metadata":
        (tmp_path / ".metadata").write_bytes(pickle.dumps(payload))

    with pytest.raises(trainkeep.TrainkeepError, match="mkdir"):
        read_back(tmp_path)

    assert not (tmp_path / "ran").exists()


def test_numpy_numbers_and_buffers_among_the_shards_still_load(tmp_path):
    Shards(Ranks(), Noting((np.float64(0.5), io.BytesIO(b"scales"))), []).write(tmp_path, False)

    number, buffer = read_back(tmp_path)

    assert (number, buffer.getvalue()) == (0.5, b"scales")
