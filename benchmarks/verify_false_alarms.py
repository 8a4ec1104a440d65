"""Train small models with real libraries, and verify each save alone and against the last.

    python -m benchmarks.verify_false_alarms [--libraries DIR] [--keep DIR] [SOURCE ...]

Each source is a script in `verify_corpus/`. `docs/verification.md` says how to install the
libraries that they need. Nothing is damaged, so any error or warning counts as a false alarm. Each
run's last save is then verified without its largest file, and with that file cut short.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from trainkeep.discovery.candidates import find_candidates
from trainkeep.storage import open_location
from trainkeep.verify import verify_checkpoint

SCRIPTS = Path(__file__).with_name("verify_corpus")
SOURCES = ("pytorch", "peft", "quantised", "torchtitan", "deepspeed", "orbax")


def write(source, directory, libraries):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if libraries:
        environment["PYTHONPATH"] = libraries
    command = [sys.executable, SCRIPTS / f"{source}_saves.py", directory]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{source} failed:\n{done.stderr[-3000:]}")


def runs_in(directory):
    """The saves as `trainkeep scan` finds them, by run and in order of step."""
    runs = defaultdict(list)
    for found in find_candidates(open_location(directory).files(), "corpus"):
        runs[found.path.partition("/")[0]].append(directory / found.path)
    runs.pop("damaged", None)
    assert runs.keys() == {each.name for each in directory.iterdir()} - {"damaged"}
    return [
        sorted(saves, key=lambda p: int(re.findall(r"\d+", p.name)[-1])) for saves in runs.values()
    ]


def outcome(report, had_optimizer):
    """Weights whose optimizer's file is lost may look like a save of the weights alone."""
    if report.status != "verified":
        return "caught"
    return "weights_only" if had_optimizer and "optimizer" in report.resume_lacks else "missed"


def damaged(save, baseline, had_optimizer):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(save, Path(scratch, save.name))
        files = [path for path in copy.rglob("*") if path.is_file() and path.name != "README.md"]
        largest = max(files, key=lambda path: path.stat().st_size)
        os.truncate(largest, largest.stat().st_size // 2)
        yield outcome(verify_checkpoint(copy, baseline=baseline), had_optimizer)
        largest.unlink()
        yield outcome(verify_checkpoint(copy, baseline=baseline), had_optimizer)


def judge(directory):
    counts = Counter()
    for saves in runs_in(directory):
        profiles = [None]
        for save in saves:
            report = verify_checkpoint(save, baseline=profiles[-1])
            profiles.append(report.profile)
            alarms = [
                finding
                for finding in report.findings + verify_checkpoint(save).findings
                if finding.severity != "info" and not finding.code.startswith("resume_")
            ]
            assert report.tensor_count, save
            for finding in alarms[:2]:
                print(f"  {save.relative_to(directory)}: {finding.key}: {finding.message}")
            counts.update(saves=1, alarms=bool(alarms))
        counts.update(["runs", *damaged(saves[-1], profiles[-2], profiles[-1]["has_optimizer"])])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=SOURCES, metavar="SOURCE")
    parser.add_argument("--libraries", help="where `pip install --target` put them")
    parser.add_argument("--keep", type=Path, help="keep the saves here, and use those already here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for source in args.sources:
            directory = (args.keep or Path(scratch)).resolve() / source
            if not directory.exists():
                write(source, directory, args.libraries)
            counts = judge(directory)
            print(
                f"{source}: {counts['runs']} runs, {counts['saves']} saves, "
                f"{counts['alarms']} false alarms; "
                f"damaged copies: {counts['caught']} caught, "
                f"{counts['weights_only']} taken for weights alone, {counts['missed']} missed",
                flush=True,
            )


if __name__ == "__main__":
    main()
