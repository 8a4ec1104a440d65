"""A session and a real registry: resuming, copies, rotation and the advised interval."""

import json
import os
import re
import shutil
import sys
import time
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import flip_a_byte, make_parts, take_steps, train
from trainkeep.checkpointing import loading
from trainkeep.drill import DrillRequest
from trainkeep.drill.resume import judge_resume
from trainkeep.drill.verdict import Replay
from trainkeep.examples.tiny_model import Progressions, TinyTransformer
from trainkeep.storage import RateLimiter
from trainkeep.verify import verify_checkpoint


def test_damage_after_verification_is_found_on_load(run):
    whole = train(run.directory, 10)
    run.verified()
    flip_a_byte(run.directory / "step-00000010" / "optimizer.pt")

    resumed = train(run.directory, 10)

    assert (resumed.first_step, resumed.digest) == (5, whole.digest)
    assert [each["status"] for each in run.verified()] == ["verified", "corrupt", "verified"]
    assert run.attempts()[1]["resumed_from"] == run.checkpoints()[0]["id"]


def test_each_save_gets_a_witness_and_the_script_is_its_own_drill(run, launch, tmp_path):
    launch("train.py", "--output-dir", run.directory, "--steps", 14).wait()
    before = sorted(run.directory.rglob("*"))
    request = DrillRequest(str(run.directory / "step-00000010"), str(tmp_path), str(tmp_path))
    request.write(tmp_path / "request.json")

    flags = ("--output-dir", run.directory, "--save-every", 1)
    launch("train.py", *flags, env={"TRAINKEEP_DRILL": str(tmp_path / "request.json")}).wait()

    witness = run.server.get(f"checkpoints/{run.checkpoints()[0]['id']}/witness/").json()
    replay = json.loads(request.record_path(0).read_text())
    assert [each["step"] for each in replay["steps"]] == [11, 12, 13]
    assert str(replay["steps"][-1]["loss"]) in json.dumps(witness)
    assert sorted(run.directory.rglob("*")) == before
    assert len(run.attempts()) == 1


def test_a_run_with_nothing_safe_does_not_start_from_step_0_unless_told(run):
    train(run.directory, 5)
    run.server.post("incidents/", {"title": "Bad weights", "cause": "numerics", "run": run.name})

    with pytest.raises(trainkeep.NoSafeCheckpoint, match="step 5: tainted"):
        train(run.directory, 10)
    assert train(run.directory, 5, resume=False).first_step == 0


def test_a_requeue_of_a_fresh_start_resumes(run, monkeypatch):
    train(run.directory, 5, resume=False)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    assert train(run.directory, 10, resume=False).first_step == 5
    assert run.attempts()[1]["environment"]["slurm_restart_count"] == 1


@pytest.mark.parametrize("told", [0, 5])
def test_a_requeue_goes_back_to_where_it_was_told_only_until_it_has_saved(run, monkeypatch, told):
    train(run.directory, 10)
    resume = run.directory / "step-00000005" if told else False
    train(run.directory, told + 2, resume=resume)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")

    assert train(run.directory, 15, resume=resume).first_step == told
    assert train(run.directory, 15, resume=resume).first_step == 15


