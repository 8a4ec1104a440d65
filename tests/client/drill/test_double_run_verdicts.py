"""Real training, the real recorder and the real referee, without a server."""

import random
from dataclasses import replace

import pytest

from tests.client.drill import lab
from trainkeep.drill import Injection
from trainkeep.drill.double_run import Slot, judge_double_run
from trainkeep.drill.mismatch import first_difference

FLIP = Injection("gradient", step=2, seed=7, bit=20)


def on_worker(name):
    return lambda worker, run: FLIP if worker == name else None


@pytest.mark.slow
def test_100_clean_double_runs_accuse_nothing(tmp_path):
    verdicts = [
        lab.double_run(saved, f"--seed={seed}", witness=False)[0].status
        for seed in range(4)
        for saved in lab.train(tmp_path / str(seed), f"--seed={seed}", "--save-every=1", steps=25)
    ]
    assert verdicts == ["passed"] * 100


def test_100_flips_are_caught_wherever_they_change_the_state(healthy):
    clean = [lab.replay(healthy, double_run=True, worker=worker) for worker in "babbb"]
    slots = [Slot("a", "cpu"), Slot("b", "cpu")]
    chooser, caught = random.Random(0), 0
    for seed in range(100):
        target = ("weight", "gradient", "activation")[seed % 3]
        step = chooser.randint(1, 3)
        faulty = lab.replay(healthy, double_run=True, injection=Injection(target, step, seed))
        flipped = faulty.ranks[0]["injected"]
        assert flipped["target"] == target
        verdict = judge_double_run([faulty, *clean], slots)
        # The sketches of so small a model are its very bytes, so this needs no digest.
        if faulty.sketches == clean[0].sketches and verdict.status == "passed":
            assert target == "activation"
            continue
        caught += 1
        assert (verdict.code, verdict.details["accused"]["worker"]) == ("transient", "a")
        found = verdict.details["difference"]
        assert found["step"] == healthy.step + step
        if target != "activation":
            assert (found["kind"], found["tensor"]) == (f"{target}s", flipped["tensor"])
            assert (found["elements"], found["bits"]) == (1, [flipped["bit"]])
    print(f"{caught} of 100 flips changed the state, and each was caught")
    assert caught >= 90


@pytest.mark.parametrize("bad", "ab")
@pytest.mark.parametrize(("workers", "witness"), [("ab", True), ("abc", False)])
def test_a_fault_tied_to_one_worker_is_pinned_on_it(healthy, bad, workers, witness):
    verdict, _ = lab.double_run(healthy, workers=workers, fault=on_worker(bad), witness=witness)
    assert (verdict.status, verdict.code) == ("failed", "bad_device")
    assert verdict.details["accused"]["nodes"] == [f"n-{bad}"]


def test_a_device_that_is_wrong_in_a_new_way_each_time_needs_no_witness(healthy):
    def fault(worker, run):
        return replace(FLIP, seed=run) if worker == "b" else None

    verdict, _ = lab.double_run(healthy, fault=fault, witness=False)
    assert (verdict.code, verdict.details["accused"]["worker"]) == ("bad_device", "b")


def test_two_steady_devices_that_disagree_need_a_third_opinion(healthy):
    verdict, _ = lab.double_run(healthy, fault=on_worker("b"), witness=False)
    assert (verdict.status, verdict.code) == ("inconclusive", "undecided")
    assert "accused" not in verdict.details


@pytest.mark.parametrize("workers", ["a", "ab"])
def test_a_fault_in_one_run_is_transient(healthy, workers):
    verdict, runs = lab.double_run(
        healthy, workers=workers, fault=lambda _, n: FLIP if n == 2 else None
    )
    assert (verdict.code, verdict.details["accused"]["worker"]) == ("transient", runs[1].worker)


@pytest.mark.parametrize("workers", ["a", "ab", "abc"])
def test_a_nondeterministic_recipe_accuses_nothing(healthy, workers):
    verdict, _ = lab.double_run(healthy, "--noisy", workers=workers)
    assert (verdict.status, verdict.code) == ("inconclusive", "nondeterministic")
    assert "accused" not in verdict.details


@pytest.mark.parametrize("unlike", ["threads", "software"])
def test_an_unlike_worker_is_left_out_rather_than_accused(healthy, unlike):
    first, again = (lab.replay(healthy, double_run=True) for _ in range(2))
    threads = "--threads=2" if unlike == "threads" else "--threads=1"
    other = lab.replay(healthy, threads, double_run=True, injection=FLIP, worker="b")
    if unlike == "software":
        other.ranks[0]["software"] = "another checkout"
    slots = [Slot("a", "cpu"), Slot("b", "cpu")]
    assert judge_double_run([first, other], slots) == slots[0]
    verdict = judge_double_run([first, other, again], slots)
    assert (verdict.status, verdict.details["outcomes"]) == ("passed", ["A", None, "A"])
    assert verdict.details["clean_nodes"] == []


def test_the_bit_is_found_in_a_tensor_too_large_to_keep(tmp_path):
    (saved,) = lab.train(tmp_path, "--width=256")
    clean = lab.replay(saved, "--width=256", double_run=True)
    found = []
    for seed in range(6):
        flip = Injection("weight", seed=seed, bit=31)
        faulty = lab.replay(saved, "--width=256", double_run=True, injection=flip)
        found.append(first_difference(clean, faulty))
    assert {(each["elements"], *each["bits"]) for each in found} == {(1, 31)}
    assert not all(each["elements_exact"] for each in found)
