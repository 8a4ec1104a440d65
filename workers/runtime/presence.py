"""A worker's name and capabilities, and the database row that announces them."""

import fcntl
import itertools
import logging
import socket
from collections.abc import Sequence
from typing import IO
from urllib.parse import quote

from django.conf import settings
from django.utils import timezone

from trainkeep._version import __version__
from trainkeep.errors import TrainkeepError
from trainkeep_site.core.config import config, config_path, file_problems
from trainkeep_site.core.models.job import Worker
from workers.drills.devices import devices
from workers.drills.recipes import read_recipes
from workers.tasks import Category

logger = logging.getLogger(__name__)


class Presence:
    def __init__(self, name: str, queues: Sequence[str] | None) -> None:
        self.name = name
        self.node = node_name()
        self.devices = devices()
        self.problems: list[str] = []
        self._read_configuration()
        self.gpus = sum(str(each.get("device")).startswith("cuda") for each in self.devices)
        self.queues = list(queues or ["default", "drills", *(["gpu"] if self.gpus else [])])
        self.slots: dict[str, int] = {}
        if "default" in self.queues:
            self.slots[Category.LONG.value] = config().worker_threads
            self.slots[Category.SHORT.value] = config().worker_threads + 1
        if {"drills", "gpu"}.intersection(self.queues):
            self.slots[Category.DRILL.value] = config().drill_slots or max(1, self.gpus)
        self._started_at = timezone.now()

    def _read_configuration(self) -> None:
        """A slip in one recipe costs only that recipe, and is shown on the pages."""
        recipes, slips = read_recipes()
        problems = [*file_problems(), *slips.values()]
        for problem in set(slips.values()) - set(self.problems):
            logger.error("%s", problem)
        self.recipes, self.problems = sorted(recipes), problems

    def announce(self) -> None:
        try:
            self._read_configuration()
        except TrainkeepError as error:
            # A file that has gone must not stop a running worker.
            logger.error("cannot read the recipes: %s", error)
            self.problems = [str(error)]
        row = Worker(
            name=self.name,
            node=self.node,
            version=__version__,
            queues=self.queues,
            slots=self.slots,
            devices=self.devices,
            recipes=self.recipes,
            config_path=str(config_path().absolute()),
            config_problems=self.problems,
            started_at=self._started_at,
        )
        Worker.objects.bulk_create(
            [row],
            update_conflicts=True,
            unique_fields=["name"],
            update_fields=[
                field.name for field in Worker._meta.fields if field.name not in ("id", "name")
            ],
        )

    def withdraw(self) -> None:
        Worker.objects.filter(name=self.name).delete()


def node_name() -> str:
    return config().node or socket.gethostname().partition(".")[0]


def take_name(wanted: str | None) -> tuple[str, IO[str]]:
    """Reserve `wanted`, or the first free of NODE, NODE-2 and so on, while the file stays open.

    A restarted worker gets its old name, and so can clean up what it left.
    """
    folder = settings.DATA_DIR / "workers"
    folder.mkdir(exist_ok=True)
    node = node_name()
    numbered = itertools.chain([node], (f"{node}-{number}" for number in itertools.count(2)))
    for name in [wanted] if wanted else numbered:
        lock = (folder / f"{quote(name, safe='')}.lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return name, lock
    raise TrainkeepError(f"a worker named {wanted} is already running")
