"""A job with no faults, whose saves and evaluations outlast the hang timeout."""

import os
import time

from benchmarks.recovery_parts.journal import now
from benchmarks.recovery_parts.schedule import RANKS


def watch(job, service, seconds):
    """Prints what happened, and returns the number of interventions."""
    deadline, loads = now() + seconds, []
    job.submit()
    try:
        while now() < deadline and job.is_queued():
            time.sleep(2)
            job.journal.follow()
            loads.append(os.getloadavg()[0])
        job.end_at(job.journal.step["step"] + 20)
        job.await_end()
    finally:
        job.cancel()

    def count(event):
        return sum(each["rank"] == 0 for each in job.journal.since(0, event))

    restarts = -(-len(job.journal.since(0, "process")) // RANKS) - 1
    stops, excluded = int(len(job.digests()) < RANKS), service.nodes_out_of_service()
    incidents = service.record()["incidents"]
    print(
        f"{job.journal.step['step']:,} steps, {count('long_save')} long saves and "
        f"{count('long_evaluation')} long evaluations, at a mean load average of "
        f"{sum(loads) / len(loads):.1f} (at most {max(loads):.1f})\n"
        f"restarts: {restarts}, stops: {stops}, nodes excluded: {len(excluded)}, "
        f"incidents: {len(incidents)}"
    )
    for incident in incidents:
        print(f"  {incident['title']} ({incident['status']})")
    return restarts + stops + len(excluded)
