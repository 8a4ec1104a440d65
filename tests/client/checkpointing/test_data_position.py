"""Every kind of loader goes on with the batches, and the random numbers, that it would have had."""

import logging
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import trainkeep
from tests.client.positions import (
    Counted,
    Noisy,
    Stream,
    assert_exact,
    attempt,
    own_generator,
    seed_everything,
    uninterrupted,
)

DATA = range(18)  # Five batches of 4, the last one short.
STOPS = [0, 2, 2, 3, 5, 9, "epoch", 14]


class Eager(Sampler):
    """It draws whenever it is asked for an iterator, which a loader does several times."""

    def __iter__(self):
        return iter(np.random.permutation(18))


class AsItGoes(Sampler):
    """It draws from a generator that the training step uses too."""

    def __iter__(self):
        return (random.randrange(18) for _ in range(18))


class CountsEpochs(Sampler):
    def __init__(self):
        self.epoch, self.shuffler = 0, np.random.default_rng(5)

    def __iter__(self):
        self.epoch += 1
        yield from np.roll(self.shuffler.permutation(18), self.epoch).tolist()


class KeepsItsPlace(Sampler):
    """Its state has the generator as it was before the epoch. It draws again when asked."""

    def __init__(self):
        self.generator, self.taken = own_generator(), 0
        self.before = self.generator.get_state()

    def __iter__(self):
        self.before = self.generator.get_state()
        for index in torch.randperm(18, generator=self.generator).tolist()[self.taken :]:
            self.taken += 1
            yield index
        self.before, self.taken = self.generator.get_state(), 0

    def state_dict(self):
        return {"before": self.before, "taken": self.taken}

    def load_state_dict(self, state):
        self.generator.set_state(state["before"])
        self.taken = state["taken"]


SAMPLERS = {
    "random": lambda: RandomSampler(DATA),
    "random, own generator": lambda: RandomSampler(DATA, generator=own_generator()),
    "with replacement": lambda: RandomSampler(DATA, True, 18, own_generator()),
    "weighted": lambda: WeightedRandomSampler(range(1, 19), 18),
    "weighted, own generator": lambda: WeightedRandomSampler(
        range(1, 19), 18, generator=own_generator()
    ),
    "subset": lambda: SubsetRandomSampler(DATA),
    "distributed": lambda: DistributedSampler(DATA, 1, 0),
    "eager": Eager,
    "as it goes": AsItGoes,
    "counts epochs": CountsEpochs,
}


@pytest.mark.parametrize("kind", [StatefulDataLoader, DataLoader])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_without_state_resumes_exactly(sampler, kind):
    assert_exact(lambda: kind(Noisy(18), 4, sampler=SAMPLERS[sampler]()), STOPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sampler", "options"),
    [
        (StatefulDataLoader, "random", {}),
        (StatefulDataLoader, "weighted, own generator", {"persistent_workers": True}),
        (StatefulDataLoader, "as it goes", {"snapshot_every_n_steps": 2}),
        (DataLoader, "as it goes", {}),
        (DataLoader, "eager", {"persistent_workers": True}),
    ],
)
def test_it_does_so_while_workers_read_ahead(kind, sampler, options):
    def make():
        return kind(DATA, 4, sampler=SAMPLERS[sampler](), num_workers=1, **options)

    assert_exact(make, [1, 3, 5, "epoch"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(DATA, 4, shuffle=True, generator=own_generator()),
        lambda: StatefulDataLoader(DATA, 4, shuffle=True, generator=own_generator()),
        lambda: StatefulDataLoader(DATA, 4, sampler=StatefulDistributedSampler(DATA, 1, 0)),
        lambda: StatefulDataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 4, False)),
        lambda: StatefulDataLoader(
            torch.arange(18), None, sampler=BatchSampler(RandomSampler(DATA), 4, False)
        ),
        lambda: StatefulDataLoader(Counted(18), 4, sampler=RandomSampler(DATA)),
        lambda: StatefulDataLoader(Stream(18), 4),
    ],
)
def test_other_arrangements_resume_exactly(make):
    assert_exact(make, STOPS)


def test_a_sampler_with_a_state_keeps_its_generator_where_it_puts_it():
    assert_exact(lambda: StatefulDataLoader(DATA, 4, sampler=KeepsItsPlace()), [2, 3, 7])


def test_a_stream_that_shuffles_as_it_begins_resumes_exactly():
    class Shuffled(IterableDataset):
        def __iter__(self):
            return iter(random.sample(DATA, 18))

    assert_exact(lambda: StatefulDataLoader(Shuffled(), 4), STOPS)


