import json

import pytest

from tests.support.waiting import free_port
from trainkeep.cli import main, selfcheck


@pytest.mark.parametrize(("faults", "status"), [([], 2), (["a product is wrong"], 1)])
def test_what_the_check_found_is_shown_although_the_server_is_away(
    monkeypatch, capsys, faults, status
):
    report = {"device": "cpu", "fingerprint": {}, "digests": {}, "faults": faults, "ecc": None}
    monkeypatch.setattr(selfcheck, "_screen", lambda args: ("node", [report]))
    monkeypatch.setenv("TRAINKEEP_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("TRAINKEEP_TOKEN", "any")

    assert main(["selfcheck", "--json"]) == status

    output, errors = capsys.readouterr()
    shown = json.loads(output)
    assert (shown["reported"], shown["devices"][0]["faults"]) == (False, faults)
    assert "No answer" in errors
