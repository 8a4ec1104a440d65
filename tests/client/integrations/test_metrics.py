"""Metrics that the session and the callbacks record, and an alias as `weights_from`."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import trainkeep
from tests.client.integrations import test_lightning, test_transformers
from tests.client.loop import make_parts, spike_at, take_steps, train


def metrics_by_step(run):
    return {each["step"]: each["metrics"] for each in run.checkpoints()}


def test_a_session_records_the_loss_and_what_it_is_given_at_that_step(run):
    parts = make_parts()
    with parts.start(run.directory, save_every=2) as session:
        for step, loss in enumerate([4.0, 3.0, 2.5, 2.0, 1.5, float("nan")], 1):
            session.end_step(torch.tensor(loss))
            if step in (2, 3):
                session.record_metrics({"val/acc": torch.tensor(step / 4), "note": "text"})
        session.end_step()
        session.record_metrics({"bleu": 30, "ppl": float("inf")})
        session.save()

    assert metrics_by_step(run) == {
        2: {"loss": 3.0, "val/acc": 0.5},
        4: {"loss": 2.0},
        6: {},
        7: {"bleu": 30},
    }
    assert run.refusals() == []


def test_the_transformers_callback_records_the_evaluation(run):
    keep = trainkeep.TransformersCallback()
    trainer = test_transformers.make_trainer(run.directory, keep, steps=8, logging_steps=1)
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 8
    trainer.eval_dataset, trainer.can_return_loss = trainer.train_dataset, True
    trainer.train(resume_from_checkpoint=keep.resume(trainer))

    logged = {4: {}, 8: {}}
    for entry in trainer.state.log_history:
        scores = {name: entry[name] for name in ("loss", "eval_loss") if name in entry}
        logged.get(entry["step"], {}).update(scores)
    assert set(logged[8]) == {"loss", "eval_loss"}
    assert metrics_by_step(run) == {
        step: pytest.approx(scores, abs=1e-3) for step, scores in logged.items()
    }


class Validated(test_lightning.Model):
    def training_step(self, batch):
        self.log("stale", 1.0)
        return super().training_step(batch) * 0 + 10 - self.global_step

    def validation_step(self, batch):
        self.log("val_score", self.global_step / 8)


def test_the_lightning_callback_records_the_validation_of_that_step_only(run):
    saver = ModelCheckpoint(run.directory, every_n_train_steps=3, save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2,
        callbacks=[trainkeep.LightningCallback(), saver],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = DataLoader(torch.randn(48, 4), batch_size=8)
    trainer.fit(Validated(spike_at(), False), batches, batches)

    assert metrics_by_step(run) == {
        3: {"loss": 8},
        6: {"loss": 5, "val_score": 0.75},
        9: {"loss": 2},
        12: {"loss": -1, "val_score": 1.5},
    }


def test_weights_from_takes_an_alias_until_the_run_has_its_own_checkpoint(run):
    train(run.directory, 10)
    first, _ = run.verified()
    run.server.put(f"runs/{run.name}/aliases/release/", {"checkpoint": first["id"]})
    options = {"run": f"{run.name}-tune", "weights_from": f"{run.name}@release"}

    parts = make_parts()
    with parts.start(run.directory / "tune", save_every=1, **options) as session:
        assert (session.weights_from.id, session.weights_from.uri) == (first["id"], first["uri"])
        take_steps(session, parts, 1)
    run.server.delete(f"runs/{run.name}/aliases/release/")

    [attempt] = run.server.get(f"runs/{run.name}-tune/attempts/").json()["results"]
    assert attempt["weights_from"] == first["id"]
    assert train(run.directory / "tune", 1, **options).first_step == 1
    with pytest.raises(trainkeep.ResumeError, match="weights_from cannot be used.*release"):
        train(run.directory / "other", 1, **options | {"run": f"{run.name}-other"})
