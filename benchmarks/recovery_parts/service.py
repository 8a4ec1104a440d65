"""trainkeep's server with `slurm sync --watch` beside it, and what the benchmark asks of them."""

import os
import signal
import time

from benchmarks.recovery_parts.job import RUN
from benchmarks.recovery_parts.journal import now
from tests.slurm.site import Site, seconds
from tests.support.server import Server


class Service:
    def __init__(self, slurm, directory):
        limits = {"TRAINKEEP_MAX_EXCLUDED_NODES": str(len(slurm.nodes))}
        self.server = Server(directory, env={**slurm.env, **limits})
        self.site = Site(slurm, self.server)

    def __enter__(self):
        try:
            self.start()
            self.server.spawn(
                "slurm", "sync", "--watch", "--interval=10s", env=self.site.oncall_env
            )
        except BaseException:
            self.server.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.server.stop()

    def start(self):
        self.server.start()

    def kill(self):
        os.killpg(self.server.process.pid, signal.SIGKILL)
        self.server.process.wait()

    def nodes_out_of_service(self):
        nodes = self.site.get("nodes/")["results"]
        return [each["name"] for each in nodes if each["state"] in ("quarantined", "in_repair")]

    def return_to_service(self, node):
        self.server.patch(f"nodes/{node}/", {"state": "in_service"}).raise_for_status()

    def record(self):
        """All incidents, dismissed ones too, with their times on the benchmark's clock."""
        self.site.sync()
        offset, incidents, page = time.time() - now(), [], "incidents/"
        while page:
            listed = self.site.get(page.removeprefix(self.server.url))
            incidents, page = incidents + listed["results"], listed["next"]
        return {
            "incidents": [
                {name: each[name] for name in ("title", "cause", "status", "nodes")}
                | {"at": seconds(each["detected_at"] or each["occurred_at"]) - offset}
                for each in reversed(incidents)
            ],
            "reported": self.site.get(f"runs/{RUN}/ettr/"),
        }
