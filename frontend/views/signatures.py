import uuid
from typing import Any

from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.excerpt import excerpt, whole_log
from frontend.forms.knowledge import SignatureForm
from frontend.pages import actor, button, form_page, page, posted, run_form
from frontend.paging import paginate
from kb import signatures
from kb.models.evidence import Evidence
from kb.models.signature import UserSignature
from trainkeep.diagnose import builtin_signatures

_TEMPLATE = "frontend/settings/signature.html"


@page()
def signature_list(request: HttpRequest) -> HttpResponseBase:
    context = {
        "title": "Signatures",
        "page": paginate(request, UserSignature.objects.order_by("-created_at")),
        "misses": signatures.recurring_misses(10),
        "built_in": len(builtin_signatures()),
    }
    return render(request, "frontend/settings/signatures.html", context)


@form_page()
def new_signature(request: HttpRequest, pk: uuid.UUID | None = None) -> HttpResponseBase:
    """`pk` names the log that it is taken from, if any, and `?line=` one of its lines."""
    log = get_object_or_404(Evidence.objects.select_related("incident"), pk=pk) if pk else None
    incident, initial, line = log.incident if log else None, {}, ""
    if log:
        line = _chosen_line(log, request.GET.get("line"))
        cause = request.GET.get("cause", log.incident.cause)
        initial = {"pattern": signatures.suggest_pattern(line), "cause": cause}

    def save(values: dict[str, Any]) -> None:
        signatures.create_signature(actor=actor(request), incident=incident, **values)

    form = SignatureForm(**posted(request), initial=initial)
    return _signature_page(request, form, save, "Add a signature", log=log, line=line)


def _chosen_line(log: Evidence, number: str | None) -> str:
    if number is None:
        return signatures.telling_line(log.text, log.marks)
    lines = {str(line.number): line.text for line in (*whole_log(log), *excerpt(log))}
    if number not in lines:
        raise Http404("The log has no such line.")
    return lines[number]


@form_page()
def edit_signature(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    row = get_object_or_404(UserSignature, pk=pk)
    initial = {name: getattr(row, name) for name in SignatureForm.base_fields}

    def save(values: dict[str, Any]) -> None:
        signatures.update_signature(row, **values)

    return _signature_page(
        request, SignatureForm(**posted(request), initial=initial), save, row.name
    )


def _signature_page(
    request: HttpRequest, form: SignatureForm, save: Any, title: str, **context: Any
) -> HttpResponseBase:
    back = reverse("signatures")
    return run_form(
        request,
        form,
        save,
        title=title,
        parent="Signatures",
        back=back,
        template=_TEMPLATE,
        **context,
    )


@page("oncall", ("POST",))
def try_pattern(request: HttpRequest) -> HttpResponseBase:
    context: dict[str, Any]
    try:
        context = {
            "matches": signatures.matching_incidents(request.POST.get("pattern", "").strip())
        }
    except ValidationError as error:
        context = {"problems": error.messages}
    return render(request, "frontend/settings/signature_matches.html", context)


@button()
def delete_signature(request: HttpRequest, pk: uuid.UUID) -> str:
    signatures.delete_signature(get_object_or_404(UserSignature, pk=pk))
    return "The signature is deleted. Incidents keep the cause that it gave them."