def test_a_requeue_does_not_start_over_for_a_journal_that_missed_the_saves(
    run, monkeypatch, tmp_path
):
    def train_on(node, steps):
        return train(run.directory, steps, resume=False, spool_dir=tmp_path / node).first_step

    train_on("a", 2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    assert [train_on("b", 5), train_on("b", 10), train_on("a", 10)] == [0, 5, 10]


def test_a_mistyped_run_name_does_not_start_from_step_0(run):
    train(run.directory, 5)

    with pytest.raises(trainkeep.ResumeError, match="step-00000005 exists"):
        train(run.directory, 10, run=f"{run.name}x")


def test_a_run_is_named_after_its_job_but_never_takes_a_namesakes_checkpoints(run, monkeypatch):
    monkeypatch.delenv("TRAINKEEP_RUN")
    monkeypatch.setenv("SLURM_JOB_NAME", run.name)
    train(run.directory, 5)
    assert len(run.checkpoints()) == 1

    with pytest.raises(trainkeep.ResumeError, match="named .* after its job"):
        train(run.directory.with_name(f"{run.name}-other"), 5)


def test_a_refused_registration_is_kept_and_later_events_still_arrive(run, tmp_path, caplog):
    with make_parts().start(run.directory) as session:
        torch.save({}, tmp_path / "own.pt")
        session.register(tmp_path / "own.pt")  # Outside the server's storage roots.

    kept = min(run.directory.glob(".trainkeep/*/refused/*"))
    assert "outside" in kept.read_text() and str(kept) in caplog.text
    assert [each["reason"] for each in run.attempts()] == ["completed"]
    (event,) = run.server.get(f"runs/{run.name}/events/").json()["results"]
    assert event["kind"] == "save_refused" and "outside the storage roots" in event["text"]


def test_a_fork_and_a_fine_tune_name_their_parent(run):
    train(run.directory, 5)
    [parent] = run.verified()

    fork = train(run.directory / "fork", 6, run=f"{run.name}-fork", resume=parent["uri"])
    train(run.directory / "tune", 1, run=f"{run.name}-tune", weights_from=parent["id"])

    def attempt_of(name):
        return run.server.get(f"runs/{run.name}-{name}/attempts/").json()["results"][0]

    assert (fork.first_step, attempt_of("fork")["resumed_from"]) == (5, parent["id"])
    assert attempt_of("tune")["weights_from"] == parent["id"]


def test_rotation_follows_retention(run):
    parts = make_parts()
    with parts.start(run.directory, rotate=True) as session:
        for step in range(1, 9):
            take_steps(session, parts, step)
            session.save().wait()
            run.server.wait_until(lambda step=step: len(run.checkpoints()) == step)
            run.verified()

    statuses = {each["uri"]: each["status"] for each in run.checkpoints()}
    kept = {uri for uri, status in statuses.items() if status == "verified"}
    assert kept == {str(path) for path in run.directory.glob("step-*")}
    assert set(statuses.values()) == {"verified", "deleted"}
    assert list(statuses.values())[-3:] == ["verified"] * 3


def test_a_format_of_ones_own_with_a_late_upload_and_a_base(run):
    parts, upload = make_parts(), Future()
    run.directory.mkdir()
    with parts.start(run.directory) as session:
        take_steps(session, parts, 2)
        torch.save(parts.model.state_dict(), run.directory / "full.pt")
        full = session.register(run.directory / "full.pt")
        take_steps(session, parts, 4)
        session.register(run.directory / "delta.bin", after=upload, base=full)
        run.server.wait_until(run.checkpoints)
        assert len(run.checkpoints()) == 1
        (run.directory / "delta.bin").write_bytes(b"late")
        upload.set_result(None)
    loaded = []
    loads_nothing = {"load": lambda *paths: loaded.extend(paths) or 4, "exact": False}

    with make_parts().start(run.directory, **loads_nothing) as session:
        assert session.step == 4

    make_parts().start(run.directory, resume=run.directory / "delta.bin", **loads_nothing).close()

    assert [path.name for path in loaded] == ["delta.bin", "full.pt"] * 2


def test_a_failed_upload_is_not_registered_and_not_silent(run):
    upload = Future()
    upload.set_exception(OSError("No space left on device"))
    with make_parts().start(run.directory) as session:
        checkpoint = session.register(run.directory, after=upload)
        with pytest.raises(trainkeep.SaveFailed, match="No space left"):
            checkpoint.wait()

    assert run.checkpoints() == []
    assert [each["cause"] for each in run.incidents()] == ["checkpoint"]


def test_a_local_copy_is_preferred_until_its_host_finds_it_damaged(run, tmp_path):
    parts = make_parts()
    with parts.start(run.directory) as session:
        take_steps(session, parts, 5)
        saved = session.save()
        saved.wait()
        shutil.copytree(saved.uri, tmp_path / "nvme")
        session.add_copy(saved, tmp_path / "nvme", tier="local")
    run.server.wait_until(lambda: copy_statuses(run) == {"local": "verified", "remote": "verified"})

    with make_parts().start(run.directory) as session:
        assert session.resumed_from == tmp_path / "nvme"
    flip_a_byte(tmp_path / "nvme" / "model.pt")
    with make_parts().start(run.directory) as session:
        assert str(session.resumed_from) == saved.uri

    assert copy_statuses(run) == {"local": "corrupt", "remote": "verified"}
    assert run.refusals() == []


def copy_statuses(run):
    copies = run.server.get(f"checkpoints/{run.checkpoints()[0]['id']}/").json()["copies"]
    return {each["tier"]: each["status"] for each in copies}


def save_on_each_node(directory, disks):
    """`/proc/self/cwd` stands for a path that leads to another disk on each node."""
    disk = disks / str(dist.get_rank())
    (disk / "shards").mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    with make_parts().start(directory, load=lambda path: 3, exact=False) as session:
        print(f"resumed from {session.resumed_from}")
        if not session.resumed_from:
            (disk / "shards" / f"part{dist.get_rank()}.bin").write_bytes(os.urandom(64))
            session.register("/proc/self/cwd/shards", tier="local")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_shards_on_the_nodes_own_disks_are_checked_there(run, launch, tmp_path):
    launch(save_on_each_node, run.directory, tmp_path, ranks=2).wait()
    assert [each["status"] for each in run.checkpoints()] == ["verified"]

    again = launch(save_on_each_node, run.directory, tmp_path, ranks=2).wait()
    assert again.output.count("resumed from /proc/self/cwd/shards") == 2

    (tmp_path / "1" / "shards" / "part1.bin").unlink()
    last = launch(save_on_each_node, run.directory, tmp_path, ranks=2).wait(1)
    assert last.output.count("NoSafeCheckpoint:") >= 2
    assert run.refusals() == []


def test_a_restore_keeps_to_the_read_rate(run, monkeypatch):
    train(run.directory, 5)
    policy = {"restore_bytes_per_second_per_node": 5_000_000}
    assert run.server.patch(f"runs/{run.name}/policy/", policy).status_code == 200
    [checkpoint], charged = run.verified(), []
    monkeypatch.setattr(
        RateLimiter, "acquire", lambda self, size: charged.append((self.bytes_per_second, size))
    )

    train(run.directory, 5)

    assert {rate for rate, _ in charged} == {5_000_000}
    assert sum(size for _, size in charged) == checkpoint["size_bytes"]


def resume_and_tell_of_waits(directory):
    loading.time = SimpleNamespace(sleep=lambda wait: time.sleep(wait) or print(f"waited {wait} s"))
    train(directory, 5)


def test_each_node_waits_its_turn_to_restore(run, launch):
    launch(train, run.directory, 5, ranks=2).wait()

    output = launch(resume_and_tell_of_waits, run.directory, ranks=2).wait().output

    assert re.findall(r"waited (\S+) s", output) == ["0.0", "0.1"]


def train_with_ddp(directory, steps, find_unused):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(
        TinyTransformer(), find_unused_parameters=find_unused
    )
    optimizer = torch.optim.AdamW(model.parameters())
    with trainkeep.start(directory, model, optimizer, save_every=4) as session:
        while session.step < steps:
            loss = model(Progressions()[session.step + 100 * dist.get_rank()][None])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            session.end_step(loss)


@pytest.mark.parametrize(("find_unused", "code"), [(False, "tolerance"), (True, "bitwise")])
def test_a_drill_allows_for_the_order_in_which_three_ddp_ranks_add(
    run, launch, tmp_path, find_unused, code
):
    launch(train_with_ddp, run.directory, 7, find_unused, ranks=3).wait()
    [checkpoint] = run.checkpoints()
    request = DrillRequest(checkpoint["uri"], str(tmp_path), str(tmp_path))
    request.write(tmp_path / "request.json")
    drill = {"TRAINKEEP_DRILL": str(tmp_path / "request.json")}
    launch(train_with_ddp, run.directory, 7, find_unused, ranks=3, env=drill).wait()

    witness = run.server.get(f"checkpoints/{checkpoint['id']}/witness/").json()
    ranks = [json.loads(request.record_path(rank).read_text()) for rank in range(3)]
    replay = Replay(ranks, [], "worker", "cpu").joined
    verdict = judge_resume(witness, [replay, replay], step=4)

    assert verdict.code == code, verdict.summary


def save_by_the_clock(directory):
    parts = make_parts()
    # Only rank 0's clock may count, or the ranks would part ways.
    interval = timedelta(microseconds=1) if dist.get_rank() == 0 else timedelta(hours=1)
    with parts.start(directory, save_every=interval) as session:
        take_steps(session, parts, 25)


def test_all_ranks_agree_on_when_an_interval_is_over(run, launch):
    launch(save_by_the_clock, run.directory, ranks=2).wait()

    assert [each["step"] for each in run.checkpoints()] == [11, 21]


def test_saving_to_s3_and_resuming_from_it(s3, tmp_path):
    place = f"s3://{s3.bucket}/{tmp_path.name}"
    train(place, 10, spool_dir=tmp_path / "spool")

    resumed = train(place, 15, spool_dir=tmp_path / "spool")

    assert (resumed.first_step, resumed.digest) == (10, train(tmp_path / "whole", 15).digest)
    assert verify_checkpoint(f"{place}/step-00000015").status == "verified"


def test_with_no_registry_the_refusal_says_how_to_accept_a_finding(tmp_path, monkeypatch):
    def odd_parts():
        parts = make_parts()
        parts.model.register_buffer("unused_weight", torch.full((4, 4), torch.inf))
        return parts

    train(tmp_path, 5, parts=odd_parts())
    with pytest.raises(trainkeep.NoSafeCheckpoint, match="likely, but not proven") as refusal:
        train(tmp_path, 10, parts=odd_parts())

    monkeypatch.setenv("TRAINKEEP_ACCEPT", str(refusal.value).split("TRAINKEEP_ACCEPT='")[1][:-3])
    assert train(tmp_path, 10, parts=odd_parts()).first_step == 5
