"""A resume compares itself with its checkpoint's witness. No server takes part."""

import itertools
import json
import logging
import os
import random
import shutil
import signal

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.own_format import DATA, Trainer
from trainkeep.examples.tiny_model import weights_digest
from trainkeep.training.resume_check.samples import last_indices, watching_indices

# The job ends at its save, so that the witness has no steps; or it goes on for three more.
STOPS = pytest.mark.parametrize("stop", [5, 8], ids=["cut short", "whole"])


@pytest.fixture(autouse=True)
def all_messages(caplog):
    caplog.set_level(logging.INFO, "trainkeep")


def saved_steps(directory):
    return sorted(int(path.stem.partition("-")[2]) for path in directory.glob("step-*"))


@STOPS
def test_a_whole_restore_passes_in_silence(tmp_path, caplog, stop):
    Trainer().run(tmp_path, stop)

    resumed = Trainer(seed=1).run(tmp_path, 12)

    assert resumed.digest == Trainer().run(tmp_path / "straight", 12).digest
    assert "This resume" not in caplog.text


@STOPS
@pytest.mark.parametrize("part", ["weights", "optimizer", "scheduler", "rng", "data", "step"])
def test_a_part_that_was_not_restored_stops_the_job_before_it_saves(tmp_path, part, stop):
    Trainer().run(tmp_path, stop)

    with pytest.raises(trainkeep.StateMismatch, match=rf"\({part}\)") as raised:
        Trainer(seed=1, forget=part).run(tmp_path, 12, save_every=1)

    assert raised.value.part == part
    assert saved_steps(tmp_path) == [5]


def test_one_changed_element_is_found_and_its_tensor_named(tmp_path):
    Trainer().run(tmp_path, 5)

    def nudge(trainer):
        trainer.model[2].weight.data[0, 3] += 1e-6

    with pytest.raises(trainkeep.StateMismatch, match=r"2\.weight is not what the run held"):
        Trainer(after_load=nudge).run(tmp_path, 6)


def test_weights_that_were_lost_to_a_new_name_are_found(tmp_path, caplog):
    Trainer().run(tmp_path, 5)

    def rename(trainer):
        trainer.model._modules["head"] = trainer.model._modules.pop("2")

    def rename_and_lose(trainer):
        trainer.model[2].reset_parameters()
        rename(trainer)

    Trainer(after_load=rename).run(tmp_path, 6)
    with pytest.raises(trainkeep.StateMismatch, match="names have changed were not loaded"):
        Trainer(after_load=rename_and_lose).run(tmp_path, 6)


def test_a_cast_is_a_difference_only_if_it_loses_something(tmp_path, caplog):
    Trainer().run(tmp_path, 5)

    def cast_to(dtype):
        def cast(trainer):
            state = trainer.optimizer.state[trainer.model[0].weight]
            state["exp_avg"] = state["exp_avg"].to(dtype)

        return Trainer(after_load=cast)

    cast_to(torch.float64).run(tmp_path, 5)
    assert "another type, with the saved values" in caplog.text
    with pytest.raises(trainkeep.StateMismatch, match=r"was float32\[8,4\], and is bfloat16"):
        cast_to(torch.bfloat16).run(tmp_path, 5)


def test_with_exact_false_it_is_a_warning(tmp_path, caplog):
    Trainer().run(tmp_path, 8)

    Trainer(forget="optimizer").run(tmp_path, 10, exact=False)

    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert sum("optimizer has no state" in each for each in warnings) == 1
    assert saved_steps(tmp_path) == [5, 10]


def test_a_script_that_catches_the_error_still_cannot_save(tmp_path):
    Trainer().run(tmp_path, 8)
    trainer = Trainer(seed=1, forget="rng")
    session = trainer.start(tmp_path)
    with pytest.raises(trainkeep.StateMismatch):
        trainer.take_steps(session, 9)

    with pytest.raises(trainkeep.StateMismatch):
        session.save()
    session.close("failed")
    assert saved_steps(tmp_path) == [5]


@STOPS
def test_a_new_learning_rate_is_only_noted(tmp_path, caplog, stop):
    Trainer().run(tmp_path, stop)

    def lower(trainer):
        trainer.optimizer.param_groups[0]["lr"] = 1e-4

    Trainer(after_load=lower).run(tmp_path, 10)

    assert f"learning rate of step 6 is 0.0001, and was {0.01 * 0.9**5:.10g}" in caplog.text


