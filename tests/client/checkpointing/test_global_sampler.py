"""The global sampler's batches, and its position within one process."""

import itertools
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.positions import Counted, Noisy, Stream, assert_exact, attempt, seed_everything
from trainkeep import GlobalBatchSampler
from trainkeep.checkpointing.global_position import GlobalPosition


def steps_of(sampler):
    """An epoch, as a list for each step of its micro-batches and their weights."""
    loader = DataLoader(range(sampler.length), batch_sampler=sampler, collate_fn=list)
    position = GlobalPosition(loader, sampler, 1, None)
    steps = [[]]
    for batch in position.draw(1):
        steps[-1].append((batch, sampler.loss_weight))
        if sampler.ends_step:
            steps.append([])
    return steps[:-1]


@pytest.mark.parametrize(("length", "size"), [(1, 1), (5, 8), (24, 8), (25, 8), (47, 10)])
@pytest.mark.parametrize(("replicas", "micro"), [(1, 3), (2, None), (3, 1), (3, 2), (11, None)])
def test_any_number_of_ranks_take_the_same_global_batches(length, size, replicas, micro):
    whole = list(GlobalBatchSampler(length, size))
    options = {"micro_batch_size": micro, "num_replicas": replicas}
    samplers = [GlobalBatchSampler(length, size, rank=rank, **options) for rank in range(replicas)]

    by_rank = [steps_of(sampler) for sampler in samplers]

    assert sorted(itertools.chain(*whole)) == list(range(length))
    assert {len(each) for each in samplers} == {sum(map(len, by_rank[0]))}
    for batch, shares in zip(whole, zip(*by_rank, strict=True), strict=True):
        assert len({len(share) for share in shares}) == 1
        parts = list(itertools.chain(*shares))
        assert all(1 <= len(indices) <= (micro or size) for indices, _ in parts)
        assert [index for indices, weight in parts if weight for index in indices] == batch
        mean = sum(weight * sum(indices) / len(indices) for indices, weight in parts) / replicas
        assert mean == pytest.approx(sum(batch) / len(batch))


def test_without_a_shuffle_the_batches_are_in_order():
    sampler = GlobalBatchSampler(11, 5, shuffle=False, num_replicas=2, rank=1, micro_batch_size=2)
    dropping = GlobalBatchSampler(11, 5, shuffle=False, drop_last=True)

    assert list(sampler) == [[3], [4], [8], [9], [10]]
    assert list(dropping) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert (len(dropping), dropping.steps_per_epoch, sampler.steps_per_epoch) == (2, 2, 3)


def test_the_order_never_changes_since_checkpoints_point_into_it():
    assert list(GlobalBatchSampler(10, 10, seed=1)) == [[4, 7, 2, 0, 5, 9, 8, 6, 1, 3]]


def test_the_shuffle_is_even_and_new_in_each_epoch():
    sampler, counts = GlobalBatchSampler(10, 10), Counter()
    for epoch in range(600):
        sampler.set_epoch(epoch)
        counts.update(enumerate(*sampler))
    [order] = torch.tensor(list(GlobalBatchSampler(50_000, 50_000)), dtype=torch.float64)

    # The 99.99th percentile of chi-squared on 81 degrees of freedom is 137, times 10/9.
    assert len(counts) == 100 and sum((count - 60) ** 2 / 60 for count in counts.values()) < 152
    for other in (torch.arange(50_000.0, dtype=torch.float64), order.roll(1), order.roll(224)):
        assert abs(torch.corrcoef(torch.stack([order, other]))[0, 1]) < 4 / 50_000**0.5


def test_the_end_of_a_trillion_samples_is_reached_without_the_rest():
    length = 10**12 + 39
    sampler = GlobalBatchSampler(length, 1000)
    sampler.load_state_dict({**sampler.state_dict(), "samples": 10**12 - 1000})

    whole, tail = sampler

    assert (len(whole), len(tail), len({*whole, *tail})) == (1000, 39, 1039)
    assert 0 <= min(whole) < length / 50 and length * 0.98 < max(whole) < length


@pytest.mark.parametrize(
    ("kind", "dataset", "options"),
    [
        (DataLoader, Noisy, {}),
        (StatefulDataLoader, Noisy, {}),
        (StatefulDataLoader, Counted, {}),
        pytest.param(DataLoader, range, {"persistent_workers": True}, marks=pytest.mark.slow),
        pytest.param(StatefulDataLoader, Counted, {"prefetch_factor": 3}, marks=pytest.mark.slow),
    ],
)
def test_on_the_same_ranks_a_resume_is_exact(kind, dataset, options):
    def make():
        sampler = GlobalBatchSampler(18, 4)
        return kind(dataset(18), batch_sampler=sampler, num_workers=bool(options), **options)

    assert_exact(make, [2, 5, 7, "epoch"] if options else [0, 2, 2, 5, 9, "epoch", 14])


