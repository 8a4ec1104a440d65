"""Train on two CPU ranks at each ZeRO stage, and save: python deepspeed_saves.py DIRECTORY

The saves of stages 1 to 3 are then converted to DeepSpeed's universal format.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal
from torch import nn

RANKS, STEPS = 2, (2, 40, 80)
RUNS = {f"stage{stage}_{kind}": (stage, kind) for stage in range(4) for kind in ("fp32", "bf16")}


def train(directory, stage, kind):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(200, 64), nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 9)
    )
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 1 + stage % 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
        "bf16": {"enabled": kind == "bf16"},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    torch.manual_seed(engine.global_rank)
    for step in STEPS:
        while engine.global_steps < step:
            engine.backward((engine(torch.randint(150, (4, 8))).float() - 1).square().mean())
            engine.step()
        engine.save_checkpoint(directory)


def on_rank(rank, root, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler.
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    deepspeed.init_distributed("gloo")
    for name, (stage, kind) in RUNS.items():
        train(root / name, stage, kind)


def convert(source, target):
    sys.argv = ["ds_to_universal", f"--input_folder={source}", f"--output_folder={target}"]
    sys.argv += ["--inject_missing_state", "--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(on_rank, (root, f"{scratch}/meeting"), RANKS)
    for name in ("stage1_bf16", "stage2_fp32", "stage3_bf16"):
        for step in STEPS:
            tag = f"global_step{step}"
            convert(root / name / tag, root / f"{name}_universal" / tag)
