"""Write an import's rows in short transactions, hidden. A preview only compares them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.importers.base import SAMPLE_ROWS, Outcome, quote
from kb.importers.corrections import Changes, allowed, differences, edited_fields
from kb.importers.effects import Effects
from kb.importers.inventory import Inventory
from kb.importers.matching import Known, Matcher
from kb.incidents.history import PastIncident, insert_history, prepare_history
from kb.models.fleet import Fleet
from kb.models.imports import Import, ImportBatch, ImportCorrection
from trainkeep_site.core.batches import batched
from trainkeep_site.core.text import counted

# Other writers wait while one batch is written: about a tenth of a second.
BATCH_ROWS = 250
Item = TypeVar("Item")


class Staging:
    """What an importer hands its records to. Nothing that it writes counts until it is shown."""

    def __init__(self, source: Import, report: Callable[[float], None]) -> None:
        self.source, self.preview, self.report = source, source.preview, report
        self.outcome = Outcome(preview=source.preview)
        self.inventory, self.effects = Inventory(), Effects(self.outcome)
        # Whether a row may change a value on record, and not only add an end.
        self.corrects = True
        # The batches of the import that this one replaces, less the rows that `keep` moves out.
        self.replaced_batches: set[int] = set()
        self.kept = 0
        # The other imports' batches that hold some of the rows.
        self.relied_on: set[int] = set()
        # Steps to take once the rows are shown.
        self.afterwards: list[Callable[[], object]] = []
        self.matcher = Matcher(self.replaced_batches)
        self._left_alone = 0

    def fleet(self, name: str, **values: Any) -> Fleet:
        """Find a fleet, or make it with these values. In a preview a new one is unsaved."""
        fleet = self.inventory.find_fleet(name)
        earlier = self.source.replaces
        if earlier and earlier.outcome["fleets"] and not self.outcome.fleets:
            self._check_same_fleet(fleet, earlier)
        if fleet.name not in self.outcome.fleets:
            self.outcome.fleets.append(fleet.name)
        if fleet.pk is None and not self.preview:
            with self.batch() as batch:
                fleet, is_new = Fleet.objects.get_or_create(name=fleet.name, defaults=values)
                batch.made["fleet"] = [fleet.pk] * is_new
            self.inventory.fleets[fleet.name] = fleet
        return fleet

    @contextmanager
    def batch(self) -> Iterator[ImportBatch]:
        """One short transaction, and the batch that its rows are to name."""
        batch = ImportBatch(source=self.source)
        if self.preview:
            yield batch
            return
        with transaction.atomic():
            batch.save()
            yield batch
            if batch.made:
                batch.save(update_fields=["made"])

    def add_incidents(self, fleet: Fleet, records: Iterable[PastIncident]) -> None:
        """Each record has been checked, and has an id of its own."""
        for some in in_batches(records, lambda one: len(one.nodes) / 4 + 40 * bool(one.log)):
            prepare_history(fleet, some, actor=self.source.created_by)
            pairs = list(zip(some, self.matcher.match(fleet, some), strict=True))
            new = [record for record, known in pairs if known is None]
            corrections = self._corrections(fleet, [(r, known) for r, known in pairs if known])
            self.keep([known.incident for _, known in pairs if known])
            self.outcome.incidents.created += len(new)
            self.outcome.incidents.updated += len(corrections)
            self.outcome.incidents.unchanged += len(some) - len(new) - len(corrections)
            if new or corrections:
                self._write(fleet, new, corrections)

    def keep(self, rows: Sequence[Any]) -> None:
        """Note that the file lists these incidents, or these attempts, which are on record."""
        self.relied_on |= {row.import_batch_id for row in rows if row.import_batch_id}
        own = {row.pk for row in rows if row.import_batch_id in self.replaced_batches}
        self.kept += len(own)
        for ids in () if self.preview else batched(own, BATCH_ROWS):
            # They still belong to the earlier import, so a failure has nothing to move back.
            with transaction.atomic():
                batch = ImportBatch.objects.create(
                    source_id=self.outcome.replaces or 0, hidden=False
                )
                type(rows[0]).objects.filter(pk__in=ids).update(import_batch=batch)

    def add_warnings(self) -> None:
        warnings, matcher = self.outcome.warnings, self.matcher
        warnings += self.inventory.warnings()
        if self._left_alone:
            warnings.append(
                f"Not all of {counted(self._left_alone, 'row')} is stored. An import overwrites "
                "neither an edit nor an incident that was reported live, and a file that is sent "
                "again does not take back later corrections."
            )
        if matcher.reused_ids:
            warnings.append(
                f"Taken as new, though an unrelated incident has the same id: "
                f"{counted(matcher.reused_ids, 'row')}. If they correct those, replace that import."
            )
        if matcher.lookalikes:
            warnings.append(
                f"Taken as new, though an imported incident has the same time and nodes: "
                f"{counted(matcher.lookalikes, 'row')}. If they correct those, replace that import."
            )

    def _check_same_fleet(self, fleet: Fleet, earlier: Import) -> None:
        """Its nodes were made in its fleet, and would stay there."""
        if fleet.name not in (names := earlier.outcome["fleets"]):
            raise ValidationError(
                {
                    "fleet": f"Import {earlier.pk} is in the fleet {', '.join(names)}. "
                    "Name that fleet, or undo the import and import the file anew."
                }
            )

    def _corrections(
        self, fleet: Fleet, pairs: list[tuple[PastIncident, Known]]
    ) -> list[ImportCorrection]:
        differing = []
        for record, known in pairs:
            erases = known.incident.import_batch_id in self.replaced_batches
            wanted = differences(record, known, erases=erases)
            if wanted and known.incident.fleet_id == fleet.pk:
                differing.append((known, wanted))
        edited, corrections = edited_fields(known.incident for known, _ in differing), []
        for known, wanted in differing:
            incident, corrects = known.incident, self.corrects and known.is_imported
            changes = allowed(wanted, known, edited[incident.id] if corrects else None)
            self._left_alone += bool(wanted.keys() - changes.keys())
            if changes:
                corrections.append(ImportCorrection(incident_id=incident.id, changes=changes))
                if len(self.outcome.corrections) < SAMPLE_ROWS:
                    self.outcome.corrections.append(f"{quote(incident.title)}: {_words(changes)}.")
        return corrections

    def _write(
        self, fleet: Fleet, new: list[PastIncident], corrections: list[ImportCorrection]
    ) -> None:
        nodes = {name for record in new for name in record.nodes}
        runs = {record.run for record in new}
        for correction in corrections:
            correction.source = self.source
            nodes.update(correction.changes.get("nodes", [(), ()])[1])
            runs.add(correction.changes.get("run", ["", ""])[1])
        with self.batch() as batch:
            self.inventory.add_nodes(nodes, fleet, batch)
            by_name = self.inventory.add_runs(runs - {""}, fleet, batch)
            if self.preview:
                return
            for record in new:
                record.incident.import_batch_id = batch.pk
                if record.run:
                    record.incident.run = by_name[record.run]
            insert_history(new, self.inventory.node_ids, actor=self.source.created_by)
            ImportCorrection.objects.bulk_create(corrections)


def in_batches(items: Iterable[Item], extra: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Batches of about equal work. `extra` is how many more rows an item is worth than one."""
    batch, weight = [], 0.0
    for item in items:
        batch.append(item)
        weight += 1 + extra(item)
        if weight >= BATCH_ROWS:
            yield batch
            batch, weight = [], 0.0
    if batch:
        yield batch


def _words(changes: Changes) -> str:
    parts = []
    for name, (old, new) in changes.items():
        if name == "details" or (name == "nodes" and old.keys() == new.keys()):
            parts.append("its details" if name == "details" else "when its nodes were back")
        else:
            before, after = (",".join(one) if name == "nodes" else one for one in (old, new))
            parts.append(f"{name} from {quote(before or '')} to {quote(after or '')}")
    return ", ".join(parts)
