"""Accelerate and DeepSpeed, really run: killed, and resumed through a real server."""

import itertools
import signal

import pytest

from tests.client.integrations import engine_loops
from tests.client.integrations.engine_loops import Case, Loop, heard, say
from tests.client.runs import Run


def kill_and_resume(run, launch, monkeypatch, cases, ranks):
    arguments = (cases, run.directory, run.name)
    first = launch(engine_loops.train_until_killed, *arguments, ranks=ranks).wait(-signal.SIGKILL)
    second = launch(engine_loops.resume, *arguments, ranks=ranks).wait()

    expected, found = heard(first), heard(second)
    for name in cases:
        for rank in range(ranks):
            assert found[rank, f"{name}-from"] == "8", name
            assert found[rank, name] == expected[rank, name], name
        own = Run(run.server, f"{run.name}-{name}", monkeypatch)
        checkpoints = own.verified()
        assert [(c["step"], c["status"]) for c in checkpoints] == [
            (step, "verified") for step in (4, 8, 12)
        ], (name, checkpoints)
        assert not [f for c in checkpoints for f in c["findings"] if f["severity"] != "info"], name
        assert [each["resumed_from"] for each in own.attempts()] == [None, checkpoints[1]["id"]]
        [check] = run.server.get(f"checkpoints/{checkpoints[1]['id']}/").json()["resume_checks"]
        assert (check["status"], check["differences"], check["unchecked"]) == ("matched", [], [])
        assert {"weights", "optimizer", "scheduler", "rng", "data"} <= set(check["matched"]), name
        assert not [each for each in own.incidents() if each["source"] == "guard"], name
    assert "missing from state_dict" not in first.output
    assert "not exact" not in second.output
    return expected


def test_deepspeed_ends_as_a_run_that_never_met_trainkeep(run, launch, monkeypatch, tmp_path):
    cases = {
        "zero0": Case(0),
        "zero1": Case(1, is_offloaded=True),
        "zero1-bf16": Case(1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
        "zero2": Case(2, "fp16", options={"async_save": True}),
        "zero3": Case(3, "fp16"),
        "zero3-tiers": Case(3, "bf16", options={"fast_directory": tmp_path / "fast"}),
        "experts": Case(2, "bf16", has_experts=True),
        "plugin2": Case(2, is_prepared=True),
        "plugin3": Case(3, "bf16", is_prepared=True),
    }

    said = kill_and_resume(run, launch, monkeypatch, cases, ranks=2)

    assert all(int(said[0, f"{name}-skipped"]) > 0 for name in ("zero2", "zero3"))


def through_s3(place):
    for name, case in {"zero3": Case(3), "experts": Case(2, "bf16", has_experts=True)}.items():
        for seed in (0, 7):
            loop = Loop(case, seed=seed)
            with loop.start(f"{place}/{name}", run=name, save_every=2) as session:
                say(f"{name}-from", session.step)
                say(f"{name}-fetched", session.resumed_from)
                loop.train(session, 3)
            say(f"{name}-{seed}", loop.digest())
    for seed in (0, 7):
        first_step, weights = engine_loops.train_a_pipeline(f"{place}/pipeline", seed, steps=3)
        say("pipeline-from", first_step)
        say(f"pipeline-{seed}", weights)


def test_two_nodes_resume_from_s3(launch, s3, tmp_path):
    env = {"TRAINKEEP_SPOOL_DIR": str(tmp_path / "spool")}

    said = heard(launch(through_s3, f"s3://{s3.bucket}/{tmp_path.name}", ranks=2, env=env).wait())

    for rank, name in itertools.product(range(2), ("zero3", "experts", "pipeline")):
        assert said[rank, f"{name}-from"] == "2"
        assert said[rank, f"{name}-7"] == said[rank, f"{name}-0"]
    # These nodes share a temporary directory, and would overwrite each other's downloads.
    assert said[0, "experts-fetched"] != said[1, "experts-fetched"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_ends_as_a_run_that_never_met_trainkeep(run, launch, monkeypatch, ranks):
    cases = {"plain": Case(is_prepared=True), "scaled": Case(None, "fp16", is_prepared=True)}

    said = kill_and_resume(run, launch, monkeypatch, cases, ranks)

    assert int(said[0, "scaled-skipped"]) > 0