@STOPS
@pytest.mark.parametrize("options", [{"dropout": 0.0}, {"reseeds": True}])
def test_generators_that_the_steps_do_not_depend_on_need_no_restore(tmp_path, stop, options):
    Trainer(**options).run(tmp_path, stop)

    resumed = Trainer(seed=1, forget="rng", **options).run(tmp_path, 12)

    assert resumed.digest == Trainer(**options).run(tmp_path / "straight", 12).digest


class Augmented(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((4,), index / 200 + random.SystemRandom().random())


@pytest.mark.parametrize("workers", [0, 2])
def test_other_samples_are_told_from_random_augmentation(tmp_path, caplog, workers):
    def trainer(seed):
        order = random.Random(seed).sample(range(200), 200)
        loader = StatefulDataLoader(Augmented(), 4, sampler=order, num_workers=workers)
        return Trainer(loader=loader)

    trainer(0).run(tmp_path, 8)

    trainer(0).run(tmp_path, 9)
    assert "same samples with other contents" in caplog.text
    with pytest.raises(trainkeep.StateMismatch, match="Step 6 took other samples.*data_version"):
        trainer(1).run(tmp_path, 9)


def test_a_new_data_version_excuses_one_change_and_no_later_one(tmp_path, caplog):
    def trainer(seed):
        order = random.Random(seed).sample(range(200), 200)
        return Trainer(loader=StatefulDataLoader(Augmented(), 4, sampler=order))

    trainer(0).run(tmp_path, 8)

    trainer(1).run(tmp_path, 13, data_version="mix-2")
    assert "data_version was None, and is 'mix-2'" in caplog.text
    with pytest.raises(trainkeep.StateMismatch, match="Step 11 took other samples"):
        trainer(2).run(tmp_path, 14, data_version="mix-2")


class Stream(IterableDataset):
    """It comes round every `period` samples. A forgetful one ignores the position it saves."""

    def __init__(self, period=1000, forgetful=False, noise=0.0):
        self.period, self.forgetful, self.noise, self.position = period, forgetful, noise, 0

    def __iter__(self):
        for index in itertools.count(0 if self.forgetful else self.position):
            self.position = index + 1
            noise = self.noise * random.SystemRandom().random()
            yield torch.full((4,), index % self.period / 100 + noise)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def streaming(**options):
    return Trainer(loader=StatefulDataLoader(Stream(**options), 2))


@STOPS
def test_a_stream_that_starts_over_is_found_at_any_later_resume_too(tmp_path, stop):
    streaming().run(tmp_path, stop)
    streaming().run(tmp_path, stop + 5)

    with pytest.raises(trainkeep.StateMismatch, match="first batches of epoch 0 again, though 10"):
        streaming(forgetful=True).run(tmp_path, 20)
    assert saved_steps(tmp_path) == [5, 10]


@pytest.mark.parametrize(
    ("stop", "options"),
    [(10, {"period": 10}), (8, {"period": 10}), (5, {"period": 1}), (8, {"noise": 1.0})],
    ids=["came round before", "came round in the witness", "constant", "augmented"],
)
def test_a_stream_may_rightly_repeat_or_differ(tmp_path, stop, options):
    streaming(**options).run(tmp_path, stop)

    streaming(**options).run(tmp_path, 15, save_every=1)

    assert saved_steps(tmp_path)[-1] == 15


def test_a_save_at_the_end_of_an_unshuffled_epoch_is_no_repeat(tmp_path):
    def trainer():
        return Trainer(loader=DataLoader(torch.arange(80.0).reshape(20, 4) / 80, 4))

    trainer().run(tmp_path, 5)

    assert trainer().run(tmp_path, 9).digest == trainer().run(tmp_path / "straight", 9).digest


def test_an_evaluation_after_the_save_may_change_the_next_shuffle(tmp_path, caplog):
    def train(steps):
        trainer = Trainer(loader=DataLoader(torch.arange(80.0).reshape(20, 4) / 80, 4, True))
        parts = trainer.model, trainer.optimizer, trainer.scheduler, trainer.loader
        with trainkeep.start(tmp_path, *parts, save_every=5) as session:
            if not session.step:
                trainer.take_steps(session, 5)
                list(DataLoader(range(4)))  # Its iterator draws a seed.
            trainer.take_steps(session, steps)

    train(8)
    train(10)

    assert "Step 6 is in a new epoch with another shuffle" in caplog.text
    assert saved_steps(tmp_path) == [5, 10]


def train_with_own_saves(directory, steps, trainer, *, at_start=None, after_step=None):
    parts = trainer.model, trainer.optimizer, trainer.scheduler, trainer.loader
    with trainkeep.start(directory, *parts, save_every=3) as session:
        if at_start:
            at_start(session)
        while session.step < steps:
            trainer.take_steps(session, session.step + 1)
            if after_step:
                after_step(session)
    return weights_digest(trainer.model)


def evaluate(session):
    with session.evaluating():
        list(DataLoader(range(4)))  # Its iterator draws a seed.


def test_evaluations_after_a_save_or_a_start_leave_the_resume_exact(tmp_path, caplog):
    hooks = {"at_start": evaluate, "after_step": evaluate}
    train_with_own_saves(tmp_path, 5, Trainer(), **hooks)

    resumed = train_with_own_saves(tmp_path, 8, Trainer(), **hooks)

    assert resumed == train_with_own_saves(tmp_path / "straight", 8, Trainer())
    assert "This resume" not in caplog.text


def test_other_draws_before_the_first_step_are_noted(tmp_path, caplog):
    train_with_own_saves(tmp_path, 5, Trainer())

    train_with_own_saves(tmp_path, 8, Trainer(), at_start=lambda _: torch.rand(1))

    assert "By step 4 the script has drawn other random numbers" in caplog.text


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_look_at_a_batch_before_or_after_the_start_drops_none(tmp_path, kind, is_global):
    def train(directory, steps, *, peeks=False):
        def peek(session):
            with session.evaluating():
                next(iter(loader))

        torch.manual_seed(0)  # A stateful loader draws its seed as it is made.
        data = DATA[:20]
        sampler = trainkeep.GlobalBatchSampler(data, 4)
        loader = kind(data, batch_sampler=sampler) if is_global else kind(data, 4, True)
        if peeks:
            next(iter(loader))
        trainer = Trainer(loader=loader)
        return train_with_own_saves(directory, steps, trainer, at_start=peek if peeks else None)

    train(tmp_path, 3)

    assert train(tmp_path, 8, peeks=True) == train(tmp_path / "straight", 8)


def train_in_own_loop(directory, steps, **options):
    """An epoch has three steps. Returns the step from which it went on."""
    loader = DataLoader(DATA[:12], 4, shuffle=True)
    with trainkeep.start(directory, Trainer().model, **{"loader": loader, **options}) as session:
        first_step = session.step
        for _ in itertools.islice(loader, steps):
            session.end_step()
        session.save()
    return first_step


@pytest.mark.parametrize("way_out", [{"exact": False}, {"data_version": 2}, {"loader": None}])
def test_a_plain_loader_in_the_scripts_own_loop_repeats_no_data(tmp_path, caplog, way_out):
    train_in_own_loop(tmp_path, 3)
    assert caplog.text.count("in mid-epoch will be refused") == 1
    assert train_in_own_loop(tmp_path, 2) == 3

    with pytest.raises(trainkeep.StateMismatch, match=r"\(data\).*epoch would begin again"):
        train_in_own_loop(tmp_path, 1)
    assert train_in_own_loop(tmp_path, 1, **way_out) == 5


def test_a_scheduler_of_another_kind_is_a_mismatch(tmp_path):
    train_with_own_saves(tmp_path, 3, Trainer())
    trainer = Trainer()
    trainer.scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1)

    with pytest.raises(trainkeep.StateMismatch, match=r"\(scheduler\).*LambdaLR"):
        train_with_own_saves(tmp_path, 4, trainer)