def start(directory, length=18, size=4, sampler_options=None, **options):
    seed_everything()
    sampler = GlobalBatchSampler(length, size, **{"shuffle": False, **(sampler_options or {})})
    loader = DataLoader(range(length), batch_sampler=sampler)
    return trainkeep.start(directory, torch.nn.Linear(1, 1), loader=loader, **options), loader


def take(directory, steps, **options):
    session, loader = start(directory, **options)
    with session:
        seen = []
        for batch in session.batches(steps=steps):
            seen.append(batch.tolist())
            if loader.batch_sampler.ends_step:
                session.end_step()
        session.save()
    return seen


def test_a_script_may_keep_its_own_epoch_loop(tmp_path):
    def train(steps):
        (session, loader), seen = start(tmp_path, sampler_options={"shuffle": True}), []
        with session:
            for epoch in itertools.count(session.epoch):
                loader.batch_sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append(batch.tolist())
                    session.end_step()
                    if session.step == steps:
                        session.save()
                        return seen
        return seen

    cut = [each for steps in (2, 5, 7, 12) for each in train(steps)]

    assert cut == take(tmp_path / "whole", 12, sampler_options={"shuffle": True})


def test_a_global_batch_that_was_only_begun_is_taken_again(tmp_path):
    session, _ = start(tmp_path, sampler_options={"micro_batch_size": 2})
    with session:
        for number, _ in zip(range(3), session.batches(), strict=False):
            if number == 1:
                session.end_step()
        session.save()

    assert take(tmp_path, 2) == [[4, 5, 6, 7]]


def test_another_global_batch_is_not_exact_but_goes_on_from_the_next_sample(tmp_path):
    take(tmp_path, 2)

    with pytest.raises(trainkeep.StateMismatch, match="global_batch_size=4, and this job has 7"):
        take(tmp_path, 4, size=7)
    assert take(tmp_path, 3, size=7, exact=False) == [list(range(8, 15))]
    assert take(tmp_path, 5, size=7) == [[15, 16, 17], list(range(7))]


def test_other_data_is_refused_unless_it_is_meant(tmp_path):
    take(tmp_path, 2)

    with pytest.raises(trainkeep.StateMismatch, match="length=18, and this job has 6"):
        take(tmp_path, 3, length=6)
    assert take(tmp_path, 3, length=6, data_version="2") == [[0, 1, 2, 3]]
    assert take(tmp_path, 4, length=6, data_version="2") == [[4, 5]]


def test_batches_that_disagree_with_the_step_are_refused(tmp_path, caplog):
    session, _ = start(tmp_path, sampler_options={"micro_batch_size": 2})
    with session:
        for _ in session.batches(steps=3):
            session.end_step()
        session.save()
    assert "will be refused" in caplog.text

    with pytest.raises(trainkeep.StateMismatch, match="1 global batches .* at step 3"):
        take(tmp_path, 4)


def test_a_script_that_restores_the_loader_itself_is_followed():
    def make(replicas=1):
        sampler = GlobalBatchSampler(18, 4, shuffle=False, num_replicas=replicas, rank=0)
        return StatefulDataLoader(range(18), batch_sampler=sampler)

    saved = []
    attempt(make, None, 7, before_saving=lambda loader: saved.append(loader.state_dict()))
    loader = make(replicas=2)
    position = GlobalPosition(loader, loader.batch_sampler, 2, None)
    loader.load_state_dict(saved[0])

    assert [batch.tolist() for batch in position.draw(2)] == [[8, 9], [12, 13], [16]]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((0, 4), {}, "length must be a whole number from 1"),
        ((8, 2.5), {}, "global_batch_size must be a whole number"),
        ((8, 4), {"micro_batch_size": 0}, "micro_batch_size must"),
        ((8, 4), {"num_replicas": 2}, "both num_replicas and rank"),
        ((8, 4), {"num_replicas": 2, "rank": 2}, "rank must be a whole number from 0 to 1"),
        ((3, 4), {"drop_last": True}, "3 samples make no batch of 4"),
        ((Stream(8), 4), {}, "read by index"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, cause):
    with pytest.raises(trainkeep.TrainkeepError, match=cause):
        GlobalBatchSampler(*arguments, **options)


def test_a_loader_that_batches_the_batches_is_refused(tmp_path):
    loader = DataLoader(range(8), sampler=GlobalBatchSampler(8, 4))

    with pytest.raises(trainkeep.TrainkeepError, match="as batch_sampler="):
        trainkeep.start(tmp_path, torch.nn.Linear(1, 1), loader=loader)
