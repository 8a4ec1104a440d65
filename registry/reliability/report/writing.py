"""The report in sentences, in Markdown and as CSV."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kb.exports import markdown
from kb.importers.columns import escape_cell
from registry.reliability import schemas
from registry.reliability.periods import Period
from registry.reliability.report import shapes
from registry.reliability.report.tables import BUCKET_NAMES, cause_name, report_tables, spoken
from trainkeep_site.core.text import counted

_GAPS_NAMED = 5


def title(report: shapes.Report) -> str:
    return f"Reliability of {report['fleet']}: {report['period']}"


def dates(stretch: Any) -> str:
    """Of anything that has a `since` and an `until`."""
    return Period(*(datetime.fromisoformat(stretch[end]) for end in ("since", "until"))).dates


def coverage_sentence(metrics: schemas.Windowed | shapes.Report) -> str:
    if not metrics["observed"]:
        return "There is no record of the fleet in this time."
    text = f"The fleet was observed for {spoken(metrics['observed_days'])} days."
    if gaps := sorted(metrics["gaps"], key=lambda gap: -gap["days"]):
        named = "; ".join(map(dates, sorted(gaps[:_GAPS_NAMED], key=lambda gap: gap["since"])))
        more = f"; and {len(gaps) - _GAPS_NAMED} more" if len(gaps) > _GAPS_NAMED else ""
        text += f" Gaps with no record are left out: {named}{more}."
    return text


def recovery_sentence(recovery: shapes.Recovery) -> str:
    text = (
        f"Of {counted(recovery['interruptions'], 'interruption')}, "
        f"{recovery['unattended']:,} are known to have ended without a person."
    )
    if unknown := sum(w["interruptions"] for w in recovery["ways"] if w["way"] == "resubmitted"):
        text += f" For {unknown:,}, no record says who started the job again."
    return text


def summary(report: shapes.Report) -> list[str]:
    """What somebody who reads nothing else should know."""
    lines, before = [f"It covers {dates(report)} (UTC). {coverage_sentence(report)}"], ""
    if (previous := report["previous"]) and previous["ettr"] is not None:
        before = f" The period before had {previous['ettr']:.1%}."
    if report["ettr"] is not None:
        verdict = "meets" if report["meets_objective"] else "misses"
        objective = f"which {verdict} the objective of {report['objective']:.1%}"
        lines.append(f"ETTR was {report['ettr']:.1%}, {objective}.{before}")
    if report["lost_gpu_hours"]:
        priced = report["lost_cost"] is not None
        money = f" ({spoken(report['lost_cost'])} {report['currency']})" if priced else ""
        most = cause_name(report["by_cause"][0]["cause"])
        lost = spoken(report["lost_gpu_hours"])
        lines.append(f"Runs lost {lost} GPU-hours{money}. The largest cause: {most}.")
    if report["node_mtbf_days"]:
        low, high = (spoken(end, "days") for end in report["node_mtbf_ci95_days"])
        lines.append(
            f"Node MTBF was {spoken(report['node_mtbf_days'], 'days')} (95%: {low} to {high}), "
            f"from {counted(report['failures'], 'failure')}."
        )
    if report["interruptions"]:
        lines.append(recovery_sentence(report["recovery"]))
    return lines


def as_text(report: shapes.Report) -> str:
    """For a message, which links to the rest."""
    lines = summary(report)
    if nodes := [row["node"] for row in report["send_back"]]:
        lines.append(f"Nodes to send back: {', '.join(nodes)}.")
    for finding in report["advice"][:3]:
        run = f" ({finding['run']})" if finding["run"] else ""
        lines.append(f"Advice: {finding['title']}{run}. {finding['remedy']}")
    return "\n".join(lines)


def as_markdown(report: shapes.Report) -> str:
    sentences = "\n".join(f"- {markdown.inline(line)}" for line in summary(report))
    blocks = [f"# {markdown.inline(title(report))}", sentences]
    for table in report_tables(report).values():
        header = [table.subject, *(markdown.inline(column.title) for column in table.known)]
        rows = [[row.name, *(text for text, _ in cells)] for row, cells in table.shown]
        blocks += [f"## {table.title}", markdown.table(header, rows) if rows else table.if_empty]
    computed = markdown.moment(datetime.fromisoformat(report["computed_at"]))
    notes = [*report["notes"], f"Computed at {computed}."]
    blocks += ["## Notes", "\n".join(f"- {markdown.inline(note)}" for note in notes)]
    return "\n\n".join(blocks) + "\n"


def as_csv(report: shapes.Report) -> str:
    """One value to a row, unrounded, so that a pivot table can take any number of reports."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(["fleet", "since", "until", "section", "row", "item", "measure", "value"])
    for entry in _entries(report):
        cells = (report["fleet"], report["since"], report["until"], *entry)
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return out.getvalue()


def _entries(report: shapes.Report) -> Iterator[tuple[str, int, str, str, Any]]:
    for table in report_tables(report).values():
        for number, row in enumerate(table.rows, 1):
            for column in table.columns:
                yield table.key, number, row.name, column.key, row.values[column.key]
    low, high = report["node_mtbf_ci95_days"]
    more = {"objective": report["objective"], "currency": report["currency"]}
    more |= {"node_mtbf_low95_days": low, "node_mtbf_high95_days": high}
    for measure, value in more.items():
        yield "summary", 1, report["period"], measure, value
    for number, (bucket, hours) in enumerate(report["lost_gpu_hours_by_bucket"].items(), 1):
        known = None if report["ettr"] is None else hours
        yield "by_bucket", number, BUCKET_NAMES[bucket], "lost_gpu_hours", known
    for number, day in enumerate(report["daily"], 1):
        yield "daily", number, day["date"], "ettr", day["ettr"]
    for number, gap in enumerate(report["gaps"], 1):
        yield "gaps", number, dates(gap), "days", gap["days"]
    for number, note in enumerate(report["notes"], 1):
        yield "notes", number, "", "note", note
