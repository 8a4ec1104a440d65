from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import render

from frontend.forms.imports import ImportForm
from frontend.pages import actor, form_page, posted, show_error
from registry.importers import FORMATS, import_file
from trainkeep.errors import TrainkeepError
from trainkeep_site.core.masking.notice import collect_masked


@form_page()
def import_page(request: HttpRequest, format: str = "csv") -> HttpResponseBase:
    """Only the outcome is swapped in, so the chosen file stays for the import after a preview."""
    if format not in FORMATS:
        raise Http404
    form, outcome = ImportForm(format, **posted(request)), None
    masked: set[str] = set()
    if form.is_bound and form.is_valid():
        data, preview = form.cleaned_data["file"].read(), "store" not in request.POST
        try:
            with collect_masked() as masked:
                outcome = import_file(
                    format, data, form.options(), actor=actor(request), preview=preview
                )
        except (ValidationError, TrainkeepError) as error:
            show_error(form, error)
    context = {"form": form, "format": format, "formats": FORMATS, "outcome": outcome}
    context["skipped"] = outcome.skipped.most_common() if outcome else []
    context["masked"] = sorted(masked)
    return render(request, "frontend/import.html", context)
