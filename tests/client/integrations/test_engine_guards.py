"""The guards and the refusals under Accelerate and DeepSpeed. All cases share one job."""

import os
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.integrations.engine_loops import MICRO_BATCHES, Case, Loop, Net, heard, say
from tests.client.loop import spike_at
from tests.client.runs import Run
from tests.support.waiting import free_port
from trainkeep.manifest import MANIFEST_NAME

NORMS = {
    "zero0": Case(0, config={"gradient_clipping": 0}),
    "zero1": Case(1),
    "zero2": Case(2),
    "zero3": Case(3),
    "plugin": Case(3, is_prepared=True),
    "accelerate": Case(is_prepared=True),
}


@contextmanager
def telling(topic):
    try:
        yield
        say(topic, "nothing was raised")
    except Exception as error:
        say(topic, f"{type(error).__name__}: {' '.join(str(error).split())}")


def first_step_by_hand(loader):
    """The norm of the gradient and the loss, each a mean over micro-batches and ranks."""
    torch.manual_seed(0)
    net = Net()
    torch.manual_seed(1 + dist.get_rank())
    batches = iter(loader)
    loss = sum(net(next(batches)) for _ in range(MICRO_BATCHES)) / MICRO_BATCHES
    gradients = torch.autograd.grad(loss, [each for each in net.parameters() if each.requires_grad])
    mean = torch.cat([loss.detach().view(1), *(each.flatten() for each in gradients)])
    dist.all_reduce(mean)
    mean /= dist.get_world_size()
    return mean[1:].norm().item(), mean[0].item()


def measure(directory, prefix):
    for name, case in NORMS.items():
        say(f"{name}-by-hand", *first_step_by_hand(Loop(case).loader))
        loop, guards = Loop(case), trainkeep.Guards(max_grad_norm=1e-3)
        with (
            telling(name),
            loop.start(directory / name, run=f"{prefix}-{name}", guards=guards, armed=True) as one,
        ):
            loop.train(one, 1)
    loop = Loop(NORMS["zero2"])
    with loop.start(directory / "loss", run=f"{prefix}-loss", save_every=1) as session:
        loop.train(session, 1)


def damage(directory, prefix):
    def nan_in_a_partition(net):
        net.first.weight.ds_tensor[0] = torch.nan

    def flip_a_bit(net):
        net.last.weight.data.view(torch.int32)[0, 3] ^= 1 << 8

    for name, stage, harm in (("nan", 3, nan_in_a_partition), ("flip", 2, flip_a_bit)):
        loop, options = Loop(Case(stage)), {"run": f"{prefix}-{name}", "save_every": 2}
        with telling(name), loop.start(directory / name, armed=True, **options) as session:
            for batch in session.batches(steps=6):
                loss = loop.learn(batch)
                if loop.model.global_steps == 4 and dist.get_rank() == 1:
                    harm(loop.net)
                session.end_step(loss)

    loop = Loop(Case(3))
    with telling("no-scaler"), loop.start(directory / "inf", run=f"{prefix}-i", armed=True) as one:
        loop.train(one, 4, lambda step, loss: loss + (loss - loss.detach()) * 1e38 * (step == 3))


def skip_a_spike(directory, prefix):
    guards = trainkeep.Guards(on_repeat="skip", warmup_steps=2)
    options = {"run": f"{prefix}-skip", "save_every": 4, "armed": True, "guards": guards}
    for _ in range(3):
        loop, weights = Loop(Case(2, is_offloaded=True)), {}

        def spoil(step, loss, net=loop.net, weights=weights):
            weights[step] = [each.tolist() for each in net.parameters()]
            return spike_at(7)(step, loss)

        with telling("skip"), loop.start(directory / "skip", **options) as session:
            loop.train(session, 9, spoil)
    say("skipped", [step for step in range(5, 9) if weights[step] == weights[step + 1]])
    say("updates", [int(each["step"]) for each in loop.optimizer.state.values()])


def guards_job(directory, prefix):
    measure(directory, prefix)
    damage(directory, prefix)
    skip_a_spike(directory, prefix)


def test_the_guards_see_through_both(run, launch, monkeypatch):
    job = launch(guards_job, run.directory, run.name, ranks=2).wait()
    said = {topic: text for (rank, topic), text in heard(job).items() if rank == 0}

    def checkpoints(name):
        return Run(run.server, f"{run.name}-{name}", monkeypatch).verified()

    for name in NORMS:
        norm = re.match(r"GuardTripped: The gradient norm is (\S+) at step 1,", said[name])
        assert norm, said[name]
        assert float(norm[1]) == pytest.approx(float(said[f"{name}-by-hand"].split()[0]), 1e-3)
    [first] = checkpoints("loss")
    assert first["metrics"]["loss"] == pytest.approx(float(said["zero2-by-hand"].split()[1]), 1e-5)
    assert "The weights hold NaN or Inf after step 4" in said["nan"]
    assert "At step 4, 2 replicas disagree on last.weight" in said["flip"]
    assert [each["step"] for name in ("nan", "flip") for each in checkpoints(name)] == [2, 2]
    assert "The gradient norm is inf at step 3" in said["no-scaler"]
    assert (said["skip"], said["skipped"], said["updates"]) == (
        "nothing was raised",
        "[7]",
        "[9, 9]",
    )
    assert checkpoints("skip")[-1]["status"] == "verified"


class MakesADirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def refusals_job(directory):
    misloading_job(directory)
    loop = Loop(Case(2))
    with telling("module"):
        trainkeep.start(directory / "unused", loop.net, loop.optimizer)
    with telling("optimizer"):
        trainkeep.start(directory / "unused", loop.model, Loop(Case(2)).optimizer)
    with loop.start(directory / "saved", save_every=2) as session:
        loop.train(session, 3)
        say("weights", [each.tolist() for each in loop.net.parameters()])
        last = session.save()
    for name, case in (("early", Case(2)), ("early-prepared", Case(is_prepared=True))):
        loop = Loop(case)
        with telling(name), loop.start(directory / name) as session:
            for batch in session.batches(steps=1):
                loop.learn(batch)
                session.save()

    loop = Loop(Case(is_prepared=True))
    with loop.start(directory / "prepared", save_every=1) as session:
        loop.train(session, 1)

    others = {
        "stage-1": Loop(Case(1)),
        "stage-3": Loop(Case(3)),
        "order": Loop(Case(2), groups=lambda matrices, vectors: [matrices[::-1], vectors]),
        "plain": Loop(Case(is_prepared=True)),
    }
    for name, loop in others.items():
        with telling(name):
            loop.start(directory / "saved").close()

    loop = Loop(Case(2))
    loop.model.load_checkpoint(directory / "saved", tag=os.path.basename(last.uri))  # noqa: PTH119
    say("weights-by-deepspeed", [each.tolist() for each in loop.net.parameters()])

    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(MakesADirectory(directory / "ran"), f"{last.uri}/mp_rank_00_model_states.pt")
        os.remove(f"{last.uri}/{MANIFEST_NAME}")  # noqa: PTH107
    dist.barrier()
    with telling("pickle"):
        Loop(Case(2)).start(directory / "elsewhere", resume=last.uri)


def misloading_job(directory):
    def without_moments(loop, load, *args, **kwargs):
        return load(*args, **kwargs, load_optimizer_states=False)

    def with_one_other_number(loop, load, *args, **kwargs):
        loaded = load(*args, **kwargs)
        loop.net.first.weight.ds_tensor[0] += dist.get_rank()
        return loaded

    loop = Loop(Case(3))
    with loop.start(directory / "zero3", save_every=2) as session:
        loop.train(session, 3)
    for misload in (without_moments, with_one_other_number):
        loop = Loop(Case(3))
        loop.model.load_checkpoint = partial(misload, loop, loop.model.load_checkpoint)
        with telling(misload.__name__):
            loop.start(directory / "zero3").close()


def on_one_rank(directory):
    with telling("one-rank"):
        Loop(Case(2)).start(directory / "saved")
    with telling("pace"):
        Loop(Case(is_prepared=True)).start(directory / "prepared")


def test_what_cannot_be_exact_is_refused(launch, tmp_path):
    job = launch(refusals_job, tmp_path, ranks=2).wait()
    one = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    one |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    alone = launch(on_one_rank, tmp_path, env=one)
    said = {topic: text for (_, topic), text in (heard(job) | heard(alone.wait())).items()}

    assert re.match(r"StateMismatch: .*\(optimizer\)", said["without_moments"])
    assert re.match(r"StateMismatch: .*\(weights\).* first\.weight", said["with_one_other_number"])
    assert "not the module inside it" in said["module"]
    assert "The optimizer is not this DeepSpeed engine's" in said["optimizer"]
    assert all("Step 1 has taken only some" in said[name] for name in ("early", "early-prepared"))
    assert said["stage-1"] == "nothing was raised"
    assert re.match("StateMismatch: .* stage 2, and this job has stage 3", said["stage-3"])
    assert re.match("StateMismatch: .* in another order", said["order"])
    assert re.match("StateMismatch: The checkpoint is a DeepSpeed engine's", said["plain"])
    assert re.match("StateMismatch: .* among 2 ranks, and this job has 1", said["one-rank"])
    assert re.match("StateMismatch: .* the schedule would change its pace", said["pace"])
    assert said["weights-by-deepspeed"] == said["weights"]
    assert "Weights only load failed" in said["pickle"]
    assert not (tmp_path / "ran").exists()
