import csv
import json
import math
import random

import pytest

from trainkeep.divergence import LossWatch
from trainkeep.guards.judging import Guards, Judge, StepNumbers


def curve(level, steps, noise=0.03):
    """`level` is a number, or a function of the steps since this part began."""
    chance = random.Random(steps)
    return [(level(n) if callable(level) else level) + chance.gauss(0, noise) for n in range(steps)]


HEALTHY = curve(lambda n: 2.5 + 8 * math.exp(-n / 40), 400)


def changes(losses):
    watch = LossWatch()
    found = [watch.add(step, loss) for step, loss in enumerate(losses)]
    return [(each.kind, each.onset) for each in found if each]


@pytest.mark.parametrize(
    ("rest", "kinds"),
    [
        pytest.param(curve(20, 30), ["diverged"], id="to 20"),
        pytest.param(curve(2.9, 5000), ["diverged"], id="a stair"),
        pytest.param(curve(2.6, 500), [], id="less than a tenth"),
        pytest.param(curve(9, 20) + curve(2.5, 100), [], id="a spike"),
        pytest.param(curve(9, 60) + curve(2.5, 100), ["diverged", "came_back"], id="a long spike"),
        pytest.param(curve(lambda n: 3.3 - n / 1e3, 500), ["diverged", "settled"], id="new data"),
        pytest.param(curve(lambda n: 3.3 - n / 1e4, 2000), ["diverged", "settled"], id="slowly"),
        pytest.param(curve(lambda n: 10 - n / 300, 900), ["diverged"], id="learns from scratch"),
        pytest.param(curve(4.5, 50) + curve(3.2, 900), ["diverged"], id="falls once, and stays"),
    ],
)
def test_what_follows_400_healthy_steps(rest, kinds):
    assert changes(HEALTHY + rest) == [(kind, 400) for kind in kinds]


def test_a_second_rise_is_measured_from_the_new_baseline():
    losses = HEALTHY + curve(lambda n: 3.3 - n / 1e3, 400) + curve(3.6, 50)

    assert changes(losses) == [("diverged", 400), ("settled", 400), ("diverged", 800)]


def test_a_loss_that_is_small_by_nature_can_diverge():
    assert changes([loss / 1000 for loss in HEALTHY + curve(6, 50)]) == [("diverged", 400)]


@pytest.mark.parametrize("first", [0.0, 0.3])
def test_an_easy_first_batch_is_no_baseline(first):
    assert changes([first, *curve(3, 200, noise=1)]) == []


def test_a_resume_at_any_step_finds_the_same_divergence():
    losses = HEALTHY + curve(lambda n: 2.5 + n / 200, 200)
    judge, found = Judge(Guards()), []
    for step, loss in enumerate(losses):
        if not found and step % 7 == 0:
            state, judge = json.dumps(judge.state(), allow_nan=False), Judge(Guards())
            judge.restore(json.loads(state))
        found += judge.judge(StepNumbers(step, loss))

    assert [(each.kind, each.onset) for each in found] == changes(losses) != []


@pytest.mark.slow
def test_real_curves(shared):
    folder = shared / "data/losses"
    for each in json.loads((folder / "index.json").read_text()):
        judge, found = Judge(Guards()), []
        rows = csv.DictReader((folder / f"{each['name']}.csv").read_text().splitlines())
        for step, row in enumerate(rows):
            loss, norm = float(row["loss"]), float(row["grad_norm"]) if row["grad_norm"] else None
            bad = StepNumbers(step, None, norm, bad_loss=loss, bad_ranks=1)
            found += judge.judge(StepNumbers(step, loss, norm) if math.isfinite(loss) else bad)
        if each["label"] == "diverges":
            kinds = [one.kind for one in found if hasattr(one, "kind")]
            assert kinds == ["diverged"] or found[-1].stops, each["name"]
        else:
            assert found == [], each["name"]
