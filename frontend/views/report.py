from urllib.parse import urlsplit

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponseBase, QueryDict
from django.shortcuts import get_object_or_404, render

from frontend.drawings.coverage import draw_coverage
from frontend.drawings.metric_charts import daily_ettr
from frontend.drawings.report_charts import report_bars
from frontend.pages import button, page
from frontend.periods import choose_period, period_in
from kb.models.fleet import Fleet
from registry.reliability.report import build_report, sending, writing
from registry.reliability.report.tables import report_tables
from trainkeep_site.core.text import counted


@page()
def report_page(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet, choice = get_object_or_404(Fleet, name=name), choose_period(request)
    report = build_report(fleet, choice.period)
    context = {
        "fleet": fleet,
        "choice": choice,
        "report": report,
        "dates": writing.dates(report),
        "coverage": draw_coverage(report),
        "tables": report_tables(report),
        "daily": daily_ettr(report),
        "bars": report_bars(report),
        "recovery": writing.recovery_sentence(report["recovery"]),
    }
    return render(request, "frontend/fleets/report.html", context)


@button()
def send_report(request: HttpRequest, name: str) -> str:
    fleet = get_object_or_404(Fleet, name=name)
    period, _ = period_in(QueryDict(urlsplit(request.POST.get("back", "")).query))
    if not (channels := sending.send_now(fleet, period)):
        raise ValidationError("No channel takes this report. An admin can add one in Settings.")
    return f"The report is on its way to {counted(channels, 'channel')}."
