"""What ended an attempt, or is about to."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fault:
    cause: str
    title: str
    # The nodes that are to blame, if that is known.
    nodes: list[str] = field(default_factory=list)
    # Its incident, if that is not simply the one of the attempt's stop.
    incident: str | None = None
    # The cause is proven, and not a guess from a log.
    is_sure: bool = True
    # Slurm has taken `nodes` out of the job, and out of service.
    is_down_in_slurm: bool = False
    # A guard or a taint has stopped the job.
    rolls_back: bool = False
    # A guard has tripped twice at one step, and refuses every start; or a resume is not exact.
    is_halted: bool = False
    # The ranks that were slow.
    ranks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    # The attempt's reason. A swap of a slow node, and a rollback, may end it as `cancelled`.
    reason: str
    fault: Fault | None = None
    # The first exit status that was not 0.
    status: int = 0
    has_saved: bool = False
    # A slow node, if the attempt ended for another reason before it was swapped.
    slow: Fault | None = None
