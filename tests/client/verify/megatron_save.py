"""Saves a tiny checkpoint with megatron-core, on the CPU: python megatron_save.py DIRECTORY

The optimizer's shards are named and cut as its distributed optimizer does, which needs a GPU.
"""

import argparse
import signal
import sys
from pathlib import Path

import torch

BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"


def state(iteration, second_parameter):
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    def shard(kind, data, offset):
        key = f"{BUCKET}.bucket_idx_0.{kind}"
        return ShardedTensor(key, data, data.dtype, data.shape, (256,), (offset,), None)

    padding = torch.tensor([-3.0, float("nan")] * 14)
    pieces = {0: torch.rand(100), 100: padding, 128: second_parameter, 136: torch.rand(120)}
    weight = ShardedTensor.from_rank_offsets("decoder.linear_fc1.weight", torch.randn(8, 8))
    return {
        "args": argparse.Namespace(
            exit_signal=signal.SIGTERM, tensor_model_parallel_size=1, consumed_train_samples=800
        ),
        "iteration": iteration,
        "model": {"weight": weight},
        "rng_state": ShardedObject("rng_state", [torch.get_rng_state()], (1, 1), (0, 0)),
        "opt_param_scheduler": {"num_steps": 800},
        "optimizer": [
            {kind: shard(kind, data, offset) for kind in ("param", "exp_avg", "exp_avg_sq")}
            for offset, data in pieces.items()
        ],
    }


def main(root):
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    def save(content, name):
        (root / name).mkdir(parents=True)
        dist_checkpointing.save(content, str(root / name))

    save(state(100, torch.rand(8)), "common_file/iter_0000100")
    save(state(100, torch.full((8,), float("nan"))), "diverged/iter_0000100")
    # Megatron-LM's main branch saves this entry, where the released megatron-core writes common.pt.
    content = state(100, torch.rand(8))
    common = {key: content.pop(key) for key in ("args", "iteration", "opt_param_scheduler")}
    content["common_state"] = ShardedObject("common_state", common, (1,), (0,))
    save(content, "common_state/iter_0000100")
    (root / "common_state/iter_0000100/common.pt").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
