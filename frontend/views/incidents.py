"""The list of incidents, an incident's page, and what is done from it."""

import uuid
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.excerpt import excerpt
from frontend.drawings.hang import split_details
from frontend.drawings.phases import draw_phases
from frontend.forms.incidents import CommentForm, DismissForm, IncidentFilters
from frontend.pages import actor, as_download, button, chosen, form_page, page, posted, run_form
from frontend.paging import paginate
from kb import incidents
from kb.exports.exporting import EXPORTERS
from kb.exports.postmortem import postmortem
from kb.fleet import placement
from kb.fleet.named_nodes import named_nodes
from kb.incidents.listing import incidents_beside
from kb.models.incident import Incident
from kb.runbooks import runbook_for
from kb.search.similar import similar_to
from registry import taint
from registry.models.resume import ResumeState
from registry.resume import resume_point

_CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "json": "application/json"}


@page()
def incident_list(request: HttpRequest) -> HttpResponseBase:
    filters = IncidentFilters(request.GET)
    rows = incidents.list_incidents(**chosen(filters)).select_related("run")
    context = {"filters": filters, "page": paginate(request, rows)}
    return render(request, "frontend/incidents/list.html", context)


@page()
def export(request: HttpRequest, suffix: str) -> HttpResponseBase:
    if suffix not in EXPORTERS:
        raise Http404
    filters = IncidentFilters(request.GET)
    if not filters.is_valid():
        return render(request, "frontend/incidents/list.html", {"filters": filters}, status=400)
    rows = incidents.list_incidents(**chosen(filters))
    response = StreamingHttpResponse(EXPORTERS[suffix](rows), content_type=_CONTENT_TYPES[suffix])
    return as_download(response, f"incidents.{suffix}")


@page()
def incident_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    related = Incident.objects.select_related("fleet", "run__policy", "taint_scope", "merged_into")
    incident = get_object_or_404(related, pk=pk)
    scope = getattr(incident, "taint_scope", None)
    others = ResumeState.objects.filter(run__name__in=scope.runs[:50] if scope else [])
    evidence = paginate(request, incident.evidence.all(), 10, "evidence")
    timeline = paginate(request, incident.timeline.order_by("-at"), 50, "timeline")
    hang, details = split_details(incident.details)
    # A job that has run on a node shows that its name is right.
    new = incident.node_links.filter(made_node=True, node__attempt_links=None)
    context = {
        "incident": incident,
        "hang": hang,
        "details": details,
        "warnings": incidents.warnings_for(
            incident, list(new.values_list("node__name", flat=True))
        ),
        "shared": placement.in_words(placement.shared_by(named_nodes(incident))),
        "beside": paginate(request, incidents_beside(incident), 10, "beside"),
        "phases": draw_phases(incident),
        "run": incident.run,
        "resume": resume_point(incident.run),
        "scope": scope,
        "tainted": incident.taints.select_related("checkpoint__run").order_by("-id")[:8],
        "other_runs": others.exclude(run=incident.run).select_related("run", "checkpoint"),
        "nodes": paginate(
            request, incident.node_links.select_related("node").order_by("id"), 10, "nodes"
        ),
        "merged": paginate(
            request,
            incident.merged.select_related("merge").order_by("occurred_at", "id"),
            10,
            "merged",
        ),
        "evidence": evidence,
        "excerpts": [(one, excerpt(one) if one.kind == "log" else []) for one in evidence.rows],
        "timeline": timeline,
        "form": CommentForm(),
        "similar": similar_to(incident, 4),
        "runbook": runbook_for(incident.cause),
    }
    return render(request, "frontend/incidents/detail.html", context)


@page()
def download_postmortem(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)
    response = HttpResponse(postmortem(incident), content_type="text/markdown; charset=utf-8")
    return as_download(response, f"postmortem-{incident.occurred_at:%Y-%m-%d}-{pk.hex[:8]}.md")


@button()
def stamp(request: HttpRequest, pk: uuid.UUID) -> str:
    field = request.POST.get("field", "")
    incidents.stamp_now(get_object_or_404(Incident, pk=pk), field, actor=actor(request))
    return f"Stamped as {field.removesuffix('_at')}."


@button()
def restore(request: HttpRequest, pk: uuid.UUID) -> str:
    incidents.restore_incident(get_object_or_404(Incident, pk=pk), actor=actor(request))
    return "It counts again."


@button()
def clear_node(request: HttpRequest, pk: uuid.UUID) -> str:
    name = request.POST.get("node", "")
    incidents.clear_nodes(get_object_or_404(Incident, pk=pk), [name], actor=actor(request))
    return f"{name} is cleared."


@button()
def confirm_taint(request: HttpRequest, pk: uuid.UUID) -> str:
    taint.confirm(get_object_or_404(Incident, pk=pk), actor=actor(request))
    return "Confirmed: starts now roll back past the tainted checkpoints."


@button()
def confirm(request: HttpRequest, pk: uuid.UUID) -> str:
    incidents.confirm_incident(get_object_or_404(Incident, pk=pk), actor=actor(request))
    return "Confirmed: the incident now applies to every run."


@form_page("trainer")
def comment(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)

    def save(values: dict[str, Any]) -> None:
        incidents.add_comment(incident, values["text"], actor=actor(request))

    back = reverse("incident", args=[pk]) + "#timeline"
    form = CommentForm(**posted(request))
    return run_form(request, form, save, title="Comment", parent=incident.title, back=back)


@form_page()
def dismiss(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)

    def save(values: dict[str, Any]) -> None:
        incidents.dismiss_incident(incident, actor=actor(request), **values)

    return run_form(
        request,
        DismissForm(**posted(request)),
        save,
        title="Dismiss as a false alarm",
        intro="Its taint is lifted, its nodes are released, and it leaves the metrics.",
        parent=incident.title,
        back=reverse("incident", args=[pk]),
        submit="Dismiss",
    )
