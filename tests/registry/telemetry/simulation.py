"""Step times with the jitter of a real cluster, for the tests and the benchmark."""

import numpy as np

from trainkeep.reliability.stragglers import ROUNDS, STEPS_PER_ROUND, find_stragglers


def step_times(rng, ranks, steps, jitter=0.04):
    """Compute seconds as [step, rank]."""
    devices = rng.normal(1, 0.015, ranks)
    batches = rng.lognormal(0, 0.05, (steps, 1))
    drift = 1 + 0.01 * np.sin(np.arange(steps)[:, None] / 80 + rng.uniform(0, 6.3, ranks))
    noise = rng.lognormal(0, jitter, (steps, ranks))
    # Garbage collection and the like: one step in a hundred takes up to three times as long.
    pauses = np.where(rng.random((steps, ranks)) < 0.01, rng.uniform(1.2, 3, (steps, ranks)), 1)
    return devices * batches * drift * noise * pauses


def accusations(times):
    """Each rank that is ever accused, with the number of steps after which it first was."""
    medians = np.median(times.reshape(-1, STEPS_PER_ROUND, times.shape[1]), axis=1)
    rounds, accused = [], {}
    for count, row in enumerate(medians.tolist(), 1):
        rounds = [*rounds, dict(enumerate(row))][-ROUNDS:]
        for straggler in find_stragglers(rounds):
            accused.setdefault(straggler.rank, count * STEPS_PER_ROUND)
    return accused


def trial(seed, ranks, slowdown, jitter=0.04, before=100, after=100):
    """Slow one rank part-way. Returns the steps taken to find it, or None, and any false alarm."""
    rng = np.random.default_rng(seed)
    times = step_times(rng, ranks, before + after, jitter)
    slow = int(rng.integers(ranks))
    times[before:, slow] *= 1 + slowdown
    accused = accusations(times)
    found = accused.pop(slow) - before if slowdown and accused.get(slow, 0) > before else None
    return found, bool(accused)
