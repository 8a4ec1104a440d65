"""What a training script may want to catch."""

from collections.abc import Callable, Sequence

from trainkeep.errors import TrainkeepError


class ResumeError(TrainkeepError):
    """The job must not start: going on would lose work or train on a bad state."""


class NoSafeCheckpoint(ResumeError):
    """The run has checkpoints, and none of them may be used."""


class ResumeUndecided(ResumeError):
    """The resume point could not be determined. This is not the same as having no checkpoint."""


class StartRefused(ResumeError):
    """The job has a quarantined node, a directory outside the roots, or another job's run name."""


class StateMismatch(ResumeError):
    """A checkpoint is whole, but an exact resume from it is impossible in this job.

    `part` is what differs from the saved run, or what the checkpoint lacks: `weights`, `optimizer`,
    `scheduler`, `rng`, `data` or `step`. It is None where the job itself has changed.
    """

    def __init__(self, message: str, part: str | None = None) -> None:
        super().__init__(message)
        self.part = part


# Is told of each part that cannot be restored. It raises, unless the resume need not be exact.
OnMismatch = Callable[[StateMismatch], None]


class SaveFailed(TrainkeepError):
    """A checkpoint could not be completed, and was not registered."""


class GuardTripped(TrainkeepError):
    """A guard stopped the job. It is raised on every rank, at the same step."""

    def __init__(
        self,
        message: str,
        cause: str = "numerics",
        nodes: Sequence[str] = (),
        is_halted: bool = False,
    ) -> None:
        super().__init__(message)
        self.cause, self.nodes, self.is_halted = cause, list(nodes), is_halted
