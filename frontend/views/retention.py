import uuid
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.registry import MIB, PolicyForm
from frontend.pages import actor, button, form_page, page, posted, run_form
from frontend.paging import paginate
from kb.models.run import Run
from registry import policies
from registry.models.checkpoint import Checkpoint, Copy
from registry.retention import planning, releasing
from registry.retention.timetable import timetable
from registry.retention.usage import usage_of


@page()
def policy_list(request: HttpRequest) -> HttpResponseBase:
    listed = paginate(request, Run.objects.select_related("policy").order_by("-id"))
    rows = [(run, policies.policy_of(run)) for run in listed.rows]
    context = {"title": "Retention", "page": listed, "rows": rows}
    return render(request, "frontend/settings/retention.html", context)


@page()
def retention_plan(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run.objects.select_related("policy"), name=name)
    plan = planning.plan(run)
    relocations = list(run.relocations.order_by("-created_at")[:5])
    dropped = paginate(request, plan.delete, key="dropped")
    announced = Copy.objects.filter(checkpoint__in=dropped.rows, delete_after__isnull=False)
    due = dict(announced.values_list("checkpoint", "delete_after"))
    context = {
        "run": run,
        "usage": usage_of(run, plan.delete),
        "timetable": timetable(),
        "relocations": relocations,
        "refresh": None if all(each.finished_at for each in relocations) else 2,
        "policy": policies.policy_of(run),
        "plan": plan,
        "releasable": {each.id for each in plan.awaiting_release},
        "has_suspects": not all(each.safe for each in plan.awaiting_release),
        "kept": paginate(request, plan.keep, key="kept"),
        "dropped": dropped,
        "dropped_rows": [(each, due.get(each.id)) for each in dropped.rows],
    }
    return render(request, "frontend/runs/retention.html", context)


@form_page()
def edit_policy(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)
    policy = policies.policy_of(run)
    initial = {setting: getattr(policy, setting) for setting in policies.SETTINGS}
    initial["restore_bytes_per_second_per_node"] /= MIB
    initial["copy_bytes_per_second"] /= MIB

    def save(values: dict[str, Any]) -> None:
        policies.update_policy(run, actor=actor(request), **values)
        messages.success(request, "The policy is saved.")

    return run_form(
        request,
        PolicyForm(**posted(request), initial=initial),
        save,
        title="Retention and restore policy",
        parent=run.name,
        back=reverse("run-retention", args=[name]),
    )


@button()
def release(request: HttpRequest, pk: uuid.UUID) -> str:
    released = request.POST.get("released") != "no"
    releasing.set_released(get_object_or_404(Checkpoint, pk=pk), released, actor=actor(request))
    if released:
        return "Released: retention now treats it like any other checkpoint."
    return "The release is taken back."


@button()
def release_suspects(request: HttpRequest, name: str) -> str:
    count = releasing.release_suspects(get_object_or_404(Run, name=name), actor=actor(request))
    return f"Released {count:,}. Retention may delete them in a week."
