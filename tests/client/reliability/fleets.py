"""Fault histories for tests: the public trace, and seeded synthetic fleets."""

import json
from collections import defaultdict

import numpy as np

from trainkeep.reliability import DAY, Fault

TRACE_END = 348.9798 * DAY


def read_trace(path):
    faults, open_faults = [], defaultdict(list)
    for event in json.loads(path.read_text()):
        key = event["node_id"], event["fault_type"]["Desc"]
        if event["event_type"] == "fault_start":
            open_faults[key].append(event["event_time"] * DAY)
        else:
            faults.append(Fault(key[0], open_faults[key].pop(0), event["event_time"] * DAY))
    return faults


def synthetic_faults(seed, *, nodes=400, days=360, rate=2.0, repair_days=3.0, growth=1.0, burst=0):
    """`rate` faults a day, rising to `growth` times that; a tenth take up to `burst` more nodes."""
    random = np.random.default_rng(seed)
    faults = []
    for day in np.sort(random.uniform(0, days, random.poisson(rate * growth * days))):
        if random.uniform(0, growth) > 1 + (growth - 1) * day / days:
            continue
        struck = 1 + (random.integers(1, burst + 1) if burst and random.random() < 0.1 else 0)
        for node in random.choice(nodes, struck, replace=False):
            repair = repair_days * random.lognormal(-0.5, 1.0)
            faults.append(Fault(f"n{node}", day * DAY, (day + repair) * DAY))
    return faults


SHAPES = {
    "short_repairs": {"rate": 6.0, "repair_days": 0.04},
    "bursts": {"burst": 16},
    "rising_rate": {"rate": 1.0, "growth": 6.0},
}
