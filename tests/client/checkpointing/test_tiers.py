"""A session with a fast directory beside its durable one."""

import os
import shutil
import signal
import tempfile
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import flip_a_byte, make_parts, take_steps, train
from trainkeep.checkpointing import fast_directory, pending_saves, tiers
from trainkeep.checkpointing.state import State
from trainkeep.examples.tiny_model import weights_digest
from trainkeep.verify import verify_checkpoint


class Crash(KeyboardInterrupt):
    """It ends a job at once, and files no incident."""


def crash_at(step, directory, **options):
    """Train to that step, and end without the last save that a normal end makes durable."""
    parts = make_parts()
    with pytest.raises(Crash), parts.start(directory, **options) as session:
        take_steps(session, parts, step)
        raise Crash


def steps_in(directory):
    return sorted(int(each.name[5:13]) for each in Path(directory).glob("**/step-*"))


def places(run):
    """For each step, the status of its copy in each tier."""
    found = {}
    for each in run.checkpoints():
        copies = run.server.get(f"checkpoints/{each['id']}/").json()["copies"]
        found[each["step"]] = {copy["tier"]: copy["status"] for copy in copies}
    return found


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The weights of 20 steps that nothing interrupted."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRAINKEEP_URL", raising=False)
        return train(tmp_path_factory.mktemp("whole"), 20, save_every=None).digest


@pytest.fixture
def memory():
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def test_each_tier_has_its_interval_and_a_restart_takes_the_newest(run, memory, whole):
    options = {"fast_directory": memory, "fast_every": 2, "save_every": 10}
    crash_at(15, run.directory, **options)

    # The first save of a run is durable too.
    assert (steps_in(memory), steps_in(run.directory)) == ([12, 14], [2, 10])
    run.server.wait_until(lambda: places(run)[10] == {"memory": "deleted", "remote": "verified"})
    assert places(run)[14] == {"memory": "verified"}
    listed = {each["step"]: (each["tier"], each["uri"]) for each in run.checkpoints()}
    assert listed[10] == ("remote", str(run.directory / "step-00000010"))

    resumed = train(run.directory, 20, **options)

    assert (resumed.first_step, resumed.digest) == (14, whole)
    assert (list(memory.iterdir()), steps_in(run.directory)) == ([], [2, 10, 16, 20])
    assert run.refusals() == []


@pytest.mark.parametrize("loss", ["wiped", "damaged"])
def test_without_a_sound_fast_copy_it_goes_back_to_the_durable_one(run, tmp_path, whole, loss):
    options = {"fast_directory": tmp_path, "fast_every": 2, "save_every": 10}
    crash_at(12, run.directory, **options)
    for folder in tmp_path.glob("*/step-*"):
        shutil.rmtree(folder) if loss == "wiped" else flip_a_byte(folder / "optimizer.pt")

    resumed = train(run.directory, 20, **options)

    assert (resumed.first_step, resumed.digest) == (10, whole)
    [lost, _] = [each for each in run.checkpoints() if each["step"] == 12]
    assert lost["status"] in (["deleted"] if loss == "wiped" else ["corrupt", "deleted"])
    assert (run.incidents(), run.refusals()) == ([], [])


def test_each_file_comes_from_the_nearest_sound_copy(run, tmp_path, whole):
    crash_at(10, run.directory, fast_directory=tmp_path, save_every=10)
    run.server.wait_until(lambda: places(run)[10]["remote"] == "verified")
    flip_a_byte(next(tmp_path.glob("*/step-*/model.pt")))
    flip_a_byte(run.directory / "step-00000010" / "optimizer.pt")

    resumed = train(run.directory, 20, fast_directory=tmp_path, save_every=10)

    assert (resumed.first_step, resumed.digest) == (10, whole)


def test_the_job_goes_on_while_the_durable_tier_hangs(tmp_path, monkeypatch, whole):
    parts, release, copy_file = make_parts(), threading.Event(), tiers.copy_file
    options = {"fast_directory": tmp_path / "fast", "fast_every": 2}
    with parts.start(tmp_path / "durable", **options) as session:
        take_steps(session, parts, 3)
        session.save().wait()
        monkeypatch.setattr(tiers, "copy_file", lambda *a: release.wait(120) and copy_file(*a))
        take_steps(session, parts, 5)
        slow = session.save()
        take_steps(session, parts, 11)

        assert steps_in(tmp_path / "fast") == [5, 8, 10]
        assert not Path(slow.uri).exists()
        release.set()

    # A normal end sends the last save on, and later steps changed neither.
    assert steps_in(tmp_path / "durable") == [2, 3, 5, 10]
    assert verify_checkpoint(slow.uri).status == "verified"
    shutil.rmtree(tmp_path / "fast")
    assert train(tmp_path / "durable", 20, resume=slow.uri).digest == whole


