"""What the alerts of a fault on very many nodes cost.

Requests go through Django's test client, so the CPU time is the server's without its HTTP layer.
It uses a scratch SQLite database, or the empty database that DATABASE_URL names.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import django

START = datetime.now(UTC) - timedelta(minutes=10)
WEBHOOK = "/api/v1/alerts/alertmanager/"


@contextmanager
def timed(what: str, least: float = 0) -> Iterator[None]:
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    if cpu >= least:
        print(f"{what:56} {cpu:7.1f} {wall:9.1f} {os.getloadavg()[0]:5.1f}", flush=True)


def alert(fleet: str, number: int, status: str) -> dict[str, Any]:
    host, start = f"{fleet}-{number:05}", START + timedelta(milliseconds=4 * number)
    return {
        "status": status,
        "labels": {"alertname": "InfinibandLinkDown", "instance": f"{host}:9100", "fleet": fleet},
        "annotations": {"summary": f"Port 1 of mlx5_0 is down on {host}"},
        "startsAt": start.isoformat(),
        "endsAt": (start + timedelta(minutes=5)).isoformat(),
        "fingerprint": host,
    }


def send(client: Any, method: str, path: str, body: Any = None) -> Any:
    answer = getattr(client, method)(path, body, content_type="application/json")
    if answer.status_code >= 300:
        raise SystemExit(f"{method} {path} gave {answer.status_code}: {answer.content[:300]}")
    return answer


def storm(client: Any, count: int, at_once: int) -> None:
    fleet = f"f{count}x{at_once}"
    for status in ("firing", "resolved"):
        alerts = [alert(fleet, number, status) for number in range(count)]
        with timed(f"{count:,} alerts, {at_once:,} a delivery, {status}"):
            for first in range(0, count, at_once):
                send(client, "post", WEBHOOK, {"alerts": alerts[first : first + at_once]})
    [incident] = send(client, "get", f"/api/v1/incidents/?fleet={fleet}").json()["results"]
    assert (len(incident["nodes"]), incident["status"]) == (count, "resolved")


@contextmanager
def scratch_client() -> Iterator[Any]:
    """An admin's client, on an empty database."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINKEEP_DATA_DIR"] = scratch
        os.environ["DJANGO_SETTINGS_MODULE"] = "trainkeep_site.settings"
        django.setup()
        from django.core.management import call_command
        from django.test import Client

        from kb.models.fleet import Node
        from trainkeep_site.accounts.tokens import create_token
        from trainkeep_site.accounts.users import create_user

        call_command("migrate", verbosity=0)
        if Node.objects.exists():
            raise SystemExit("This database holds real records. Use an empty one.")
        _, secret = create_token(name="benchmark", role="admin", actor="ana")
        client = Client(SERVER_NAME="127.0.0.1", headers={"Authorization": f"Bearer {secret}"})
        client.force_login(create_user(username="ana", role="admin", password=None, actor="ana"))
        # The first request imports every view.
        send(client, "get", "/healthz")
        print(f"{'':56}   CPU s elapsed s  load")
        yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alerts", type=int, default=12_500)
    most = parser.parse_args().alerts
    with scratch_client() as client:
        sizes = [(most // 4, 100), (most, 100), (most, most), (most // 100, 1), (most // 25, 1)]
        for count, at_once in sizes:
            storm(client, count, at_once)
        with timed(f"{most // 25:,} deliveries with no alert"):
            for _ in range(most // 25):
                send(client, "post", WEBHOOK, {"alerts": []})


if __name__ == "__main__":
    main()
