"""A trainer that can resume on any number of ranks, and the same training in plain torch."""

import json
import os
import signal
import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import trainkeep

# An epoch is four batches of 7 and one of 2, which leaves a third rank without a sample.
SAMPLES, BATCH, STEPS = 30, 7, 13
TABLE = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def make_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)
    return torch.nn.Sequential(*layers).double()


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model, indices):
    return (model(TABLE[indices]) - TABLE[indices]).square().mean()


def uninterrupted():
    """The global batches and the last weights of one process that takes each batch whole."""
    model, sampler, batches = make_model(), trainkeep.GlobalBatchSampler(SAMPLES, BATCH), []
    optimizer, scheduler = make_optimizer(model)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches += sampler
    for indices in batches[:STEPS]:
        loss_of(model, indices).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return batches[:STEPS], list(model.parameters())


def train(directory, notes, is_sharded=False, at_step=None, workers=0, has_disk=False):
    """The last rank is killed after `at_step` steps, before the next one ends."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = make_model()
    if size > 1 and is_sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))
    elif size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, scheduler = make_optimizer(model)
    sampler = trainkeep.GlobalBatchSampler(SAMPLES, BATCH, micro_batch_size=2)
    forking = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(range(SAMPLES), batch_sampler=sampler, **forking)
    options = {"save_every": 2}
    if has_disk:  # A path that leads to another disk on each node.
        (disk := Path(notes, f"disk-{rank}")).mkdir(exist_ok=True)
        os.chdir(disk)
        options["fast_directory"] = "/proc/self/cwd/fast"
    with trainkeep.start(directory, model, optimizer, scheduler, loader, **options) as session:
        print(f"starts at {session.step}")
        log, taken, total = Path(notes, f"{session.step:02}-{rank}.jsonl"), [], 0
        for indices in session.batches(steps=STEPS):
            loss = loss_of(model, indices) * sampler.loss_weight
            loss.backward()
            total += loss.detach()
            taken += indices.tolist() if sampler.loss_weight else []
            if not sampler.ends_step:
                continue
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            with log.open("a") as file:
                print(json.dumps([session.step, taken]), file=file)
            if session.step == at_step:
                session._job.saver.wait()
                session._job.ranks.barrier()
            if session.step == at_step and rank == size - 1:
                print(os.environ.get("LAST_WORDS", ""), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            session.end_step(total)
            taken, total = [], 0
    weights = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    if rank == 0:
        torch.save(weights, Path(notes, "weights.pt"))


def assert_as_uninterrupted(notes):
    attempts = defaultdict(lambda: defaultdict(list))
    for log in sorted(notes.glob("*.jsonl")):
        for step, taken in map(json.loads, log.read_text().splitlines()):
            attempts[log.name[:2]][step] += taken
    standing = {step: batch for steps in attempts.values() for step, batch in steps.items()}
    batches, weights = uninterrupted()
    assert [standing[step] for step in range(STEPS)] == batches
    torch.testing.assert_close(torch.load(notes / "weights.pt"), weights, rtol=0, atol=1e-12)


if __name__ == "__main__":
    if (nodes := int(os.environ["NNODES"])) > 1:
        dist.init_process_group("gloo", rank=int(os.environ["NODE_RANK"]), world_size=nodes)
    train(*sys.argv[1:], at_step=3 if nodes > 1 else None)
