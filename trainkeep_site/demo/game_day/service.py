"""A service for the length of one game day, where none was named."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeep.errors import TrainkeepError
from trainkeep_site.demo.polling import poll
from trainkeep_site.server.supervisor import TRAINKEEP

_START_SECONDS = 300
_RUNNING = re.compile(r"is running at (\S+)\n")
# With these it would join the operator's real installation.
_INHERITED = ("TRAINKEEP_", "DATABASE_URL", "REDIS_URL")


@contextmanager
def temporary_service(directory: Path, storage: Path) -> Iterator[tuple[str, str]]:
    """Gives its URL and an admin's token."""
    environment = {
        **{name: text for name, text in os.environ.items() if not name.startswith(_INHERITED)},
        "TRAINKEEP_DATA_DIR": str(directory / "data"),
    }
    log = directory / "serve.log"
    token = subprocess.run(
        [*TRAINKEEP, "token", "create", "game-day", "--role", "admin"],
        env=environment,
        capture_output=True,
        text=True,
    )
    if token.returncode:
        raise TrainkeepError(f"Cannot set up a temporary service: {token.stderr.strip()}")
    with log.open("w") as output:
        service = subprocess.Popen(
            [*TRAINKEEP, "serve", "--port=0", f"--storage-root={storage}"],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        poll(lambda: _RUNNING.search(log.read_text()) or service.poll() is not None, _START_SECONDS)
        if not (running := _RUNNING.search(log.read_text())):
            raise TrainkeepError(f"The temporary service did not start:\n{log.read_text()}")
        yield running[1], token.stdout.strip()
    finally:
        service.terminate()
        service.wait()
