"""The report as titled tables, from which its page, its Markdown and its CSV are all made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from registry.models.drill import Drill
from registry.reliability.report import shapes
from registry.reliability.report.recovery import WAYS
from trainkeep import hostlist
from trainkeep.causes import CAUSES
from trainkeep.reliability import DAY, HOUR, spoken_duration

BUCKET_NAMES = {
    "saving": "Blocked by saving",
    "detection": "Detection",
    "localization": "Localization",
    "queue": "Queue",
    "restart": "Restart",
    "lost_work": "Work lost to rollback",
    "slowdown": "Slowdown",
    "data_stall": "Waiting for data",
}
_CAUSE_NAMES = {**BUCKET_NAMES, **CAUSES, "restart": "Start-up", "time_limit": "Time limit"}
_MOST_NODES = 8
_SECONDS_IN = {"seconds": 1.0, "hours": HOUR, "days": DAY}


class Column(NamedTuple):
    key: str
    title: str
    # text, date, number, share, or a key of _SECONDS_IN
    unit: str = "number"


class Row(NamedTuple):
    name: str
    values: Mapping[str, Any]
    # Of the page that shows it.
    path: str = ""


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    subject: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    if_empty: str = "None."

    @property
    def known(self) -> list[Column]:
        """A column that holds nothing, such as money where no price is set, is not shown."""
        return [c for c in self.columns if any(row.values[c.key] is not None for row in self.rows)]

    @property
    def shown(self) -> list[tuple[Row, list[tuple[str, str]]]]:
        """Each row, with the text and the unit of each of its cells."""
        columns = self.known
        return [
            (row, [(spoken(row.values[c.key], c.unit), c.unit) for c in columns])
            for row in self.rows
        ]


def spoken(value: Any, unit: str = "number") -> str:
    if value is None:
        return "–"
    if unit in _SECONDS_IN:
        return spoken_duration(value * _SECONDS_IN[unit])
    if unit == "number":
        return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.1f}"
    if unit == "share":
        return f"{value:.1%}"
    return str(value)[:10] if unit == "date" else str(value)


def cause_name(cause: str) -> str:
    return _CAUSE_NAMES.get(cause, cause)


def report_tables(report: shapes.Report) -> dict[str, Table]:
    lost = [
        Column("lost_gpu_hours", "GPU-hours lost"),
        Column("lost_cost", f"Cost ({report['currency']})"),
        Column("down_gpu_hours", "GPU-hours down"),
    ]
    tables = [_summary(report, lost), *_costs(report, lost), *_practice(report), *_advice(report)]
    return {table.key: table for table in tables}


def _summary(report: shapes.Report, lost: list[Column]) -> Table:
    columns = [
        Column("observed_days", "Days observed"),
        Column("ettr", "ETTR", "share"),
        Column("failures", "Node failures"),
        Column("node_mtbf_days", "Node MTBF", "days"),
        Column("interruptions", "Interruptions"),
        Column("job_mtbf_hours", "Job MTBF", "hours"),
        *lost,
    ]
    rows = [Row(each["period"], _counted(each)) for each in (report, report["previous"]) if each]
    return Table("summary", "Summary", "Period", columns, rows)


def _counted(headline: shapes.Headline) -> dict[str, Any]:
    """Where nothing was observed, a count of zero would read as good news."""
    values: dict[str, Any] = dict(headline)
    if not (headline["observed_days"] or headline["failures"]):
        values["failures"] = None
    if headline["ettr"] is None:
        values["interruptions"] = None
    return values


def _costs(report: shapes.Report, lost: list[Column]) -> list[Table]:
    counts = [Column("failures", "Node failures")]
    if report["ettr"] is not None:
        counts.append(Column("interruptions", "Interruptions"))
    about = [
        Column("occurred_at", "Date", "date"),
        Column("cause", "Cause", "text"),
        Column("run", "Run", "text"),
        Column("nodes", "Nodes", "text"),
    ]
    causes = [Row(cause_name(row["cause"]), row) for row in report["by_cause"]]
    incidents = [
        Row(
            row["title"],
            {**row, "cause": cause_name(row["cause"]), "nodes": _some_nodes(row["nodes"])},
            f"/incidents/{row['id']}/",
        )
        for row in report["costliest"]
    ]
    return [
        Table("by_cause", "Losses by cause", "Cause", [*counts, *lost], causes),
        Table("costliest", "The costliest incidents", "Incident", [*about, *lost], incidents),
    ]


def _some_nodes(names: list[str]) -> str | None:
    """A fault of a switch can have thousands, which would fill the page."""
    more = f" and {len(names) - _MOST_NODES:,} more" if len(names) > _MOST_NODES else ""
    return hostlist.compress(names[:_MOST_NODES]) + more or None


def _practice(report: shapes.Report) -> list[Table]:
    return [
        Table(
            "phases",
            "Phases against their budgets",
            "Phase",
            [
                Column("incidents", "Timed"),
                Column("over_budget", "Over budget"),
                Column("median_seconds", "Median", "seconds"),
                Column("p90_seconds", "P90", "seconds"),
                Column("least_budget_seconds", "Budget from", "seconds"),
                Column("most_budget_seconds", "Budget up to", "seconds"),
            ],
            [Row(row["phase"].title(), row) for row in report["phases"] if row["incidents"]],
            "No incident had its phases timed.",
        ),
        Table(
            "recovery",
            "Recovery without a person",
            "How the job came back",
            [Column("interruptions", "Times"), Column("median_seconds", "Median wait", "seconds")],
            [Row(WAYS[row["way"]], row) for row in report["recovery"]["ways"]],
            "No interruption is on record.",
        ),
        Table(
            "drills",
            "Drills",
            "Kind",
            [Column(name, name.title()) for name in ("passed", "failed", "inconclusive")],
            [
                Row(str(Drill.Kind(row["kind"]).label), row)
                for row in report["drills"]
                if row["passed"] or row["failed"] or row["inconclusive"]
            ],
            "None was held.",
        ),
        Table(
            "game_days",
            "Game days",
            "Game day",
            [
                Column("held_at", "Date", "date"),
                Column("status", "Result", "text"),
                Column("scenarios", "Faults"),
                Column("passed", "Passed"),
            ],
            [Row(row["title"], row, f"/game-days/{row['id']}/") for row in report["game_days"]],
            "None was held.",
        ),
    ]


def _advice(report: shapes.Report) -> list[Table]:
    return [
        Table(
            "send_back",
            "Nodes to send back",
            "Node",
            [
                Column("reason", "Why", "text"),
                Column("state", "State now", "text"),
                Column("faults", "Faults"),
            ],
            [
                Row(
                    row["node"],
                    {**row, "state": row["state"].replace("_", " ")},
                    f"/nodes/{quote(row['node'])}/",
                )
                for row in report["send_back"]
            ],
            "No node corrupted data, or failed more often than chance explains.",
        ),
        Table(
            "advice",
            "Top advice",
            "Finding",
            [
                Column("run", "Run", "text"),
                Column("remedy", "Remedy", "text"),
                Column("gpu_hours_saved", "GPU-hours saved"),
                Column("cost_saved", f"Saved ({report['currency']})"),
            ],
            [Row(row["title"], row) for row in report["advice"]],
            "ETTR misses its objective, but the audit found no setting to change. "
            "Start with the largest of the losses by cause."
            if report["meets_objective"] is False
            else "The records show nothing to improve.",
        ),
    ]
