"""Replays real loss curves through the guards, and counts misses, false alarms and delay.

    python benchmarks/divergence.py FOLDER...

A folder has NAME.csv files of `step,loss,grad_norm`, and an index.json that lists each one's
`name`, `label` (healthy, spike_heals or diverges) and `onset_step`. Each row counts as one step.
Beside it is the rule of a tenfold leap alone.
"""

import argparse
import csv
import json
import math
import statistics
from pathlib import Path

from trainkeep.guards.judging import Guards, Judge, StepNumbers


def replay(rows, limits):
    """Yield the row and the name of all that the guards find."""
    judge = Judge(limits)
    for index, row in enumerate(rows):
        loss, norm = float(row["loss"]), float(row["grad_norm"]) if row["grad_norm"] else None
        numbers = StepNumbers(index, loss, norm)
        if not math.isfinite(loss):
            numbers = StepNumbers(index, None, norm, bad_loss=loss, bad_ranks=1)
        for found in judge.judge(numbers):
            yield index, getattr(found, "kind", None) or found.guard, found


def score(folder):
    curves = json.loads((folder / "index.json").read_text())
    caught, leaps, alarms, lifted, delays = 0, 0, 0, 0, []
    for curve in curves:
        rows = list(csv.DictReader((folder / f"{curve['name']}.csv").read_text().splitlines()))
        found = list(replay(rows, Guards()))
        names = [name for _, name, _ in found]
        if curve["label"] != "diverges":
            alarms += bool(found)
            if found:
                print(f"  {curve['name']}: false alarm, {names[0]} in row {found[0][0]}")
            continue
        leaps += "loss_spike" in names
        tainting = [each for each in found if each[1] == "diverged" or getattr(each[2], "stops", 0)]
        if not tainting:
            print(f"  {curve['name']}: missed")
            continue
        caught += 1
        lifts = names.count("came_back") + names.count("settled")
        lifted += bool(lifts)
        index, _, first = tainting[0]
        onset = next(at for at, row in enumerate(rows) if int(row["step"]) >= curve["onset_step"])
        delays.append(index - onset)
        since = first.onset if hasattr(first, "onset") else first.suspect_from_step + 1
        print(
            f"  {curve['name']}: found {index - onset:+} rows from the labelled onset "
            f"({int(rows[index]['step']) - curve['onset_step']:+} steps), "
            f"taints from {since - onset:+} rows, lifted {lifts} times"
        )
    diverging = sum(curve["label"] == "diverges" for curve in curves)
    print(
        f"{folder}: {caught} of {diverging} divergences found ({leaps} by a tenfold leap), "
        f"{lifted} of them lifted at some point; alarms on {alarms} of {len(curves) - diverging} "
        f"other curves; delay {statistics.median(delays or [0]):g} rows at the median, "
        f"{max(delays, default=0)} at most"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        score(folder)


if __name__ == "__main__":
    main()