def with_zero_redundancy(directory, *stops):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make():
        trainer = Trainer()
        weights = trainer.model.parameters()
        trainer.optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=0.01)
        trainer.scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
        trainer.loader = DataLoader(DATA, batch_sampler=trainkeep.GlobalBatchSampler(DATA, 4))
        return trainer

    for stop in stops:
        train_with_own_saves(directory, stop, make())
    forgetful = make()
    forgetful.optimizer.load_state_dict = lambda _: None
    with pytest.raises(trainkeep.StateMismatch, match="optimizer has no state"):
        train_with_own_saves(directory, 20, forgetful)


@pytest.mark.slow
def test_the_partitions_of_a_zero_redundancy_optimizer_are_checked(tmp_path, launch):
    launch(with_zero_redundancy, tmp_path / "run", 3, 6, 7, ranks=2).wait()


def witness_file(directory):
    (path,) = directory.glob(".trainkeep/*/witnesses/*.json")
    return path


@pytest.mark.parametrize("content", [None, "{", '{"version": 1, "witness": {"start": 3}}'])
def test_a_witness_that_is_absent_or_damaged_stops_no_job(tmp_path, content):
    Trainer().run(tmp_path, 8)
    path = witness_file(tmp_path)
    path.write_text(content) if content else path.unlink()

    Trainer(forget="optimizer").run(tmp_path, 10)

    assert saved_steps(tmp_path) == [5, 10]


