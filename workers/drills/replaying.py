"""One run of a recipe in drill mode."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkeep.drill.mode import ENVIRONMENT_VARIABLE, DrillRequest, Injection
from trainkeep.drill.record import Record, text_digest
from trainkeep.drill.sketches import sketch_path
from workers.drills import devices, slurm
from workers.drills.process import Ending, Queue, run_child
from workers.drills.recipes import Recipe
from workers.drills.scratch import Scratch, remove_tree

_SQUEUE_SECONDS = 10
# DataLoader workers open sockets under TMPDIR, and a socket's path holds 108 bytes.
_LONGEST_TMPDIR = 70


@dataclass(frozen=True)
class Order:
    """The settings that are the same for every run of one drill."""

    recipe: Recipe
    run: str
    step: int
    double_run: bool
    steps: int
    # The original run's thread count, if known: results match bit for bit only with the same count.
    threads: int | None
    trained_on_gpus: bool

    def device(self, held: list[devices.Device]) -> str:
        """Behind Slurm the script runs on other nodes, so the worker's own devices say nothing."""
        needs_gpus = self.trained_on_gpus or slurm.asks_for_gpus(self.recipe.command)
        return "cuda" if self.recipe.slurm and needs_gpus else devices.child_device(held)


@dataclass(frozen=True)
class Harvest:
    """The output of one run. `ranks` is empty unless every rank wrote a record."""

    ending: Ending
    ranks: list[Record]
    sketches: list[bytes]
    refusal: Record | None

    def timings(self) -> dict[str, float]:
        timings = {"queue_seconds": self.ending.queue_seconds}
        # A rank's times are when it had loaded, then when each step ended.
        times = [rank["times"] for rank in self.ranks if len(rank["times"]) > 1]
        if times and self.ending.began_at:
            timings["load_seconds"] = max(each[0] for each in times) - self.ending.began_at
            timings["first_step_seconds"] = max(each[1] - each[0] for each in times)
        return {name: round(max(seconds, 0), 3) for name, seconds in timings.items()}


def run_recipe(
    order: Order,
    *,
    checkpoint: str,
    bases: list[str],
    scratch: Scratch,
    held: list[devices.Device],
    injection: Injection | None,
    keep_going: Callable[[], None],
) -> Harvest:
    recipe = order.recipe
    work, results = scratch.path / "work", scratch.path / "results"
    for directory in (work, results):
        remove_tree(directory)
        directory.mkdir()
    request = DrillRequest(
        checkpoint=checkpoint,
        scratch=str(work),
        results=str(results),
        steps=order.steps,
        device=order.device(held),
        double_run=order.double_run,
        injection=injection,
        bases=bases,
    )
    request.write(results / "request.json")
    values = {
        "checkpoint": checkpoint,
        "scratch": str(work),
        "device": request.device,
        "run": order.run,
        "step": str(order.step),
    }
    environment = {
        **_defaults(order, work),
        **recipe.environment(values),
        **devices.child_environment(held),
        "TRAINKEEP_RUN": order.run,
        ENVIRONMENT_VARIABLE: str(results / "request.json"),
    }
    queue = None
    if recipe.slurm:
        search_path = environment.get("PATH", os.defpath)
        environment.update(slurm.naming_environment(scratch.job_name))
        scratch.expect_slurm_job(search_path)
        queue = Queue(_left_queue(request, scratch.job_name, search_path), recipe.queue_limit)
    ending = run_child(
        recipe.arguments(values),
        scratch=scratch,
        directory=Path(recipe.directory or work),
        environment=environment,
        time_limit=recipe.time_limit,
        keep_going=keep_going,
        queue=queue,
    )
    harvest = _harvest(request, ending)
    for rank in harvest.ranks:
        # Two workers may give one name to different commands.
        rank["software"] = text_digest([rank["software"], *recipe.command])
    return harvest


def _defaults(order: Order, work: Path) -> dict[str, str]:
    # A drill's steps must not appear on the real run's dashboards.
    defaults = {"WANDB_MODE": "disabled"}
    if len(str(work)) <= _LONGEST_TMPDIR:
        defaults["TMPDIR"] = str(work)
    if order.threads and order.threads <= (os.cpu_count() or 1):
        defaults["OMP_NUM_THREADS"] = str(order.threads)
    if order.double_run:
        defaults.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", PYTHONHASHSEED="0")
    return defaults


def _left_queue(request: DrillRequest, job_name: str, search_path: str) -> Callable[[], bool]:
    """Slurm is asked too, for a script that hangs before it gets as far as the client."""
    asked_at = time.monotonic()

    def is_over() -> bool:
        nonlocal asked_at
        if request.started_path.exists():
            return True
        if time.monotonic() - asked_at < _SQUEUE_SECONDS:
            return False
        asked_at = time.monotonic()
        return slurm.is_running(job_name, search_path)

    return is_over


def _harvest(request: DrillRequest, ending: Ending) -> Harvest:
    first = _read(request.record_path(0))
    paths = [request.record_path(rank) for rank in range(first["ranks"] if first else 0)]
    ranks = [_read(path) for path in paths]
    if not all(ranks):
        paths, ranks = [], []
    sketches = [path.read_bytes() if path.exists() else b"" for path in map(sketch_path, paths)]
    return Harvest(ending, ranks, sketches, _read(request.refusal_path))


def _read(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else None
