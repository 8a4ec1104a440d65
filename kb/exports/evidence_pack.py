"""A node's history as a zip file that its vendor can read, for a hardware return."""

import hashlib
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from django.core.serializers.json import DjangoJSONEncoder
from django.utils import timezone

from kb.exports import markdown
from kb.exports.postmortem import postmortem
from kb.incidents.evidence import content_of
from kb.models.evidence import Evidence
from kb.models.fleet import Node
from kb.models.incident import Incident, IncidentNode

FORMAT_VERSION = 1
_RESULTS = {True: "passed", False: "failed", None: "undecided"}


def evidence_pack(node: Node) -> IO[bytes]:
    """An open temporary file, for the caller to close. It is built one piece at a time."""
    pack = tempfile.TemporaryFile()  # noqa: SIM115
    with zipfile.ZipFile(pack, "w", zipfile.ZIP_DEFLATED) as archive:
        sums = []
        for name, content in _files(node):
            archive.writestr(name, content)
            sums.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
        archive.writestr("SHA256SUMS", "".join(sums))
    pack.seek(0)
    return pack


def _files(node: Node) -> Iterator[tuple[str, bytes]]:
    # A fault that was caused on purpose is no evidence against the hardware.
    links = (
        node.incident_links.filter(incident__status__in=Incident.STANDING, incident__game_day=False)
        .select_related("incident__run", "incident__fleet")
        .order_by("incident__occurred_at")
    )
    history = _history(node, list(links))
    yield "README.md", _summary(history).encode()
    yield "node.json", json.dumps(history, cls=DjangoJSONEncoder, indent=2).encode()
    for link in links:
        folder = _folder(link.incident)
        yield f"{folder}/postmortem.md", postmortem(link.incident).encode()
        for number, evidence in enumerate(link.incident.evidence.iterator(1), 1):
            name = re.sub(r"[^\w.-]+", "_", evidence.title)[-60:]
            ending = "" if evidence.kind == Evidence.Kind.FILE else ".txt"
            yield f"{folder}/{number:02}-{name}{ending}", content_of(evidence)


def _folder(incident: Incident) -> str:
    return f"incidents/{incident.occurred_at:%Y-%m-%d}-{incident.id}"


def _history(node: Node, links: list[IncidentNode]) -> dict[str, Any]:
    checks = ("checked_at", "kind", "passed", "summary", "details")
    return {
        "version": FORMAT_VERSION,
        "node": node.name,
        "fleet": node.fleet.name,
        "state": node.state,
        "exported_at": timezone.now(),
        "incidents": [
            {
                "id": link.incident.id,
                "title": link.incident.title,
                "cause": link.incident.cause,
                "occurred_at": link.incident.occurred_at,
                "cleared_at": link.cleared_at,
                "folder": _folder(link.incident),
            }
            for link in links
        ],
        "checks": list(node.checks.order_by("checked_at").values(*checks)),
        "states": list(node.events.order_by("id").values("at", "state", "reason", "actor")),
    }


def _summary(history: dict[str, Any]) -> str:
    when = markdown.moment
    incidents = [
        [when(one["occurred_at"]), when(one["cleared_at"]), one["cause"], one["title"]]
        for one in history["incidents"]
    ]
    checks = [
        [when(one["checked_at"]), one["kind"], _RESULTS[one["passed"]], one["summary"]]
        for one in history["checks"]
    ]
    states = [[when(one["at"]), one["state"], one["reason"]] for one in history["states"]]
    blocks = [
        f"# Node {markdown.inline(history['node'])}",
        f"Its state was `{history['state']}` on {when(history['exported_at'])}. Each incident's "
        "report and evidence are under `incidents/`. `sha256sum -c SHA256SUMS` checks every file.",
        "## Incidents",
        markdown.table(["Occurred", "Cleared", "Cause", "Title"], incidents),
        "## Checks",
        markdown.table(["When", "Kind", "Result", "Summary"], checks),
        "## States",
        markdown.table(["When", "State", "Reason"], states),
    ]
    return "\n\n".join(blocks) + "\n"
