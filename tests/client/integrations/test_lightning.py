"""The Lightning callback, inside the test process."""

import os
import signal
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision, TorchCheckpointIO
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.loop import loss_of, make_parts, spike_at
from tests.support.waiting import wait_until
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import unwrap
from trainkeep.examples.tiny_model import weights_digest


class Model(lightning.LightningModule):
    def __init__(self, spoil, fused):
        super().__init__()
        self.layers, self.spoil, self.fused = unwrap(make_parts().model), spoil, fused

    def training_step(self, batch):
        return self.spoil(self.global_step + 1, loss_of(self.layers, batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2, fused=self.fused)


def fit(
    directory,
    epochs,
    *,
    loader=StatefulDataLoader,
    spoil=None,
    saver=None,
    plugins=None,
    savers=(),
    fused=False,
    **options,
):
    model = Model(spoil or spike_at(), fused)
    checkpoints = ModelCheckpoint(
        directory, **(saver or {"every_n_train_steps": 4, "save_top_k": -1})
    )
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[trainkeep.LightningCallback(**options), checkpoints, *savers],
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)),
        strategy="ddp" if "WORLD_SIZE" in os.environ else "auto",
        plugins=plugins,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader(torch.randn(48, 4), batch_size=8, shuffle=True))
    return weights_digest(model)


@pytest.mark.parametrize(
    ("loader", "saver", "stop"),
    [
        (StatefulDataLoader, None, 9),
        (StatefulDataLoader, None, 13),
        (StatefulDataLoader, {"save_top_k": -1}, 12),
        (DataLoader, {"save_top_k": -1}, 12),
    ],
    ids=["mid-epoch", "last-batch", "epoch-end", "epoch-end-plain-loader"],
)
def test_a_resume_is_exact(tmp_path, loader, saver, stop):
    def crash(step, loss):
        return loss if step <= stop else 1 / 0

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "cut", 3, loader=loader, saver=saver, spoil=crash)

    resumed = fit(tmp_path / "cut", 3, loader=loader, saver=saver)

    assert resumed == fit(tmp_path / "whole", 3, loader=loader, saver=saver)


@pytest.mark.parametrize("in_background", [False, True])
def test_rotated_and_overwritten_files_are_deleted_not_lost(run, in_background):
    plugins = [AsyncCheckpointIO()] if in_background else None
    fit(run.directory, 2, saver={"every_n_train_steps": 4, "save_last": True}, plugins=plugins)

    def statuses():
        return sorted((each["step"], each["status"]) for each in run.verified())

    assert statuses() == [(4, "deleted")] * 2 + [(8, "deleted")] * 2 + [(12, "verified")] * 2
    assert run.refusals() == []


def test_an_armed_trip_stops_fit_and_a_repeat_is_skipped(run):
    options = {"spoil": spike_at(15), "armed": True, "guards": trainkeep.Guards(on_repeat="skip")}
    for expected in ("rolls back", "skips those batches"):
        with pytest.raises(trainkeep.GuardTripped, match=expected):
            fit(run.directory, 3, **options)

    fit(run.directory, 3, **options)

    assert [each["reason"] for each in run.attempts()] == ["failed", "failed", "completed"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert [each["step"] for each in run.checkpoints()] == [4, 8, 12, 16]


def test_a_weights_only_checkpoint_is_never_the_resume_point(run):
    for epochs in (1, 3):
        export = ModelCheckpoint(run.directory / "best", save_weights_only=True)
        fit(run.directory, epochs, savers=[export])

    assert [each["step"] for each in run.checkpoints()] == [4, 8, 12, 16]
    assert list(run.directory.glob("best/*.ckpt")) and run.refusals() == []


def test_gradients_that_a_fused_optimizer_will_unscale_trip_nothing(tmp_path):
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**12))
    guards = trainkeep.Guards(max_grad_norm=100)

    fit(tmp_path, 1, plugins=[scaled], fused=True, armed=True, guards=guards)


class Stream(torch.utils.data.IterableDataset):
    """Its position means nothing on another rank."""

    def __init__(self):
        self.position = 1000 * torch.distributed.get_rank()

    def __len__(self):
        return 80

    def __iter__(self):
        while self.position % 1000 < 80:
            self.position += 1
            yield torch.arange(4.0).add(self.position).sin()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class EndlessStream(torch.utils.data.IterableDataset):
    position = 0
    state_dict, load_state_dict = Stream.state_dict, Stream.load_state_dict

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.arange(4.0).add(self.position).sin()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_batch_that_lightning_read_ahead_of_a_stream_is_not_lost(tmp_path, workers):
    def losses(directory, stop):
        def crash(step, loss):
            seen[step] = loss.item()
            return loss if step < stop else 1 / 0

        seen, stream = {}, StatefulDataLoader(EndlessStream(), 8, num_workers=workers)
        with pytest.raises(ZeroDivisionError):
            fit(directory, 1, loader=lambda *_, **__: stream, spoil=crash)
        return seen

    cut = losses(tmp_path / "cut", 5) | losses(tmp_path / "cut", 9) | losses(tmp_path / "cut", 11)

    assert cut == losses(tmp_path / "whole", 11)


def fit_a_stream(directory, stop):
    def crash(step, loss):
        return loss if step <= stop else 1 / 0

    def stream(*_, **__):
        return StatefulDataLoader(Stream(), 8)

    print("final weights", fit(directory, 1, loader=stream, spoil=crash))


def test_each_rank_gets_back_its_own_loader(tmp_path, launch):
    launch(fit_a_stream, tmp_path / "cut", 6, ranks=2).wait(1)

    resumed = launch(fit_a_stream, tmp_path / "cut", 99, ranks=2).wait()

    assert resumed.digest == launch(fit_a_stream, tmp_path / "whole", 99, ranks=2).wait().digest


def fit_with_a_late_writer(directory):
    """Rank 0 writes only once rank 1 has looked for files of its own."""
    looked, post = f"{directory}.looked", Ranks.post

    def post_and_tell(self, *arguments):
        post(self, *arguments)
        if not self.is_first and "written" not in arguments[0]:
            Path(looked).touch()

    class Late(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            wait_until(Path(looked).exists, 240)
            super().save_checkpoint(*arguments, **options)

    Ranks.post = post_and_tell
    fit(directory, 2, plugins=[AsyncCheckpointIO(Late())])


def test_a_rank_that_writes_nothing_does_not_miss_a_background_write(run, launch):
    launch(fit_with_a_late_writer, run.directory, ranks=2).wait()

    assert [(each["step"], each["status"]) for each in run.verified()] == [(4, "verified")]


class SpoilsSavesAfterStep8(lightning.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        weights = checkpoint["state_dict"]
        if trainer.global_step > 8:
            weights.update({name: each * float("nan") for name, each in weights.items()})


def test_rotation_spares_the_last_safe_checkpoint(run):
    def await_verdicts(step, loss):
        run.verified()
        return loss

    saver = {"every_n_train_steps": 4, "save_top_k": 1}
    fit(run.directory, 4, spoil=await_verdicts, saver=saver, savers=[SpoilsSavesAfterStep8()])

    kept = [each for each in run.verified() if each["status"] != "deleted"]
    assert [each["status"] for each in kept] == ["verified", "corrupt"]
    assert kept[0]["step"] == 8
    assert sorted(map(str, run.directory.glob("*.ckpt"))) == sorted(each["uri"] for each in kept)