def test_a_witness_of_the_first_release_only_warns(tmp_path, caplog):
    Trainer().run(tmp_path, 8)
    kept = json.loads(witness_file(tmp_path).read_text())
    del kept["witness"]["start"]["resume"]
    for step in kept["witness"]["steps"]:
        del step["samples"]
    witness_file(tmp_path).write_text(json.dumps(kept))

    Trainer(forget="optimizer").run(tmp_path, 10)

    assert "not exact. Just after loading, the optimizer has no state" in caplog.text


def own_session(directory, *, spoil=False, **options):
    """A session that saves in trainkeep's own format, with a model whose load may do nothing."""
    trainer = Trainer(seed=int(spoil))
    if spoil:
        trainer.model[0]._load_from_state_dict = lambda *_: None
    parts = trainer.model, trainer.optimizer, trainer.scheduler, trainer.loader
    return trainer, trainkeep.start(directory, *parts, **options)


def test_a_chosen_checkpoint_is_checked_in_another_directory(tmp_path):
    trainer, session = own_session(tmp_path / "first", run="first")
    with session:
        trainer.take_steps(session, 2)
        saved = session.save()

    with pytest.raises(trainkeep.StateMismatch, match=r"0\.weight and 0\.bias are not what"):
        own_session(tmp_path / "second", spoil=True, run="second", resume=saved.uri)


def save_and_die(directory, options):
    trainer, session = own_session(directory, **options)
    trainer.take_steps(session, 1)
    session.save().wait()
    trainer.take_steps(session, 2)
    session.save(durable=False).wait()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["durable", "fast"])
def test_a_kill_right_after_the_save_leaves_enough_to_check(tmp_path, launch, tier):
    options = {"fast_directory": tmp_path / "fast"} if tier == "fast" else {}
    launch(save_and_die, tmp_path / "run", options).wait_for_a_death()

    with pytest.raises(trainkeep.StateMismatch, match=r"step-00000002.* \(weights\)"):
        own_session(tmp_path / "run", spoil=True, **options)
    with own_session(tmp_path / "run", **options)[1] as session:
        assert session.step == 2


def test_draws_between_a_fast_save_and_its_durable_copy_are_no_lost_generator(tmp_path):
    trainer, session = own_session(tmp_path / "run", fast_directory=tmp_path / "fast")
    with session:
        for step in (1, 2):
            trainer.take_steps(session, step)
            session.save(durable=False)
        torch.rand(1)
        session.save()

    trainer, session = own_session(tmp_path / "run", fast_directory=tmp_path / "fast")
    with session:
        assert session.step == 2
        trainer.take_steps(session, 5)


def test_a_global_batch_that_was_only_begun_is_rightly_taken_again(tmp_path):
    def start():
        sampler = trainkeep.GlobalBatchSampler(DATA, global_batch_size=16, micro_batch_size=4)
        model = torch.nn.Linear(4, 1)
        loader = DataLoader(DATA, batch_sampler=sampler)
        return trainkeep.start(tmp_path, model, loader=loader)

    with start() as session:
        begun = list(itertools.islice(session.batches(), 3))
        session.save()

    with start() as session:
        taken = list(itertools.islice(session.batches(), 4))
        session.end_step()
    assert torch.equal(taken[0], begun[0])


