import json
import uuid
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.registry import ReasonForm
from frontend.ladder import ladder
from frontend.pages import actor, button, form_page, page, posted, run_form
from frontend.paging import paginate
from registry import policies
from registry.checkpoints import pins
from registry.drills import resume_checks
from registry.history import lineage
from registry.history.descendants import descendants_of
from registry.models.checkpoint import Checkpoint, Manifest
from registry.models.drill import Witness
from registry.models.policy import AcceptedFinding
from registry.verification import acceptance, criteria
from registry.verification.queue import request_verification, verification_progress
from trainkeep.verify.basis import is_only_likely, likely_keys
from trainkeep_site.core.errors import Conflict


@page()
def checkpoint_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    related = Checkpoint.objects.select_related("run", "base", "attempt__parent__run")
    checkpoint = get_object_or_404(related, pk=pk)
    files = Manifest.objects.filter(pk=pk).values_list("files", flat=True).first() or []
    drills = list(checkpoint.drills.defer("result").order_by("-created_at")[:20])
    progress = verification_progress(checkpoint)
    busy = progress is not None or not all(drill.finished for drill in drills)
    own_attempt = lineage.Segment(checkpoint.attempt, checkpoint).checkpoints()
    built, metadata = descendants_of(checkpoint), checkpoint.metadata
    context = {
        "checkpoint": checkpoint,
        "metrics": list(checkpoint.metrics.items()),
        "metadata": metadata and json.dumps(metadata, indent=2, ensure_ascii=False),
        "built": built,
        "branches": paginate(request, built.runs, 20, "runs"),
        "left_behind": bool(lineage.left_behind([checkpoint])),
        "ladder": ladder(checkpoint),
        "progress": progress,
        "unacceptable": criteria.MISMATCH_CODES,
        "only_likely": is_only_likely(checkpoint.findings),
        "refresh": 1 if busy else None,
        "drills": drills,
        "has_witness": Witness.objects.filter(pk=pk).exists(),
        "resume_checks": resume_checks.checks_of(checkpoint)[: resume_checks.SHOWN],
        "copies": checkpoint.copies.defer("versions").order_by("created_at"),
        "files": paginate(request, files, 25, "files"),
        "taints": checkpoint.taints.select_related("incident")[:20],
        "earlier": own_attempt.exclude(pk=pk).defer("findings", "metadata")[:3],
        "children": checkpoint.children.select_related("run").order_by("-started_at")[:10],
        "events": checkpoint.events.order_by("-id")[:10],
    }
    return render(request, "frontend/checkpoints/detail.html", context)


@button()
def verify(request: HttpRequest, pk: uuid.UUID) -> str:
    if not request_verification(get_object_or_404(Checkpoint, pk=pk)):
        raise Conflict("It has no copy that a worker can read.")
    return "A worker will read it again."


@button()
def pin(request: HttpRequest, pk: uuid.UUID) -> str:
    pinned = request.POST.get("pinned") == "yes"
    pins.set_pinned(get_object_or_404(Checkpoint, pk=pk), pinned, actor=actor(request))
    return "Pinned: retention will keep it." if pinned else "Unpinned."


@form_page()
def override(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    checkpoint = get_object_or_404(Checkpoint.objects.select_related("run"), pk=pk)
    run = checkpoint.run

    def save(values: dict[str, Any]) -> str:
        policies.override_resume(run, checkpoint, actor=actor(request), **values)
        messages.success(request, f"{run} will resume from {checkpoint}.")
        return reverse("run", args=[run.name])

    return run_form(
        request,
        ReasonForm(**posted(request)),
        save,
        title=f"Resume {run} from {checkpoint}",
        intro="This applies until a new attempt has saved a checkpoint.",
        back=reverse("checkpoint", args=[pk]),
        submit="Set the resume point",
    )


@form_page()
def accept_finding(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    checkpoint, key = get_object_or_404(Checkpoint, pk=pk), request.GET.get("key", "")
    keys = [key] if key else likely_keys(checkpoint.findings)
    names = ", ".join(f"every “{each[:-1]}”" if each[-1] == ":" else f"“{each}”" for each in keys)

    def save(values: dict[str, Any]) -> None:
        acceptance.accept_findings(checkpoint, key, actor=actor(request), **values)

    return run_form(
        request,
        ReasonForm(**posted(request)),
        save,
        title="Accept findings" if len(keys) > 1 else "Accept a finding",
        intro=f"This accepts {names or 'nothing'} as harmless in every checkpoint of the run.",
        back=reverse("checkpoint", args=[pk]),
        submit="Accept them" if len(keys) > 1 else "Accept it",
    )


@button()
def withdraw_acceptance(request: HttpRequest, pk: int) -> str:
    acceptance.withdraw_acceptance(get_object_or_404(AcceptedFinding, pk=pk), actor=actor(request))
    return "The finding counts again."
