from datetime import timedelta

import pytest
from django.utils import timezone

from kb.fleet.inventory import ensure_fleet, ensure_nodes
from registry.models.checkpoint import Checkpoint


class History:
    """Writes a fleet's past. Times are hours after `origin`."""

    def __init__(self, api, hours_ago, nodes=100):
        self.api = api
        self.origin = timezone.now().replace(microsecond=0) - timedelta(hours=hours_ago)
        self.fleet = ensure_fleet("pod")
        self.fleet.sizes.create(since=self.origin, nodes=nodes)
        self.nodes = ensure_nodes([f"n{number}" for number in range(8)], self.fleet)

    def at(self, hours):
        return self.origin + timedelta(hours=hours)

    def post(self, path, expect=201, **body):
        body = {
            name: self.at(value).isoformat() if name.endswith("_at") else value
            for name, value in body.items()
        }
        response = self.api.post(f"/api/v1/{path}/", body)
        assert response.status_code == expect, response.json()
        return response.json()

    def get(self, path, expect=200, **window):
        query = {name: self.at(hours).isoformat() for name, hours in window.items()}
        response = self.api.get(f"/api/v1/{path}/", query)
        assert response.status_code == expect, response.json()
        return response.json()

    def attempt(self, run, started_at, ended_at=None, reason=None, **body):
        body.setdefault("nodes", ["n0", "n1"])
        attempt = self.post(f"runs/{run}/attempts", started_at=started_at, **body)["id"]
        if reason:
            end = {"ended_at": self.at(ended_at).isoformat(), "reason": reason}
            response = self.api.patch(f"/api/v1/runs/{run}/attempts/{attempt}/", end)
            assert response.status_code == 200, response.json()
        return attempt

    def checkpoint(self, run, attempt, hours, **fields):
        """The row alone: no figure reads a checkpoint's files."""
        fields = {"status": "verified", "step": int(hours * 100), **fields}
        run = self.fleet.runs.get(name=run)
        saved = Checkpoint.objects.create(
            run=run, attempt_id=attempt, uri="/c", saved_at=self.at(hours), **fields
        )
        return str(saved.id)

    def incident(self, occurred_at, **body):
        body = {"title": "Fault", "cause": "gpu", **body}
        return self.post("incidents", occurred_at=occurred_at, **body)["id"]


@pytest.fixture
def history(api):
    """A fleet of 100 nodes whose records began 100 hours ago."""
    return History(api, hours_ago=100)
