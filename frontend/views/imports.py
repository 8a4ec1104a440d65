from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.imports import ImportForm
from frontend.pages import actor, form_page, page, posted, run_form, show_error
from frontend.paging import paginate
from kb.importers.columns import FIELDS
from kb.models.imports import Import
from registry.importers import FORMATS, list_imports, new_import, submit, undo_import
from trainkeep.errors import TrainkeepError

_TABS = {name: one for name, one in FORMATS.items() if name != "xlsx"}


@form_page()
def import_page(request: HttpRequest, format: str = "csv") -> HttpResponseBase:
    """Only the outcome is swapped in, so the chosen file stays for the import after a preview."""
    if format not in FORMATS:
        raise Http404
    asked = request.GET.get("replace", "")[:18]
    earlier = get_object_or_404(list_imports(), pk=asked) if asked.isdecimal() else None
    initial = earlier.options | {"replace": earlier.pk} if earlier else {}
    form, source = ImportForm(format, initial=initial, **posted(request)), None
    if form.is_bound and form.is_valid():
        file, replace = form.cleaned_data["file"], form.cleaned_data["replace"]
        about = {"name": file.name, "replace": replace, "preview": "store" not in request.POST}
        try:
            data = file.read()
            source = new_import(format, data, form.options(), actor=actor(request), **about)
            submit(source, data, wait=False)
        except (ValidationError, TrainkeepError) as error:
            show_error(form, error)
    context = {"form": form, "format": "csv" if format == "xlsx" else format, "formats": _TABS}
    context |= {"earlier": earlier, "carried": initial.get("column", ())} | _shown(source)
    return render(request, "frontend/imports/form.html", context)


@page()
def import_list(request: HttpRequest) -> HttpResponseBase:
    shown = paginate(request, list_imports())
    refresh = 2 if any(one.is_unfinished for one in shown.rows) else None
    return render(request, "frontend/imports/list.html", {"page": shown, "refresh": refresh})


@page()
def import_detail(request: HttpRequest, pk: int) -> HttpResponseBase:
    """The form polls this for the outcome of a job."""
    source = get_object_or_404(Import, pk=pk)
    context = _shown(source) | {"maps_columns": "form" in request.GET}
    if source.is_unfinished:
        context["refresh"] = 2
    context["successor"] = source.replacements.filter(batches__isnull=False).first()
    return render(request, "frontend/imports/detail.html", context)


@form_page()
def import_undo(request: HttpRequest, pk: int) -> HttpResponseBase:
    source = get_object_or_404(list_imports(), pk=pk)

    def save(_: dict[str, Any]) -> None:
        undo_import(source, actor=actor(request), wait=False)

    return run_form(
        request,
        forms.Form(**posted(request)),
        save,
        title=f"Undo {source}",
        back=reverse("import-detail", args=[pk]),
        submit="Undo the import",
        template="frontend/imports/undo.html",
        source=source,
    )


def _shown(source: Import | None) -> dict[str, Any]:
    if source is None:
        return {}
    outcome, labels = source.outcome or {}, ImportForm.base_fields
    problems = [
        f"{labels[name].label or name.capitalize() if name in labels else name}: {message}"
        for name, messages in source.errors.items()
        for message in messages
    ]
    skipped = sorted(outcome.get("skipped", {}).items(), key=lambda pair: -pair[1])
    return {
        "source": source,
        "outcome": outcome,
        "problems": problems,
        "skipped": skipped,
        "fields": FIELDS,
    }
