"""What a supervisor remembers from one restart to the next, and through a requeue."""

import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainkeep.api.disk import UnreadableRecord, read_record, write_record


@dataclass
class Memory:
    # Slurm's id of the job. Another job, which a person has submitted, begins with no memory.
    job: str | None = None
    # By this a trainer that was told where to begin knows a restart from a new job.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Unix times.
    restarts: list[float] = field(default_factory=list)
    # Since the last attempt that saved new progress.
    failures_in_a_row: int = 0
    storage_failures_in_a_row: int = 0
    # How often each node was the one that a hang was waiting for.
    named_in_hangs: dict[str, int] = field(default_factory=dict)
    # The nodes that it has put aside, each with the time at which it did.
    put_aside: dict[str, float] = field(default_factory=dict)
    # The nodes that it has had Slurm keep the job off.
    avoided: list[str] = field(default_factory=list)
    # The trainer was found to leave the registering of its saves to others.
    watches: bool = False
    # The last slow node that was swapped, its ranks, and whether no attempt has begun since.
    slow_node: str | None = None
    has_just_swapped: bool = False
    slow_ranks: list[int] = field(default_factory=list)
    swaps_slow_nodes: bool = True

    @classmethod
    def load(cls, home: Path, job: str | None) -> "Memory":
        with suppress(OSError, UnreadableRecord, TypeError):
            kept = read_record(home / "supervisor.json")
            if job and kept and kept["job"] == job:
                return cls(**kept)
        return cls(job)

    def save(self, home: Path) -> None:
        with suppress(OSError):
            write_record(home / "supervisor.json", asdict(self))
