"""Importing a file by upload, and exporting incidents."""

from django.http import StreamingHttpResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.exceptions import NotFound
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from kb.exports.exporting import EXPORTERS, select_incidents
from registry.importers import FORMATS, MAX_FILE_BYTES, Options, import_file
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.api.fields import Body, Name, Time
from trainkeep_site.core.api.uploads import BINARY, WholeBody, uploads

_MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "json": "application/json"}


class ImportOptions(Body):
    preview = serializers.BooleanField(default=False, help_text="Store nothing.")
    fleet = Name(required=False)
    zone = Name(required=False, help_text="The zone of times that have none. By default UTC.")
    encoding = Name(required=False, help_text="Such as cp1251. Detected for tables, else UTF-8.")
    dates = serializers.ChoiceField(["day-first", "month-first"], required=False)
    nodes = serializers.IntegerField(required=False, help_text="The fleet's size.")
    start = Name(required=False, help_text="When the fleet's history starts.")
    runs = serializers.ChoiceField(["job", "name"], required=False, help_text="For sacct.")
    node = Name(required=False, help_text="For dmesg: whose log it is.")
    boot = Name(required=False, help_text="For dmesg: when that machine booted.")


class ImportTally(serializers.Serializer):
    created = serializers.IntegerField()
    updated = serializers.IntegerField()
    unchanged = serializers.IntegerField()


class ImportSample(serializers.Serializer):
    line = serializers.IntegerField()
    at = serializers.DateTimeField()
    title = serializers.CharField()
    cause = serializers.CharField()
    run = serializers.CharField()
    nodes = serializers.CharField()


class ImportOutcome(serializers.Serializer):
    summary = serializers.CharField()
    fleets = serializers.ListField(child=serializers.CharField())
    incidents = ImportTally()
    attempts = ImportTally()
    skipped = serializers.DictField(child=serializers.IntegerField())
    notes = serializers.ListField(child=serializers.CharField())
    sample = ImportSample(many=True)
    preview = serializers.BooleanField()


class ExportFilter(Body):
    fleet = Name(required=False)
    run = Name(required=False)
    since = Time(required=False)
    until = Time(required=False)


class Import(ApiView):
    parser_classes = [MultiPartParser, WholeBody]

    @extend_schema(
        parameters=[OpenApiParameter("kind", str, "path", enum=list(FORMATS)), ImportOptions],
        request={
            "multipart/form-data": {
                "type": "object",
                "properties": {"file": BINARY},
                "required": ["file"],
            },
            "application/octet-stream": BINARY,
        },
        responses=ImportOutcome,
    )
    def post(self, request: Request, kind: str) -> Response:
        """Store all of a file or none of it. Sending it again changes nothing."""
        if kind not in FORMATS:
            raise NotFound(f"The formats are: {', '.join(FORMATS)}.")
        query, files = self.query(ImportOptions), uploads(request, "file")
        if len(files) > 1:
            raise serializers.ValidationError({"file": "Upload one file at a time."})
        data, preview = files[0][1].read(MAX_FILE_BYTES + 1), query.pop("preview")
        outcome = import_file(kind, data, Options(**query), actor=self.actor, preview=preview)
        return Response(outcome.to_dict())


class Export(Download, ApiView):
    run_scoped = True

    @extend_schema(
        parameters=[OpenApiParameter("kind", str, "path", enum=list(EXPORTERS)), ExportFilter],
        responses={(200, "text/csv"): BINARY, (200, "application/json"): {"type": "object"}},
    )
    def get(self, request: Request, kind: str) -> StreamingHttpResponse:
        """Incidents, oldest first, in a form that imports again."""
        if kind not in EXPORTERS:
            raise NotFound(f"The formats are: {', '.join(EXPORTERS)}.")
        incidents = self.visible(select_incidents(**self.query(ExportFilter)))
        return StreamingHttpResponse(
            EXPORTERS[kind](incidents),
            content_type=_MEDIA_TYPES[kind],
            headers={"Content-Disposition": f'attachment; filename="incidents.{kind}"'},
        )
