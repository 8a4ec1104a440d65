"""Incidents as CSV and JSON that import again. Both stream, in bounded memory."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from kb.importers import columns
from kb.incidents.storing import as_json
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from trainkeep import hostlist
from trainkeep_site.core.batches import batched

_BATCH = 1_000
_STORED = {"fleet": "fleet__name", "run": "run__name"}
_OWN_COLUMNS = [
    name for name in columns.COLUMNS if name not in ("nodes", *columns.NODE_TIME_COLUMNS)
]


def select_incidents(
    *,
    fleet: str | None = None,
    run: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> QuerySet[Incident]:
    """The incidents to export, dismissed and merged ones too. A misspelt name is refused."""
    for field, model, name in (("fleet", Fleet, fleet), ("run", Run, run)):
        if name and not model._default_manager.filter(name=name).exists():
            raise ValidationError({field: f"No {field} is named {name!r}."})
    wanted = {
        "fleet__name": fleet,
        "run__name": run,
        "occurred_at__gte": since,
        "occurred_at__lt": until,
    }
    return Incident.objects.filter(**{lookup: value for lookup, value in wanted.items() if value})


def export_csv(incidents: QuerySet[Incident]) -> Iterator[bytes]:
    """No cell can be taken for a formula. The byte order mark tells Excel that it is UTF-8."""
    yield f"\ufeff{','.join(columns.COLUMNS)}\r\n".encode()
    for batch in _records(incidents):
        text = io.StringIO()
        # All quoted, so that a spreadsheet set to split at semicolons keeps each cell whole.
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerows([columns.escape_cell(cell) for cell in _cells(row)] for row in batch)
        yield text.getvalue().encode()


def export_json(incidents: QuerySet[Incident]) -> Iterator[bytes]:
    """One incident a line, after the sizes of their fleets, which the metrics need."""
    used = set(incidents.order_by().values_list("fleet_id", flat=True).distinct())
    fleets = Fleet.objects.filter(id__in=used).order_by("name").prefetch_related("sizes")
    head = {
        "format": columns.FORMAT,
        "version": columns.FORMAT_VERSION,
        "fleets": [_fleet(fleet, incidents) for fleet in fleets],
    }
    yield f'{_json(head)[:-1]}, "incidents": ['.encode()
    separator = "\n"
    for batch in _records(incidents):
        yield (separator + ",\n".join(map(_json, batch))).encode()
        separator = ",\n"
    yield b"\n]}\n"


EXPORTERS = {"csv": export_csv, "json": export_json}


def _fleet(fleet: Fleet, incidents: QuerySet[Incident]) -> dict[str, Any]:
    sizes = sorted(fleet.sizes.all(), key=lambda size: size.since)
    return {
        "name": fleet.name,
        "gpus_per_node": fleet.gpus_per_node,
        "demo": fleet.demo,
        "sizes": [{"since": size.since, "nodes": size.nodes} for size in sizes],
        "spans": _whole_spans(fleet, incidents),
    }


def _whole_spans(fleet: Fleet, incidents: QuerySet[Incident]) -> list[Any]:
    """A span says that every fault in it is listed, which a filter can make untrue."""
    whole = []
    for span in fleet.spans.order_by("since").values("source", "label", "since", "until"):
        within = Q(fleet=fleet, occurred_at__gte=span["since"])
        within &= Q(occurred_at__lte=span["until"]) if span["until"] else Q()
        if incidents.filter(within).count() == Incident.objects.filter(within).count():
            whole.append(span)
    return whole


def _records(incidents: QuerySet[Incident]) -> Iterator[list[dict[str, Any]]]:
    # Ids first, so that no cursor stays open while a slow client reads.
    ids = list(incidents.order_by("occurred_at", "id").values_list("id", flat=True))
    fields = [_STORED.get(name, name) for name in _OWN_COLUMNS]
    for batch in batched(ids, _BATCH):
        cleared: dict[Any, dict[str, datetime | None]] = defaultdict(dict)
        down_ends: dict[Any, dict[str, datetime]] = defaultdict(dict)
        links = IncidentNode.objects.filter(incident_id__in=batch).order_by("node__name")
        ends = links.values_list("incident_id", "node__name", "cleared_at", "down_until")
        for key, node, cleared_at, down_until in ends:
            cleared[key][node] = cleared_at
            if down_until:
                down_ends[key][node] = down_until
        rows = Incident.objects.filter(id__in=batch).order_by("occurred_at", "id")
        records = []
        for values in rows.values_list(*fields):
            row = dict(zip(_OWN_COLUMNS, values, strict=True))
            row |= {"nodes": list(cleared[row["id"]]), "cleared_at": cleared[row["id"]]}
            row["down_until"] = down_ends[row["id"]]
            records.append({name: row[name] for name in columns.COLUMNS})
        if records:
            yield records


def _cells(record: dict[str, Any]) -> Iterator[str]:
    for name, value in record.items():
        if name == "nodes":
            yield hostlist.compress(value)
        elif name in columns.NODE_TIME_COLUMNS:
            yield _node_times_cell(value, is_of_all=len(value) == len(record["nodes"]))
        elif isinstance(value, dict | bool):
            yield "" if value == {} else _json(value)
        else:
            yield "" if value is None else str(as_json(value))


def _node_times_cell(times: dict[str, datetime | None], *, is_of_all: bool) -> str:
    by_time: dict[str, list[str]] = defaultdict(list)
    for node, time in times.items():
        by_time[as_json(time) or columns.STILL_DOWN].append(node)
    if is_of_all and len(by_time) <= 1:
        return next(iter(by_time), "")
    return "; ".join(f"{hostlist.compress(nodes)}={time}" for time, nodes in by_time.items())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_json)
