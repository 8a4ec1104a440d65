import csv
import json
import math
import random

import pytest

from tests.client.diagnose.cases import TIMEOUT
from trainkeep.diagnose import diagnose
from trainkeep.divergence import find_divergence


def noisy(level, count, noise=0.02):
    generator = random.Random(count)
    return [generator.gauss(level, noise) for _ in range(count)]


def losses_log(losses, every=1):
    return "".join(f"step {n * every} loss {loss:.6f}\n" for n, loss in enumerate(losses, 1))


def unnumbered(words, *levels):
    return "".join(f"{words.format(n=n)} {level}\n" for level in levels for n in range(40))


def timed_log(times, batches=None):
    return "".join(
        f"iteration {n}/9000 | elapsed time per iteration (ms): {1000 * time:.1f} |"
        f" global batch size: {batches[n] if batches else 64} | lm loss: 2.0 |\n"
        for n, time in enumerate(times)
    )


def monitored(hours, step="2025-01-09 00:00:00 step 300/900 loss 2.0 step_time 9.0\n", then=""):
    lines = (f"2025-01-09 {hour:02}:10:00 watchdog: the job is alive\n{then}" for hour in hours)
    return step + "".join(lines)


def real_curves(shared):
    folder = shared / "data/losses"
    for curve in json.loads((folder / "index.json").read_text()):
        rows = csv.DictReader((folder / f"{curve['name']}.csv").read_text().splitlines())
        yield curve["name"], curve["label"] == "diverges", [float(row["loss"]) for row in rows]


@pytest.mark.parametrize(
    ("losses", "onset"),
    [
        pytest.param(noisy(2, 100) + noisy(2.4, 30), 100, id="a fifth higher"),
        pytest.param(noisy(2, 100) + [math.nan] * 20, 100, id="NaN"),
        pytest.param([1.3, *noisy(9, 30)], 1, id="at once"),
        pytest.param(noisy(2, 100) + noisy(9, 10), None, id="a spike that may yet heal"),
        pytest.param(noisy(2, 100) + noisy(9, 40) + noisy(2, 30), None, id="healed"),
        pytest.param(noisy(2, 100, noise=0.5) + noisy(2.4, 30), None, id="within the noise"),
        pytest.param([n / 2000 for n in range(100)], None, id="creeps up from zero"),
        pytest.param([], None, id="no steps"),
    ],
)
def test_where_a_divergence_begins(losses, onset):
    assert find_divergence(losses) == onset


@pytest.mark.slow
def test_real_curves(shared):
    for name, diverges, losses in real_curves(shared):
        ends = range(len(losses), 0, -max(1, len(losses) // 20))
        alarms = [find_divergence(losses[:end]) is not None for end in ends]
        assert (name, alarms[0] if diverges else any(alarms)) == (name, diverges)
        assert (name, diagnose(losses_log(losses)).cause == "numerics") == (name, diverges)


def test_a_rise_long_before_the_end_of_a_long_log_is_seen():
    assert diagnose(losses_log(noisy(2, 5000) + noisy(2.5, 9000))).cause == "numerics"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        pytest.param(losses_log([3.0, 3.1, 7.5]), "numerics", id="the last loss leaps"),
        pytest.param(losses_log([3.1, 0.5, 7.5]), "none", id="among wild ones"),
        pytest.param(losses_log([4.0, 8.0, 4.7], every=150), "numerics", id="no healing"),
        pytest.param(losses_log([4.0, 8.0, 4.7], every=5), "none", id="still healing"),
        pytest.param(losses_log([4.0, 8.0, 4.1], every=150), "none", id="healed"),
        pytest.param(losses_log(noisy(1, 60)) + losses_log(noisy(5, 30)), "none", id="next model"),
        pytest.param(unnumbered("epoch {n}: loss", 0.04, 0.2), "none", id="next model's epochs"),
        pytest.param(unnumbered("layer done, loss", 0.04, 0.2), "none", id="no count at all"),
        pytest.param(losses_log([3.0, 3.1, 7.5]) + TIMEOUT, "hang", id="it explains no timeout"),
    ],
)
def test_the_losses_of_a_short_log(log, cause):
    assert diagnose(log).cause == cause


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        pytest.param(timed_log(noisy(10, 30) + noisy(10.6, 20)), "fail_slow", id="it lasts"),
        pytest.param(timed_log(noisy(10, 30) + noisy(10.6, 3)), "none", id="for half a minute"),
        pytest.param(timed_log(noisy(10, 30) + noisy(10.2, 20)), "none", id="by 2%"),
        pytest.param(timed_log(noisy(10, 30, noise=0.6) + noisy(10.6, 20)), "none", id="unsteady"),
        pytest.param(timed_log([10] * 9 + [10.6] * 20 + [10] * 3), "none", id="it passed"),
        pytest.param(
            timed_log([10] * 9 + [10.6] * 20, [64] * 9 + [68] * 20), "none", id="a larger batch"
        ),
    ],
)
def test_a_slowdown_of_a_few_percent(log, cause):
    assert diagnose(log).cause == cause


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        pytest.param(monitored([1, 2, 3]), "hang", id="hours"),
        pytest.param(monitored([1, 2, 3]) + "KeyboardInterrupt", "hang", id="then stopped"),
        pytest.param(monitored([1, 2, 3]) + "step 301/900 loss 2.0", "none", id="a step follows"),
        pytest.param(monitored([1, 2, 3], then="evaluating\n"), "none", id="it evaluates"),
        pytest.param(monitored([1, 2, 3], "step 900/900 loss 2.0\n"), "none", id="it has ended"),
        pytest.param(monitored([1, 2, 3], "step 3 step_time 5000\n"), "none", id="long steps"),
    ],
)
def test_a_monitor_that_writes_while_no_step_follows(log, cause):
    assert diagnose(log).cause == cause


@pytest.mark.parametrize(
    ("losses", "more", "cause"),
    [
        pytest.param([n * 0.003 for n in range(100)], "", "none", id="it rises from 0"),
        pytest.param(noisy(0.05, 60) + noisy(0.4, 40), "'reward': 0.5, ", "none", id="resumed"),
        pytest.param([0.0, 0.1, 0.3, 0.0, 0.0], "'reward': 1.0, ", "none", id="no advantage"),
        pytest.param([0.0] * 40 + noisy(80, 30), "'reward': 0.1, ", "numerics", id="it blows up"),
        pytest.param(
            noisy(0.3, 60) + noisy(0.7, 40), "'rewards/chosen': 1, ", "numerics", id="DPO"
        ),
    ],
)
def test_a_policys_loss_need_not_fall(losses, more, cause):
    lines = (f"{{'loss': {loss:.4f}, {more}'epoch': {n / 100}}}\n" for n, loss in enumerate(losses))
    assert diagnose("".join(lines)).cause == cause
