"""Train a small transformer, deterministically. Kill it and start it again: it ends the same.

python -m trainkeep.examples.tiny_transformer --output-dir checkpoints
torchrun --nproc-per-node 2 -m trainkeep.examples.tiny_transformer --output-dir sharded --fsdp
"""

import argparse
import logging
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import trainkeep
from trainkeep.examples.tiny_model import (
    Progressions,
    TinyTransformer,
    warm_up_then_decay,
    weights_digest,
)

BATCH_SIZE = 16


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--output-dir", required=True, help="where checkpoints go; a path or s3://")
    parser.add_argument("--steps", type=int, default=60, help="the step at which the run is done")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--pause", type=float, default=0.0, metavar="SECONDS", help="sleep in each step"
    )
    parser.add_argument("--log-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--heartbeat", type=float, default=5.0, metavar="SECONDS")
    parser.add_argument("--armed", action="store_true", help="let a guard stop the job")
    parser.add_argument("--rotate", action="store_true", help="delete what retention does not keep")
    parser.add_argument(
        "--fsdp", action="store_true", help="under torchrun: shard, in place of DDP"
    )
    parser.add_argument(
        "--global-batch-size", type=int, metavar="N", help="so that it resumes on any world size"
    )
    parser.add_argument("--async-save", action="store_true", help="write files in the background")
    return parser


def train(args: argparse.Namespace, device: torch.device, rank: int, world_size: int) -> None:
    torch.manual_seed(args.seed)
    model = parallelize(TinyTransformer().to(device), device, fsdp=args.fsdp)
    torch.manual_seed(args.seed * 1000 + rank)  # Each rank drops out other units.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    corpus = Progressions()
    shares = None
    if args.global_batch_size:
        shares = trainkeep.GlobalBatchSampler(corpus, args.global_batch_size, seed=args.seed)
        loader = StatefulDataLoader(corpus, batch_sampler=shares)
    else:
        sampler = StatefulDistributedSampler(corpus, world_size, rank, shuffle=True, seed=args.seed)
        loader = StatefulDataLoader(corpus, BATCH_SIZE, sampler=sampler)

    with trainkeep.start(
        args.output_dir,
        model,
        optimizer,
        scheduler,
        loader,
        save_every=args.save_every,
        global_batch_size=args.global_batch_size or BATCH_SIZE * world_size,
        armed=args.armed,
        rotate=args.rotate,
        async_save=args.async_save,
        heartbeat_seconds=args.heartbeat,
    ) as session:
        if rank == 0:
            origin = f" from {session.resumed_from}" if session.resumed_from else ""
            print(f"starting at step {session.step}{origin}", flush=True)
        for batch in session.batches(steps=args.steps):
            time.sleep(args.pause)
            loss = model(batch.to(device))
            if shares is not None:
                loss = loss * shares.loss_weight
            loss.backward()
            grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            session.end_step(loss, grad_norm=grad_norm)
            if rank == 0 and session.step % args.log_every == 0:
                print(f"step {session.step} loss {loss.item():.4f}", flush=True)

    digest = weights_digest(model)
    if rank == 0:
        print(f"final weights sha256:{digest}", flush=True)


def parallelize(model: TinyTransformer, device: torch.device, *, fsdp: bool) -> torch.nn.Module:
    if not dist.is_initialized():
        return model
    if not fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def choose_device() -> torch.device:
    """A GPU for each local rank if there are enough, else the CPU."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def main() -> int:
    args = make_parser().parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    warnings.filterwarnings("ignore", message="'set_vital' is deprecated")  # Inside torchdata.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # The same as use_deterministic_algorithms(True), without its import of the compiler.
    torch.set_deterministic_debug_mode("error")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # The order of a sum depends on the number of threads.
    device = choose_device()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device, rank, world_size)
    except trainkeep.TrainkeepError as error:
        print(f"trainkeep: {error}", file=sys.stderr)
        return 1
    if world_size > 1:
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
