"""Gives reports to `registry.rules`, with no database."""

from dataclasses import replace
from datetime import timedelta

from registry.rules import facts, resume, retention, taint
from registry.rules.timeline import Timeline
from tests.registry.model.reports import moment
from tests.registry.model.world import NEVER

_TIMES = ("occurred_at", "suspect_since", "suspect_until")
_ENDINGS = {None: retention.Ending.UNKNOWN, "completed": retention.Ending.COMPLETED}


class PureRegistry:
    def __init__(self, world):
        self.world = world
        self.attempts, self.saves, self.faults = {}, {}, {}
        self.reasons, self.automatic, self.checks, self.cleared = {}, set(), {}, {}
        # Whether a file is there is not for these rules to say.
        self.gone = {each.id for each in world.saves if each.overwritten_at != NEVER}
        self._derived = None

    def receive(self, report, at):
        self.now, self._derived = moment(at), None
        getattr(self, f"_{report.kind}")(report.subject, report.fields)

    def tainted(self):
        return self._derive()[1]

    def resume(self, run):
        timeline, tainted, confirmed = self._derive()
        candidates, behind = [], resume.Cost()
        for segment, saves in timeline.lineage(run):
            times = [timeline.saved_at[each.id] for each in saves]
            for save, at in zip(saves, times, strict=True):
                cost = behind + resume.Cost((times[0] - at) / timedelta(hours=1))
                obstacle = "tainted" if save.id in tainted else self._absence(save)
                unconfirmed = save.id in tainted - confirmed
                candidates.append(resume.Candidate(save.id, cost, obstacle, unconfirmed))
            if times:
                behind += resume.Cost((times[0] - segment.started_at) / timedelta(hours=1))
        decision = resume.decide([*candidates, resume.Candidate(None, behind)], limit_hours=6)
        return decision.outcome, decision.checkpoint

    def deletable(self, run, days):
        """What retention would delete that many days from now, if no more news came."""
        timeline, tainted, _ = self._derive()
        forked = {each.parent for each in self.attempts.values() if each.run != run}
        saves = [
            retention.Save(
                id=each.id,
                attempt=timeline.segment_of[each.id].id,
                step=each.step,
                saved_at=timeline.saved_at[each.id],
                registered_at=each.received_at,
                bytes=retention.Bytes.GONE if each.id in self.gone else retention.Bytes.SOUND,
                tainted=each.id in tainted,
                contents=each.contents,
                base=each.base,
                in_use="forked" if each.id in forked else "",
                uncounted_since=self.now,
            )
            for each in self.saves.values()
            if each.run == run
        ]
        head = timeline.head(run)
        attempts = [
            retention.Attempt(
                each.id,
                each.parent,
                _ENDINGS.get(self.reasons.get(each.id), retention.Ending.STOPPED),
                None if each is head else self.now,
            )
            for each in timeline.runs[run]
            if each.attempt
        ]
        lineage = [save.id for _, group in timeline.lineage(run) for save in group]
        return retention.decide(
            saves, lineage, attempts, now=self.now + timedelta(days=days)
        ).delete

    def _absence(self, save):
        twins = (each for each in self.saves.values() if each.contents == save.contents)
        is_there = any(each.run == save.run and each.id not in self.gone for each in twins)
        return None if is_there else "deleted"

    def _derive(self):
        if self._derived is None:
            timeline = Timeline(self.attempts.values(), self.saves.values())
            tainted, confirmed = set(), set()
            for key, fault in self.faults.items():
                if fault.cause != "software":
                    state = facts.SuspectNode(self.cleared.get(key), self.checks.get(key, ()))
                    fault = replace(fault, nodes=dict.fromkeys(fault.nodes, state))
                    reached = taint.reach_of(timeline, fault).tainted
                    tainted |= reached
                    confirmed |= set() if key in self.automatic else reached
            self._derived = timeline, tainted, confirmed
        return self._derived

    def _start(self, attempt, fields):
        new = facts.Attempt(
            id=attempt.id,
            run=attempt.run,
            started_at=moment(fields["started_at"]),
            received_at=self.now,
            nodes=frozenset(attempt.nodes),
            parent=attempt.parent and attempt.parent.id,
            weights_only=attempt.weights_only,
        )
        self.attempts.setdefault(attempt.id, new)

    def _end(self, attempt, fields):
        ended_at = min(moment(fields["ended_at"]), self.now)
        self.attempts[attempt.id] = replace(self.attempts[attempt.id], ended_at=ended_at)
        self.reasons[attempt.id] = attempt.reason

    def _save(self, save, fields):
        times = moment(fields["saved_at"]), self.now
        more = fields["attempt"], save.base and save.base.id, save.id.hex
        self.saves.setdefault(
            save.id, facts.Save(save.id, save.attempt.run, save.step, *times, *more)
        )

    def _copy(self, copy, fields):
        times = moment(fields["saved_at"]), self.now
        new = facts.Save(copy.id, copy.run, copy.of.step, *times, contents=copy.of.id.hex)
        self.saves.setdefault(copy.id, new)

    def _incident(self, fault, fields):
        self.faults[fault.id] = facts.Fault(
            received_at=self.now,
            from_trainer="source" in fields,
            **{name: fields[name] for name in ("cause", "run", "attempt", "nodes")},
            **{name: moment(fields[name]) for name in _TIMES},
        )
        if "source" in fields:
            self.automatic.add(fault.id)

    def _edit(self, fault, fields):
        times = {name: moment(fields[name]) for name in _TIMES}
        self.faults[fault.id] = replace(self.faults[fault.id], cause=fields["cause"], **times)

    def _merge(self, fault, fields):
        """Two incidents that say the same leave one fault."""

    def _dismiss(self, fault, fields):
        del self.faults[fault.id]

    def _check(self, fault, fields):
        self.checks[fault.id] = [moment(fields["checked_at"])]

    def _clear(self, fault, fields):
        self.cleared[fault.id] = moment(fields["at"])