def test_old_witnesses_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("trainkeep.training.resume_check.witnesses._KEPT_FILES", 2)
    monkeypatch.setattr("trainkeep.api.offline_index._REMEMBERED_CHECKPOINTS", 3)

    Trainer().run(tmp_path, 9, save_every=1)

    assert len(list(tmp_path.glob(".trainkeep/*/witnesses/*"))) <= 4
    with pytest.raises(trainkeep.StateMismatch):
        Trainer(forget="optimizer").run(tmp_path, 10)


def on_two_ranks(directory):
    rank = torch.distributed.get_rank()
    Trainer(seed=rank).run(directory, 8)
    Trainer(seed=2 + rank).run(directory, 9)
    for part in ("optimizer", "rng", "data"):
        with pytest.raises(trainkeep.StateMismatch) as raised:
            Trainer(seed=7, forget=part if rank else None).run(directory, 12, save_every=1)
        assert raised.value.part == part


@pytest.mark.slow
def test_one_rank_that_differs_stops_all_and_another_world_size_none(tmp_path, launch, caplog):
    launch(on_two_ranks, tmp_path / "run", ranks=2).wait()
    assert saved_steps(tmp_path / "run") == [5]

    with pytest.raises(trainkeep.StateMismatch, match=r"\(weights\)"):
        Trainer(seed=3, forget="weights").run(tmp_path / "run", 9)
    Trainer(seed=3, forget="rng").run(tmp_path / "run", 9)
    assert "It was saved on 2 ranks, and this job has 1" in caplog.text


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_indices_are_those_of_the_batch_in_hand(kind, workers):
    loader = kind(list(range(30)), 4, shuffle=True, num_workers=workers)
    with watching_indices():
        pairs = [(batch.tolist(), last_indices([loader])) for _ in range(2) for batch in loader]

    assert len(pairs) == 16 and all(batch == indices for batch, indices in pairs)


def test_the_result_is_on_the_checkpoint_and_is_no_drill(run):
    directory = run.directory
    Trainer().run(directory, 8)
    (saved,) = run.verified()
    schedule = run.server.get(f"runs/{run.name}/drill-schedule/").json()

    Trainer(seed=1).run(directory, 9)
    Trainer(forget="scheduler").run(directory, 9, exact=False)
    # The server has the witness too, for a job that does not see the first one's disk.
    shutil.rmtree(witness_file(directory).parent)
    with pytest.raises(trainkeep.StateMismatch):
        Trainer(seed=1, forget="weights").run(directory, 9)

    shown = run.server.get(f"checkpoints/{saved['id']}/").json()
    stopped, warned, matched = shown["resume_checks"]
    assert (matched["status"], matched["steps"], matched["differences"]) == ("matched", 3, [])
    assert set(matched["matched"]) == {
        *["step", "weights", "optimizer", "scheduler", "lr", "rng", "data"]
    }
    assert (warned["status"], warned["has_stopped"]) == ("mismatch", False)
    assert (stopped["status"], stopped["has_stopped"]) == ("mismatch", True)
    assert [each["part"] for each in stopped["differences"]] == ["weights"]
    assert (shown["drill"], shown["status"], shown["tainted"]) == (
        saved["drill"],
        "verified",
        False,
    )
    assert run.server.get(f"runs/{run.name}/drill-schedule/").json() == schedule
    (incident,) = run.incidents()
    assert (incident["cause"], incident["nodes"]) == ("checkpoint", [])
    assert run.refusals() == []


def test_it_checks_while_the_server_is_away_and_reports_later(run, monkeypatch):
    Trainer().run(run.directory, 5)
    (saved,) = run.verified()
    assert run.server.get(f"checkpoints/{saved['id']}/witness/").json()["steps"] == []
    run.disconnect()
    monkeypatch.setenv("TRAINKEEP_CLOSING_WAIT", "0s")
    offline = {"offline_resume": True, "resume_wait": 0}

    with pytest.raises(trainkeep.StateMismatch):
        Trainer(forget="optimizer").run(run.directory, 6, **offline)
    witness_file(run.directory).unlink()
    Trainer().run(run.directory, 6, **offline)

    run.reconnect()
    monkeypatch.setenv("TRAINKEEP_CLOSING_WAIT", "4m")
    Trainer().run(run.directory, 6)
    checks = run.server.get(f"checkpoints/{saved['id']}/").json()["resume_checks"]
    assert [each["status"] for each in checks] == ["partial", "unchecked", "mismatch"]
    assert "the server did not give it" in checks[1]["unchecked"][0]["message"]
