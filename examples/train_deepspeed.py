"""Train a small transformer with DeepSpeed. Kill it and start it again: it ends the same.

torchrun --nproc-per-node 2 examples/train_deepspeed.py --output-dir checkpoints --stage 3
"""

import argparse

import deepspeed
import torch

import trainkeep
from trainkeep.examples.tiny_model import Progressions, TinyTransformer, weights_digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--stage", type=int, default=2, choices=range(4), help="of ZeRO")
    parser.add_argument("--local_rank", type=int, help="the deepspeed launcher passes it")
    args = parser.parse_args()

    if not torch.cuda.is_available():  # Or DeepSpeed first compiles an extension for the CPU.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)  # Each rank drops out other units. The weights come from rank 0.
    model = TinyTransformer()
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
        config={
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 1.0,
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2}},
            "zero_optimization": {
                "stage": args.stage,
                # The default buckets take gigabytes.
                "reduce_bucket_size": 100_000,
                "allgather_bucket_size": 100_000,
            },
        },
    )
    loader = engine.deepspeed_io(Progressions(), pin_memory=False, num_local_io_workers=0)

    with trainkeep.start(
        args.output_dir, engine, optimizer, scheduler, loader, save_every=args.save_every
    ) as session:
        if rank == 0:
            print(f"starting at step {session.step}")
        for batch in session.batches(steps=args.steps):
            loss = engine(batch.to(engine.device))
            engine.backward(loss)
            engine.step()
            session.end_step(loss)

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if rank == 0:
            print(f"final weights sha256:{weights_digest(model)}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
