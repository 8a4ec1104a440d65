"""The Transformers callback, inside the test process."""

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import trainkeep
from tests.client.loop import loss_of, make_parts


class Model(torch.nn.Module):
    def __init__(self, scale_at):
        super().__init__()
        self.layers, self.scale_at, self.calls = make_parts().model, scale_at, 0

    def forward(self, inputs):
        self.calls += 1
        loss = loss_of(self.layers, inputs)
        # The loss keeps its value; only its gradient grows.
        return {"loss": loss + (loss - loss.detach()) * (1e6 if self.calls == self.scale_at else 0)}


def make_trainer(directory, callback, *, steps=12, scale_at=None, **settings):
    settings = {"save_steps": 4, "use_cpu": True, "report_to": [], "disable_tqdm": True, **settings}
    return Trainer(
        Model(scale_at),
        TrainingArguments(output_dir=str(directory), max_steps=steps, **settings),
        train_dataset=[{"inputs": row} for row in torch.randn(48, 4)],
        callbacks=[callback],
    )


def train(directory, *, options=None, **settings):
    keep = trainkeep.TransformersCallback(**(options or {}))
    trainer = make_trainer(directory, keep, **settings)
    trainer.train(resume_from_checkpoint=keep.resume(trainer))


def test_what_save_total_limit_removes_is_deleted_not_lost(run):
    train(run.directory, save_total_limit=1)

    assert [each["status"] for each in run.verified()] == ["deleted", "deleted", "verified"]
    assert [each["reason"] for each in run.attempts()] == ["completed"]


def test_the_gradient_guard_sees_the_norm_before_clipping_and_forestalls_the_save(run):
    with pytest.raises(trainkeep.GuardTripped, match="gradient norm .* at step 7, above 10000"):
        train(run.directory, scale_at=7, options={"armed": True})

    assert [each.name for each in run.directory.glob("checkpoint-*")] == ["checkpoint-4"]
    assert [each["reason"] for each in run.attempts()] == ["failed"]


def test_save_every_makes_the_trainer_save(run):
    train(run.directory, save_strategy="no", options={"save_every": 5})

    assert [each["step"] for each in run.checkpoints()] == [5, 10]


def test_an_ignored_resume_point_is_refused(run):
    train(run.directory, steps=4)
    keep = trainkeep.TransformersCallback()
    trainer = make_trainer(run.directory, keep)
    keep.resume(trainer)

    with pytest.raises(trainkeep.TrainkeepError, match="Pass what resume"):
        trainer.train()


def test_a_script_that_resumes_by_itself_still_has_its_lineage_recorded(run):
    train(run.directory, steps=8)

    trainer = make_trainer(run.directory, trainkeep.TransformersCallback())
    trainer.train(resume_from_checkpoint=str(run.directory / "checkpoint-4"))

    assert run.attempts()[1]["resumed_from"] == run.checkpoints()[0]["id"]


def test_checkpoints_after_a_skipped_update_are_sound(run):
    def train_with_a_bad_batch(calls_until_it):
        options = {"armed": True, "guards": trainkeep.Guards(on_repeat="skip")}
        train(run.directory, scale_at=calls_until_it, options=options)

    for calls in (7, 3):
        with pytest.raises(trainkeep.GuardTripped):
            train_with_a_bad_batch(calls)

    train_with_a_bad_batch(3)

    assert [each["status"] for each in run.verified()] == ["verified"] * 3


class Interfering(TrainerCallback):
    """Pins the first checkpoint, and later turns the weights to NaN."""

    def __init__(self, run):
        self.run = run

    def on_step_begin(self, args, state, control, model, **given):
        if state.global_step == 3:
            self.run.server.wait_until(self.run.checkpoints)
            first = self.run.checkpoints()[0]["id"]
            self.run.server.patch(f"checkpoints/{first}/", {"pinned": True}).raise_for_status()
        if state.global_step == 12:
            model.register_state_dict_post_hook(spoil_what_is_saved)
        self.run.verified()


def spoil_what_is_saved(model, weights, *_):
    """NaN in the live weights would stop the job."""
    weights.update({name: each * float("nan") for name, each in weights.items()})


def test_rotation_spares_what_is_pinned_and_the_last_safe_checkpoints(run):
    keep = trainkeep.TransformersCallback()
    trainer = make_trainer(run.directory, keep, steps=22, save_steps=2, save_total_limit=3)
    trainer.add_callback(Interfering(run))

    trainer.train(resume_from_checkpoint=keep.resume(trainer))

    on_disk = sorted(int(each.name[11:]) for each in run.directory.glob("checkpoint-*"))
    assert on_disk == [2, 8, 10, 12, 18, 20, 22]
    assert [each["step"] for each in run.verified() if each["status"] != "deleted"] == on_disk
    assert run.server.get(f"runs/{run.name}/resume/").json()["checkpoint"]["step"] == 12
    assert trainer.args.save_total_limit == 3
