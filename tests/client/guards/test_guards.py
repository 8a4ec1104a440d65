import math

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import loss_of, make_parts, spike_at, take_steps, train
from trainkeep.examples import tiny_transformer
from trainkeep.examples.tiny_model import TinyTransformer, weights_digest
from trainkeep.guards.judging import Judge
from trainkeep.guards.meter import norm_of


def guard_incidents(run):
    return [each for each in run.incidents() if each["source"] == "guard"]


@pytest.mark.parametrize(
    ("baseline", "loss", "norm", "guard"),
    [
        ([2.0, 2.1] * 10, 19.0, 1.0, None),
        ([2.0, 2.1] * 10, 21.0, 1.0, "loss_spike"),
        ([2.0] * 19 + [500.0], 21.0, 1.0, "loss_spike"),  # An earlier spike hides nothing.
        ([2.0] * 3, 100.0, 1.0, None),
        ([-2.0, -2.1] * 10, -1.0, 1.0, None),
        ([0.001, 0.001, 0.02] * 10, 0.05, 1.0, None),
        ([], math.nan, 1.0, "loss_not_finite"),
        ([], -math.inf, 1.0, "loss_not_finite"),
        ([], 1.0, 1e4, None),
        ([], 1.0, 1.1e4, "gradient_exploded"),
        ([], 1.0, 9e-13, "gradient_vanished"),
        ([], 1.0, math.inf, "gradient_not_finite"),
    ],
)
def test_the_limits(baseline, loss, norm, guard):
    judge = Judge(trainkeep.Guards())
    judge.recall(baseline)

    violation = judge.judge(50, {0: loss}, norm)

    assert (violation and violation.guard) == guard


@pytest.mark.slow
def test_twenty_healthy_runs_trip_nothing(tmp_path, capsys):
    for seed in range(20):
        flags = [f"--output-dir={tmp_path / str(seed)}", f"--seed={seed}", "--save-every=1000"]
        args = tiny_transformer.make_parser().parse_args([*flags, "--steps=40", "--armed"])
        tiny_transformer.train(args, torch.device("cpu"), rank=0, world_size=1)

    digests = {line for line in capsys.readouterr().out.splitlines() if "final weights" in line}
    assert len(digests) == 20


