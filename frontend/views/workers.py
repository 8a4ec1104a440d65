from django.db.models import Count, Min
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import render

from frontend.pages import page
from frontend.paging import paginate
from registry.verification.queue import verification_lag
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker


@page()
def worker_list(request: HttpRequest) -> HttpResponseBase:
    waiting = (
        jobs.due_jobs().values("queue", "kind").annotate(count=Count("id"), since=Min("run_after"))
    )
    context = {
        "title": "Workers",
        "refresh": 5,
        "page": paginate(request, Worker.objects.order_by("name")),
        "live": set(jobs.live_workers().values_list("name", flat=True)),
        "waiting": waiting.order_by("queue", "kind"),
        "running": Job.objects.filter(state=Job.State.RUNNING).order_by("started_at")[:20],
        "failed": Job.objects.filter(state=Job.State.FAILED).order_by("-id")[:10],
        "lag": verification_lag(),
    }
    return render(request, "frontend/settings/workers.html", context)
