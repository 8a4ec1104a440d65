"""A plain training loop, small enough to run hundreds of times inside the test process."""

import os
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from trainkeep.examples.tiny_model import weights_digest


@dataclass
class Parts:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: object
    loader: object

    def start(self, directory, **options):
        return trainkeep.start(
            directory, self.model, self.optimizer, self.scheduler, self.loader, **options
        )


def make_parts(seed=0, samples=44, **loader_options):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2)]
    model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(16, 1))
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(seed + 1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    options = {"batch_size": 8, "shuffle": True, **loader_options}
    return Parts(
        model, optimizer, scheduler, StatefulDataLoader(torch.randn(samples, 4), **options)
    )


def loss_of(model, batch):
    """It draws from all three global generators."""
    noisy = batch + 0.01 * (random.random() + np.random.rand())
    return (model(noisy).squeeze(1) - batch.sum(1)).square().mean() + 0.5


def take_steps(session, parts, steps, spoil=None):
    """`spoil(step, loss)` returns the loss to use."""
    for batch in session.batches(steps=steps):
        loss = loss_of(parts.model, batch)
        if spoil:
            loss = spoil(session.step + 1, loss)
        loss.backward()
        parts.optimizer.step()
        parts.scheduler.step()
        parts.optimizer.zero_grad()
        session.end_step(loss)


@dataclass
class Result:
    first_step: int
    digest: str


def train(directory, steps, *, parts=None, spoil=None, save_every=5, **options):
    parts = parts or make_parts()
    with parts.start(directory, save_every=save_every, **options) as session:
        first_step = session.step
        take_steps(session, parts, steps, spoil)
    return Result(first_step, weights_digest(parts.model))


def spike_at(*steps):
    """The gradient explodes with the loss, which trips a guard at once."""
    return lambda step, loss: loss * 1e6 if step in steps else loss


def flip_a_byte(path):
    """As bit rot does it: the size and the time of modification stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
