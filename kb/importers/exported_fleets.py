"""What a JSON export says about its fleets: their sizes, and the time that it covers."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.fleet.fleets import MAX_SIZE, update_fleet
from kb.importers.base import quote, refuse
from kb.importers.staging import Staging
from kb.importers.tables import TimeReader
from kb.models.fleet import Fleet
from trainkeep_site.core.text import clean_text, storable


def restore_fleets(
    fleets: Any, last_events: Mapping[str, datetime], times: TimeReader, staging: Staging
) -> set[str]:
    """Only a fleet that is new here takes its sizes. Returns the fleets whose spans were given."""
    try:
        return {
            one["name"]
            for one in fleets
            if _restore(one, last_events.get(one["name"]), times, staging)
        }
    except (AttributeError, KeyError, TypeError, ValueError, ValidationError) as error:
        raise refuse(f"The export's list of fleets is damaged: {error!r}.") from error


def _restore(
    described: dict[str, Any], last_event: datetime | None, times: TimeReader, staging: Staging
) -> bool:
    is_new = not Fleet.objects.filter(name=described["name"]).exists()
    fleet = staging.fleet(described["name"], demo=described.get("demo") is True)
    if is_new and fleet.pk:
        update_fleet(fleet, gpus_per_node=_whole(described["gpus_per_node"]))
    starts = []
    for size in described["sizes"]:
        if since := times.read(size["since"], "since"):
            starts.append(since)
            if is_new:
                staging.effects.set_size(fleet, since, _whole(size["nodes"]))
    spans = described.get("spans")
    # So release 1.0 exported the time that a trace covers.
    if spans is None and starts and described.get("history_ends_at"):
        spans = [{"since": min(starts).isoformat(), "until": described["history_ends_at"]}]
    now = timezone.now()
    for span in spans or ():
        since = times.read(span["since"], "since") or now
        # Of a source that goes on at the exporting site, only so much is known here.
        until = min(times.read(span["until"] or "", "until") or last_event or since, now)
        if since <= until:
            label = clean_text(storable(span.get("label", ""))[:200], "label")
            staging.effects.add_span(fleet, since, until, label)
    return bool(spans)


def _whole(number: Any) -> int:
    """A tool that rewrote the export may have made 8 into 8.0 or "8"."""
    digits = str(number).removesuffix(".0")
    if not (digits.isdecimal() and int(digits) <= MAX_SIZE):
        raise ValueError(f"{quote(number)} is not a count of nodes or GPUs")
    return int(digits)
