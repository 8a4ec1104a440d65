"""What a training script may want to catch."""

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

    `part` is what the checkpoint itself lacks or contradicts; None where the job has changed.
    """

    def __init__(self, message: str, part: str | None = None) -> None:
        super().__init__(message)
        self.part = part


class SaveFailed(TrainkeepError):
    """A checkpoint could not be completed, and was not registered."""


class GuardTripped(TrainkeepError):
    """An armed guard stopped the job. It is raised on every rank, at the same step."""
