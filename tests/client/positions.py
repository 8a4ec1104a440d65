"""Stops and resumes a data position alone, with no model and no files."""

import io
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from trainkeep.checkpointing.global_position import position_in
from trainkeep.checkpointing.rng import capture_rng, restore_rng
from trainkeep.checkpointing.torch_files import portable
from trainkeep.distributed.ranks import Ranks


class Noisy(Dataset):
    """Its augmentation draws from the global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + torch.rand(()).item() / 2


class Counted(Noisy):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + 100 * self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Stream(IterableDataset):
    def __init__(self, length):
        self.length, self.next = length, 0

    def __iter__(self):
        while self.next < self.length:
            self.next += 1
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def own_generator():
    return torch.Generator().manual_seed(7)


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def step_on(batch):
    return batch.tolist(), (random.random(), np.random.rand(), torch.rand(()).item())


def refuse(mismatch):
    raise mismatch


def attempt(make_loader, saved, stop, before_saving=None):
    """Go on from `saved` to the step `stop`, or with "epoch" until the loader has run out."""
    seed_everything()
    ranks, loader, step, seen = Ranks(), make_loader(), 0, []
    position = position_in(loader, ranks, None)
    if saved:
        step = saved["step"]
        position.restore(saved["position"], step, ranks.size, refuse)
        restore_rng(saved["rng"])
    batches = position.draw(position.epoch + 1 if stop == "epoch" else None)
    while step != stop and (batch := next(batches, None)) is not None:
        seen.append(step_on(batch))
        step += 1
    if before_saving:
        before_saving(loader)
    state, file = {"step": step, "position": position.state_dict()}, io.BytesIO()
    torch.save(portable({**state, "rng": capture_rng()}, copy=False), file)
    file.seek(0)
    return seen, torch.load(file, weights_only=True)


def uninterrupted(make_loader, steps):
    """What a loop without trainkeep gets."""
    seed_everything()
    loader, seen = make_loader(), []
    for epoch in range(steps):
        for holder in (loader.sampler, loader.batch_sampler):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        for batch in loader:
            seen.append(step_on(batch))
            if len(seen) == steps:
                return seen
    return seen


def assert_exact(make_loader, stops, steps=17, expected=None):
    seen, state = [], None
    for stop in [*stops, steps]:
        more, state = attempt(make_loader, state, stop)
        seen += more
    expected = expected or uninterrupted(make_loader, steps)
    assert seen == expected, [(a, b) for a, b in zip(seen, expected, strict=True) if a != b][:1]
