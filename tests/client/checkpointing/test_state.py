"""What an exact resume restores, and what it refuses. No server takes part."""

import collections
import random
import re

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from tests.client.loop import flip_a_byte, loss_of, make_parts, take_steps, train
from trainkeep.checkpointing.data_position import steps_after
from trainkeep.examples.tiny_model import weights_digest


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("stop", [1, 5, 6, 7, 12])  # An epoch is 6 batches, the last one short.
def test_a_resume_is_exact_wherever_it_falls_in_an_epoch(tmp_path, stop, async_save):
    options = {"save_every": stop, "async_save": async_save, "global_batch_size": 8}
    train(tmp_path / "cut", stop, **options)

    resumed = train(tmp_path / "cut", 20, **{**options, "save_every": None})

    assert resumed.first_step == stop
    assert resumed.digest == train(tmp_path / "whole", 20, save_every=None).digest


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_resume_is_exact_with_loader_workers(tmp_path, stop, own_generator):
    def parts():
        generator = torch.Generator().manual_seed(3) if own_generator else None
        return make_parts(num_workers=2, generator=generator)

    train(tmp_path / "cut", stop, parts=parts(), save_every=stop)

    resumed = train(tmp_path / "cut", 14, parts=parts(), save_every=None)

    assert resumed.digest == train(tmp_path / "whole", 14, parts=parts(), save_every=None).digest


def test_a_script_may_keep_its_own_epoch_loop(tmp_path):
    def train_epochs(directory, epochs):
        parts = make_parts()
        with parts.start(directory) as session:
            for _ in range(session.step // 6, epochs):
                for batch in parts.loader:
                    loss_of(parts.model, batch).backward()
                    parts.optimizer.step()
                    parts.optimizer.zero_grad()
                    session.end_step()
                session.save()
        return weights_digest(parts.model)

    train_epochs(tmp_path / "cut", 1)

    assert train_epochs(tmp_path / "cut", 3) == train_epochs(tmp_path / "whole", 3)


def test_the_scaler_and_extra_objects_come_back(tmp_path):
    def start():
        parts, scaler = make_parts(), torch.amp.GradScaler("cpu", init_scale=8.0)
        extra = {"noise": torch.Generator(), "average": torch.nn.Linear(2, 2)}
        return parts.start(tmp_path, scaler=scaler, extra=extra), scaler, extra

    session, scaler, extra = start()
    with session:
        scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0})
        extra["noise"].manual_seed(7)
        torch.nn.init.constant_(extra["average"].bias, 0.25)
        session.save()

    session, scaler, extra = start()
    session.close()

    assert (scaler.get_scale(), extra["noise"].initial_seed()) == (2.0, 7)
    assert extra["average"].bias.tolist() == [0.25, 0.25]


@pytest.mark.parametrize(("samples", "steps"), [(0, 0), (2040, 15), (2041, 16), (2048, 16)])
def test_samples_make_steps(samples, steps):
    assert steps_after(samples, micro_batch=8, global_batch=128) == steps


def test_samples_that_disagree_with_the_step_are_refused(tmp_path, caplog):
    train(tmp_path, 4, save_every=4, global_batch_size=16)  # But it steps after every 8.
    assert "will be refused" in caplog.text

    with pytest.raises(trainkeep.StateMismatch, match="32 samples .* 2 steps .* at step 4"):
        train(tmp_path, 8, global_batch_size=16)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"num_workers": 1}, "num_workers=0.*num_workers=1"), ({"batch_size": 4}, "batch_size=8")],
)
def test_a_loader_that_no_longer_fits_is_refused_unless_inexact_will_do(tmp_path, change, cause):
    train(tmp_path, 5)

    with pytest.raises(trainkeep.StateMismatch, match=cause):
        train(tmp_path, 10, parts=make_parts(**change))
    assert train(tmp_path, 10, parts=make_parts(**change), exact=False).first_step == 5


def test_a_damaged_checkpoint_is_passed_over_and_never_overwritten(tmp_path):
    whole = train(tmp_path, 10)
    flip_a_byte(tmp_path / "step-00000010" / "model.pt")

    resumed = train(tmp_path, 10)

    assert (resumed.first_step, resumed.digest) == (5, whole.digest)
    assert len(list(tmp_path.glob("step-00000010*"))) == 2
    with pytest.raises(trainkeep.ResumeError, match="model.pt does not match"):
        train(tmp_path, 10, resume=tmp_path / "step-00000010")


def test_state_that_would_need_code_to_load_is_refused_when_it_is_saved(tmp_path):
    class Holder:
        def state_dict(self):
            return {"generator": random.Random()}

        def load_state_dict(self, state):
            pass

    session = make_parts().start(tmp_path, extra={"holder": Holder()})
    with pytest.raises(trainkeep.SaveFailed, match="random.Random"), session:
        session.save()
    assert not list(tmp_path.glob("step-*"))


def test_a_schedule_computed_with_numpy_resumes(tmp_path):
    def parts():
        made = make_parts()
        made.scheduler = torch.optim.lr_scheduler.LambdaLR(made.optimizer, lambda n: np.cos(n / 99))
        return made

    train(tmp_path, 5, parts=parts())

    assert train(tmp_path, 6, parts=parts()).first_step == 5


def test_layers_in_a_plain_list_are_pointed_out(tmp_path, caplog):
    parts = make_parts()
    parts.start(tmp_path).close()
    assert "missing from state_dict" not in caplog.text

    parts.model[0].experts = [torch.nn.Linear(2, 2)]
    parts.start(tmp_path).close()

    assert "no checkpoint will hold them: 0.experts" in caplog.text


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index]


