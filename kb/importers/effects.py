"""What an import sets besides rows: fleets' sizes, the spans that it covers, racks and switches.

They are kept as JSON in the import's record, with the values from before, so as to undo them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone

from kb.fleet import fleets
from kb.importers.base import Options, Outcome
from kb.models.fleet import Fleet, FleetSize, Node
from kb.models.imports import Import
from kb.spans import forget_spans, record_span
from trainkeep_site.core.batches import batched

_time = datetime.fromisoformat


class Effects:
    """Gathers them while a file is read. Nothing is set until the import is stored."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._sizes: list[dict[str, Any]] = []
        self._spans: list[dict[str, Any]] = []
        # {node: {field: [old, new]}}
        self._places: dict[str, dict[str, list[str]]] = defaultdict(dict)
        # Whether any of them is not on record already.
        self.are_news = False

    def to_json(self) -> dict[str, Any]:
        return {"sizes": self._sizes, "spans": self._spans, "places": dict(self._places)}

    def set_size(self, fleet: Fleet, since: datetime, nodes: int) -> None:
        known = _size_at(fleet.pk, since)
        if known not in (None, nodes):
            note = f"The size of {fleet.name} changes from {known:,} to {nodes:,} nodes."
            self._outcome.notes.append(note)
        self.are_news |= known != nodes
        self._sizes.append({"fleet": fleet.pk, "since": since.isoformat(), "nodes": nodes})

    def cover(self, fleet: Fleet, first: datetime, last: datetime, options: Options) -> None:
        """Cover the time from the file's first event to its last, or what the options say."""
        now, zone = timezone.now(), options.tzinfo
        start, end = options.time("start"), options.time("end")
        since, until = start or first, min(end or last, now)
        if start and start > now:
            raise ValidationError({"start": "It is in the future."})
        if end and end <= since:
            raise ValidationError({"end": "It must be after the start, and the first event."})
        if since > until:
            return
        self.add_span(fleet, since, until)
        first_day, last_day = (f"{at.astimezone(zone):%Y-%m-%d %H:%M}" for at in (since, until))
        hint = "" if start and end else " If it covers more, give the options start and end."
        self._outcome.notes.append(
            f"The file is taken to hold every fault of {fleet.name} from {first_day} to "
            f"{last_day} ({zone}).{hint}"
        )

    def add_span(self, fleet: Fleet, since: datetime, until: datetime, label: str = "") -> None:
        reaches = Q(until=None) | Q(until__gte=until)
        self.are_news |= not (fleet.pk and fleet.spans.filter(reaches, since__lte=since).exists())
        times = {"since": since.isoformat(), "until": until.isoformat()}
        self._spans.append({"fleet": fleet.pk, "label": label, **times})

    def place(self, places: Mapping[str, Mapping[str, str]]) -> None:
        """Give nodes, by name, a rack or a switch."""
        for names in batched(places):
            known = Node.objects.in_bulk(names, field_name="name")
            for name in names:
                for field, new in places[name].items():
                    if (old := getattr(known.get(name), field, "")) != new:
                        self._places[name][field], self.are_news = [old, new], True


def apply_to_fleets(source: Import) -> None:
    """Set the sizes and spans, in place of those of the import that it replaces."""
    effects = source.effects
    if earlier := source.replaces:
        if not effects["sizes"]:
            effects["sizes"], earlier.effects["sizes"] = earlier.effects["sizes"], []
        withdraw_from_fleets(earlier)
        for name, fields in earlier.effects["places"].items():
            own = effects["places"].setdefault(name, {})
            own |= {key: [old, own.get(key, [old, new])[1]] for key, (old, new) in fields.items()}
    for size in effects["sizes"]:
        if "before" not in size and (fleet := Fleet.objects.filter(pk=size["fleet"]).first()):
            size["before"] = _size_at(fleet.pk, _time(size["since"]))
            fleets.set_size(fleet, size["nodes"], _time(size["since"]))
    for name, span in _named_spans(source):
        fleet, label = Fleet.objects.get(pk=span["fleet"]), span["label"] or str(source)
        record_span(fleet, name, _time(span["since"]), _time(span["until"]), label=label)


def withdraw_from_fleets(source: Import) -> None:
    """Take back the spans, and the sizes that nobody has changed since."""
    for name, _ in _named_spans(source):
        forget_spans(name)
    for size in reversed(source.effects["sizes"]):
        since = _time(size["since"])
        if _size_at(size["fleet"], since) == size["nodes"]:
            fleets.set_size(Fleet.objects.get(pk=size["fleet"]), size["before"], since)


def place_nodes(source: Import, *, undo: bool) -> Iterator[None]:
    """Steps that set racks and switches or set them back, where nobody has changed them since."""
    moves: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, fields in source.effects["places"].items():
        for field, values in fields.items():
            old, new = reversed(values) if undo else values
            moves[field, old, new].append(name)
    for (field, old, new), names in moves.items():
        # A replacement's `old` dates from before the import that it replaces.
        untouched = Node.objects.filter(**{field: old}) if undo else Node.objects.all()
        for some in batched(names):
            untouched.filter(name__in=some).update(**{field: new})
            yield


def _named_spans(source: Import) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, span in enumerate(source.effects["spans"]):
        yield f"import:{source.pk}" + (f":{number}" if number else ""), span


def _size_at(fleet_id: int | None, since: datetime) -> int | None:
    sizes = FleetSize.objects.filter(fleet_id=fleet_id or 0, since=since)
    return sizes.values_list("nodes", flat=True).first()
