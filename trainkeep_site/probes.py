"""What a load balancer or an orchestrator asks."""

from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError, InterfaceError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from trainkeep_site.core.models.job import Worker


@login_not_required
@require_safe
def healthz(request: HttpRequest) -> JsonResponse:
    """Report only that the process answers, since a restart would not fix anything else."""
    return JsonResponse({"status": "ok"})


@login_not_required
@require_safe
def readyz(request: HttpRequest) -> JsonResponse:
    """The database answers, which is all that registration and resume need. It tells no more."""
    try:
        Worker.objects.exists()
    except (DatabaseError, InterfaceError):
        return JsonResponse({"status": "unavailable"}, status=503)
    return JsonResponse({"status": "ok"})
