"""The seeded list of faults that every way meets."""

import random
from dataclasses import dataclass

RANKS = 3
SAVE_EVERY = 20
TIMEOUT = 8
REPAIR_SECONDS = 25

# How many of each kind there are in 30 faults.
SHARES = {
    "hardware_crash": 4,
    "killed_node": 3,
    "hung_rank": 4,
    "frozen_rank": 4,
    "slow_node": 3,
    "nan": 3,
    "flipped_bit": 3,
    "damaged_checkpoint": 3,
    "server_outage": 3,
}
SHORT = ("hardware_crash", "nan", "hung_rank", "damaged_checkpoint", "flipped_bit", "killed_node")
HAS_CULPRIT = (
    *("hardware_crash", "killed_node", "hung_rank"),
    *("frozen_rank", "slow_node", "flipped_bit"),
)
# Room for a slow node to last until its repair, and for a way to notice spoiled weights.
_SAVES_AFTER = {"slow_node": 5, "nan": 3, "flipped_bit": 3}


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    victim: int  # It picks among the nodes that train at the time.


def draw(seed, count):
    kinds = [kind for turn in range(4) for kind, share in SHARES.items() if turn < share]
    chosen = [kinds[number % len(kinds)] for number in range(count)]
    random.Random(seed).shuffle(chosen)
    return place(chosen, seed)


def place(kinds, seed):
    """Faults fall midway between two saves, so that the newest checkpoint is a whole one."""
    chance, faults, saves = random.Random(seed), [], 2
    for kind in kinds:
        faults.append(Fault(kind, saves * SAVE_EVERY + chance.randint(7, 13), chance.randrange(6)))
        saves += _SAVES_AFTER.get(kind, 2)
    return faults
