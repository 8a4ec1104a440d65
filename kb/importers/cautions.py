"""What a person should know about a table's rows before relying on the figures from them."""

from collections import Counter
from datetime import datetime, timedelta

from kb.importers.base import Options, Outcome, quote
from kb.importers.row_times import RowTimes
from kb.importers.rows import ReadRow
from kb.models.incident import Incident
from trainkeep_site.core.text import counted

_LONG_GAP = timedelta(days=300)


class Cautions:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stated = options.time("start"), options.time("end")
        self._rows = Counter[str]()
        self._first_line: dict[str, int] = {}
        self._causes = Counter[tuple[str, str]]()
        self._starts: list[tuple[datetime, int]] = []

    def see(self, row: ReadRow, found: RowTimes) -> None:
        values, (start, end) = row.values, self._stated
        status, at = values.get("status", Incident.Status.OPEN), values["occurred_at"]
        is_failure = values.get("kind", "unplanned") == "unplanned" and status in Incident.STANDING
        is_failure &= values["cause"] != "preemption" and not values.get("game_day")
        facts = {
            "zoneless": not found.has_own_zone,
            "midnight": found.passes_midnight,
            "duration": found.has_unclear_duration,
            "open": status == Incident.Status.OPEN and "recovered_at" not in values,
            "no failure": not is_failure,
            "no node": is_failure and not row.nodes,
            "outside": (start and at < start) or (end and at > end),
        }
        for name, holds in facts.items():
            if holds:
                self._rows[name] += 1
                self._first_line.setdefault(name, row.line)
        self._starts.append((at, row.line))
        if row.foreign_cause:
            self._causes[row.foreign_cause, values["cause"]] += 1

    @property
    def has_zoneless_times(self) -> bool:
        return bool(self._rows["zoneless"])

    def report(self, outcome: Outcome) -> None:
        if self._rows["zoneless"] and not self._options.zone:
            outcome.notes.append(
                "Times with no zone were read as UTC. The option zone changes that."
            )
        if shown := [
            f"{quote(word)} as {cause}" for (word, cause), _ in self._causes.most_common(20)
        ]:
            outcome.notes.append(f"Causes were mapped as follows: {', '.join(shown)}.")
        outcome.notes += self._about(
            ("midnight", "Read as ending on the next day: {}."),
            ("no failure", "No failures, as they are planned, preempted, drills or dismissed: {}."),
        )
        if any(column.field == "nodes" for column in outcome.columns):
            no_node = "Rows that name no node do not count for node MTBF, downtime or spares: {}."
        else:
            no_node = (
                "No column names the nodes, so these will not count for node MTBF, downtime or "
                "spares: {}. If one does, map it to nodes."
            )
        outcome.warnings += self._about(
            ("no node", no_node),
            (
                "open",
                "Still open, with their nodes counted as down: {}. "
                "To close one, give it an end, a duration, or the status resolved.",
            ),
            (
                "duration",
                "The duration has no unit or cannot be read, so these add no downtime: {}. "
                "Write 1h30m, or map the column to duration_minutes or duration_hours.",
            ),
            ("outside", "These lie outside the stated start and end: {}."),
        )
        outcome.warnings += self._stray_dates()

    def _about(self, *templates: tuple[str, str]) -> list[str]:
        return [
            text.format(f"{counted(count, 'row')}, from line {self._first_line[name]}")
            for name, text in templates
            if (count := self._rows[name])
        ]

    def _stray_dates(self) -> list[str]:
        """A slip in a year stretches the span, and with it the MTBF."""
        starts, found = sorted(self._starts), []
        for ordered, stated in zip((starts, starts[::-1]), self._stated, strict=True):
            if len(ordered) > 2 and not stated:
                (at, line), (nearest, _), (furthest, _) = *ordered[:2], ordered[-1]
                if abs(at - nearest) > max(_LONG_GAP, abs(furthest - nearest)):
                    found.append(
                        f"Line {line} is dated {at:%Y-%m-%d}, {abs(at - nearest).days:,} days from "
                        "any other row. Is the year right? The days between count as faultless."
                    )
        return found
