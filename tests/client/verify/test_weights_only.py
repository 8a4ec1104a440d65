"""A save of the weights alone is a kind of checkpoint, and not a full one that lost its parts."""

import pytest
import torch

from tests.client.verify.saves import Training, alarms, alarms_at

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("full_format", "format", "lay_out"),
    [
        ("dcp", "dcp", lambda weights: {"model": weights}),
        ("zip", "zip", lambda weights: {"model": {k: v.bfloat16() for k, v in weights.items()}}),
        ("zip", "zip", dict),
        ("dcp", "safetensors", dict),
    ],
)
def test_it_is_sound_between_full_saves(check, full_format, format, lay_out):
    training = Training().run(5)
    check(training.state(ema=training.model.state_dict()), full_format)

    report = check(lay_out(training.run(5).model.state_dict()), format)

    assert alarms(report) == [] and "optimizer" in report.resume_lacks
    assert alarms(check(training.run(5).state(), full_format)) == []


def test_it_must_still_have_all_the_weights(check):
    training = Training().run(5)
    check(training.state())
    weights = training.run(5).model.state_dict()
    del weights["3.weight"]
    assert alarms(check({"model": weights})) == [("tensor_vanished", "model.3.weight")]


@pytest.mark.parametrize(
    ("kept", "is_sound"),
    [(["model"], True), (["model", "scheduler"], False), (["model", "rng"], False)],
)
def test_a_save_that_kept_its_other_state_has_lost_its_optimizer(tmp_path, kept, is_sound):
    training = Training()
    for name, parts in (("full", ["model", "optimizer", "scheduler", "rng"]), ("later", kept)):
        state = training.run(5).state()
        (tmp_path / name).mkdir()
        for part in parts:
            torch.save(state[part], tmp_path / name / f"{part}.pth")
    assert (alarms_at(tmp_path / "later", baseline=tmp_path / "full") == []) == is_sound
