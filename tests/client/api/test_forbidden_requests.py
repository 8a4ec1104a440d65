"""A 403 is either about the token, which can be put right, or about one request."""

import pytest

from tests.client.loop import train
from trainkeep.api.client import Client, RequestRefused, route
from trainkeep.api.spool import Spool


def test_one_forbidden_request_does_not_hold_up_the_rest(run, monkeypatch):
    train(run.directory, 5)
    [parent], tuned = run.checkpoints(), f"{run.name}-tuned"
    made = run.server.command("token", "create", tuned, "--role", "trainer", "--run", tuned)
    monkeypatch.setenv("TRAINKEEP_TOKEN", made.stdout.strip())

    train(run.directory / "tuned", 5, run=tuned, weights_from=parent["id"])

    assert len(run.server.get(f"checkpoints/?run={tuned}").json()["results"]) == 1
    [refused] = run.directory.glob("tuned/.trainkeep/*/refused/*")
    assert parent["id"] in refused.read_text()


def test_a_token_that_may_write_nothing_loses_no_event(run, tmp_path):
    made = run.server.command("token", "create", f"{run.name}-viewer", "--role", "viewer")
    spool = Spool(tmp_path)
    spool.put("POST", route("runs", run.name, "attempts"), {"nodes": ["a"]})

    with pytest.raises(RequestRefused, match="403"):
        spool.deliver(Client(token=made.stdout.strip()))

    assert (len(spool.waiting()), spool.refused()) == (1, [])
