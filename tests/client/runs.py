"""A run on a real server, as the tests look at it."""

from functools import cache

from tests.support.waiting import free_port


@cache
def _trainer_token(server):
    return server.create_token("trainer")


class Run:
    def __init__(self, server, name, monkeypatch):
        self.server = server
        self.name = name
        self.directory = server.storage_root / name
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("TRAINKEEP_TOKEN", _trainer_token(server))
        monkeypatch.setenv("TRAINKEEP_RUN", name)
        monkeypatch.setenv("TRAINKEEP_NODE", f"{name}-host")
        self.reconnect()

    def disconnect(self):
        self._monkeypatch.setenv("TRAINKEEP_URL", f"http://127.0.0.1:{free_port()}")

    def reconnect(self):
        self._monkeypatch.setenv("TRAINKEEP_URL", self.server.url)

    def _list(self, path):
        answer = self.server.get(path)
        assert answer.status_code == 200, answer.text
        return answer.json()["results"]

    def checkpoints(self):
        """Oldest first."""
        return self._list(f"checkpoints/?run={self.name}")[::-1]

    def verified(self):
        """The checkpoints, once none is pending."""
        self.server.wait_until(lambda: all(c["status"] != "pending" for c in self.checkpoints()))
        return self.checkpoints()

    def attempts(self):
        path = f"runs/{self.name}/attempts/"
        listed = sorted(self._list(path), key=lambda each: each["started_at"])
        return [self.server.get(f"{path}{each['id']}/").json() for each in listed]

    def incidents(self):
        listed = sorted(self._list(f"incidents/?run={self.name}"), key=lambda i: i["occurred_at"])
        return [self.server.get(f"incidents/{each['id']}/").json() for each in listed]

    def refusals(self):
        return [path.read_text() for path in self.directory.glob(".trainkeep/*/refused/*")]
