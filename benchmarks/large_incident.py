"""Every route and page that an incident on very many nodes touches, one after the other.

Requests go through Django's test client, so the CPU time is the server's without its HTTP layer.
It uses a scratch SQLite database, or the empty database that DATABASE_URL names.
"""

import argparse
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from benchmarks.dead_switch import scratch_client, send, timed

# Their answers do not depend on incidents or nodes, or need an argument that has no value here.
_LEFT_OUT = re.compile(r"sign-|schema|api/docs|time-preview|api/v1/plan/")
# A route that takes only POST, one about taint that is not there, or one that needs a query.
_NOTHING_TO_READ = (405, 404, 400)


def addresses(values: dict[str, str]) -> Iterator[str]:
    """The address of each route whose arguments are an incident, a run, a fleet or a node."""
    from django.urls import get_resolver

    def walk(patterns: Any, prefix: str) -> Iterator[str]:
        for one in patterns:
            route = prefix + str(one.pattern)
            yield from walk(one.url_patterns, route) if hasattr(one, "url_patterns") else [route]

    for route in walk(get_resolver().url_patterns, "/"):
        for kind, value in values.items():
            route = re.sub(rf"/{kind}/<[^>]+>", f"/{kind}/{value}", route)
        if "<" not in route and not _LEFT_OUT.search(route):
            yield route


class Visit:
    def __init__(self, client: Any, least: float) -> None:
        self._client, self._least = client, least
        self.requests = 0

    def write(self, method: str, path: str, body: Any = None, note: str = "") -> Any:
        self.requests += 1
        with timed(f"{method.upper()} {_short(path)} {note}", self._least):
            return send(self._client, method, f"/api/v1/{path}", body).json()

    def read(self, path: str) -> None:
        self.requests += 1
        with timed(f"GET {_short(path)}", self._least):
            answer = self._client.get(path)
            answer.getvalue()
        if answer.status_code >= 400 and answer.status_code not in _NOTHING_TO_READ:
            raise SystemExit(f"GET {path} gave {answer.status_code}: {answer.content[:300]}")

    def work(self) -> None:
        from trainkeep_site.core import jobs
        from workers.runtime.handlers import run_handler

        while lease := jobs.claim(jobs.ready_jobs().filter(needs=""), worker="benchmark"):
            with timed(f"the job {lease.job.kind}", self._least):
                run_handler(lease)


def _short(path: str) -> str:
    return re.sub(r"[-0-9a-f]{36}", "ID", path)


def visit_all(visit: Visit, count: int) -> None:
    nodes, write = [f"big[1-{count}]"], visit.write
    crash = {"title": "Dead switch", "cause": "network", "run": "big", "nodes": nodes}
    attempt = write("post", "runs/big/attempts/", {"nodes": nodes, "fleet": "big"})["id"]
    write("patch", "nodes/", {"nodes": nodes, "switch": "spine1"})
    key = write("post", "incidents/", crash | {"source": "crash"}, "(the crash report)")["id"]
    now, own = datetime.now(UTC).isoformat(), f"incidents/{key}/"
    write("patch", f"runs/big/attempts/{attempt}/", {"ended_at": now, "reason": "failed"})
    visit.work()
    names = {"incidents": key, "nodes": "big7", "exports": "incidents"}
    names |= dict.fromkeys(("runs", "fleets", "audit", "budgets"), "big")
    queries = ("limit=1000", "q=big7", "node=big7")
    lists = [f"/api/v1/incidents/?{query}" for query in queries] + ["/api/v1/nodes/?limit=1000"]
    for path in (*addresses(names), *lists, "/incidents/export.csv", "/incidents/export.json"):
        visit.read(path)
    write("post", f"{own}acknowledge/")
    write("post", f"{own}comments/", {"text": "The spine is down."})
    write("post", f"{own}evidence/", {"log": "mlx5_0: link down"})
    write("patch", own, {"root_cause": "A power supply"})
    write("post", "runs/big/resume/", {"nodes": nodes})
    write("post", "runs/big/attempts/", {"nodes": nodes}, "(the restart)")
    other = write("post", "incidents/", crash)["id"]
    write("post", f"incidents/{other}/merge/", {"into": key})
    write("post", f"incidents/{other}/unmerge/")
    write("post", f"incidents/{other}/dismiss/")
    write("post", f"incidents/{other}/restore/")
    write("patch", f"incidents/{other}/", {"cause": "sdc"}, "(to sdc)")
    for path in (f"/api/v1/incidents/{other}/taint/", f"/incidents/{other}/", "/"):
        visit.read(path)
    write("post", f"incidents/{other}/clear/")
    write("post", f"{own}split/", {"nodes": [f"big[1-{count // 2}]"]})
    write("patch", own, {"recovered_at": datetime.now(UTC).isoformat()}, "(recovered)")
    visit.work()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--least", type=float, default=0.5, help="the least CPU seconds to list")
    args = parser.parse_args()
    with scratch_client() as client:
        visit = Visit(client, args.least)
        with timed("in all"):
            visit_all(visit, args.nodes)
        print(f"{visit.requests} requests, and none failed")


if __name__ == "__main__":
    main()