def test_the_fast_interval_may_be_a_time(tmp_path):
    every = timedelta(microseconds=1)
    crash_at(25, tmp_path / "durable", fast_directory=tmp_path / "fast", fast_every=every)

    # The ranks agree on the time once in ten steps, and act on it a step later.
    assert (steps_in(tmp_path / "fast"), steps_in(tmp_path / "durable")) == ([11, 21], [11])


def test_with_no_server_a_restart_finds_both_tiers(tmp_path, whole):
    options = {"fast_directory": tmp_path / "fast", "fast_every": 1, "save_every": 100}
    crash_at(25, tmp_path / "durable", **options)

    with make_parts().start(tmp_path / "durable", **options) as session:
        assert session.step == 25
        assert session.resumed_from.is_relative_to(tmp_path / "fast")
    shutil.rmtree(tmp_path / "fast")
    resumed = train(tmp_path / "durable", 20)

    assert (resumed.first_step, resumed.digest) == (1, whole)


def test_the_cap_holds_and_costs_no_durable_save(tmp_path, monkeypatch, caplog):
    model = torch.nn.Linear(1024, 1024)  # 4 MiB.
    write, held = State.write_files, []

    def measure(snapshot, directory):
        write(snapshot, directory)
        held.append(sum(each.stat().st_size for each in (tmp_path / "fast").glob("*/*/*")))

    monkeypatch.setattr(State, "write_files", staticmethod(measure))
    options = {"fast_directory": tmp_path / "fast", "fast_every": 1, "fast_keep": 5}
    with trainkeep.start(tmp_path / "a", model, fast_max_bytes="10MiB", **options) as session:
        for _ in range(5):
            session.end_step()
    assert steps_in(tmp_path / "fast") == [4, 5]
    assert 8 * 2**20 < max(held) <= 10 * 2**20

    options |= {"fast_directory": tmp_path / "small", "save_every": 3}
    with trainkeep.start(tmp_path / "b", model, fast_max_bytes=2**20, **options) as session:
        for _ in range(3):
            session.end_step()
    assert (steps_in(tmp_path / "small"), steps_in(tmp_path / "b")) == ([], [1, 3])
    assert "has no room" in caplog.text and "1,048,576" in caplog.text


def test_memory_is_capped_by_the_limit_of_the_jobs_control_group(tmp_path, memory, monkeypatch):
    (tmp_path / "job_7" / "step_0").mkdir(parents=True)
    (tmp_path / "job_7" / "memory.max").write_text("4000000\n")
    (tmp_path / "job_7" / "step_0" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job_7/step_0\n")
    monkeypatch.setattr(fast_directory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(fast_directory, "_CGROUP_ROOT", tmp_path)

    fast = fast_directory.FastDirectory(str(memory), "llm", "/ckpt", None)

    assert (fast.tier, fast.space().cap) == ("memory", 1_000_000)


def test_a_full_fast_tier_costs_no_durable_save(tmp_path, monkeypatch, whole):
    save = torch.save

    def fill_up(content, path):
        save(content, path)
        if path.name == "optimizer.pt" and path.is_relative_to(tmp_path / "fast"):
            os.truncate(path, 10)
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    options = {"fast_directory": tmp_path / "fast", "fast_every": 4, "save_every": 10}
    crash_at(12, tmp_path / "durable", **options)

    resumed = train(tmp_path / "durable", 20, **options)
    assert (resumed.first_step, resumed.digest) == (10, whole)


def test_a_state_that_is_not_finite_never_counts_in_the_fast_tier(run, tmp_path):
    parts = make_parts()
    parts.model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    with parts.start(run.directory, fast_directory=tmp_path, fast_every=2) as session:
        take_steps(session, parts, 5)
        # The weights stay finite, so no guard sees it.
        parts.optimizer.state[parts.model[0].weight]["exp_avg_sq"][0, 0] = torch.inf
        take_steps(session, parts, 6)

    assert [each["step"] for each in run.checkpoints()] == [2, 4]


def test_a_fast_save_that_follows_corrupt_contents_is_skipped(run, tmp_path):
    parts = make_parts()
    with pytest.raises(Crash), parts.start(run.directory, fast_directory=tmp_path) as session:
        take_steps(session, parts, 2)
        session.save()
        take_steps(session, parts, 4)
        parts.model[0].weight.data[0, 0] = 1e30
        session.save()
        session.end_step()
        session.save(durable=False)
        raise Crash
    run.server.wait_until(lambda: run.checkpoints()[1]["status"] == "corrupt")

    answer = run.server.get(f"runs/{run.name}/resume/").json()

    assert answer["checkpoint"]["step"] == 2
    assert [each["reason"] for each in answer["skipped"]] == ["base_unusable", "corrupt"]


def test_the_witness_is_the_same_as_without_a_fast_tier(run, tmp_path):
    def witness_of(name, **options):
        train(run.directory / name, 7, save_every=4, run=f"{run.name}-{name}", **options)
        [saved] = run.server.get(f"checkpoints/?run={run.name}-{name}").json()["results"]
        return run.server.get(f"checkpoints/{saved['id']}/witness/").json()["start"]

    assert witness_of("fast", fast_directory=tmp_path) == witness_of("plain")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"fast_every": 5}, "need a fast_directory"),
        ({"fast_directory": "s3://bucket/x"}, "path in each node"),
        ({"fast_directory": "x", "fast_every": 1.5}, "fast_every is a whole number"),
        ({"fast_directory": "x", "fast_keep": 0}, "fast_keep"),
        ({"fast_directory": "x", "fast_max_bytes": "lots"}, "fast_max_bytes"),
        ({"fast_directory": "/dev/null/x"}, "fast_directory cannot be used"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, complaint):
    with pytest.raises(trainkeep.TrainkeepError, match=complaint):
        make_parts().start(tmp_path, **options)


