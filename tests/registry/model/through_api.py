"""Gives reports to the REST API, with the server's clock at the time of their arrival."""

import uuid
from datetime import datetime, timedelta
from unittest import mock

from kb.fleet import inventory, nodes
from kb.models.run import Run
from registry.models.checkpoint import Checkpoint, Copy
from registry.retention.planning import plan
from tests.registry.model.reports import moment

_TIMES = ("occurred_at", "suspect_since", "suspect_until")


class ApiRegistry:
    """Use it in a `with`. There are no files, so what is registered counts as verified."""

    def __init__(self, world, api, root):
        self.world, self.api, self.root = world, api, root
        self.now = moment(0)
        # A model's default keeps `timezone.now` itself, so the clock is set beneath that.
        clock = type("Clock", (datetime,), {"now": staticmethod(lambda tz=None: self._tick())})
        self._clock = mock.patch("django.utils.timezone.datetime", clock)

    def __enter__(self):
        self._clock.start()
        return self

    def __exit__(self, *exception):
        self._clock.stop()

    def receive(self, report, at):
        self.now = max(self.now, moment(at))
        getattr(self, f"_{report.kind}")(report.subject, report.fields)

    def tainted(self):
        rows = self._send("get", "checkpoints/?tainted=true")["results"]
        return {uuid.UUID(row["id"]) for row in rows}

    def resume(self, run):
        self._verify()
        answer = self._send("get", f"runs/run{run}/resume/")
        return answer["outcome"], answer["checkpoint"] and uuid.UUID(answer["checkpoint"]["id"])

    def deletable(self, run, days):
        """What retention would delete that many days from now, if no more news came."""
        self._verify()
        if (row := Run.objects.filter(name=f"run{run}").first()) is None:
            return set()
        plan(row, store_dates=True)
        present, self.now = self.now, self.now + timedelta(days=days)
        doomed = self._send("get", f"runs/run{run}/retention/")["delete"]
        self.now = present
        return {uuid.UUID(each["id"]) for each in doomed}

    def _tick(self):
        self.now += timedelta(microseconds=1)
        return self.now

    def _verify(self):
        for model in (Checkpoint, Copy):
            model.objects.filter(status="pending").update(status="verified")

    def _send(self, method, route, body=None):
        response = getattr(self.api, method)(f"/api/v1/{route}", body)
        assert response.status_code < 300, (route, body, response.content)
        return response.json()

    def _start(self, attempt, fields):
        body = {
            "id": attempt.id,
            "nodes": [f"node{node}" for node in attempt.nodes],
            "started_at": moment(fields["started_at"]),
        }
        if attempt.parent:
            body["weights_from" if attempt.weights_only else "resumed_from"] = attempt.parent.id
        self._send("post", f"runs/run{attempt.run}/attempts/", body)

    def _end(self, attempt, fields):
        body = {"ended_at": moment(fields["ended_at"]), "reason": attempt.reason}
        self._send("patch", f"runs/run{attempt.run}/attempts/{attempt.id}/", body)

    def _save(self, save, fields):
        run = save.attempt.run
        place = f"last{run}" if run in self.world.in_place else save.id
        more = {"attempt": fields["attempt"], "base": save.base and save.base.id}
        self._register(save.id, save, run, place, fields["saved_at"], **more)

    def _copy(self, copy, fields):
        self._register(copy.id, copy.of, copy.run, copy.id, fields["saved_at"])

    def _register(self, key, save, run, place, saved_at, **more):
        body = {
            "id": key,
            "run": f"run{run}",
            "step": save.step,
            "uri": f"{self.root}/{place}",
            "saved_at": moment(saved_at),
            "files": [{"path": "model.pt", "size": 1, "digest": f"sha256:{save.id.hex * 2}"}],
        }
        self._send("post", "checkpoints/", body | more)

    def _incident(self, fault, fields, key=None):
        body = {
            **fields,
            **{name: moment(fields[name]) for name in _TIMES},
            "id": key or fault.id,
            "title": "A fault",
            "run": fields["run"] and f"run{fields['run']}",
            "nodes": [f"node{node}" for node in fields["nodes"]],
        }
        self._send("post", "incidents/", {name: value for name, value in body.items() if value})

    def _edit(self, fault, fields):
        body = {"cause": fields["cause"], **{name: moment(fields[name]) for name in _TIMES}}
        body |= {"run": fields["run"] and f"run{fields['run']}"}
        self._send("patch", f"incidents/{fault.id}/", body)

    def _merge(self, fault, fields):
        duplicate = uuid.uuid5(fault.id, "duplicate")
        self._incident(fault, fields, duplicate)
        self._send("post", f"incidents/{duplicate}/merge/", {"into": fault.id})

    def _dismiss(self, fault, fields):
        self._send("post", f"incidents/{fault.id}/dismiss/", {"reason": "A false alarm"})

    def _check(self, fault, fields):
        """No route backdates a check: a worker does, with the start of its double-run."""
        (node,) = inventory.ensure_nodes([f"node{fault.node}"], inventory.ensure_fleet())
        checked_at = moment(fields["checked_at"])
        nodes.record_check(node, kind="double_run", passed=True, checked_at=checked_at)

    def _clear(self, fault, fields):
        self._send("post", f"incidents/{fault.id}/clear/", {"at": moment(fields["at"])})
