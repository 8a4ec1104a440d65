from typing import Any

from django import forms
from django.contrib import messages
from django.http import FileResponse, Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from frontend.drawings.coverage import draw_coverage
from frontend.forms.nodes import MergeNodeForm, NodeCheckForm, NodeFilters, NodeStateForm, PlaceForm
from frontend.metrics import with_metrics
from frontend.pages import actor, chosen, form_page, page, posted, run_form
from frontend.paging import paginate
from frontend.periods import choose_period
from kb import incidents
from kb.exports.evidence_pack import evidence_pack
from kb.fleet import inventory, node_state, nodes, placement
from kb.models.fleet import Node, NodeCheck
from registry.drills.training_nodes import lacks_double_run
from registry.nodes import merge_nodes, remove_node
from registry.reliability.snapshots import current_node


@page()
def node_list(request: HttpRequest) -> HttpResponseBase:
    filters = NodeFilters(request.GET)
    lookups = {
        "q": "name__icontains",
        "fleet": "fleet__name",
    }
    wanted = {lookups.get(name, name): one for name, one in chosen(filters).items()}
    found = Node.objects.filter(**wanted)
    listed = paginate(request, found.select_related("fleet").order_by("name"), 100)
    metrics = with_metrics(list({node.fleet for node in listed.rows}), "nodes")
    faults = {row["fleet"]: row.get("nodes", {}) for row in metrics}
    context = {
        "filters": filters,
        "page": listed,
        "rows": [(node, *faults[node.fleet].get(node.name, (0, 0))) for node in listed.rows],
    }
    return render(request, "frontend/nodes/list.html", context)


@page()
def node_page(request: HttpRequest, name: str) -> HttpResponseBase:
    if (node := inventory.find_node(name)) is None:
        raise Http404
    if node.name != name:
        return redirect("node", node.name)
    choice = choose_period(request)
    since, until = choice.period.since, choice.period.until
    reliability = current_node(node, since, until)
    listed = incidents.list_incidents(node=name, since=since, until=until)
    context = {
        "node": node,
        "choice": choice,
        "reliability": reliability,
        "coverage": draw_coverage(reliability),
        "page": paginate(request, listed.select_related("run"), 20),
        "held_by": node_state.holding_links().filter(node=node).select_related("incident")[:5],
        "aliases": node.aliases.order_by("name")[:20],
        "events": node.events.order_by("-id")[:15],
        "checks": node.checks.defer("details").order_by("-checked_at")[:10],
        "lacks_double_run": lacks_double_run(node),
    }
    return render(request, "frontend/nodes/detail.html", context)


@form_page()
def change_state(request: HttpRequest, name: str) -> HttpResponseBase:
    node = get_object_or_404(Node, name=name)

    def save(values: dict[str, Any]) -> None:
        nodes.set_state(node, actor=actor(request), **values)

    return run_form(
        request,
        NodeStateForm(**posted(request), initial={"state": request.GET.get("state", node.state)}),
        save,
        title=f"Change the state of {name}",
        intro="Putting a node in service also clears it in every incident that keeps it out.",
        parent=name,
        back=reverse("node", args=[name]),
    )


@form_page()
def record_check(request: HttpRequest, name: str) -> HttpResponseBase:
    node = get_object_or_404(Node, name=name)

    def save(values: dict[str, Any]) -> None:
        nodes.record_check(node, kind=NodeCheck.Kind.MANUAL, actor=actor(request), **values)

    return run_form(
        request,
        NodeCheckForm(**posted(request)),
        save,
        title=f"Record a check of {name}",
        intro="A pass clears the node of earlier faults in its hardware, and limits how far back "
        "silent corruption on it is taken to reach.",
        parent=name,
        back=reverse("node", args=[name]),
    )


@form_page()
def place(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> str | None:
        names = values.pop("nodes")
        placement.put_nodes(names, actor=actor(request), **values)
        messages.success(request, "Saved.")
        return reverse("node", args=names) if len(names) == 1 else None

    initial = {name: request.GET.get(name) for name in ("nodes", "rack", "switch")}
    return run_form(
        request,
        PlaceForm(**posted(request), initial=initial),
        save,
        title="Set the fleet, rack or switch",
        intro="With racks and switches, faults that come together are shown together. "
        "A move leaves the fleets' sizes as they are.",
        parent="Nodes",
        back=reverse("nodes"),
    )


@form_page()
def merge(request: HttpRequest, name: str) -> HttpResponseBase:
    node = get_object_or_404(Node, name=name)

    def save(values: dict[str, Any]) -> str:
        kept = merge_nodes(node, actor=actor(request), **values)
        return reverse("node", args=[kept.name])

    return run_form(
        request,
        MergeNodeForm(**posted(request)),
        save,
        title=f"Merge {name} into another node",
        intro="For two names of one machine. The other gets this one's incidents, attempts and "
        "checks, and whatever is reported under this name from now on. This cannot be undone.",
        parent=name,
        back=reverse("node", args=[name]),
        submit="Merge",
    )


@form_page()
def remove(request: HttpRequest, name: str) -> HttpResponseBase:
    node = get_object_or_404(Node, name=name)

    def save(values: dict[str, Any]) -> str:
        remove_node(node, actor=actor(request))
        messages.success(request, f"{name} is removed.")
        return reverse("nodes")

    return run_form(
        request,
        forms.Form(**posted(request)),
        save,
        title=f"Remove {name}",
        intro="Its checks and its changes of state go with it. This cannot be undone.",
        parent=name,
        back=reverse("node", args=[name]),
        submit="Remove",
    )


@page()
def download_pack(request: HttpRequest, name: str) -> HttpResponseBase:
    pack = evidence_pack(get_object_or_404(Node, name=name))
    return FileResponse(pack, as_attachment=True, filename=f"{name}-evidence.zip")
