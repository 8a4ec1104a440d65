import uuid
from typing import Any

from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.excerpt import whole_log
from frontend.forms.incidents import EvidenceForm
from frontend.pages import actor, as_download, form_page, page, posted, run_form
from frontend.paging import paginate
from kb import incidents
from kb.incidents.evidence import content_of
from kb.incidents.logs import read_log
from kb.models.evidence import Evidence
from kb.models.incident import Incident
from registry.evidence import attach_record


@form_page("trainer")
def add_evidence(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident, author = get_object_or_404(Incident, pk=pk), actor(request)

    def save(values: dict[str, Any]) -> None:
        log = read_log(values["log"]) if values["log"].strip() else None
        with transaction.atomic():
            if log:
                incidents.add_log(incident, log, title=values["title"], actor=author)
            if upload := values["file"]:
                incidents.add_file(incident, upload.name, upload.read(), actor=author)
            if values["url"]:
                incidents.add_link(incident, values["url"], title=values["title"], actor=author)
            if values["reference"]:
                attach_record(incident, values["reference"], actor=author)

    return run_form(
        request,
        EvidenceForm(**posted(request)),
        save,
        title="Add evidence",
        intro="Give any of these. Each is kept with its digest, your name and the time.",
        parent=incident.title,
        back=reverse("incident", args=[pk]),
        submit="Attach",
    )


@page()
def log_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    evidence = get_object_or_404(Evidence.objects.select_related("incident"), pk=pk, kind="log")
    context = {"evidence": evidence, "page": paginate(request, whole_log(evidence), 1000)}
    return render(request, "frontend/incidents/log.html", context)


@page()
def download(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    evidence = get_object_or_404(Evidence, pk=pk)
    # Never the file's own type: an uploaded HTML page must not run with this site's origin.
    response = HttpResponse(content_of(evidence), content_type="application/octet-stream")
    is_file = evidence.kind == Evidence.Kind.FILE
    return as_download(response, evidence.title if is_file else f"{evidence.kind}-{pk.hex[:8]}.txt")
