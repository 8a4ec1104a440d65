from typing import Any

from django.http import FileResponse, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.fleets import NodeCheckForm, NodeFilters, NodeStateForm
from frontend.metrics import with_metrics
from frontend.pages import actor, chosen, form_page, page, posted, run_form
from frontend.paging import paginate
from kb import incidents
from kb.exports.evidence_pack import evidence_pack
from kb.fleet import nodes
from kb.models.fleet import Node, NodeCheck
from registry.reliability.mtbf import node_reliability


@page()
def node_list(request: HttpRequest) -> HttpResponseBase:
    filters = NodeFilters(request.GET)
    lookups = {"q": "name__icontains", "fleet": "fleet__name", "state": "state"}
    found = Node.objects.filter(**{lookups[name]: one for name, one in chosen(filters).items()})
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
    node = get_object_or_404(Node.objects.select_related("fleet"), name=name)
    context = {
        "node": node,
        "reliability": node_reliability(node),
        "page": paginate(request, incidents.list_incidents(node=name).select_related("run"), 20),
        "events": node.events.order_by("-id")[:15],
        "checks": node.checks.defer("details").order_by("-checked_at")[:10],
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
        intro="A pass limits how far back silent corruption on this node is taken to reach.",
        parent=name,
        back=reverse("node", args=[name]),
    )


@page()
def download_pack(request: HttpRequest, name: str) -> HttpResponseBase:
    pack = evidence_pack(get_object_or_404(Node, name=name))
    return FileResponse(pack, as_attachment=True, filename=f"{name}-evidence.zip")
