"""Drills of differential checkpoints."""

import json
import shutil
import sys

import pytest

from tests.client.drill import lab
from trainkeep.drill.mode import DrillRequest
from trainkeep.training.drill_job import DrillJob

SHOW_BASES = """
import json, os
from trainkeep.drill import current_drill
print(json.dumps({base: "state.pt" in os.listdir(base) for base in current_drill().bases}))
"""


@pytest.fixture
def chain(bench, healthy):
    """The paths of three checkpoints, each built on the one before, and the id of the last."""
    paths, newest = [], None
    for step in (2, 3, 4):
        paths.append(shutil.copytree(healthy.path, bench.storage / f"step-{step}"))
        base = {"base": newest} if newest else {}
        newest = bench.register(lab.Saved(paths[-1], step), witness=False, **base)
    bench.recipe([sys.executable, "-c", SHOW_BASES])
    return paths, newest


def test_a_recipe_gets_staged_bases_oldest_first(bench, chain):
    staged = json.loads(bench.drill(chain[1])["runs"][0]["log"])

    assert [path.rpartition("/")[2] for path in staged] == ["step-2", "step-3"]
    assert all(path.startswith(str(bench.scratch)) and whole for path, whole in staged.items())


def test_a_damaged_base_does_not_fail_what_builds_on_it(bench, chain):
    paths, newest = chain
    (paths[0] / "state.pt").write_bytes(b"damaged")

    drill = bench.drill(newest)

    assert (drill["status"], drill["code"]) == ("inconclusive", "storage")
    assert "builds on" in drill["summary"]


def test_the_scripts_own_loader_is_handed_the_bases():
    job = DrillJob(DrillRequest("delta", "scratch", "results", bases=("full",)))
    assert [str(each) for each in job.bases] == ["full"]
