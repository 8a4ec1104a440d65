"""Train torchtitan's debug model, and save it with torchtitan: python torchtitan_saves.py DIRECTORY

The model, the optimizer, the schedule and the checkpoints are torchtitan's own. Its last save holds
only the weights. Its trainer needs a GPU, so the loop is written here.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# Triton's kernels and the logging of metrics and data are not used.
for unused in (
    "torchtitan.models.moe.kernels",
    "torch.utils.tensorboard",
    "datasets",
    "datasets.distributed",
):
    sys.modules[unused] = mock.Mock()

from torchtitan.components.checkpoint import CheckpointManager  # noqa: E402
from torchtitan.components.lr_scheduler import build_lr_schedulers  # noqa: E402
from torchtitan.components.optimizer import OptimizersContainer  # noqa: E402
from torchtitan.config import JobConfig  # noqa: E402
from torchtitan.models.llama3 import Transformer, llama3_args  # noqa: E402

STEPS = 60


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 32 * self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(directory, **options):
    model = Transformer(replace(llama3_args["debugmodel"], dim=64, n_layers=2, vocab_size=128))
    with torch.no_grad():
        model.init_weights()
    config, progress = JobConfig(), Progress()
    settings = {"lr": 8e-4, "betas": (0.9, 0.95), "weight_decay": 0.1, "fused": True}
    optimizers = OptimizersContainer([model], torch.optim.AdamW, settings)
    schedule = replace(config.lr_scheduler, warmup_steps=5)
    schedulers = build_lr_schedulers(optimizers, schedule, STEPS)
    saving = replace(config.checkpoint, enable=True, interval=20, keep_latest_k=0, **options)
    checkpointer = CheckpointManager(
        dataloader=None,
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        states={"train_state": progress},
        checkpoint_config=saving,
        sd_adapter=None,
        base_folder=str(directory),
    )
    for progress.step in range(1, STEPS + 1):
        tokens = torch.randint(128, (2, 16))
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()
        checkpointer.save(progress.step, last_step=progress.step == STEPS)
    checkpointer.close()


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(Path(sys.argv[1], "default"))
    train(Path(sys.argv[1], "exported_as_bf16"), export_dtype="bfloat16")
    train(Path(sys.argv[1], "full_last_save"), last_save_model_only=False)
