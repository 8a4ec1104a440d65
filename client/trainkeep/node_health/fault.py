"""What the watchers report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    # One of `trainkeep.causes.CAUSES`.
    cause: str
    title: str
    # The lines that show it.
    log: str
    # The job on this node cannot go on, and that is certain.
    is_fatal: bool
