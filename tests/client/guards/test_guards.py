import math

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import loss_of, make_parts, spike_at, take_steps, train
from trainkeep.examples import tiny_transformer
from trainkeep.examples.tiny_model import TinyTransformer, weights_digest
from trainkeep.guards.judging import Judge, StepNumbers
from trainkeep.guards.meter import norm_of


def guard_incidents(run):
    return [each for each in run.incidents() if each["source"] == "guard"]


def numbers(step, loss, norm):
    if math.isfinite(loss):
        return StepNumbers(step, loss, norm)
    return StepNumbers(step, None, norm, bad_loss=loss, bad_ranks=1)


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
        ([], 1.0, 0.0, None),
        ([], 1.0, math.inf, "gradient_not_finite"),
    ],
)
def test_the_limits(baseline, loss, norm, guard):
    judge = Judge(trainkeep.Guards(spike_steps=1))
    judge.recall(baseline)

    found = judge.judge(numbers(50, loss, norm))

    assert [each.guard for each in found] == [guard] * bool(guard)


@pytest.mark.parametrize(
    ("norms", "is_given", "steps"),
    [
        ([1.0, 0.0] * 60, True, []),
        ([1.0] + [9e-13] * 50, True, [51]),
        ([0.0] * 50, False, [50]),
        pytest.param([0.0] * 200, True, [], id="a trainer that does not compute it"),
    ],
)
def test_a_gradient_has_vanished_only_if_it_stays_away(norms, is_given, steps):
    judge = Judge(trainkeep.Guards())

    found = [judge.judge(StepNumbers(at, 1.0, norm, is_given)) for at, norm in enumerate(norms, 1)]

    assert [each.step for one in found for each in one] == steps


def test_an_empty_batch_on_some_other_rank_at_each_step_stops_nothing():
    judge = Judge(trainkeep.Guards())

    def stops(step, rank):
        [found] = judge.judge(StepNumbers(step, 2.0, 1.0, True, math.nan, 1, rank))
        return found.stops

    assert not any(stops(step, rank=step) for step in range(1, 30))
    assert [stops(step, rank=7) for step in range(30, 40)] == [False] * 9 + [True]


def high_loss_at(steps):
    """The gradient is as it was, and so are the weights."""
    return lambda step, loss: loss + 1000 if step in steps else loss


def test_a_spike_that_heals_raises_no_alarm(tmp_path, caplog):
    train(tmp_path, 50, spoil=high_loss_at([12, *range(21, 30), *range(31, 40)]), armed=True)

    assert "loss" not in caplog.text
    assert train(tmp_path, 51, armed=True).first_step == 50


def test_a_spike_that_stays_rolls_an_armed_job_back_to_before_its_first_step(tmp_path):
    with pytest.raises(trainkeep.GuardTripped, match="leapt .* step 17, .* back by step 26"):
        train(tmp_path, 50, spoil=high_loss_at(range(17, 27)), armed=True)

    assert len(list(tmp_path.glob("step-*"))) == 5
    assert train(tmp_path, 16, armed=True).first_step == 15


def nan_loss_at(*steps):
    """The gradient stays finite, and so do the weights."""
    return lambda step, loss: loss + math.nan if step in steps else loss


def test_one_loss_that_is_not_finite_stops_no_job(tmp_path):
    assert train(tmp_path, 30, spoil=nan_loss_at(7, 16, 17)).first_step == 0
    assert train(tmp_path, 31).first_step == 30


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (nan_loss_at(*range(13, 40)), "nan at step 13, and has not been finite for 10 steps"),
        (lambda step, loss: loss * (math.nan if step == 13 else 1), "13; the weights hold NaN"),
    ],
)
def test_what_stays_not_finite_stops_a_job_that_is_not_armed(run, spoil, message):
    with pytest.raises(trainkeep.GuardTripped, match=message):
        train(run.directory, 40, spoil=spoil)

    assert [each["step"] for each in run.checkpoints() if not each["tainted"]] == [5, 10]
    assert [each["details"]["armed"] for each in guard_incidents(run)] == [True]
    assert train(run.directory, 15).first_step == 10


@pytest.mark.parametrize("steps", [(14, 15, 16), (28, 29, 30)], ids=["heals", "job ends"])
def test_a_loss_that_is_briefly_not_finite_is_reported_once(run, steps):
    train(run.directory, 30, spoil=nan_loss_at(*steps))

    assert [each["title"] for each in guard_incidents(run)] == [
        f"The loss is nan at step {steps[0]}"
    ]


def test_weights_whose_norm_overflows_are_still_finite(tmp_path):
    parts, large = make_parts(), torch.full((4,), 60_000.0, dtype=torch.float16)
    parts.model.register_parameter("unused", torch.nn.Parameter(large))

    train(tmp_path, 5, parts=parts, armed=True)

    assert len(list(tmp_path.glob("step-*"))) == 1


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
        train(tmp_path, 10, parts=parts)
    assert not list(tmp_path.glob("step-*"))


def test_unarmed_guards_report_and_taint_nothing(run):
    train(run.directory, 30, spoil=spike_at(16, 24))

    [incident] = guard_incidents(run)
    assert (incident["cause"], incident["step"]) == ("numerics", 16)
    assert [each["tainted"] for each in run.checkpoints()] == [False] * 6
    assert [each["reason"] for each in run.attempts()] == ["completed"]


def test_an_armed_trip_taints_and_the_next_start_rolls_back(run, tmp_path, monkeypatch):
    with pytest.raises(trainkeep.GuardTripped, match="gradient norm .* step 16"):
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
        "guards": trainkeep.Guards(on_repeat="skip", spike_steps=1),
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


def flip_a_bit_on(culprit, directory, armed=False):
    parts = make_parts()
    guards = trainkeep.Guards(replicas_every=4)
    with parts.start(directory, save_every=8, armed=armed, guards=guards) as session:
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
    launch(flip_a_bit_on, 1, run.directory, True, ranks=2).wait(1)

    [incident] = guard_incidents(run)
    assert (incident["cause"], incident["nodes"]) == ("sdc", [])
    assert "no majority" in incident["title"]


def train_apart(directory):
    """Each rank has an expert of its own, and from step 7 on they average no gradients."""
    parts = make_parts()
    model = parts.model.module
    model.register_parameter("expert", torch.nn.Parameter(torch.tensor([float(dist.get_rank())])))
    guards = trainkeep.Guards(replicas_every=2)
    with parts.start(directory, armed=True, guards=guards) as session:
        take_steps(session, parts, 6)
        with parts.model.no_sync():
            take_steps(session, parts, 12)


@pytest.mark.parametrize("ranks", [2, 3])
def test_experts_and_local_sgd_differ_by_design(tmp_path, launch, ranks):
    job = launch(train_apart, tmp_path / "run", ranks=ranks).wait()

    assert "At step 0 the replicas differ in expert and 0 more" in job.output
    assert "At step 8 the replicas differ in 0.weight" in job.output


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
