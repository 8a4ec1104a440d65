import uuid
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.checkpoint_metrics import MOST_POINTS, metric_chart
from frontend.forms.registry import AliasForm, AliasRuleForm
from frontend.pages import actor, button, form_page, page, posted, run_form
from frontend.paging import paginate
from kb.models.run import Run
from registry.aliases import editing
from registry.aliases.resolving import aliases_of, resolve
from registry.checkpoints import metrics
from registry.models.alias import Alias
from registry.models.checkpoint import Checkpoint


@page()
def alias_list(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)
    aliases, names = aliases_of(run), metrics.names_in(run)
    likely = [request.GET.get("metric"), *(alias.metric for alias in aliases), "loss", *names]
    shown = next((each for each in likely if each in names), None)
    changes = run.alias_changes.select_related("checkpoint").order_by("-id")
    # `latest` moves with every save, and would bury the others.
    only = request.GET.get("alias")
    changes = changes.filter(alias=only) if only else changes.exclude(alias=Alias.Kind.LATEST)
    listed = paginate(request, aliases, 20, "aliases")
    context = {
        "run": run,
        "aliases": listed,
        "resolved": [resolve(alias) for alias in listed.rows],
        "built_in": Alias.BUILT_IN,
        "names": names,
        "metric": shown,
        "drawn": shown and metric_chart(run, shown),
        "most_points": MOST_POINTS,
        "only": only,
        "changes": paginate(request, changes, 20),
    }
    return render(request, "frontend/runs/aliases.html", context)


@form_page()
def follow_metric(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run, name=name)

    def save(values: dict[str, Any]) -> None:
        found = editing.follow_metric(name, values.pop("alias"), actor=actor(request), **values)
        messages.success(request, f"{found.alias} gives {found.checkpoint or 'nothing yet'}.")

    return run_form(
        request,
        AliasRuleForm(**posted(request), initial={"alias": "best", **request.GET.dict()}),
        save,
        title="An alias that follows a metric",
        intro="It gives the best safe checkpoint, and moves on if that one goes bad.",
        parent=run.name,
        back=reverse("run-aliases", args=[name]),
        suggestions=[(each, each) for each in metrics.names_in(run)],
    )


@form_page()
def point_at(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    checkpoint = get_object_or_404(Checkpoint.objects.select_related("run"), pk=pk)
    run = checkpoint.run

    def save(values: dict[str, Any]) -> None:
        found = editing.point_at(run.name, values["alias"], checkpoint, actor=actor(request))
        messages.success(request, f"{found.alias} names {checkpoint}.")

    return run_form(
        request,
        AliasForm(**posted(request)),
        save,
        title=f"Give {checkpoint} an alias",
        intro="An alias of this name moves here. If the checkpoint goes bad, the alias fails.",
        parent=f"{run}, {checkpoint}",
        back=reverse("checkpoint", args=[pk]),
    )


@button()
def remove(request: HttpRequest, pk: int) -> str:
    alias = get_object_or_404(Alias, pk=pk)
    editing.remove_alias(alias.run.name, alias.name, actor=actor(request))
    return f"{alias} is removed."
