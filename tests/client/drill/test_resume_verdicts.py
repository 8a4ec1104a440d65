"""Real training, the real recorder and the real comparison, without a server."""

import copy

import pytest

from tests.client.drill import lab
from trainkeep.drill.resume import judge_crash, judge_resume


def named(verdict):
    return [(finding.part, finding.step) for finding in verdict.findings]


def test_a_healthy_checkpoint_replays_bit_for_bit(healthy):
    verdict = lab.resume_drill(healthy)
    assert (verdict.status, verdict.code) == ("passed", "bitwise")
    assert [(row["step"], row["differs"]) for row in verdict.details["steps"]] == [
        (5, []),
        (6, []),
        (7, []),
    ]


@pytest.mark.parametrize("kernels", [[], ["--fast-kernels", "--noisy"]], ids=["exact", "noisy"])
@pytest.mark.parametrize(
    ("damage", "part", "step"),
    [
        ("optimizer", "optimizer", 4),
        ("scheduler", "scheduler", 6),
        ("rng", "rng", 5),
        ("data", "data", 5),
        ("step", "step", 4),
        ("layer", "weights", 4),
        ("low_bit", "weights", 4),
    ],
)
def test_each_loss_is_named_alone_with_its_step(tmp_path, kernels, damage, part, step):
    (saved,) = lab.train(tmp_path, "--damage", damage, *kernels)
    verdict = lab.resume_drill(saved, *kernels)
    assert verdict.status == "failed"
    assert named(verdict) == [(part, step)]


@pytest.mark.parametrize(
    ("trained", "drilled", "status"),
    [
        (["--fast-kernels", "--noisy"], ["--fast-kernels", "--noisy"], "passed"),
        (["--noisy"], ["--noisy"], "inconclusive"),
        (["--width=128"], ["--width=128", "--threads=2"], "passed"),
    ],
    ids=["nondeterministic", "wrongly claims determinism", "other thread count"],
)
def test_float_noise_fails_nothing_and_hides_no_lost_optimizer(tmp_path, trained, drilled, status):
    for saved in lab.train(tmp_path / "sound", *trained, steps=15):
        assert lab.resume_drill(saved, *drilled).status == status
    (saved,) = lab.train(tmp_path / "spoilt", *trained, "--damage=optimizer")
    assert named(lab.resume_drill(saved, *drilled)) == [("optimizer", 4)]


def test_a_run_that_computed_wrongly_does_not_replay(tmp_path):
    (saved,) = lab.train(tmp_path, "--bad-from=5")
    verdict = lab.resume_drill(saved)
    assert (verdict.status, verdict.code, named(verdict)) == ("failed", "diverged", [("other", 6)])


def test_without_a_witness_the_verdict_says_that_it_proves_less(healthy):
    verdict = lab.resume_drill(healthy, witness=False)
    assert (verdict.status, verdict.code) == ("passed", "no_witness")
    assert "proves less" in verdict.summary


def test_the_last_checkpoint_of_a_run_is_still_checked_as_loaded(tmp_path):
    (sound,) = lab.train(tmp_path / "sound", steps=4)
    (spoilt,) = lab.train(tmp_path / "spoilt", "--damage=optimizer", steps=4)
    assert lab.resume_drill(sound, "--steps=4").code == "partial"
    assert named(lab.resume_drill(spoilt, "--steps=4")) == [("optimizer", 4)]


def test_saves_closer_than_a_witness_is_long_each_get_their_own(tmp_path):
    for saved in lab.train(tmp_path, "--save-every=1", steps=6)[:3]:
        assert lab.resume_drill(saved).code == "bitwise"


def test_a_recipe_that_stops_early_proves_nothing(healthy):
    verdict = lab.resume_drill(healthy, "--steps=6")
    assert (verdict.status, verdict.code) == ("inconclusive", "recipe")


def test_a_part_that_the_recipe_ignores_fails_nothing(tmp_path):
    (saved,) = lab.train(tmp_path, "--damage=rng")
    verdict = lab.resume_drill(saved, ignore=["rng"])
    assert (verdict.status, verdict.code) == ("passed", "partial")


def test_another_model_or_layout_is_not_the_checkpoints_fault(healthy):
    replay = lab.replay(healthy).joined
    other = copy.deepcopy(replay)
    other["start"]["tensors"]["weights"]["head.weight"] = "float32[64,16] 00"
    assert judge_resume(healthy.witness, [other], step=4).code == "recipe"

    other = copy.deepcopy(replay)
    other["fingerprint"]["world_size"] = 2
    for moment in other["steps"]:
        moment.update(batch="other", loss=9.0, rng={"torch": "other"}, tensors={})
    verdict = judge_resume(healthy.witness, [other], step=4)
    assert (verdict.status, verdict.code) == ("inconclusive", "not_comparable")


@pytest.mark.parametrize(
    ("log", "blamed"),
    [
        ('Missing key(s) in state_dict: "head.weight", "head.bias". ', True),
        ("RuntimeError: Missing key in checkpoint state_dict: model.head.weight.", True),
        ('Missing key(s) in state_dict: "block2.weight". ', False),
        ('Missing key(s) in state_dict: "m.head.weight".\nUnexpected key(s) in state_dict', False),
        ("ModuleNotFoundError: No module named 'apex'", False),
    ],
)
def test_a_crash_blames_the_checkpoint_only_for_a_weight_that_the_run_had(healthy, log, blamed):
    assert (judge_crash(healthy.witness, None, log) is not None) == blamed