@pytest.mark.slow
def test_a_stream_without_state_is_skipped_as_far_at_the_second_resume():
    class Split(IterableDataset):
        def __iter__(self):
            return iter(DATA[torch.utils.data.get_worker_info().id :: 2])

    assert_exact(lambda: StatefulDataLoader(Split(), 2, num_workers=2), [1, 3], steps=8)


def test_a_session_resumes_a_random_sampler_twice(tmp_path):
    def train(directory, steps):
        seed_everything()
        loader = StatefulDataLoader(DATA, 4, sampler=RandomSampler(DATA))
        with trainkeep.start(directory, torch.nn.Linear(1, 1), loader=loader) as session:
            seen = []
            for batch in session.batches(steps=steps):
                seen.append((batch.tolist(), torch.rand(()).item()))
                session.end_step()
            session.save()
        return seen

    cut = [each for steps in (2, 5, 7, 12) for each in train(tmp_path / "cut", steps)]

    assert cut == train(tmp_path / "whole", 12)


def test_a_script_with_its_own_epoch_loop_resumes_in_mid_epoch(tmp_path):
    def train(directory, steps):
        seed_everything()
        loader, seen = StatefulDataLoader(DATA, 4, sampler=RandomSampler(DATA)), []
        with trainkeep.start(directory, torch.nn.Linear(1, 1), loader=loader) as session:
            while True:
                for batch in loader:
                    seen.append((batch.tolist(), torch.rand(()).item()))
                    session.end_step()
                    if session.step == steps:
                        session.save()
                        return seen

    cut = [each for steps in (2, 5, 7, 12) for each in train(tmp_path / "cut", steps)]

    assert cut == train(tmp_path / "whole", 12)


@pytest.mark.parametrize("kind", [StatefulDataLoader, DataLoader])
@pytest.mark.parametrize("save_every", [None, 5], ids=["between epochs", "at the last batch"])
def test_a_loop_that_starts_at_the_sessions_epoch_repeats_none(tmp_path, kind, save_every):
    def train(directory, epochs):
        loader, seen = kind(DATA, 4, sampler=DistributedSampler(DATA, 1, 0)), []
        model = torch.nn.Linear(1, 1)
        with trainkeep.start(directory, model, loader=loader, save_every=save_every) as session:
            for epoch in range(session.epoch, epochs):
                loader.sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append(batch.tolist())
                    session.end_step()
            session.save()
        return seen

    cut = [each for epochs in (1, 1, 3) for each in train(tmp_path / "cut", epochs)]

    assert cut == train(tmp_path / "whole", 3)


def test_a_pass_over_a_plain_loader_for_evaluation_does_not_move_the_position():
    def make():
        return DataLoader(DATA, 4, shuffle=True)

    seen, state = attempt(make, None, 2, before_saving=list)
    rest, _ = attempt(make, state, 5)

    assert sorted(index for batch, _ in seen + rest for index in batch) == list(DATA)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: DistributedSampler(DATA, 1, 0, seed=1), "does not begin the epoch with the same"),
        (lambda: list(DistributedSampler(DATA, 1, 0))[:8], "ends the epoch before"),
    ],
)
def test_a_sampler_that_gives_another_order_is_refused(other, cause):
    _, state = attempt(lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 1, 0)), None, 3)

    with pytest.raises(trainkeep.StateMismatch, match=cause) as raised:
        attempt(lambda: DataLoader(DATA, 4, sampler=other()), state, 5)

    assert raised.value.part == "data"


def test_a_pass_of_the_scripts_own_in_mid_epoch_is_told_at_the_save_and_refused_later(caplog):
    def make():
        return StatefulDataLoader(DATA, 4, shuffle=True)

    _, state = attempt(make, None, 2, before_saving=list)
    assert "will be refused" in caplog.text

    with pytest.raises(trainkeep.StateMismatch, match="second loader") as raised:
        attempt(make, state, 5)

    assert raised.value.part == "data"


def test_a_position_that_release_1_0_saved_still_loads():
    def make():
        return StatefulDataLoader(DATA, 4, shuffle=True, generator=own_generator())

    seen, state = attempt(make, None, 2)
    position = state["position"]
    position["generator"] = position.pop("generators")["loader.generator"]
    del position["iterator"]

    assert seen + attempt(make, state, 12)[0] == uninterrupted(make, 12)


def test_a_plain_loader_of_a_stream_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        attempt(lambda: DataLoader(DATA, 4), None, 1)
        assert not caplog.text
        attempt(lambda: DataLoader(Stream(18), 4), None, 1)

    assert "a resume begins its epoch again" in caplog.text
