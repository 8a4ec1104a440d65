"""A fleet's report for a period."""

from collections.abc import Callable

from django.http import HttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import fleet_named
from registry.api.reliability import Window, answers
from registry.reliability.periods import Period
from registry.reliability.report import build_report, sending, shapes, writing
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download


class ReportSent(serializers.Serializer):
    channels = serializers.IntegerField()


class Report(ApiView):
    @answers(shapes.Report, Window)
    def get(self, request: Request, fleet: str) -> Response:
        """ETTR, MTBF, losses, budgets, drills, recovery and advice, beside the period before."""
        return Response(build_report(fleet_named(fleet), Period(**self.query(Window))))


class _ReportFile(Download, ApiView):
    def file(
        self, fleet: str, write: Callable[[shapes.Report], str], kind: str, ending: str
    ) -> HttpResponse:
        report = build_report(fleet_named(fleet), Period(**self.query(Window)))
        name = slugify(f"reliability {report['fleet']} {report['period']}", allow_unicode=True)
        disposition = content_disposition_header(True, f"{name}.{ending}")
        return HttpResponse(
            write(report),
            content_type=f"{kind}; charset=utf-8",
            headers={"Content-Disposition": disposition},
        )


class ReportMarkdown(_ReportFile):
    @extend_schema(parameters=[Window], responses={(200, "text/markdown"): OpenApiTypes.STR})
    def get(self, request: Request, fleet: str) -> HttpResponse:
        """The report as a Markdown document."""
        return self.file(fleet, writing.as_markdown, "text/markdown", "md")


class ReportCsv(_ReportFile):
    @extend_schema(parameters=[Window], responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request, fleet: str) -> HttpResponse:
        """The report as CSV, with one value to a row."""
        return self.file(fleet, writing.as_csv, "text/csv", "csv")


class SendReport(ApiView):
    @extend_schema(request=Window, responses={202: ReportSent})
    def post(self, request: Request, fleet: str) -> Response:
        """Send the report now, to the channels that take `monthly_report`."""
        channels = sending.send_now(fleet_named(fleet), Period(**self.body(Window)))
        return Response({"channels": channels}, status=202)
