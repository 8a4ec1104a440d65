"""The Lightning callback under Slurm's variables. A script stands in for `scontrol`."""

import os
import shutil
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.loop import loss_of, make_parts
from trainkeep.distributed.sharding import unwrap
from trainkeep.examples.tiny_model import weights_digest


class Model(lightning.LightningModule):
    """`signals` are sent between the backward pass and the update of those steps."""

    def __init__(self, signals):
        super().__init__()
        self.layers, self.signals = unwrap(make_parts().model), signals

    def on_train_start(self):
        print(f"from step {self.global_step}")

    def training_step(self, batch):
        return loss_of(self.layers, torch.nn.functional.dropout(batch, 0.1))

    def on_before_optimizer_step(self, optimizer):
        number = self.signals.get(self.global_step + 1)
        if number == signal.SIGKILL:
            self.trainer.callbacks[0]._job.saver.wait()
        if number and self.global_rank == self.trainer.world_size - 1:
            signal.raise_signal(number)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def fit(directory, root, signals, steps=70, callbacks=(), ckpt_path=None):
    ranks, model = int(os.environ.get("WORLD_SIZE", 1)), Model(signals)
    saver = ModelCheckpoint(directory, every_n_train_steps=20, save_top_k=-1)
    trainer = lightning.Trainer(
        max_steps=steps,
        default_root_dir=root,
        callbacks=[trainkeep.LightningCallback(), saver, *callbacks],
        plugins=[SLURMEnvironment()] if ranks > 1 else None,
        num_nodes=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, StatefulDataLoader(torch.randn(800, 4), 8), ckpt_path=ckpt_path)
    print("final weights", weights_digest(model))
    return trainer


@pytest.fixture
def requeues(tmp_path, monkeypatch):
    """The file in which `scontrol` notes the requeues that it is asked for."""
    (script := tmp_path / "bin/scontrol").parent.mkdir()
    script.write_text(f'#!/bin/sh\n[ "$1" = requeue ] && echo "$2" >> {tmp_path}/requeues\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    place = {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in {"JOB_ID": "7", "JOB_NAME": "fit", **place}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return tmp_path / "requeues"


def test_the_save_on_slurms_warning_is_registered_and_resumes_exactly(
    run, launch, requeues, tmp_path, monkeypatch
):
    place = (run.directory, tmp_path / "root")
    launch(fit, *place, {15: signal.SIGUSR1, 18: signal.SIGKILL}).wait(-signal.SIGKILL)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    second = launch(fit, *place, {63: signal.SIGKILL}).wait(-signal.SIGKILL)
    third = launch(fit, *place, {}).wait()

    assert requeues.read_text() == "7\n"
    assert "from step 15\n" in second.output and "from step 60\n" in third.output
    saved = [(each["step"], each["status"]) for each in run.verified()]
    assert saved == [(step, "verified") for step in (15, 20, 40, 60)]
    monkeypatch.delenv("TRAINKEEP_URL")
    assert third.digest == launch(fit, tmp_path / "whole", tmp_path / "root", {}).wait().digest


def fit_as_a_task(*arguments):
    rank, count = os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(SLURM_NTASKS=count, SLURM_PROCID=rank, SLURM_NODEID=rank)
    os.environ["SLURM_NTASKS_PER_NODE"] = "1"
    fit(*arguments)


def test_ranks_save_at_one_step_though_the_warning_reached_only_one(
    run, launch, requeues, tmp_path
):
    launch(fit_as_a_task, run.directory, tmp_path, {3: signal.SIGUSR1}, 5, ranks=2).wait()

    assert [(each["step"], each["status"]) for each in run.verified()] == [(3, "verified")]
    assert requeues.read_text() == "7\n"


@pytest.mark.parametrize("name", ["hpc_ckpt_1.ckpt", "on_exception.ckpt"])
def test_lightnings_own_pick_yields_to_the_registry_and_the_users_does_not(
    run, requeues, tmp_path, capsys, name
):
    def start(directory, steps, **options):
        fallback = [OnExceptionCheckpoint(tmp_path)] if "exception" in name else []
        trainer = fit(directory, tmp_path, {}, steps, fallback, **options)
        return trainer, capsys.readouterr().out.splitlines()[0]

    start(run.directory, 20)[0].save_checkpoint(old := tmp_path / "old")
    start(run.directory, 40)
    shutil.copy(old, tmp_path / name)

    assert start(run.directory, 41)[1] == "from step 40"
    shutil.copy(old, tmp_path / name)  # Lightning removes the one for exceptions.
    assert start(run.directory, 21, ckpt_path=str(tmp_path / name))[1] == "from step 20"


def test_a_new_run_neither_loads_nor_ignores_lightnings_own_pick(run, requeues, tmp_path):
    (tmp_path / "hpc_ckpt_3.ckpt").touch()

    with pytest.raises(trainkeep.ResumeError, match="hpc_ckpt_3.ckpt exists"):
        fit(run.directory, tmp_path, {})
