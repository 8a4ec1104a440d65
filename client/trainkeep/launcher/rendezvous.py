"""Lets the `trainkeep run` process on each node share the first node's attempt and resume point.

They exchange files in the checkpoint directory. Each request has a new name, so an answer left by
an earlier start can never be mistaken for this start's.
"""

import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import ResumeUndecided

_POLL_SECONDS = 0.1
# A request that is not renewed belongs to a dead process.
_RENEW_SECONDS = 0.25


def ask_leader(home: Path, index: int, facts: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Announce this wrapper with some facts about it, and return the leader's answer."""
    name = uuid.uuid4().hex
    request, answer = home / "joining" / f"{name}.ask", home / "joining" / f"{name}.answer"
    deadline, beat = time.monotonic() + timeout, 0
    try:
        while time.monotonic() < deadline:
            write_record(request, {**facts, "index": index, "beat": (beat := beat + 1)})
            # Listing the directory bypasses an NFS client's cached "no such file".
            if answer in answer.parent.iterdir() and (plan := read_record(answer)):
                return plan
            time.sleep(_RENEW_SECONDS)
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    raise ResumeUndecided(_lonely(home, "The first node's `trainkeep run` did not answer"))


def await_followers(home: Path, count: int, timeout: float) -> dict[Path, dict[str, Any]]:
    """Wait until `count` others are there. Returns each one's request and facts."""
    first_seen: dict[Path, int] = {}
    alive: dict[int, tuple[Path, dict[str, Any]]] = {}
    deadline = time.monotonic() + timeout
    while len(alive) < count:
        if time.monotonic() > deadline:
            raise ResumeUndecided(_lonely(home, f"Only {len(alive)} of {count} other nodes joined"))
        for path in (home / "joining").glob("[!.]*.ask"):
            request = read_record(path)
            if request and first_seen.setdefault(path, request["beat"]) != request["beat"]:
                alive[request["index"]] = (path, request)
        time.sleep(_POLL_SECONDS)
    requests = dict(alive[index] for index in sorted(alive))
    for stale in first_seen.keys() - requests.keys():
        stale.unlink(missing_ok=True)
    return requests


def answer_followers(requests: Iterable[Path], facts: dict[str, Any]) -> None:
    for request in requests:
        write_record(request.with_suffix(".answer"), facts)


def _lonely(home: Path, what: str) -> str:
    return f"{what}. All nodes must see {home}; see --checkpoint-dir."
