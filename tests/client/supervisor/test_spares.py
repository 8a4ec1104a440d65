"""Which spare comes first, after real self-checks."""

import pytest

from tests.support.waiting import wait_until
from trainkeep.supervisor.launchers import LocalLauncher
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.pool import Pool

MULTIPLIES_WRONGLY = """
import sys, trainkeep.cli, trainkeep.drill.screening as screening
screening._multiplies_exactly = lambda *_: False
sys.exit(trainkeep.cli.main())
"""


class FaultyNodes(LocalLauncher):
    """n2 has lost its GPU, and n3 multiplies wrongly."""

    def start(self, nodes, command, **how):
        if nodes == ["n2"]:
            command = [*command, "--device=cuda:99"]
        if nodes == ["n3"]:
            command = [command[0], "-c", MULTIPLIES_WRONGLY, "selfcheck"]
        return super().start(nodes, [*command, "--offline", "--memory=1"], **how)


@pytest.mark.slow
def test_a_spare_that_fails_is_put_aside_and_one_that_cannot_be_tested_comes_last():
    standing = {"quarantined": [], "barred": [], "suspect": []}
    pool = Pool(FaultyNodes(["n1", "n2", "n3", "n4"]), standing, Memory(), 1, selfcheck=True)
    assert pool.arrange() and pool.spares() == ["n2", "n3", "n4"]

    news = []
    try:
        wait_until(lambda: news.extend(pool.check_spares()) or len(news) == 2)
    finally:
        pool.stop_checks(pool.allocated)

    assert pool.spares() == ["n4", "n2"]
    assert sorted(news) == [
        "The self-check could not run on the spare n2. It will be used last.",
        "The spare n3 failed its self-check. Putting it aside.",
    ]
