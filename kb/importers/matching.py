"""Which incident on record, if any, each row of a file is."""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from django.db.models import Q, QuerySet

from kb.importers.editions import EarlierEditions
from kb.importers.tables import ZONE_SLACK
from kb.incidents import PastIncident
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode
from trainkeep.causes import CAUSES
from trainkeep_site.core.batches import batched

_IMPORTED = Q(source=Incident.Source.IMPORT) | Q(import_batch__isnull=False)
# A longer number is a ticket's, which is not used again.
_ROW_NUMBER_DIGITS = 3


@dataclass
class Known:
    """An incident on record, and when each of its nodes was back."""

    incident: Incident
    nodes: dict[str, datetime | None] = field(default_factory=dict)
    # One of its outages bears on a node's state today.
    holds: bool = False

    @property
    def run(self) -> str:
        return self.incident.run.name if self.incident.run else ""

    @property
    def is_imported(self) -> bool:
        return bool(self.incident.import_batch_id or self.incident.source == Incident.Source.IMPORT)


def load_known(incidents: QuerySet[Incident]) -> dict[uuid.UUID, Known]:
    found = {one.id: Known(one) for one in incidents.prefetch_related("run")}
    links = IncidentNode._base_manager.filter(incident__in=incidents.values("id"))
    columns = ("incident", "node__name", "cleared_at", "holds", "out_since")
    for key, name, cleared_at, holds, out_since in links.values_list(*columns) if found else ():
        if known := found.get(key):
            known.nodes[name] = cleared_at
            known.holds |= holds or out_since is not None
    return found


class Matcher:
    """A row is known by its id or, failing that, by its time, title and nodes."""

    def __init__(self, replaced_batches: set[int]) -> None:
        self._replaced = replaced_batches
        self.editions = EarlierEditions()
        self._claimed: set[uuid.UUID] = set()
        self._has_history: dict[int, bool] = {}
        # New rows whose id an unrelated incident has, and those that resemble an incident.
        self.reused_ids = self.lookalikes = 0

    def match(self, fleet: Fleet, records: Sequence[PastIncident]) -> list[Known | None]:
        """A record that is new gets another id, if its own is taken."""
        by_id = load_known(Incident.objects.filter(id__in=[one.incident.id for one in records]))
        unsure = [one for one in records if not self._is_settled(one, by_id.get(one.incident.id))]
        by_time = self._at_the_times_of(fleet, unsure)
        missing, found = self._missing_near(unsure), []
        for record in records:
            twin, near = by_id.get(record.incident.id), by_time.get(record.incident.occurred_at, [])
            known = self._choose(record, twin, near) or self._rewritten(fleet, record, missing)
            if known:
                self._claimed.add(known.incident.id)
            else:
                self.lookalikes += self._has_lookalike(record, near)
                if twin:
                    self.reused_ids += "id" in record.incident.details
                    record.incident.id = uuid.uuid4()
            found.append(known)
        return found

    def _is_settled(self, record: PastIncident, twin: Known | None) -> bool:
        if record.has_own_id or not twin:
            return record.has_own_id
        is_free = twin.incident.id not in self._claimed
        return is_free and twin.incident.occurred_at == record.incident.occurred_at

    def _choose(self, record: PastIncident, twin: Known | None, near: list[Known]) -> Known | None:
        if self._is_settled(record, twin):
            return twin
        near = [one for one in near if one.incident.id not in self._claimed]
        alike = next((one for one in near if _is_alike(record, one)), None)
        # Before imports had records, ids came from the instant, and not from the time as written.
        if alike and alike.incident.import_batch_id is None:
            return alike
        if twin and twin.incident.id not in self._claimed and self._may_have_moved(record, twin):
            return twin
        return alike

    def _has_lookalike(self, record: PastIncident, near: list[Known]) -> bool:
        return bool(record.nodes) and any(
            one.nodes.keys() == record.nodes.keys()
            for one in near
            if one.incident.id not in self._claimed
            and one.incident.import_batch_id not in self._replaced
        )

    def _missing_near(self, records: Sequence[PastIncident]) -> dict[uuid.UUID, Known]:
        near = {k for one in records for k in self.editions.missing_near(one.incident.occurred_at)}
        found: dict[uuid.UUID, Known] = {}
        for ids in batched(near):
            found |= load_known(Incident.objects.filter(id__in=ids))
        return found

    def _rewritten(
        self, fleet: Fleet, record: PastIncident, missing: dict[uuid.UUID, Known]
    ) -> Known | None:
        """The row of an earlier edition that had two of this one's time, title and nodes."""
        new = record.incident
        if record.has_own_id or "id" in new.details:
            return None
        for key in self.editions.missing_near(new.occurred_at):
            if (known := missing.get(key)) and key not in self._claimed:
                old = known.incident
                same = [
                    new.occurred_at == old.occurred_at,
                    new.title.casefold() == old.title.casefold(),
                    record.nodes.keys() == known.nodes.keys(),
                ]
                if sum(same) >= 2 and old.fleet_id == fleet.pk and known.run in ("", record.run):
                    return known
        return None

    def _may_have_moved(self, record: PastIncident, twin: Known) -> bool:
        """Each month's sheet may number its rows from 1 again."""
        new, old = record.incident, twin.incident
        if "id" not in new.details or old.import_batch_id in self._replaced:
            return True
        if abs(new.occurred_at - old.occurred_at) <= ZONE_SLACK:
            return True
        same = [
            new.title.casefold() == old.title.casefold(),
            bool(record.nodes) and record.nodes.keys() == twin.nodes.keys(),
        ]
        if old.import_batch_id in self.editions.batches:
            return any(same)
        is_titled = old.title not in (CAUSES[old.cause], old.details.get("cause_as_written"))
        numbered = re.fullmatch(r"(\D*)(\d+)", str(new.details["id"]).lstrip("#"))
        if not numbered or len(numbered[2]) > _ROW_NUMBER_DIGITS:
            is_bare = numbered and not numbered[1]
            return all(same) if is_bare else (same[0] and is_titled) or same[1]
        # A node often fails twice in one way, but not on the same day and minute of two months.
        is_slip = f"{new.occurred_at.astimezone(UTC):%d %H:%M}" == f"{old.occurred_at:%d %H:%M}"
        return all(same) and is_titled and (is_slip or bool(numbered[1]))

    def _at_the_times_of(
        self, fleet: Fleet, records: Iterable[PastIncident]
    ) -> dict[datetime, list[Known]]:
        imported = Incident.objects.filter(_IMPORTED, fleet_id=fleet.pk or 0)
        if fleet.pk not in self._has_history:
            self._has_history[fleet.pk] = imported.exists()
        found = defaultdict(list)
        if self._has_history[fleet.pk]:
            times = {one.incident.occurred_at for one in records}
            for known in load_known(imported.filter(occurred_at__in=times)).values():
                found[known.incident.occurred_at].append(known)
        return found


def _is_alike(record: PastIncident, known: Known) -> bool:
    """Of two with one time. The earlier reading may have missed the title, or the nodes."""
    new, old = record.incident, known.incident
    if "id" in new.details and "id" in old.details:
        return bool(new.details["id"] == old.details["id"])
    if known.run and known.run != record.run:
        return False
    same_nodes = record.nodes.keys() == known.nodes.keys()
    if new.title.casefold() == old.title.casefold():
        return same_nodes or not known.nodes
    was_untitled = old.title in (CAUSES[old.cause], old.details.get("cause_as_written"))
    return was_untitled and (same_nodes or not known.nodes) and new.title in old.details.values()
