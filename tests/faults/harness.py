"""Break a production stack again and again while clients use it, then audit what it stored.

python -m tests.faults.harness --faults 200 --seed 1
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from tests.faults.audit import audit
from tests.faults.injection import Faults, small_disk
from tests.faults.trainer import Trainer
from tests.support import databases, services
from tests.support.server import Server


def run(directory, count, seed):
    """Returns the broken promises, the faults by kind, and figures about the traffic."""
    generator = random.Random(seed)
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(small_disk(megabytes=400))
        with mock.patch.object(tempfile, "tempdir", disk and str(disk)):
            postgres = stack.enter_context(services.Postgres())
        redis, s3 = stack.enter_context(services.Redis()), stack.enter_context(services.S3())
        database_url = databases.new_postgres(postgres)
        env = {
            **s3.env,
            "DATABASE_URL": database_url,
            "REDIS_URL": redis.url,
            "TRAINKEEP_RETENTION_SECONDS": "1",
            # Slow reads, so that a kill often finds a verification half done.
            "TRAINKEEP_READ_BYTES_PER_SECOND": "1000000",
            **({"TRAINKEEP_DATA_DIR": str(disk / "data")} if disk else {}),
        }
        server = Server(directory, env=env, storage_roots=[f"s3://{s3.bucket}"])
        stack.callback(server.stop)
        server.start()

        trainers = [Trainer(f"run-{index}", server, s3, seed) for index in range(3)]
        for trainer in trainers:
            trainer.start()
        faults = Faults(server, postgres, redis, s3, disk, generator)
        injected = Counter()
        for fault in _schedule(faults.kinds(), count, generator):
            time.sleep(generator.uniform(0.5, 2.5))
            fault()
            injected[fault.__name__] += 1
        for trainer in trainers:
            trainer.stopping.set()
        for trainer in trainers:
            trainer.join()

        violations, figures = audit(database_url, trainers)
    violations += faults.violations + [each for t in trainers for each in t.violations]
    figures |= {
        "checkpoints": sum(len(each.saved) for each in trainers),
        "attempts": sum(len(each.attempts) for each in trainers),
        "attempts on a wrong clock": sum(each.skewed for each in trainers),
        "attempts reported late": sum(each.late for each in trainers),
        "incidents": sum(len(each.incidents) for each in trainers),
        "resume answers": sum(each.resumes for each in trainers),
        "requests sent again": sum(each.retries for each in trainers),
    }
    return violations, injected, figures


def _schedule(kinds, count, generator):
    """Shuffled rounds, so that even a short run has every kind."""
    rounds = (generator.sample(kinds, len(kinds)) for _ in range(count))
    return [fault for each in rounds for fault in each][:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="trainkeep-faults-"))
    print(f"The service's log: {directory / 'serve.log'}", flush=True)
    violations, injected, figures = run(directory, args.faults, args.seed)
    if "fill_disk" not in injected:
        print("The disk was never filled: that takes the right to mount a tmpfs.")
    print(f"{injected.total()} faults: {dict(injected)}", figures, *violations, sep="\n")
    print(f"{len(violations)} broken promises")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
