"""Take one training job through a seeded schedule of faults on a real Slurm, in three ways.

python -m benchmarks.recovery [--ft-launcher PATH] [--ways WAY...] [--results FOLDER]
python -m benchmarks.recovery --short
python -m benchmarks.recovery --healthy 1h

It needs root and the packages that .ci/install-servers installs. docs/recovery-benchmark.md has the
method. The exit status is 1 if trainkeep misses a target.
"""

import argparse
import contextlib
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.recovery_parts import healthy, report, schedule, ways
from benchmarks.recovery_parts.job import Job, uninterrupted_digest
from benchmarks.recovery_parts.scores import score
from benchmarks.recovery_parts.service import Service
from benchmarks.recovery_parts.trial import Trial
from tests.support.slurm import Slurm
from trainkeep.times import parse_duration

WAYS = ("requeue", "ft_launcher", "trainkeep")
NODES = 6


@contextlib.contextmanager
def prepared(slurm, folder, script, *, with_server):
    """Yields the job, and the service if it has one."""
    if not with_server:
        yield Job(slurm, folder / "job", script), None
        return
    with Service(slurm, folder) as service:
        home = service.server.storage_root / "job"
        yield Job(slurm, home, script, service.site.trainer_env), service


def measure(slurm, folder, way, script, faults):
    with prepared(slurm, folder, script, with_server=way == "trainkeep") as (job, service):
        result = Trial(job, service).run(faults)
        result |= service.record() if service else {}
    (folder / "trial.json").write_text(json.dumps(result))  # In case the next run fails.
    expected = uninterrupted_digest(slurm, folder / "uninterrupted", result["last_step"])
    return {**result, "expected_digest": expected}


def scripts(args):
    """The batch script of each way that is to run."""
    if args.short:
        return {"trainkeep": ways.trainkeep(torchrun=False, selfcheck=False)}
    known = {"requeue": ways.requeue(), "trainkeep": ways.trainkeep(torchrun=not args.no_torchrun)}
    if program := shutil.which(args.ft_launcher):
        known["ft_launcher"] = ways.ft_launcher(Path(program).absolute())
    elif "ft_launcher" in args.ways:
        print(f"Skipping ft_launcher: found no {args.ft_launcher}. Give its path in --ft-launcher.")
    return {way: known[way] for way in args.ways if way in known}


def compare(args, results):
    """Returns whether trainkeep met its targets."""
    faults = schedule.draw(args.seed, args.faults)
    if args.short:
        faults = schedule.place(schedule.SHORT, args.seed)
    name = f"seed-{args.seed}-faults-{len(faults)}" + ("-short" if args.short else "")
    for way, script in scripts(args).items():
        print(f"{way}:", flush=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{way}-", dir=results))
        with Slurm(NODES) as slurm, slurm.entered():
            result = measure(slurm, folder, way, script, faults)
        (results / f"{way}-{name}.json").write_text(json.dumps(result))
    paths = {way: results / f"{way}-{name}.json" for way in WAYS}
    scores = {way: score(json.loads(at.read_text())) for way, at in paths.items() if at.exists()}
    print(report.table(scores))
    if "trainkeep" not in scores:
        return True
    targets = report.outcome_targets(scores["trainkeep"])
    if not args.short:
        targets += report.timing_targets(scores["trainkeep"], scores.get("ft_launcher"))
    for is_met, target, measured in targets:
        print(f"{'met' if is_met else 'MISSED'}: {target} ({measured})")
    return all(is_met for is_met, *_ in targets)


def stay_healthy(args, results):
    script = ways.trainkeep(torchrun=not args.no_torchrun, options="--long-phases --pace 0.5")
    folder = Path(tempfile.mkdtemp(prefix="healthy-", dir=results))
    with (
        Slurm(NODES) as slurm,
        slurm.entered(),
        prepared(slurm, folder, script, with_server=True) as (job, service),
    ):
        interventions = healthy.watch(job, service, args.healthy)
    print(f"{'MISSED' if interventions else 'met'}: no intervention ({interventions})")
    return not interventions


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ways", nargs="*", choices=WAYS, default=WAYS, help="with none, only print the table")
    add("--results", type=Path, help="keeps each way's JSON and logs; the table has all found here")
    add("--ft-launcher", default="ft_launcher", metavar="PATH")
    add("--faults", type=int, default=30)
    add("--seed", type=int, default=1)
    add("--no-torchrun", action="store_true", help="the supervisor starts the ranks itself")
    add("--short", action="store_true", help="six faults, for trainkeep alone")
    add("--healthy", type=parse_duration, metavar="TIME", help="no faults: count interventions")
    args = parser.parse_args()
    if args.faults < 1:
        parser.error("--faults must be 1 or more")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that Slurm's daemons are stopped.
    results = (args.results or Path(tempfile.mkdtemp(prefix="recovery-"))).resolve()
    results.mkdir(parents=True, exist_ok=True)
    print(f"Results and logs are in {results}", flush=True)
    return 0 if (stay_healthy if args.healthy else compare)(args, results) else 1


if __name__ == "__main__":
    sys.exit(main())