def die_at(holder, name, after):
    """Train to step 10, which is durable, with SIGKILL at one stage of that save."""
    original = getattr(holder, name)

    def cut_short(*args, **kwargs):
        if after:
            original(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(holder, name, staticmethod(cut_short) if holder is State else cut_short)


STAGES = {
    "writing": (State, "write_files", True, 8),
    "before the fast copy is noted": (tiers, "note_pending_save", False, 8),
    "before its hosts report": (pending_saves, "report_shards", False, 10),
    "copying": (tiers, "copy_file", True, 10),
    "before the rename": (tiers, "publish", False, 10),
    "after the rename": (tiers, "publish", True, 10),
}


def train_until_killed(directory, stage, options):
    parts = make_parts()
    with parts.start(directory, **options) as session:
        take_steps(session, parts, 9)
        session._job.saver.wait()
        die_at(*STAGES[stage][:3])
        take_steps(session, parts, 10)


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_any_stage_leaves_no_half_copy(run, launch, tmp_path, whole, stage):
    options = {"fast_directory": tmp_path / "fast", "fast_every": 4, "save_every": 10}
    launch(train_until_killed, run.directory, stage, options).wait(-signal.SIGKILL)

    parts = make_parts()
    with parts.start(run.directory, **options) as session:
        assert session.step == STAGES[stage][3]
        assert ("remote" in places(run).get(10, {})) == (stage == "after the rename")
        take_steps(session, parts, 20)

    assert weights_digest(parts.model) == whole
    run.server.wait_until(
        lambda: all("pending" not in each.values() for each in places(run).values())
    )
    assert {status for each in places(run).values() for status in each.values()} == {
        "verified",
        "deleted",
    }
    assert steps_in(tmp_path / "fast") == [16, 20]
    assert not list(run.directory.glob(".trainkeep/*/staging/*"))
    assert run.refusals() == []


def train_on_nodes(directory, disks, nodes, sharded, steps):
    """`/proc/self/cwd` stands for a path that leads to another disk on each node."""
    node = nodes[dist.get_rank()]
    os.environ["TRAINKEEP_NODE"] = f"{os.environ['TRAINKEEP_RUN']}-{node}"
    (disks / node).mkdir(exist_ok=True)
    os.chdir(disks / node)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    if sharded:
        torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    options = {"fast_directory": "/proc/self/cwd/fast", "fast_every": 2, "save_every": 4}
    session = trainkeep.start(directory, model, optimizer, **options)
    own = session.resumed_from and session.resumed_from / f"rank-{dist.get_rank():05d}.pt"
    tier = own and ("fast" if "/fast/" in str(own.resolve()) else "other")
    print(f"{node} starts at {session.step} from {tier}")
    while session.step < steps:
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        session.end_step(loss)
        if dist.get_rank() == 0:
            print(f"loss {session.step} {loss.item()!r}")
    session.close("failed")
    dist.barrier()


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs /proc")
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_ranks_agree_on_the_newest_checkpoint_within_reach(run, launch, tmp_path, sharded):
    def job(nodes, steps):
        start = partial(launch, train_on_nodes, run.directory, tmp_path, ranks=2)
        return start(nodes, sharded, steps).wait().output.splitlines()

    first = job("ab", 7)
    # Step 6 lies only on the nodes, which have changed places.
    second = job("ba", 7)
    # A spare stands in for b, so step 6 is out of reach.
    third = job("ac", 7)

    assert {"a starts at 6 from other", "b starts at 6 from other"} <= set(second)
    assert {"a starts at 4 from fast", "c starts at 4 from other"} <= set(third)
    [last] = [line for line in first if line.startswith("loss 7")]
    assert last in second and last in third
    assert run.refusals() == []
