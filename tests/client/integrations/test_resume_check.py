"""The check at each resume, under both callbacks, and the loaders that they put back."""

import os

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.integrations.test_transformers_resume import Stop, crash, llama, train
from tests.client.loop import loss_of, make_parts
from trainkeep.distributed.sharding import unwrap
from trainkeep.examples.tiny_model import weights_digest

pytestmark = pytest.mark.slow

ROWS = torch.arange(192.0).sin().view(48, 4)
LOADERS = {
    "shuffled": lambda: DataLoader(ROWS, 8, shuffle=True),
    "workers": lambda: DataLoader(ROWS, 8, shuffle=True, num_workers=1),
    "own-generator": lambda: DataLoader(ROWS, 8, True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(ROWS, 8, sampler=WeightedRandomSampler(range(48), 48)),
    "by-epoch": lambda: DataLoader(ROWS, 8, sampler=DistributedSampler(ROWS, 1, 0), num_workers=1),
}


class Model(lightning.LightningModule):
    def __init__(self, stop):
        super().__init__()
        self.layers, self.stop = unwrap(make_parts().model), stop

    def training_step(self, batch):
        if self.global_step == self.stop:
            raise ZeroDivisionError
        return loss_of(self.layers, torch.nn.functional.dropout(batch, 0.1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def fit(directory, loader=LOADERS["shuffled"], stop=None, callbacks=(), **options):
    model, ranks = Model(stop), int(os.environ.get("WORLD_SIZE", 1))
    saver = ModelCheckpoint(directory, every_n_train_steps=4, save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=3,
        callbacks=[*callbacks, trainkeep.LightningCallback(**options), saver],
        num_nodes=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        use_distributed_sampler=loader is not global_batches,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(model, loader())
    except ZeroDivisionError:
        return None
    return weights_digest(model)


def global_batches():
    return StatefulDataLoader(ROWS, batch_sampler=trainkeep.GlobalBatchSampler(ROWS, 8))


@pytest.mark.parametrize("name", LOADERS)
def test_lightning_resumes_a_loader_without_state_exactly(tmp_path, name):
    """From the middle of the first epoch, the middle of the second, and its end."""
    for stop in (7, 11, 15):
        fit(tmp_path / "cut", LOADERS[name], stop)

    assert fit(tmp_path / "cut", LOADERS[name]) == fit(tmp_path / "whole", LOADERS[name])


class Meddling(lightning.Callback, transformers.TrainerCallback):
    """Changes a weight after the checkpoint is loaded."""

    def on_fit_start(self, trainer, model):
        next(model.parameters()).data.add_(1)

    def on_train_begin(self, args, state, control, model, **given):
        self.on_fit_start(None, model)

    def on_train_end(self, *_, **__):
        """Both frameworks have this hook, with other arguments."""


class Drawing(lightning.Callback, transformers.TrainerCallback):
    """Uses the generator between its being saved and the save's being registered."""

    def on_save_checkpoint(self, *_):
        torch.rand(1)

    def on_save(self, *_, **__):
        torch.rand(1)


def with_lightning(directory, stop=None, callback=None, **options):
    fit(directory, stop=stop, callbacks=[callback] if callback else [], **options)


def with_transformers(directory, stop=None, callback=None, **options):
    first = [callback] if callback else []
    train(directory, llama, stop and Stop(stop + 1, crash), 12, options=options, first=first)


def checks_of(run):
    paths = (f"runs/{run.name}/attempts/{each['id']}/resume-check/" for each in run.attempts()[1:])
    return [run.server.get(path).json() for path in paths]


@pytest.mark.parametrize("start", [with_lightning, with_transformers])
def test_other_weights_are_refused_before_a_save_and_an_exact_resume_is_on_record(run, start):
    start(run.directory, 7, Drawing())

    with pytest.raises(trainkeep.StateMismatch, match="weights"):
        start(run.directory, callback=Meddling())
    assert [each["step"] for each in run.checkpoints()] == [4]
    start(run.directory)

    assert [each["reason"] for each in run.attempts()] == ["failed", "failed", "completed"]
    refused, exact = checks_of(run)
    assert refused["has_stopped"] and refused["differences"][0]["part"] == "weights"
    assert {*exact["matched"]} >= {"weights", "optimizer", "lr"}
    # The resume lacks that draw, and so Lightning's next epoch has another shuffle.
    [about_rng] = [each["message"] for each in exact["differences"] if each["part"] == "rng"]
    assert "drawn other random numbers" in about_rng
    assert "data" in [*exact["matched"], *(each["part"] for each in exact["differences"])]
    assert not any(each["proven"] for each in exact["differences"])


@pytest.mark.parametrize("start", [with_lightning, with_transformers])
def test_a_resume_that_need_not_be_exact_goes_on(tmp_path, start, caplog):
    start(tmp_path, 7)

    start(tmp_path, callback=Meddling(), exact=False)

    assert "This resume is not exact" in caplog.text and any(tmp_path.glob("*12*"))


def test_other_samples_are_refused_unless_the_data_is_said_to_have_changed(tmp_path):
    fit(tmp_path, stop=7)

    with pytest.raises(trainkeep.StateMismatch, match="sampl"):
        fit(tmp_path, lambda: DataLoader(ROWS, 8))
    assert fit(tmp_path, lambda: DataLoader(ROWS, 8), data_version="in order")


@pytest.mark.parametrize("setting", ["save_only_model", "ignore_data_skip"])
def test_what_the_trainer_is_told_not_to_restore_stops_no_job(tmp_path, setting):
    train(tmp_path, llama, Stop(8, crash), **{setting: True})

    assert train(tmp_path, llama, **{setting: True}).state.global_step == 8


def stop_each_on_two_ranks(root):
    fit(root / "plain", stop=5)
    fit(root / "global", global_batches, stop=5)
    train(root / "trainer", llama, steps=4)


def test_another_number_of_ranks_is_refused_unless_the_place_in_the_data_holds(tmp_path, launch):
    launch(stop_each_on_two_ranks, tmp_path, ranks=2).wait()

    with pytest.raises(trainkeep.StateMismatch, match="on 2 ranks, and this job has 1"):
        fit(tmp_path / "plain", exact=False)
    with pytest.raises(trainkeep.StateMismatch, match="on 2 ranks, and this job has 1"):
        train(tmp_path / "trainer", llama)
    assert fit(tmp_path / "global", global_batches) and any(tmp_path.glob("global/*step=16.ckpt"))
    assert train(tmp_path / "trainer", llama, gradient_accumulation_steps=2).state.epoch == 8 / 12


class WithMasterWeights(torch.optim.Optimizer):
    """Its state is wider than the parameters, so torch would round it on loading."""

    def __init__(self, parameters, lr, **_):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        if closure:
            closure()
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                master = self.state[weight].setdefault("master", weight.detach().double())
                weight.data.copy_(master.sub_(weight.grad.double(), alpha=group["lr"]))


@pytest.mark.parametrize("start", [with_lightning, with_transformers])
def test_master_weights_keep_their_type(tmp_path, monkeypatch, start):
    monkeypatch.setattr(torch.optim, "AdamW", WithMasterWeights)
    start(tmp_path, 7)

    start(tmp_path)

    [last] = [*tmp_path.glob("*step=12.ckpt"), *tmp_path.glob("checkpoint-12/optimizer.pt")]
    saved = torch.load(last, weights_only=True)
    state = saved.get("optimizer_states", [saved])[0]["state"]
    assert {each["master"].dtype for each in state.values()} == {torch.float64}
