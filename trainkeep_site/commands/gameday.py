"""Break a small training job on purpose, and score detection, recovery and rollback.

It starts three ranks under `trainkeep supervise`, then kills one, cuts its links, slows it and
flips a bit in it. In a Slurm job of four nodes or more it uses those, and else this machine.
With TRAINKEEP_URL and an admin's TRAINKEEP_TOKEN set, that service is tested and keeps the
record. Otherwise a temporary one is started.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from trainkeep.errors import TrainkeepError
from trainkeep.slurm import own_job
from trainkeep.times import parse_duration
from trainkeep_site import bootstrap, data_dir

ERROR_STATUS = 2
SCENARIOS = ("kill_node", "cut_link", "slow_node", "inject_sdc")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scenario", action="append", choices=SCENARIOS, help="repeat for more (default: all)"
    )
    parser.add_argument(
        "--detection-budget",
        type=parse_duration,
        default=30.0,
        metavar="TIME",
        help="the time allowed for noticing each fault (default: 30s)",
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        metavar="DIR",
        help="where the job saves: under one of the service's storage roots "
        "(default: the first of the service in the data directory)",
    )
    bootstrap.add_data_dir_option(parser)
    parser.add_argument("--json", action="store_true", help="print the game day as one JSON object")
    parser.epilog = "Exit status: 0 passed, 1 failed, 2 could not be held."


def run(args: argparse.Namespace) -> int:
    from trainkeep_site.demo.game_day.exercise import Exercise
    from trainkeep_site.demo.game_day.service import temporary_service

    # So that being stopped unwinds, and takes the job and the service along.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainkeep-game-")))
        if url := os.environ.get("TRAINKEEP_URL"):
            token, storage = os.environ.get("TRAINKEEP_TOKEN", ""), _storage(args)
        elif own_job.job_id():
            raise TrainkeepError("Set TRAINKEEP_URL to a service that all the job's nodes reach.")
        else:
            storage = (args.output_dir or scratch / "checkpoints").resolve()
            storage.mkdir(parents=True, exist_ok=True)
            url, token = stack.enter_context(temporary_service(scratch, storage))
        exercise = Exercise(
            url, token, storage=storage, scratch=scratch, detection_budget=args.detection_budget
        )
        scenarios = list(dict.fromkeys(args.scenario or SCENARIOS))
        for scored in stack.enter_context(closing(exercise.play(scenarios))):
            if not args.json:
                print(_describe(scored), flush=True)
    result = exercise.result
    if args.json:
        print(json.dumps(result))
    else:
        verdict = "equal" if result["weights_match"] else "differ from"
        print(f"The final weights {verdict} those of a run that was never interrupted.")
        print(f"The game day {result['status']}.")
    return 0 if result["status"] == "passed" else 1


def _storage(args: argparse.Namespace) -> Path:
    from trainkeep_site.core.config import environment

    if args.output_dir:
        return Path(args.output_dir).resolve()
    directory = bootstrap.chosen_data_dir(args)
    roots = environment().storage_roots
    for root in data_dir.storage_roots(directory, roots) if directory.is_dir() else roots:
        if not root.startswith("s3://"):
            return Path(root.removeprefix("file://"))
    raise TrainkeepError("Give --output-dir, a directory under one of the service's storage roots.")


def _describe(scenario: dict[str, Any]) -> str:
    times = [
        f"{done} in {took:.1f} s (budget {scenario[f'{phase}_budget_seconds']:g} s)"
        for phase, done in (("detection", "detected"), ("recovery", "recovered"))
        if (took := scenario[f"{phase}_seconds"]) is not None
    ]
    lines = scenario["problems"] or [scenario["rollback_detail"]]
    heading = f"{scenario['kind']:<11} {scenario['status']}  {', '.join(times)}"
    return "\n".join([heading, *(f"{'':<20}{line}" for line in lines)])
