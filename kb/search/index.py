"""Keeps each incident's terms. The database's full-text index follows them by itself."""

from collections.abc import Iterable

from django.db.models.functions import Left, Right

from kb.models.evidence import Evidence, EvidenceFile
from kb.models.incident import Incident, IncidentTerms, TimelineEntry
from kb.search.files import END_CHARACTERS, text_of_file
from kb.search.words import index_terms
from trainkeep.causes import CAUSES

# PostgreSQL refuses a text search vector of more than 1 MiB.
MAX_TERMS_BYTES = 500_000
_FIRST_NODES = 1_000


def terms_of(incident: Incident, more: Iterable[str]) -> str:
    """The terms of an incident's own fields, the most telling first, then those of other texts."""
    own = [
        incident.title,
        incident.root_cause,
        incident.recovery_action,
        incident.cause,
        CAUSES[incident.cause],
        incident.run.name if incident.run else "",
    ]
    return joined_terms(["\n".join(own), *more])


def joined_terms(texts: Iterable[str], known: str = "") -> str:
    """The `known` terms, then those of the texts. If there are too many, the last are left out."""
    found = (term for text in texts for term in index_terms(text))
    terms = " ".join(dict.fromkeys([*known.split(), *found]))
    return terms.encode()[:MAX_TERMS_BYTES].decode(errors="ignore")


def reindex(incident: Incident) -> None:
    """Index an incident with its nodes, comments, reports and evidence."""
    ends = Left("text", END_CHARACTERS), Right("text", END_CHARACTERS)
    evidence = list(incident.evidence.values_list("kind", "title", "marks", *ends))
    nodes = list(incident.node_links.values_list("node__name", flat=True))
    said = incident.timeline.filter(
        kind__in=[TimelineEntry.Kind.COMMENT, TimelineEntry.Kind.REPORT]
    )
    more = [
        *(mark["text"] for _, _, marks, _, _ in evidence for mark in marks),
        *said.values_list("text", flat=True),
        "\n".join(nodes[:_FIRST_NODES]),
        *incident.merged.values_list("title", flat=True),
        *(title for _, title, *_ in evidence),
        # A crash is at the end of its log, so the last line is the last to be left out.
        *("\n".join(reversed(end.split("\n"))) for *_, end in evidence),
        *(_file_texts(incident) if any(one[0] == Evidence.Kind.FILE for one in evidence) else ()),
        *(start for *_, start, end in evidence if start != end),
        "\n".join(nodes[_FIRST_NODES:]),
    ]
    terms = terms_of(incident, more)
    if not IncidentTerms.objects.filter(incident=incident).update(terms=terms):
        IncidentTerms.objects.create(incident=incident, terms=terms)


def _file_texts(incident: Incident) -> list[str]:
    """Each file is read once, however often its incident changes."""
    files = EvidenceFile.objects.filter(evidence__incident=incident)
    for file in files.filter(searched_text=None).iterator(1):
        files.filter(pk=file.pk).update(searched_text=text_of_file(bytes(file.content)))
    return [text or "" for text in files.values_list("searched_text", flat=True)]
