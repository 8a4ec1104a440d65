import uuid
from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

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
        "built_in": len(builtin_signatures()),
    }
    return render(request, "frontend/settings/signatures.html", context)


@form_page()
def new_signature(request: HttpRequest, pk: uuid.UUID | None = None) -> HttpResponseBase:
    """`pk` names the log that it is taken from, if any."""
    log = get_object_or_404(Evidence.objects.select_related("incident"), pk=pk) if pk else None
    incident, initial = log.incident if log else None, {}
    if log:
        line = log.marks[0]["text"] if log.marks else log.text.rstrip().rpartition("\n")[2]
        initial = {"pattern": signatures.suggest_pattern(line), "cause": log.incident.cause}

    def save(values: dict[str, Any]) -> None:
        signatures.create_signature(actor=actor(request), incident=incident, **values)

    form = SignatureForm(**posted(request), initial=initial)
    return _signature_page(request, form, save, "Add a signature")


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
    request: HttpRequest, form: SignatureForm, save: Any, title: str
) -> HttpResponseBase:
    back = reverse("signatures")
    return run_form(
        request, form, save, title=title, parent="Signatures", back=back, template=_TEMPLATE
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
