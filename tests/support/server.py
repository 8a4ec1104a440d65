"""A real `trainkeep serve`, for tests and benchmarks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import requests

from tests.support.databases import new_sqlite
from tests.support.waiting import free_port, wait_until
from trainkeep_site.data_dir import DATABASE


def clean_environment():
    """This process's environment, less all that would point a child at another installation."""
    ours = ("TRAINKEEP_", "DJANGO_", "DATABASE_URL", "REDIS_URL")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {**environment, "OMP_NUM_THREADS": "1", "AWS_EC2_METADATA_DISABLED": "true"}


def trainkeep(*arguments, env, check=True, **options):
    done = subprocess.run(
        [sys.executable, "-m", "trainkeep", *map(str, arguments)],
        env=env,
        capture_output=True,
        text=True,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


class Server:
    """Paths given to `get`, `post` and so on are under /api/v1/, unless they begin with a slash."""

    def __init__(self, directory, *, env=None, storage_roots=(), config=None, port=None):
        self.data_dir = Path(directory) / "data"
        self.storage_root = Path(directory) / "storage"
        self.log_path = Path(directory) / "serve.log"
        self.data_dir.mkdir(parents=True, exist_ok=True)
        self.storage_root.mkdir(exist_ok=True)
        if config is not None:
            (self.data_dir / "trainkeep.toml").write_text(config)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.storage_roots = [self.storage_root, *storage_roots]
        self.env = {
            **clean_environment(),
            "TRAINKEEP_DATA_DIR": str(self.data_dir),
            "TRAINKEEP_URL": self.url,
            **(env or {}),
        }
        if not self.env.get("DATABASE_URL"):
            new_sqlite(Path(self.env["TRAINKEEP_DATA_DIR"], DATABASE))
        self.token = self.env["TRAINKEEP_TOKEN"] = self.create_token("admin")
        self.process = None
        self._spawned = []

    def start(self):
        roots = [f"--storage-root={root}" for root in self.storage_roots]
        self.log_path.write_text("")
        self.process = self.spawn("serve", f"--port={self.port}", *roots)
        self.wait_until(lambda: "is running at" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        for process in self._spawned:
            process.terminate()
        while self._spawned:
            process = self._spawned.pop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def admin_password(self):
        return re.search(r"with the password (\S+)", self.log)[1]

    def child(self, name):
        """The psutil.Process of `web`, `worker` or `beat`; None while it is being restarted."""
        for process in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if name in process.cmdline():
                    return process
        return None

    def spawn(self, *arguments, env=None):
        """Start another process of this installation, such as `worker`. `stop` ends it too."""
        with self.log_path.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "trainkeep", *arguments],
                # If the tests are killed, it ends too.
                env={**self.env, "TRAINKEEP_SUPERVISOR_PID": str(os.getpid()), **(env or {})},
                stdout=log,
                stderr=log,
                # Not a new session: Linux would give that a share of the CPU whatever `nice` says.
                process_group=0,
            )
        self._spawned.append(process)
        return process

    def command(self, *arguments, **options):
        return trainkeep(*arguments, env=self.env, **options)

    def create_token(self, role):
        return self.command("token", "create", role, "--role", role).stdout.strip()

    def request(self, method, path, json=None, *, token=None, headers=None, **options):
        return requests.request(
            method,
            self.url + (path if path.startswith("/") else f"/api/v1/{path}"),
            json=json,
            headers={"Authorization": f"Bearer {token or self.token}", **(headers or {})},
            **{"timeout": 120, **options},
        )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, json=None, **options):
        return self.request("POST", path, json, **options)

    def put(self, path, json=None, **options):
        return self.request("PUT", path, json, **options)

    def patch(self, path, json=None, **options):
        return self.request("PATCH", path, json, **options)

    def delete(self, path, **options):
        return self.request("DELETE", path, **options)

    def wait_until(self, condition, timeout=180):
        try:
            return wait_until(condition, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}. The server's log ends:\n{self.log[-4000:]}") from None
