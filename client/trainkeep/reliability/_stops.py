"""How each attempt ended, and which incident is to blame."""

from dataclasses import dataclass

from trainkeep.causes import TAINTING_CAUSES
from trainkeep.reliability._mtbf import BURST_GAP
from trainkeep.reliability._records import Attempt, Incident
from trainkeep.reliability._timeline import Label

_FAILED_REASONS = frozenset({"failed", "lost"})
_CHOSEN_REASONS = frozenset({"completed", "cancelled"})
_ROLLBACK_REASONS = _FAILED_REASONS | {"cancelled"}
_REQUEUE_CAUSES = {"preempted": "preemption", "time_limit": "time_limit"}
# A job trains and saves through these until somebody stops it.
_LINGERING_CAUSES = TAINTING_CAUSES | {"fail_slow"}


@dataclass
class Stop:
    """The end of an attempt, and when the next one started (infinity if none has)."""

    attempt: Attempt
    at: float
    resumed_at: float
    incident: Incident | None = None
    _doubt: tuple[bool, bool, bool] = (True, True, True)

    def consider(self, incident: Incident, saved_since: bool) -> bool:
        """Whether an incident may have ended the attempt. The likeliest one is kept.

        Offer them oldest first. `saved_since` says that the attempt saved after it began.
        """
        if not self._could_be(incident, saved_since):
            return False
        went_on = saved_since or not incident.halts
        doubt = (
            went_on and incident.cause not in TAINTING_CAUSES and not incident.planned,
            incident.cause == "unknown" and not incident.planned,
            incident.outside,
        )
        if self.incident is None or doubt < self._doubt:
            self.incident, self._doubt = incident, doubt
        return True

    def _could_be(self, incident: Incident, saved_since: bool) -> bool:
        reason, over = self.attempt.reason, incident.over_at
        still_running = self.attempt.ended_at is None and self.resumed_at == float("inf")
        if still_running or (over is not None and over < self.at):
            return False
        if incident.outside and incident.cause in TAINTING_CAUSES:
            # It may taint days of attempts, which mostly ended for reasons of their own.
            found = max(incident.began, incident.detected_at or incident.began)
            return reason in _ROLLBACK_REASONS and found <= self.at + BURST_GAP
        if incident.planned:
            return incident.began <= self.at + BURST_GAP and (over is not None or not saved_since)
        if not incident.halts and incident.cause not in _LINGERING_CAUSES:
            return False
        if reason in _FAILED_REASONS or not reason:
            return True
        if reason == "completed" or incident.began > self.at + BURST_GAP:
            return False
        if reason == "cancelled" and incident.cause in _LINGERING_CAUSES:
            return True
        return incident.halts and not saved_since

    @property
    def planned(self) -> bool:
        return self.incident.planned if self.incident else self.attempt.reason in _CHOSEN_REASONS

    @property
    def cause(self) -> str:
        if self.incident:
            return self.incident.cause
        return _REQUEUE_CAUSES.get(self.attempt.reason, "unknown")

    @property
    def requeued(self) -> bool:
        return self.attempt.reason in _REQUEUE_CAUSES

    @property
    def failure(self) -> bool:
        if self.planned or self.attempt.reason == "preempted" or self.cause == "preemption":
            return False
        return self.incident is not None or self.attempt.reason in _FAILED_REASONS

    def label(self, bucket: str, attempt: Attempt) -> Label:
        """Return the label for the time that this stop cost."""
        incident = self.incident.id if self.incident else None
        if self.planned:
            return Label("planned", attempt.id, incident)
        return Label(bucket, attempt.id, incident, self.cause)
