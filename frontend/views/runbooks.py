from typing import Any

from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse

from frontend import conflicts
from frontend.forms.knowledge import RunbookForm
from frontend.pages import actor, form_page, page, run_form
from kb import runbooks
from trainkeep.causes import CAUSES
from trainkeep_site.core.errors import Conflict


@page()
def runbook_list(request: HttpRequest) -> HttpResponseBase:
    context = {"title": "Runbooks", "runbooks": runbooks.all_runbooks()}
    return render(request, "frontend/settings/runbooks.html", context)


@form_page()
def edit_runbook(request: HttpRequest, cause: str) -> HttpResponseBase:
    if cause not in CAUSES:
        raise Http404
    current = runbooks.runbook_for(cause)
    data = conflicts.settled(request.POST, {"text": current.text})
    form = RunbookForm(data or None, initial={"text": current.text, "version": current.version})

    def save(values: dict[str, Any]) -> None:
        try:
            runbooks.save_runbook(cause, actor=actor(request), **values)
        except Conflict:
            conflicts.offer(form, {"text": current.text}, current.version)
            raise

    return run_form(
        request,
        form,
        save,
        title=f"Runbook: {CAUSES[cause]}",
        parent="Runbooks",
        back=f"{reverse('runbooks')}#{cause}",
        template="frontend/settings/runbook.html",
        current=current,
    )
