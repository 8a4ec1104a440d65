"""Fleets, nodes and runs come into being with the first write that mentions them."""

from collections.abc import Iterable

from django.core.exceptions import ValidationError

from kb.models.fleet import Fleet, Node
from kb.models.run import Run
from trainkeep import hostlist
from trainkeep.errors import TrainkeepError
from trainkeep_site.core.batches import batched
from trainkeep_site.core.names import MAX_NODES, check_name, check_node_name

DEFAULT_FLEET = "default"
_BATCH = 5_000


def ensure_fleet(name: str | None = None) -> Fleet:
    return Fleet.objects.get_or_create(name=check_name(name or DEFAULT_FLEET, "fleet"))[0]


def ensure_run(name: str, fleet: Fleet | None = None) -> Run:
    """Find a run, or make it in the given fleet."""
    run = Run.objects.filter(name=check_name(name, "run")).first()
    if run is None:
        fleet = fleet or ensure_fleet()
        run, _ = Run.objects.get_or_create(name=name, defaults={"fleet": fleet, "demo": fleet.demo})
    return run


def node_names(hosts: str | Iterable[str], field: str = "nodes") -> list[str]:
    """Expand names and host lists such as `gpu[001-004,17]`, in order, each name once."""
    names: dict[str, None] = {}
    for entry in [hosts] if isinstance(hosts, str) else hosts:
        try:
            expanded = hostlist.expand(entry)
        except (TrainkeepError, ValueError) as error:
            raise ValidationError({field: str(error)}) from error
        names.update(dict.fromkeys(check_node_name(name, field) for name in expanded))
        if len(names) > MAX_NODES:
            raise ValidationError({field: f"At most {MAX_NODES:,} nodes can be named at once."})
    return list(names)


def known_fleet(names: list[str]) -> Fleet | None:
    """The fleet that these nodes are already in, going by the first of them."""
    return Fleet.objects.filter(nodes__name__in=names[:100]).order_by("id").first()


def ensure_nodes(names: list[str], fleet: Fleet) -> list[Node]:
    """Find the nodes with these checked names, making the new ones in the given fleet."""
    found = _by_name(names)
    # Sorted, so that two transactions that add the same nodes cannot deadlock.
    if missing := sorted(set(names) - found.keys()):
        new = [Node(name=name, fleet=fleet) for name in missing]
        Node.objects.bulk_create(new, ignore_conflicts=True, batch_size=_BATCH)
        found.update(_by_name(missing))
    return [found[name] for name in names]


def ensure_own_nodes(names: list[str], fleet: Fleet) -> list[Node]:
    """The same, but refusing a node that is in another fleet. Needs a transaction."""
    nodes = ensure_nodes(names, fleet)
    for node in nodes:
        if node.fleet_id != fleet.id:
            raise ValidationError({"nodes": f"{node.name} is in the fleet {node.fleet.name}."})
    return nodes


def _by_name(names: list[str]) -> dict[str, Node]:
    return {
        node.name: node for batch in batched(names) for node in Node.objects.filter(name__in=batch)
    }
