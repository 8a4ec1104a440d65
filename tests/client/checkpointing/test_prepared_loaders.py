"""Loaders that Accelerate has prepared resume exactly, on one process and on two."""

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.positions import (
    Noisy,
    Stream,
    assert_exact,
    attempt,
    own_generator,
    seed_everything,
    step_on,
)

STOPS = [0, 2, 2, 5, 9, "epoch", 14]


def preparing(make_loader, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    return lambda: accelerator.prepare(make_loader())


def check_every_kind(size, directory):
    length = 18 * size  # Five batches of 4 for each rank, the last one short.
    loaders = {
        "shuffled": lambda: DataLoader(Noisy(length), 4, shuffle=True),
        "own generator": lambda: DataLoader(range(length), 4, True, generator=own_generator()),
        "torchdata's": lambda: StatefulDataLoader(range(length), 4, shuffle=True),
        "weighted": lambda: DataLoader(
            range(length), 4, sampler=WeightedRandomSampler([1.0] * length, length)
        ),
    }
    others = [("shuffled", True, True), ("own generator", False, True), ("weighted", False, False)]
    for name, stateful, seedable in [*((name, True, False) for name in loaders), *others]:
        print(name, stateful, seedable)
        options = {"use_stateful_dataloader": stateful, "use_seedable_sampler": seedable}
        assert_exact(preparing(loaders[name], **options), STOPS)
    for stateful, option in [(True, "dispatch"), (False, "dispatch"), (False, "split")]:
        print(stateful, option)
        options = {"use_stateful_dataloader": stateful, f"{option}_batches": True}
        assert_exact(preparing(loaders["shuffled"], **options), STOPS, steps=22)
    for dispatched in (True, False):
        print("stream", dispatched)
        options = {"use_stateful_dataloader": True, "dispatch_batches": dispatched}
        assert_exact(preparing(lambda: DataLoader(Stream(20 * size), 4), **options), STOPS)
    forking = {"num_workers": 1, "multiprocessing_context": "fork"}
    make = preparing(
        lambda: DataLoader(range(length), 4, True, **forking), use_stateful_dataloader=True
    )
    assert_exact(make, [2, 5], steps=7, expected=attempt(make, None, 7)[0])
    for seedable in (True, False):
        options = {"use_stateful_dataloader": True, "use_seedable_sampler": seedable}
        check_own_loop(preparing(loaders["shuffled"], **options), directory / str(seedable))
    print("all exact")


def check_own_loop(make_loader, directory):
    def train(where, steps):
        seed_everything()
        loader, seen = make_loader(), []
        with trainkeep.start(where, torch.nn.Linear(1, 1), loader=loader) as session:
            while True:
                for batch in loader:
                    seen.append((step_on(batch), loader.end_of_dataloader))
                    session.end_step()
                    if session.step == steps:
                        session.save()
                        return seen

    cut = [each for steps in (2, 5, 11) for each in train(directory / "cut", steps)]

    assert cut == train(directory / "whole", 11)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_prepared_loader_resumes_exactly(tmp_path, launch, size):
    job = launch(check_every_kind, size, tmp_path / "run", ranks=size).wait()

    assert job.output.count("all exact") == size
