"""A training job played event by event. It shares no code or formula with the library.

The truth is the job's own progress counter, which is saved and restored as a trainer's would be.
"""

import heapq
import random
from dataclasses import dataclass, field


@dataclass
class Outcome:
    wall: float = 0.0
    progress: float = 0.0
    failures: int = 0
    attempts: list = field(default_factory=list)
    saves: list = field(default_factory=list)
    incidents: list = field(default_factory=list)


def simulate(
    seed, *, nodes, node_mtbf, interval, save, recovery, work, bad_saves=0.0, queue=0.0
) -> Outcome:
    """Train until `work` seconds of progress are done. Each node fails on a clock of its own."""
    chance = random.Random(seed)
    clocks = [queue + chance.expovariate(1 / node_mtbf) for _ in range(nodes)]
    heapq.heapify(clocks)

    def next_failure():
        return heapq.heapreplace(clocks, clocks[0] + chance.expovariate(1 / node_mtbf))

    job, now, restorable = Outcome(), queue, (None, 0.0)
    while True:
        attempt = {"id": f"a{len(job.attempts)}", "started_at": now, "resumed_from": restorable[0]}
        if not job.attempts:
            attempt["queued_at"] = 0.0
        job.attempts.append(attempt)
        job.progress = restorable[1]
        while now + min(interval + save, work - job.progress) <= clocks[0]:
            if work - job.progress <= interval + save:
                job.wall, job.progress = now + work - job.progress, work
                attempt.update(ended_at=job.wall, reason="completed")
                return job
            now += interval + save
            job.progress += interval
            name = f"s{len(job.saves)}"
            job.saves.append({"id": name, "at": now, "step": int(job.progress), "blocking": save})
            if chance.random() >= bad_saves:
                restorable = name, job.progress

        occurred = now = next_failure()
        job.failures += 1
        # A node that fails during the recovery starts it again.
        while clocks[0] < now + recovery:
            now = next_failure()
        now += recovery
        detected = occurred + recovery * chance.uniform(0, 0.5)
        attempt.update(ended_at=detected, reason="failed")
        incident = {"id": f"i{job.failures}", "occurred_at": occurred, "cause": "gpu"}
        stamps = {"detected_at": detected, "localized_at": detected + recovery / 4}
        # As in life, some incidents are fully stamped, some in part, and some never logged.
        for name, time in {**stamps, "recovered_at": now}.items():
            if chance.random() < 0.7:
                incident[name] = time
        if chance.random() < 0.8:
            job.incidents.append(incident)
