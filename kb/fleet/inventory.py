"""Fleets, nodes and runs come into being with the first write that mentions them."""

import difflib
import re
import textwrap
from collections.abc import Iterable

from django.core.exceptions import ValidationError

from kb.models.fleet import Fleet, Node, NodeAlias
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
    entries = [hosts] if isinstance(hosts, str) else list(hosts)
    unpaired = (entry for entry in entries if entry.count("[") != entry.count("]"))
    try:
        # As one list, so that the limit counts all the names asked for, repeats included.
        names = hostlist.expand(next(unpaired, None) or ",".join(entries))
    except (TrainkeepError, ValueError) as error:
        raise ValidationError({field: str(error)}) from error
    if len(names) > MAX_NODES:
        raise ValidationError({field: f"At most {MAX_NODES:,} nodes can be named at once."})
    return [check_node_name(name, field) for name in names]


def current_names(names: Iterable[str]) -> list[str]:
    """Checked names, each once, with that of a merged node replaced by the one it went into."""
    names = list(names)
    merged = _by_alias(names)
    return list(dict.fromkeys(merged[name].name if name in merged else name for name in names))


def find_node(name: str) -> Node | None:
    """The node that has this name, or that a node of this name was merged into."""
    return find_nodes([name]).get(name)


def unknown_nodes(names: Iterable[str]) -> list[str]:
    """Those of the checked names that no record has mentioned."""
    names = list(names)
    found = _find_ids(names)
    return [name for name in names if name not in found]


def new_node_warning(names: list[str]) -> str:
    """What to tell whoever has made these nodes by naming them. Blank for none."""
    if not names:
        return ""
    listed = textwrap.shorten(hostlist.compress(names).replace(",", ", "), 300, placeholder=" …")
    return (
        f"No node was named {listed} before this. Check the spelling: a wrong name leaves the "
        "real node in service, and its checkpoints untainted."
    )


def similar_names(name: str) -> list[str]:
    """The known nodes that a mistyped name may have meant, likeliest first."""
    known = Node.objects.filter(name__istartswith=name[0]).values_list("name", flat=True)
    by_key = {_loosely(other): other for other in known[:MAX_NODES]}
    if same := by_key.get(_loosely(name)):
        return [same]
    return difflib.get_close_matches(name, list(by_key.values())[:_BATCH], n=3, cutoff=0.8)


def known_fleet(names: list[str]) -> Fleet | None:
    """The fleet that these nodes are already in, going by the first of them."""
    return Fleet.objects.filter(nodes__name__in=names[:100]).order_by("id").first()


def ensure_nodes(names: list[str], fleet: Fleet) -> list[Node]:
    """Find the nodes with these checked names, making the new ones in the given fleet.

    Two names give the same node if one was merged into the other.
    """
    found = find_nodes(names)
    if missing := set(names) - found.keys():
        _make(missing, fleet)
        found.update(find_nodes(list(missing)))
    return [found[name] for name in names]


def ensure_node_ids(names: list[str], fleet: Fleet) -> tuple[dict[str, int], set[str]]:
    """The same, as each name's id, and the names that were new. It is far cheaper for many."""
    found = _find_ids(names)
    if missing := set(names) - found.keys():
        _make(missing, fleet)
        found.update(_find_ids(list(missing)))
    return found, missing


def ensure_own_nodes(names: list[str], fleet: Fleet) -> list[Node]:
    """The same, but refusing a node that is in another fleet. Needs a transaction."""
    nodes = ensure_nodes(names, fleet)
    for node in nodes:
        if node.fleet_id != fleet.id:
            raise ValidationError({"nodes": f"{node.name} is in the fleet {node.fleet.name}."})
    return nodes


def find_nodes(names: list[str]) -> dict[str, Node]:
    """The nodes that these names, or names merged into them, stand for, by the name given."""
    found = {
        node.name: node for batch in batched(names) for node in Node.objects.filter(name__in=batch)
    }
    return found | _by_alias([name for name in names if name not in found])


def _make(names: set[str], fleet: Fleet) -> None:
    # Sorted, so that two transactions that add the same nodes cannot deadlock.
    new = [Node(name=name, fleet_id=fleet.id) for name in sorted(names)]
    Node.objects.bulk_create(new, ignore_conflicts=True, batch_size=_BATCH)


def _find_ids(names: list[str]) -> dict[str, int]:
    rows = Node.objects.values_list("name", "id")
    found = {name: id for batch in batched(names) for name, id in rows.filter(name__in=batch)}
    merged = _by_alias([name for name in names if name not in found])
    return found | {name: node.id for name, node in merged.items()}


def _by_alias(names: list[str]) -> dict[str, Node]:
    aliases = NodeAlias.objects.select_related("node")
    return {
        one.name: one.node for batch in batched(names) for one in aliases.filter(name__in=batch)
    }


def _loosely(name: str) -> str:
    """A name without what people write differently: case, domain, hyphens and leading zeros."""
    host = name if name[0].isdigit() else name.partition(".")[0]
    return re.sub(r"(?<!\d)0+(?=\d)|(?<=[a-z])[-_]", "", host.lower())
