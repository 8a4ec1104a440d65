from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.registry import DeletionForm, RelocationForm
from frontend.pages import actor, button, form_page, page, posted, run_form
from frontend.paging import paginate
from kb.models.run import Run
from registry.retention import usage
from registry.runs import deleting, relocating
from registry.runs.archiving import archive
from registry.runs.waking import unarchive


@page()
def storage(request: HttpRequest) -> HttpResponseBase:
    usages = usage.usage_by_run(Run.objects.all())
    context = {
        "page": paginate(request, usages),
        "by_tier": usage.total_by_tier(usages),
        "freeable": sum(each.freeable_bytes for each in usages),
        "unmeasured": sum(each.unmeasured for each in usages),
    }
    return render(request, "frontend/checkpoints/storage.html", context)


@form_page()
def relocate(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)

    def save(values: dict[str, Any]) -> None:
        relocating.request_relocation(run, actor=actor(request), **values)
        messages.success(request, "A worker will check the digests at the new place.")

    return run_form(
        request,
        RelocationForm(**posted(request)),
        save,
        title="Record a move",
        intro="Move the files first. If every digest matches at the new place, the records follow "
        "them, with their taint, lineage, pins and drills. Otherwise nothing changes.",
        parent=run.name,
        back=reverse("run-retention", args=[name]),
        submit="Check and record",
    )


@button()
def set_archived(request: HttpRequest, name: str) -> str:
    run = get_object_or_404(Run, name=name)
    if request.POST.get("archived") == "no":
        unarchive(run, actor=actor(request))
        return "The run is out of the archive."
    archive(run, actor=actor(request))
    return "Archived: it has no more drills, scrubs or alerts."


@form_page("admin")
def delete(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)

    def save(values: dict[str, Any]) -> str:
        if deleting.delete_run(run, files=values["with_files"], actor=actor(request)):
            messages.success(request, f"Deleted {name}. No file was removed.")
        else:
            messages.success(request, f"{name} will be gone once workers have removed its files.")
        return reverse("runs")

    return run_form(
        request,
        DeletionForm(name, **posted(request)),
        save,
        title=f"Delete {name}",
        intro="This cannot be undone. To keep its records and only quieten it, archive it instead.",
        parent=run.name,
        back=reverse("run", args=[name]),
        submit="Delete the run",
        template="frontend/runs/delete.html",
        preview=deleting.preview(run),
    )
