import uuid
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.replay import compare_steps
from frontend.forms.drills import (
    DrillFilters,
    DrillForm,
    RecipeForm,
    ScheduleForm,
    TrainingNodeFilters,
)
from frontend.forms.registry import ReasonForm
from frontend.pages import actor, button, chosen, form_page, page, posted, run_form
from frontend.paging import paginate
from kb.models.run import Run
from registry.drills import bisecting, finishing, schedules, training_nodes
from registry.drills.progress import progress_of
from registry.drills.routing import drill_workers
from registry.drills.starting import start_drill
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Bisection, Drill, DrillSchedule
from trainkeep_site.core.config import config_path

_FORM = "frontend/drills/form.html"


@page()
def drill_list(request: HttpRequest) -> HttpResponseBase:
    filters = DrillFilters(request.GET)
    wanted = {"run__name" if name == "run" else name: one for name, one in chosen(filters).items()}
    drills = Drill.objects.filter(**wanted).select_related("run", "checkpoint")
    drills = drills.defer("result", "checkpoint__findings").order_by("-created_at")
    context = {"filters": filters, "page": paginate(request, drills), "workers": drill_workers()}
    return render(request, "frontend/drills/list.html", context)


@page()
def schedule_list(request: HttpRequest) -> HttpResponseBase:
    rows = DrillSchedule.objects.select_related("run").order_by("-run_id")
    context = {
        "page": paginate(request, rows.filter(run__archived_at=None)),
        "overdue": schedules.overdue_schedules()[:20],
        "workers": drill_workers(),
    }
    return render(request, "frontend/drills/schedules.html", context)


@page()
def node_list(request: HttpRequest) -> HttpResponseBase:
    filters = TrainingNodeFilters(request.GET)
    wanted = chosen(filters)
    nodes = training_nodes.TrainingNodes(wanted.get("fleet", ""))
    listed = paginate(request, nodes.listed(wanted.get("never", "")), 100)
    context = {
        "filters": filters,
        "page": listed,
        "rows": nodes.describe(listed.rows),
        "counts": nodes.counts(),
        "workers": drill_workers(),
    }
    return render(request, "frontend/drills/nodes.html", context)


@page()
def recipe_list(request: HttpRequest) -> HttpResponseBase:
    context = {"workers": drill_workers(), "own_path": config_path().absolute()}
    return render(request, "frontend/drills/recipes.html", context)


@page()
def drill_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    related = Drill.objects.select_related("run", "checkpoint", "incident", "copy")
    drill = get_object_or_404(related, pk=pk)
    context = {
        "drill": drill,
        "progress": progress_of(drill),
        "refresh": None if drill.finished else 1,
        "steps": compare_steps(drill.result),
        "starts": drill.runs.all(),
    }
    return render(request, "frontend/drills/detail.html", context)


@form_page()
def new_drill(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    checkpoint = get_object_or_404(Checkpoint.objects.select_related("run"), pk=pk)

    def save(values: dict[str, Any]) -> str:
        values["inject"] = {"target": values["inject"]} if values["inject"] else None
        drill, _ = start_drill(checkpoint, actor=actor(request), **values)
        return reverse("drill", args=[drill.pk])

    return run_form(
        request,
        DrillForm(
            **posted(request),
            initial={name: request.GET.get(name, "") for name in ("kind", "recipe")},
        ),
        save,
        template=_FORM,
        title=f"Drill {checkpoint}",
        intro="A resume drill and a double-run start your own training script, on a staged copy.",
        parent=f"{checkpoint.run}, {checkpoint}",
        back=reverse("checkpoint", args=[pk]),
        submit="Start",
    )


@button()
def cancel(request: HttpRequest, pk: uuid.UUID) -> str:
    finishing.cancel_drill(get_object_or_404(Drill, pk=pk), actor=actor(request))
    return "The drill is cancelled."


@form_page()
def clear_failure(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    checkpoint = get_object_or_404(Checkpoint, pk=pk)
    return run_form(
        request,
        ReasonForm(**posted(request)),
        lambda values: finishing.clear_failure(checkpoint, actor=actor(request), **values),
        title=f"Clear the failed drill of {checkpoint}",
        intro="Resume will offer this checkpoint again.",
        back=reverse("checkpoint", args=[pk]),
        submit="Clear it",
    )


@form_page()
def edit_schedule(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)
    schedule = schedules.schedule_of(run)
    initial = {field: getattr(schedule, field) for field in ScheduleForm.base_fields}
    form = ScheduleForm(**posted(request), initial=initial)

    def save(values: dict[str, Any]) -> None:
        changes = {field: values[field] for field in form.changed_data}
        schedules.update_schedule(run, actor=actor(request), **changes)

    return run_form(
        request,
        form,
        save,
        template=_FORM,
        title="Drill schedule",
        intro="Checkpoints are drawn at random. A run with no recipe still gets load drills.",
        parent=run.name,
        back=reverse("run", args=[name]),
    )


@form_page()
def new_bisection(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)

    def save(values: dict[str, Any]) -> str:
        bisection, _ = bisecting.start_bisection(run, actor=actor(request), **values)
        return reverse("bisection", args=[bisection.pk])

    return run_form(
        request,
        RecipeForm(**posted(request)),
        save,
        template=_FORM,
        title="Bisect the run",
        intro="Drills search its lineage for the first checkpoint that does not replay.",
        parent=run.name,
        back=reverse("run", args=[name]),
        submit="Start",
    )


@page()
def bisection_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    related = Bisection.objects.select_related("run", "last_good", "first_bad")
    bisection = get_object_or_404(related, pk=pk)
    context = {
        "bisection": bisection,
        "drills": bisection.drills.select_related("run", "checkpoint").order_by("created_at"),
        "refresh": None if bisection.finished_at else 2,
    }
    return render(request, "frontend/drills/bisection.html", context)


@button()
def cancel_bisection(request: HttpRequest, pk: uuid.UUID) -> str:
    finishing.cancel_bisection(get_object_or_404(Bisection, pk=pk), actor=actor(request))
    return "The bisection is cancelled."
