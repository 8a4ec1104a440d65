"""Small real checkpoints, and ways to ask what the verifier makes of them."""

import random
import tarfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from trainkeep.verify import verify_checkpoint

FORMATS = ("zip", "legacy", "safetensors", "dcp")


def save(state, directory, format="zip"):
    """Write `state` as the only checkpoint in `directory`, and return the file with the data."""
    directory.mkdir(parents=True, exist_ok=True)
    if format == "dcp":
        import torch.distributed.checkpoint as dcp

        dcp.save(state, checkpoint_id=directory, no_dist=True)
        return directory / "__0_0.distcp"
    if format == "safetensors":
        save_file(state, directory / "model.safetensors")
        return directory / "model.safetensors"
    torch.save(state, directory / "state.pt", _use_new_zipfile_serialization=format == "zip")
    return directory / "state.pt"


def orbax_saves(directory):
    """Unpack what `benchmarks/verify_corpus/orbax_saves.py` wrote with Orbax 0.12.13."""
    with tarfile.open(Path(__file__).with_name("orbax_saves.tar.gz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def alarms(report):
    """Errors and warnings, less what an exact resume would lack."""
    return [
        (finding.code, finding.tensor or finding.file)
        for finding in report.findings
        if finding.severity != "info" and not finding.code.startswith("resume_")
    ]


def alarms_at(uri, **options):
    return alarms(verify_checkpoint(uri, **options))


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def small_net():
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 8))


class Training:
    def __init__(self, model=None, optimizer=torch.optim.AdamW, **options):
        self.model = model or small_net()
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = optimizer(trained, **{"lr": 1e-3, **options})
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.step = 0

    def run(self, steps, batch=lambda: torch.randn(4, 64), accumulate=1):
        for _ in range(steps):
            (self.model(batch()) - 1).square().mean().backward()
            self.step += 1
            if self.step % accumulate == 0:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self

    def state(self, **extra):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "rng": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
            "step": self.step,
            **extra,
        }
