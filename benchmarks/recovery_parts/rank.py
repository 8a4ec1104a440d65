"""What a rank does before it imports torch, which takes seconds. `train.py` has the rest."""

import argparse
import gc
import os

from benchmarks.recovery_parts import journal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["requeue", "ft_launcher", "trainkeep", "uninterrupted"])
    parser.add_argument("--pace", type=float, default=0.1, help="seconds of sleep in each step")
    parser.add_argument("--long-phases", action="store_true", help="long saves and evaluations")
    args = parser.parse_args()
    command = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()
    if "RANK" not in os.environ:
        os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE=os.environ["NNODES"])
    journal.write(
        "process",
        started_at=journal.started_at(os.getpid()),
        command=command,
        command_started_at=journal.started_at(command),
    )
    # Without the collector's passes over torch's objects, a start and an exit take half as long.
    gc.disable()
    from benchmarks.recovery_parts import train

    gc.freeze()
    gc.enable()
    train.run(args)


if __name__ == "__main__":
    main()
