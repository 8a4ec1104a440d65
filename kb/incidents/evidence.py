"""Evidence: logs, files, links, drills and checkpoints, each with a digest, author and time."""

import hashlib
import re
import uuid
from collections.abc import Callable, Collection
from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import URLValidator

from kb.incidents.drafts import lessons_of
from kb.incidents.logs import Log, read_log
from kb.incidents.rules import MAX_TITLE_LENGTH, clean_title
from kb.incidents.storing import apply_changes, lock_surviving, values_of
from kb.models.evidence import Evidence, EvidenceFile
from kb.models.incident import Incident, TimelineEntry
from kb.search.index import reindex
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.masking.files import masked_file
from trainkeep_site.core.masking.values import masked
from trainkeep_site.core.text import check_text

MAX_FILE_BYTES = 25 * 2**20
Added = tuple[Evidence, bool]


class _WebAddress(URLValidator):
    # Django's own pattern refuses `http://grafana:3000`, which is how clusters name things.
    regex = re.compile(r"^https?://[^\s/?#]+(?:[/?#]\S*)?\Z", re.IGNORECASE)
    schemes = ["http", "https"]
    max_length = 8_000


def add_log(
    incident: Incident,
    log: str | bytes | Log,
    *,
    actor: str,
    title: str = "",
    id: uuid.UUID | None = None,
    left_empty: Collection[str] = (),
) -> Added:
    """Attach a log, masked. Its diagnosis fills in a cause and a node that are still missing."""
    read = read_log(log)
    if not read.text.strip():
        raise ValidationError({"log": "The log is empty."})

    def learn(target: Incident, _: Evidence) -> None:
        lessons = lessons_of(read, target, values_of(target)["nodes"], left_empty)
        if target.cause in TAINTING_CAUSES:
            # Naming a node would move the taint window, which attaching a log must not do.
            lessons.pop("nodes", None)
        apply_changes(target, lessons, actor=actor)

    return _add(incident, _log_evidence(read, title, actor), id, learn)


def add_file(
    incident: Incident, name: str, content: bytes, *, actor: str, id: uuid.UUID | None = None
) -> Added:
    """Attach a file. Its secrets are masked, also inside an archive."""
    if len(content) > MAX_FILE_BYTES:
        raise ValidationError(
            {"file": f"At most {MAX_FILE_BYTES >> 20} MiB. Link to a larger one."}
        )
    content = masked_file(content)
    name = re.split(r"[/\\]", name)[-1].strip() or "file"
    evidence = _evidence(Evidence.Kind.FILE, name, content, actor)
    return _add(
        incident,
        evidence,
        id,
        lambda _, stored: EvidenceFile.objects.create(evidence=stored, content=content),
    )


def add_link(
    incident: Incident, url: str, *, actor: str, title: str = "", id: uuid.UUID | None = None
) -> Added:
    try:
        _WebAddress()(check_text(url, "url"))
    except ValidationError:
        raise ValidationError({"url": "Expected an http:// or https:// address."}) from None
    url = masked(url, "url")
    title = title or url[:MAX_TITLE_LENGTH]
    return _add(incident, _evidence(Evidence.Kind.LINK, title, url.encode(), actor, url=url), id)


def add_reference(
    incident: Incident,
    kind: str,
    reference: uuid.UUID,
    *,
    title: str,
    text: str = "",
    actor: str,
    id: uuid.UUID | None = None,
) -> Added:
    """Attach a drill or a checkpoint. `text` is what it shows now, and what the digest covers."""
    if kind not in (Evidence.Kind.DRILL, Evidence.Kind.CHECKPOINT):
        raise ValidationError({"kind": "Must be drill or checkpoint."})
    text = masked(check_text(text, "text"), "text") or f"{kind} {reference}"
    evidence = _evidence(kind, title, text.encode(), actor, text=text, reference=reference)
    return _add(incident, evidence, id)


def attach_log(incident: Incident, log: Log, *, actor: str) -> None:
    """Keep the log that came with a report. The caller holds the lock, and indexes."""
    if log.text.strip():
        _attach(incident, _log_evidence(log, "", actor))


def content_of(evidence: Evidence) -> bytes:
    """The bytes that the evidence's digest covers."""
    if evidence.kind == Evidence.Kind.FILE:
        return bytes(evidence.file.content)
    return (evidence.url or evidence.text).encode()


def _log_evidence(log: Log, title: str, actor: str) -> Evidence:
    return _evidence(
        Evidence.Kind.LOG,
        title or "Log",
        log.text.encode(),
        actor,
        text=log.text,
        first_line=log.first_line,
        gap=log.gap,
        marks=log.marks,
    )


def _evidence(kind: str, title: str, content: bytes, author: str, **fields: Any) -> Evidence:
    return Evidence(
        kind=kind,
        title=clean_title(title),
        size=len(content),
        digest=f"sha256:{hashlib.sha256(content).hexdigest()}",
        author=author,
        **fields,
    )


def _add(
    incident: Incident,
    evidence: Evidence,
    record_id: uuid.UUID | None,
    then: Callable[[Incident, Evidence], object] | None = None,
) -> Added:
    evidence.id = record_id or evidence.id
    # A drill's or a checkpoint's text may have moved on by the time a request is repeated.
    evidence.request_digest = request_digest(
        {"kind": evidence.kind, "of": evidence.reference or [evidence.title, evidence.digest]}
    )

    def create() -> Evidence:
        target = lock_surviving(incident)
        _attach(target, evidence)
        if then:
            then(target, evidence)
        reindex(target)
        return evidence

    return create_once(Evidence, record_id, evidence.request_digest, create)


def _attach(incident: Incident, evidence: Evidence) -> None:
    evidence.incident = incident
    evidence.save(force_insert=True)
    incident.timeline.create(
        kind=TimelineEntry.Kind.EVIDENCE,
        actor=evidence.author,
        text=evidence.title,
        version=incident.version,
    )
