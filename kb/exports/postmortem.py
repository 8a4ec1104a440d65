"""An incident as a Markdown document."""

from collections.abc import Iterator

from kb.exports import markdown
from kb.fleet.budgets import PHASE_ENDS, phases
from kb.incidents import warnings_for
from kb.models.incident import Incident, TimelineEntry
from trainkeep import hostlist
from trainkeep.causes import CAUSES
from trainkeep.reliability import spoken_duration

_NOT_RECORDED = "Not recorded."


def postmortem(incident: Incident) -> str:
    return "\n\n".join(_blocks(incident)) + "\n"


def _describe(entry: TimelineEntry) -> str:
    """A timeline entry in a sentence."""
    lead = {"created": "Opened: ", "evidence": "Attached: "}.get(entry.kind, "")
    changes = [
        f"{field}: {_short(old)} → {_short(new)}" for field, (old, new) in entry.changes.items()
    ]
    return " ".join(filter(None, [entry.text and lead + entry.text, "; ".join(changes)]))


def _blocks(incident: Incident) -> Iterator[str]:
    yield f"# {markdown.inline(incident.title)}"
    yield markdown.table(["", ""], [row for row in _facts(incident) if row[1] not in (None, "")])
    for warning in warnings_for(incident):
        yield f"> {warning}"
    yield "## Root cause"
    yield markdown.paragraph(incident.root_cause) or _NOT_RECORDED
    yield "## Recovery"
    if incident.remedy:
        yield f"{incident.get_remedy_display()}."
    if incident.recovery_action or not incident.remedy:
        yield markdown.paragraph(incident.recovery_action) or _NOT_RECORDED
    yield "## Time against budget"
    yield markdown.table(
        ["Phase", "Ended", "Took", "Budget", ""],
        [
            [
                phase.name,
                markdown.moment(getattr(incident, PHASE_ENDS[phase.name])),
                "" if phase.seconds is None else spoken_duration(phase.seconds),
                "" if phase.budget_seconds is None else spoken_duration(phase.budget_seconds),
                "over" if phase.over else "",
            ]
            for phase in phases(incident)
        ],
    )
    yield "## Timeline"
    yield markdown.table(
        ["When", "Who", "What"],
        [[markdown.moment(one.at), one.actor, _describe(one)] for one in incident.timeline.all()],
    )
    for index, evidence in enumerate(incident.evidence.defer("text")):
        if index == 0:
            yield "## Evidence"
        yield f"### {markdown.inline(evidence.title)}"
        about = [evidence.kind, evidence.url or evidence.reference, f"added by {evidence.author}"]
        about += [markdown.moment(evidence.added_at), evidence.digest]
        yield markdown.inline(", ".join(str(part) for part in about if part))
        if evidence.marks:
            yield markdown.code(
                "\n".join(f"{one['line']}: {one['text']}" for one in evidence.marks)
            )


def _facts(incident: Incident) -> Iterator[tuple[str, object]]:
    yield "Incident", incident.id
    yield "Status", incident.status
    yield "Kind", incident.kind
    yield "Cause", CAUSES[incident.cause]
    yield "Fleet", incident.fleet
    yield "Run", incident.run
    yield "Step", incident.step
    yield "Nodes", hostlist.compress(list(incident.nodes.values_list("name", flat=True)))
    yield "Occurred", markdown.moment(incident.occurred_at)
    yield "Reported by", incident.get_source_display()
    yield "Suspect since", markdown.moment(incident.suspect_since)
    yield "Suspect until", markdown.moment(incident.suspect_until)
    # The registry adds this attribute to incidents that taint.
    if taint := getattr(incident, "taint_scope", None):
        yield "Suspect checkpoints", f"{taint.checkpoint_count} ({taint.gpu_hours:,.1f} GPU-hours)"


def _short(value: object) -> str:
    text = hostlist.compress(value) if isinstance(value, list) else str(value)
    if value is None or not text:
        return "none"
    return text if len(text) <= 120 else f"{text[:119]}…"
