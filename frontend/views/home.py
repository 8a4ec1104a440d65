from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import render

from frontend.attention import needs_attention
from frontend.drawings.metric_charts import daily_ettr
from frontend.metrics import fleets_in_order, with_metrics
from frontend.pages import page
from kb.models.run import Run
from trainkeep_site.core.address import public_link


@page()
def home(request: HttpRequest) -> HttpResponseBase:
    rows = with_metrics(list(fleets_in_order()[:4]), "reliability", "ettr", "spares", "audit")
    # A worker's own node is enough to make a fleet, and such a one has nothing to show.
    fleets = [
        row for row in rows if row["fleet"].run_count or row.get("reliability", {}).get("failures")
    ]
    context = {
        "refresh": 30,
        "attention": needs_attention(),
        "has_own_runs": Run.objects.filter(demo=False).exists(),
        "first": fleets[0] if fleets else None,
        "others": fleets[1:],
        "daily": daily_ettr(fleets[0]["ettr"]) if fleets and "ettr" in fleets[0] else None,
        **_connection(),
    }
    return render(request, "frontend/home.html", context)


@page()
def connect(request: HttpRequest) -> HttpResponseBase:
    return render(request, "frontend/connect.html", _connection())


def _connection() -> dict[str, Any]:
    return {
        "url": public_link(""),
        "roots": settings.STORAGE_ROOTS,
        "data_dir": settings.DATA_DIR,
    }
