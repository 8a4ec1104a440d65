import os

import pytest

from tests.faults import harness
from tests.support.services import NotInstalled

pytestmark = pytest.mark.slow


def test_one_fault_of_each_kind_breaks_no_promise(tmp_path):
    try:
        violations, injected, figures = harness.run(tmp_path, count=8, seed=1)
    except NotInstalled as missing:
        if os.environ.get("TRAINKEEP_TEST_REQUIRE_SERVICES"):
            raise
        pytest.skip(str(missing))

    assert violations == []
    assert len(injected) >= 7
    assert figures["requests sent again"] > 0
    assert figures["verified"] > 0
