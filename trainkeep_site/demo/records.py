"""What the demo puts into an installation, and taking all of it out again."""

import json
import re
import shutil
from pathlib import Path

from django.conf import settings
from django.db import transaction

from kb.fleet.inventory import ensure_fleet, ensure_nodes
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from registry import taint
from trainkeep.errors import TrainkeepError
from trainkeep.storage import normalize_uri
from trainkeep_site.core.config import config_path
from trainkeep_site.core.jobs import live_workers
from trainkeep_site.core.locks import lock_history
from trainkeep_site.data_dir import default_storage_root

FLEET = "demo"
RUN = RECIPE = "demo-transformer"
PROGRAM = ["-m", "trainkeep.examples.tiny_transformer", "--steps=100", "--save-every=20"]

_MARKER = ".trainkeep-demo"
_BEGIN, _END = "# Start of the demo's recipe.", "# End of the demo's recipe."


def prepare() -> None:
    if Fleet.objects.filter(name=FLEET).exists() or Run.objects.filter(name=RUN).exists():
        raise TrainkeepError(f"the fleet {FLEET!r} or the run {RUN!r} is in use for real work")
    directory = output_directory()
    if directory.exists():
        raise TrainkeepError(f"{directory} exists, and the demo did not make it")
    directory.mkdir(parents=True)
    (directory / _MARKER).touch()

    # A double-run records a check of the worker's node, which must not join the demo's fleet.
    ensure_nodes(sorted({worker.node for worker in live_workers()}), ensure_fleet())
    fleet = Fleet.objects.create(name=FLEET, gpus_per_node=1, demo=True)
    about = "A small transformer that the demo really trained, damaged, killed and resumed."
    Run.objects.create(name=RUN, fleet=fleet, demo=True, description=about)
    command = json.dumps(["{python}", *PROGRAM, "--output-dir={scratch}"])
    _write_recipe(f"\n{_BEGIN}\n[recipes.{RECIPE}]\ncommand = {command}\n{_END}\n")


def remove() -> int:
    """Remove the demo's records, files and recipe. Returns how many records went."""
    with transaction.atomic():
        lock_history()
        for incident in Incident.objects.filter(demo=True, taint_scope__isnull=False):
            incident.status = Incident.Status.DISMISSED
            taint.derive(incident)
        removed = sum(model.objects.filter(demo=True).delete()[0] for model in (Incident, Run))
        for fleet in Fleet.objects.filter(demo=True):
            if not (fleet.runs.exists() or fleet.incidents.exists()):
                removed += fleet.delete()[0]
    # The service may have been given other storage roots since the demo played.
    for directory in (*_local_directories(), default_storage_root(settings.DATA_DIR) / RUN):
        if (directory / _MARKER).exists():
            shutil.rmtree(directory)
    _write_recipe("")
    return removed


def output_directory() -> Path:
    for directory in _local_directories():
        return directory
    raise TrainkeepError("the demo needs a storage root on a file system")


def _local_directories() -> list[Path]:
    roots = map(normalize_uri, settings.STORAGE_ROOTS)
    return [Path(root, RUN) for root in roots if root.startswith("/")]


def _write_recipe(block: str) -> None:
    path = config_path()
    before = path.read_text() if path.exists() else ""
    ours = rf"\n{re.escape(_BEGIN)}.*?{re.escape(_END)}\n"
    after = re.sub(ours, "", before, flags=re.DOTALL) + block
    if after != before:
        path.write_text(after)
