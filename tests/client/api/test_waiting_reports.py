"""A report that the server cannot take keeps no job from starting, unless it could taint."""

import json
import uuid

import pytest

from trainkeep.api.client import Client, RequestRefused, ServerUnavailable
from trainkeep.api.run_context import RunContext
from trainkeep.api.spool import Spool
from trainkeep.training.last_words import Crash, LastWords


class Picky(Client):
    """A server that fails on new incidents with this status, and notes what it takes."""

    def __init__(self, status):
        super().__init__("http://127.0.0.1:1", "token")
        self.status, self.taken = status, []

    def _exchange(self, method, path, body):
        if path == "incidents/" and self.status:
            return self.status, b'{"error": {"code": "failed", "message": "It failed."}}'
        self.taken += [path] if method == "POST" else []
        return 200, b"{}"


def spool_crash(directory, cause):
    spool, incident = Spool(directory), str(uuid.uuid4())
    spool.put("POST", "incidents/", {"id": incident, "title": "Crash", "cause": cause})
    spool.put("POST", f"incidents/{incident}/comments/", {"text": "Stacks"})
    spool.put("POST", "checkpoints/", {})
    return spool, incident


@pytest.mark.parametrize("status", [500, 503])
def test_a_crash_report_waits_with_its_comment_while_the_rest_goes_ahead(
    tmp_path, monkeypatch, status
):
    (spool, incident), server = spool_crash(tmp_path, "network"), Picky(status)
    spool.deliver(server)
    assert (server.taken, len(spool.waiting())) == (["checkpoints/"], 2)

    server.status = None
    monkeypatch.setattr("trainkeep.api.spool._RETRY_SECONDS", 0)
    Spool(tmp_path).deliver(server)
    assert server.taken[1:] == ["incidents/", f"incidents/{incident}/comments/"]
    assert spool.waiting() == spool.refused() == []


@pytest.mark.parametrize("status", [500, 503])
def test_a_crash_report_that_taints_holds_everything_up(tmp_path, monkeypatch, status):
    (spool, _), server = spool_crash(tmp_path, "numerics"), Picky(status)
    monkeypatch.setattr("trainkeep.api.spool._PATIENCE_SECONDS", 0)
    for _ in range(3):
        with pytest.raises(ServerUnavailable):
            spool.deliver(server)
    assert (server.taken, len(spool.waiting())) == ([], 3)


def test_so_does_one_whose_log_will_taint(tmp_path):
    context = RunContext("llm", server := Picky(503), tmp_path)
    crash = Crash("Crash", "RuntimeError: Found NaN in local forward loss calculation")
    LastWords(context, ["n1"], "wrapper", 0).tell(crash)

    with pytest.raises(ServerUnavailable):
        context.spool.deliver(server)


class Proxy(Client):
    """It refuses a body that is longer than its limit, and notes the others."""

    def __init__(self, limit):
        super().__init__("http://127.0.0.1:1", "token")
        self.limit, self.taken = limit, []

    def _exchange(self, method, path, body):
        if len(json.dumps(body)) > self.limit:
            return 413, b"<html>Request Entity Too Large</html>"
        self.taken += [body] if method != "GET" else []
        return 200, b"{}"


def test_reports_that_a_proxy_refuses_wait_in_their_order(tmp_path, monkeypatch):
    spool, proxy = Spool(tmp_path), Proxy(0)
    crash, first, second = {"id": "a", "log": "x" * 100}, {"start": "x" * 100}, {"steps": []}
    spool.put("POST", "incidents/", crash)
    for witness in (first, second):
        spool.put("PUT", "checkpoints/b/witness/", witness)
    spool.put("POST", "checkpoints/", {})
    with pytest.raises(RequestRefused):
        spool.deliver(proxy)

    proxy.limit = 100
    spool.deliver(proxy)
    assert proxy.taken == [{}]

    proxy.limit = 1000
    monkeypatch.setattr("trainkeep.api.spool._RETRY_SECONDS", 0)
    spool.deliver(proxy)
    assert proxy.taken == [{}, crash, first, second]
