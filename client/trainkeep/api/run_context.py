"""What a run needs on the client: its name, its server, its spool and its offline index."""

import logging
import os
import urllib.parse
from pathlib import Path

from trainkeep.api.client import Client
from trainkeep.api.offline_index import OfflineIndex
from trainkeep.api.reporter import Reporter
from trainkeep.api.spool import Spool
from trainkeep.errors import TrainkeepError
from trainkeep.storage import is_s3

logger = logging.getLogger("trainkeep")

PRIVATE_DIRECTORY = ".trainkeep"


class RunContext:
    """`client` is None for a job that runs with no server at all."""

    def __init__(self, run: str, client: Client | None, home: Path) -> None:
        self.run = run
        self.client = client
        self.home = home
        self.offline_index = OfflineIndex(home)
        self.spool = Spool(home)
        self.reporter = Reporter(client, self.spool, run)


def home_of(run: str, directory: str | None, spool_dir: str | os.PathLike[str] | None) -> Path:
    """Where the client keeps a run's spool and offline index: by default beside its checkpoints."""
    chosen = spool_dir or os.environ.get("TRAINKEEP_SPOOL_DIR")
    beside = directory if directory and not is_s3(directory) else Path.cwd()
    root = Path(chosen) if chosen else Path(beside, PRIVATE_DIRECTORY)
    return root.absolute() / urllib.parse.quote(run, safe="")


def checked_run_name(name: str) -> str:
    """Refuse now what the server would refuse later, when the job is already running."""
    if not 0 < len(name) <= 200 or name[0] in ".- " or name != name.strip():
        raise TrainkeepError(
            f"{name[:80]!r} cannot name a run: use 1 to 200 characters, and do not begin with a "
            "dot, a hyphen or a space."
        )
    if not name.isprintable() or set(name) & set("/\\?#%"):
        raise TrainkeepError(f"{name[:80]!r} cannot name a run: leave out / \\ ? # and %.")
    return name


def is_switched_on(variable: str) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise TrainkeepError(f"{variable} must be 1 or 0, not {text!r}.")
    return text in ("1", "true", "yes", "on")