@pytest.mark.parametrize("passes_norm", [False, True])
def test_an_overflow_that_the_scaler_skips_is_normal(tmp_path, passes_norm):
    parts, scaler = make_parts(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with parts.start(tmp_path, scaler=scaler, armed=True) as session:
        for batch in session.batches(steps=20):
            loss = loss_of(parts.model, batch)
            scaler.scale(loss * 4).backward()
            scaler.unscale_(parts.optimizer)
            norm = torch.nn.utils.clip_grad_norm_(parts.model.parameters(), 1.0)
            scaler.step(parts.optimizer)
            scaler.update()
            parts.optimizer.zero_grad()
            session.end_step(loss, grad_norm=norm if passes_norm else None)

    assert session.step == 20
    assert scaler.get_scale() < 2.0**127


def test_a_gradient_is_measured_without_the_scripts_help(tmp_path):
    def steepen(step, loss):
        return loss + (loss - loss.detach()) * (1e6 if step == 3 else 0)

    with pytest.raises(trainkeep.GuardTripped, match="gradient norm .* step 3, above"):
        train(tmp_path, 10, spoil=steepen, armed=True)


def test_a_weight_that_no_loss_reveals_is_found(tmp_path):
    parts = make_parts()
    parts.model.register_parameter("unused", torch.nn.Parameter(torch.tensor([math.inf])))

    with pytest.raises(trainkeep.GuardTripped, match="weights hold NaN or Inf"):
        train(tmp_path, 10, parts=parts, armed=True)
    assert not list(tmp_path.glob("step-*"))


def test_unarmed_guards_report_and_taint_nothing(run):
    train(run.directory, 30, spoil=spike_at(16, 24))

    [incident] = guard_incidents(run)
    assert (incident["cause"], incident["step"]) == ("numerics", 16)
    assert [each["tainted"] for each in run.checkpoints()] == [False] * 6
    assert [each["reason"] for each in run.attempts()] == ["completed"]


def test_an_armed_trip_taints_and_the_next_start_rolls_back(run, tmp_path, monkeypatch):
    with pytest.raises(trainkeep.GuardTripped, match="loss leapt .* step 16"):
        train(run.directory, 30, spoil=spike_at(16), armed=True)

    # The loss of step 16 was the first look at the weights that step 15 saved.
    assert [(each["step"], each["tainted"]) for each in run.checkpoints()] == [
        (5, False),
        (10, False),
        (15, True),
    ]
    [incident] = run.incidents()
    assert (incident["cause"], incident["step"]) == ("numerics", 16)

    resumed = train(run.directory, 30, armed=True)

    assert [each["tainted"] for each in run.checkpoints()[3:]] == [False] * 4
    monkeypatch.delenv("TRAINKEEP_URL")
    assert (resumed.first_step, resumed.digest) == (10, train(tmp_path, 30).digest)


def test_a_spike_that_comes_again_is_data_and_halts_the_run(run):
    for expected in ("rolls back", "the cause is the data.* halted"):
        with pytest.raises(trainkeep.GuardTripped, match=expected):
            train(run.directory, 30, spoil=spike_at(13), armed=True)

    with pytest.raises(trainkeep.ResumeError, match="tripped twice at step 13"):
        train(run.directory, 30, spoil=spike_at(13), armed=True)
    first, second = guard_incidents(run)
    assert (second["details"]["verdict"], second["details"]["repeats"]) == ("data", first["id"])
    assert second["nodes"] == []
    assert len(run.attempts()) == 2


def test_a_spike_that_comes_again_can_be_skipped_on_the_record(run):
    options = {
        "spoil": spike_at(13, 14),
        "armed": True,
        "guards": trainkeep.Guards(on_repeat="skip"),
    }
    for _ in range(2):
        with pytest.raises(trainkeep.GuardTripped):
            train(run.directory, 30, **options)
    parts, before = make_parts(), {}

    def note_weights(step, loss):
        before[step] = weights_digest(parts.model)
        return options["spoil"](step, loss)

    train(run.directory, 30, parts=parts, **{**options, "spoil": note_weights})

    assert [step for step in range(11, 30) if before[step] == before[step + 1]] == [13, 14]
    record = run.server.get(f"incidents/{guard_incidents(run)[1]['id']}/timeline/").text
    assert "step 13 was skipped" in record and "step 14 was skipped" in record
    assert run.refusals() == []


def flip_a_bit_on(culprit, directory):
    parts = make_parts()
    guards = trainkeep.Guards(replicas_every=4)
    with parts.start(directory, save_every=8, armed=True, guards=guards) as session:
        take_steps(session, parts, 9)
        if dist.get_rank() == culprit:
            parts.model.module[4].weight.data.view(torch.int32)[0, 3] ^= 1 << 8
        take_steps(session, parts, 30)


def test_a_bit_flipped_in_one_of_three_replicas_is_pinned_on_that_rank(run, launch):
    job = launch(flip_a_bit_on, 1, run.directory, ranks=3).wait(1)

    assert job.output.count("GuardTripped: At step 12, 4.weight of rank 1 on") == 3
    [incident] = guard_incidents(run)
    assert (incident["cause"], incident["nodes"]) == ("sdc", [f"{run.name}-1"])
    assert [(each["step"], each["tainted"]) for each in run.checkpoints()] == [(8, False)]


def test_of_two_replicas_neither_is_singled_out(run, launch):
    launch(flip_a_bit_on, 1, run.directory, ranks=2).wait(1)

    [incident] = guard_incidents(run)
    assert (incident["cause"], incident["nodes"]) == ("sdc", [])
    assert "no majority" in incident["title"]


def flip_a_bit_in_a_replicated_shard(directory):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(TinyTransformer(depth=1), mesh=mesh)
    guards = trainkeep.Guards(replicas_every=1)
    with trainkeep.start(directory, model, armed=True, guards=guards) as session:
        session.end_step()
        if dist.get_rank() == 3:
            model.head.bias.data.to_local().view(torch.int32)[0] ^= 1
        session.end_step()


def test_shards_are_compared_with_their_own_replicas_only(tmp_path, launch):
    job = launch(flip_a_bit_in_a_replicated_shard, tmp_path / "run", ranks=4).wait(1)

    assert job.output.count("At step 2, 2 replicas disagree on head.bias") == 4


def nan_on_the_last_rank(directory):
    parts = make_parts()
    with parts.start(directory, armed=True) as session:
        for batch in session.batches(steps=30):
            loss = loss_of(parts.model, batch)
            loss.backward()
            session.end_step(math.nan if (dist.get_rank(), session.step) == (1, 6) else loss)
            print(f"did step {session.step}", flush=True)


def test_a_trip_on_one_rank_stops_all_at_the_same_step(tmp_path, launch):
    job = launch(nan_on_the_last_rank, tmp_path / "run", ranks=2).wait(1)

    assert job.output.count("GuardTripped: The loss is nan at step 7 on rank 1") == 2
    assert (job.output.count("did step 10\n"), job.output.count("did step 11\n")) == (2, 0)


class NoReadback(torch.overrides.TorchFunctionMode):
    """Counts the calls that, on a GPU, wait for the device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
        self.count += getattr(function, "__name__", "") in waits
        return function(*args, **(kwargs or {}))


def test_numbers_are_read_back_once_a_window(tmp_path):
    parts, watch, readbacks = make_parts(), NoReadback(), []
    # Doubles take a device's path. Floats on the CPU are summed at once, which waits for nothing.
    optimizer = torch.optim.SGD(parts.model.double().parameters(), lr=0.01)
    with trainkeep.start(tmp_path, parts.model, optimizer, armed=True) as session:
        for _ in range(25):
            loss = loss_of(parts.model, torch.randn(8, 4).double())
            loss.backward()
            with watch:
                optimizer.step()
                session.end_step(loss)
            optimizer.zero_grad()
            readbacks += [session.step] * watch.count
            watch.count = 0

    assert readbacks == [11, 21]


def test_the_norm_covers_every_kind_of_tensor():
    matrix, sparse = torch.nn.Parameter(torch.full((2, 2), 1.0)), torch.eye(4).to_sparse()
    doubles, counts = torch.full((2,), 2.0, dtype=torch.float64), torch.arange(3)

    assert norm_of([matrix, torch.tensor(1.0), sparse]) == 3
    assert norm_of([matrix, sparse, doubles, counts]).item() == pytest.approx(4)
    assert norm_of([counts]) is None
