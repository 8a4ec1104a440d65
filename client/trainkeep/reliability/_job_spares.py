"""How many idle nodes one job should hold, so that a fault does not send it back to the queue."""

from dataclasses import dataclass

import numpy as np

from trainkeep.reliability._distributions import poisson_tail


@dataclass(frozen=True)
class JobSpares:
    """A value for `trainkeep supervise --spares`, and what it costs and saves against none."""

    spares: int
    # The chance that they last until the job's time limit.
    suffice: float
    cost_gpu_hours_a_day: float
    saved_gpu_hours_a_day: float


def job_spares(
    *, nodes: int, gpus_per_node: int, node_mtbf: float, time_limit: float, requeue: float
) -> tuple[JobSpares, list[JobSpares]]:
    """The number with the largest net gain, and those around it to compare it with.

    Each failure uses up a spare. With none left the job waits `requeue` for a new allocation,
    which has all of its spares again, as has the one after its `time_limit`.
    """
    rate = nodes / node_mtbf
    # Past this, the spares cost more than all the waiting that there could be.
    most = min(nodes, 100_000)
    run_out = poisson_tail(rate * time_limit, most + 1)
    # An allocation lasts until its time limit or until its spares run out: cumsum(run_out) / rate.
    requeues = rate * run_out / np.maximum(np.cumsum(run_out), np.finfo(float).tiny)
    waiting = requeues * requeue / (1 + requeues * requeue)
    saved = (waiting[0] - waiting) * nodes * gpus_per_node * 24
    cost = np.arange(most + 1) * gpus_per_node * 24.0
    best = int(np.argmax(saved - cost))

    def option(count: int) -> JobSpares:
        return JobSpares(count, float(1 - run_out[count]), float(cost[count]), float(saved[count]))

    near = {0, 1, best // 2, best - 1, best, best + 1, best + 2, 2 * best}
    return option(best), [option(count) for count in sorted(near) if 0 <= count <= most]
