"""The fleets, nodes and runs that an import names, and which of them it has to make."""

from collections.abc import Iterable

from kb.fleet.inventory import DEFAULT_FLEET, ensure_nodes, new_node_warning, unknown_nodes
from kb.models.fleet import Fleet
from kb.models.imports import ImportBatch
from kb.models.run import Run
from trainkeep import hostlist
from trainkeep_site.core.names import check_name


class Inventory:
    """Each method notes what it makes in `batch`. An unsaved batch, of a preview, makes nothing."""

    def __init__(self) -> None:
        self.fleets: dict[str, Fleet] = {}
        self.node_ids: dict[str, int] = {}
        self._had_nodes: set[str] = set()
        self._strangers: list[str] = []
        self._elsewhere: dict[str, Fleet] = {}

    def find_fleet(self, name: str) -> Fleet:
        """It is unsaved if it is new."""
        name = check_name(name or DEFAULT_FLEET, "fleet")
        if name not in self.fleets:
            fleet = self.fleets[name] = Fleet.objects.filter(name=name).first() or Fleet(name=name)
            if fleet.pk and fleet.nodes.exists():
                self._had_nodes.add(name)
        return self.fleets[name]

    def add_nodes(self, names: Iterable[str], fleet: Fleet, batch: ImportBatch) -> None:
        unseen = sorted(set(names) - self.node_ids.keys())
        unknown = set(unknown_nodes(unseen))
        if fleet.name in self._had_nodes:
            self._strangers += unknown
        if not batch.pk:
            self.node_ids |= dict.fromkeys(unknown, 0)
            unseen = [name for name in unseen if name not in unknown]
        for name, node in zip(unseen, ensure_nodes(unseen, fleet), strict=True):
            self.node_ids[name] = node.id
            if name in unknown:
                batch.made.setdefault("node", []).append(node.id)
            elif node.fleet_id != fleet.pk:
                self._elsewhere[name] = fleet

    def add_runs(self, names: set[str], fleet: Fleet, batch: ImportBatch) -> dict[str, Run]:
        runs = Run.objects.in_bulk(names, field_name="name")
        new = [Run(name=name, fleet=fleet, demo=fleet.demo) for name in sorted(names - set(runs))]
        if new and batch.pk:
            # A trainer may be making one of them just now.
            Run.objects.bulk_create(new, ignore_conflicts=True)
            new = list(Run.objects.filter(name__in=[run.name for run in new]))
            batch.made.setdefault("run", []).extend(run.pk for run in new)
        for number, run in enumerate(new, 1):
            run.pk = run.pk or -number  # So that a preview can tell them apart.
        return runs | {run.name: run for run in new}

    def warnings(self) -> list[str]:
        found = [new_node_warning(self._strangers)] if self._strangers else []
        if self._elsewhere:
            fleet = next(iter(self._elsewhere.values()))
            found.append(
                f"Some nodes are in another fleet: {hostlist.compress(self._elsewhere)[:200]}. "
                f"Their rows count for {fleet.name}. The option fleet changes that."
            )
        return found
