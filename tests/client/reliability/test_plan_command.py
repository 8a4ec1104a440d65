import json
import subprocess
import sys

import pytest
from pytest import approx

from trainkeep.cli import main
from trainkeep.reliability import DAY, plan_job

JOB = ["plan", "--gpus", "8192", "--gpus-per-node", "8", "--node-mtbf", "42.1333d"]
JOB += ["--save", "10s", "--recovery", "10m"]


def test_plan_gives_the_worked_values(capsys):
    assert main([*JOB, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["job_mtbf_hours"] == approx(0.9875, abs=1e-5)
    assert plan["availability"] == approx(3555 / 4155, abs=1e-5)
    assert plan["interval_seconds"] == approx(260.0, abs=0.05)
    assert plan["expected_ettr"] == approx(0.78291, abs=1e-5)
    assert plan["spares"] == 36
    assert "misses the objective" in plan["warnings"][0]


def test_defaults_name_their_source(capsys):
    assert main(["plan", "--gpus", "128"]) == 0
    out = capsys.readouterr().out
    assert "default --node-mtbf: 6.5 failures in 1,000 node-days (Meta" in out
    assert "warning" not in out


def test_the_remedy_in_a_warning_meets_the_objective():
    job = {"gpus": 1024, "gpus_per_node": 8, "node_mtbf": 42 * DAY, "save": 10}
    assert "recovery within 11.6 min" in plan_job(**job, recovery=3600).warnings[0]
    assert plan_job(**job, recovery=11.5 * 60).meets_objective
    assert not plan_job(**job, recovery=11.7 * 60).meets_objective


def test_slow_repairs_need_more_spares():
    job = {"gpus": 3200, "gpus_per_node": 8, "node_mtbf": 234.3 * DAY, "save": 1, "recovery": 1}
    assert (plan_job(**job).spares, plan_job(**job, repair=133.3 * 3600).spares) == (5, 17)


def test_extreme_plans_are_numbers():
    hopeless = plan_job(gpus=10**8, gpus_per_node=1, node_mtbf=60, save=DAY, recovery=DAY)
    free = plan_job(gpus=8, gpus_per_node=8, node_mtbf=DAY, save=0, recovery=0)
    assert (hopeless.expected_ettr, free.expected_ettr) == (0, 1)


@pytest.mark.parametrize(
    "wrong",
    [("--gpus", "0"), ("--gpus-per-node", "-1"), ("--node-mtbf", "0s"), ("--objective", "95")],
)
def test_impossible_input_is_named(capsys, wrong):
    assert main([*JOB, *wrong]) == 2
    assert f"{wrong[0]} must be between" in capsys.readouterr().err


def test_plan_needs_only_the_clients_dependencies():
    script = (
        "import sys; from trainkeep.cli import main; main(['plan', '--gpus', '64']);"
        "sys.exit(' '.join({'scipy', 'django', 'torch'} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