@pytest.mark.parametrize(
    ("init", "own", "warning"),
    [
        (None, None, None),
        (lambda worker: np.random.seed(1), None, "NumPy's generator"),
        (None, np.random.default_rng(0), "the dataset's own generator"),
    ],
)
def test_workers_that_share_a_seed_are_pointed_out(tmp_path, caplog, init, own, warning):
    parts, dataset = make_parts(), Jittered(torch.randn(32, 4))
    dataset.generator = own
    parts.loader = StatefulDataLoader(dataset, 8, num_workers=2, worker_init_fn=init)

    with parts.start(tmp_path) as session:
        take_steps(session, parts, 3)

    assert warning in caplog.text if warning else "share a seed" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_every": 0}, "above 0"),
        ({"save_every": "500"}, "such as '30m'"),
        ({"global_batch_size": 12}, "not a multiple"),
        ({"run": "a/b"}, "cannot name a run"),
        ({"guards": False}, "trainkeep.Guards"),
        ({"extra": {"epoch": 3}}, "'epoch'.*state_dict"),
        ({"arm": True}, "Did you mean armed"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    with pytest.raises((trainkeep.TrainkeepError, TypeError), match=message):
        make_parts().start(tmp_path, **options)


def test_an_option_that_is_none_has_its_default(tmp_path):
    train(tmp_path, 5)

    assert train(tmp_path, 6, resume=None, guards=None).first_step == 5
    with pytest.raises(trainkeep.StateMismatch):
        train(tmp_path, 6, parts=make_parts(batch_size=4), exact=None)


def test_a_session_that_has_ended_does_not_pretend_to_save(tmp_path):
    parts = make_parts()
    with parts.start(tmp_path) as session:
        saved = session.save()
        take_steps(session, parts, 1)

    with pytest.raises(trainkeep.TrainkeepError, match="has ended"):
        session.save()
    with pytest.raises(trainkeep.TrainkeepError, match="has ended"):
        session.register(tmp_path / "own")
    with pytest.raises(trainkeep.TrainkeepError, match="has ended"):
        session.add_copy(saved, tmp_path / "copy")


def test_training_in_stages_goes_on_where_the_last_stage_stopped(tmp_path):
    parts = make_parts()
    with parts.start(tmp_path / "staged") as session:
        for steps in (2, 6, 9, 14):
            take_steps(session, parts, steps)

    assert weights_digest(parts.model) == train(tmp_path / "whole", 14).digest


def test_a_save_between_two_epochs_resumes_exactly(tmp_path):
    def train_epochs(directory, epochs):
        parts = make_parts()
        with parts.start(directory) as session:
            while session.epoch < epochs:
                for batch in session.batches(epochs=session.epoch + 1):
                    loss_of(parts.model, batch).backward()
                    parts.optimizer.step()
                    session.end_step()
                    parts.optimizer.zero_grad()
                session.save()
        return session.step, weights_digest(parts.model)

    train_epochs(tmp_path / "cut", 1)

    assert train_epochs(tmp_path / "cut", 3) == train_epochs(tmp_path / "whole", 3)


def test_an_optimizer_that_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path):
    parts = make_parts()
    parts.optimizer.param_groups[0]["betas"] = collections.UserList([0.9, 0.99])  # As from Hydra.

    with pytest.raises(trainkeep.SaveFailed, match="optimizer.pt .*UserList"):
        train(tmp_path, 5, parts=parts)


def save_own_weights(directory, seed_step):
    torch.manual_seed(seed_step * torch.distributed.get_rank())
    with trainkeep.start(directory, torch.nn.Linear(4, 4)) as session:
        session.save()


def test_ranks_that_split_a_model_by_hand_are_not_saved_as_rank_0_alone(tmp_path, launch):
    launch(save_own_weights, tmp_path / "replicas", 0, ranks=2).wait()

    split = launch(save_own_weights, tmp_path / "split", 1, ranks=2).wait(1)

    assert "Rank 1 has different weights from rank 0" in split.output


def test_without_a_server_a_differential_checkpoint_still_comes_with_its_bases(tmp_path):
    def resumed(**options):
        loaded = []

        def load(*paths):
            loaded.extend(path.name for path in paths)
            return 1

        make_parts().start(tmp_path, load=load, exact=False, **options).close()
        return loaded

    def register(session, name, base=None):
        (tmp_path / name).write_text(name)
        return session.register(tmp_path / name, base=base)

    with make_parts().start(tmp_path) as session:
        register(session, "older")
        full = register(session, "full")
        for number in range(25):  # More than the journal remembers.
            delta = register(session, f"delta{number}", full)
        register(session, "top", delta)

    assert resumed() == resumed(resume=tmp_path / "top") == ["top", "full", "delta24"]
    (tmp_path / "full").write_text("FULL")
    with pytest.raises(trainkeep.NoSafeCheckpoint, match="its base"):
        resumed()


def save_sharded_statistics(directory):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    with trainkeep.start(directory, model, torch.optim.SGD(model.parameters())) as session:
        if not session.resumed_from:
            model[1].running_mean += 1 + torch.distributed.get_rank()
            session.save()
    print("mean", model[1].running_mean[0].item())


def test_each_rank_of_a_sharded_model_gets_back_its_own_statistics(tmp_path, launch):
    launch(save_sharded_statistics, tmp_path / "run", ranks=2).wait()

    resumed = launch(save_sharded_statistics, tmp_path / "run", ranks=2).wait()

    assert re.findall(r"mean (.*)", resumed.output) == ["1.0", "2.0"]
