"""Importing a file by upload, undoing that, and exporting incidents."""

from typing import Any

from django.core.exceptions import ValidationError
from django.http import StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.exceptions import NotFound
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from kb.exports.exporting import EXPORTERS, select_incidents
from kb.models.imports import Import as ImportRecord
from registry.importers import (
    FORMATS,
    MAX_FILE_BYTES,
    Options,
    list_imports,
    new_import,
    submit,
    undo_import,
)
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.api.fields import Body, Name, Time, Until
from trainkeep_site.core.api.uploads import BINARY, WholeBody, uploads

_MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "json": "application/json"}


class ImportOptions(Body):
    preview = serializers.BooleanField(default=False, help_text="Store nothing.")
    wait = serializers.BooleanField(
        default=True, help_text="With false, the answer is 202 and a record to poll."
    )
    replace = serializers.IntegerField(required=False, help_text="The import that it replaces.")
    name = Name(required=False, help_text="The file's name, where it is sent as the body.")
    fleet = Name(required=False)
    zone = Name(required=False, help_text="The zone of times that have none. By default UTC.")
    encoding = Name(required=False, help_text="Such as cp1251. Detected for tables, else UTF-8.")
    dates = serializers.ChoiceField(["day-first", "month-first"], required=False)
    nodes = serializers.IntegerField(required=False, help_text="The fleet's size.")
    start = Name(required=False, help_text="When the time that the file covers starts.")
    end = Name(required=False, help_text="When that time ends. A date includes its whole day.")
    column = serializers.ListField(
        child=serializers.CharField(max_length=300),
        max_length=200,
        required=False,
        help_text="HEADING=FIELD. It may be repeated.",
    )
    sheet = Name(required=False, help_text="For a workbook: the sheet to read.")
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
    ended_at = serializers.DateTimeField(allow_null=True)


class ImportColumn(serializers.Serializer):
    heading = serializers.CharField()
    field = serializers.CharField()
    example = serializers.CharField()


class ImportOutcome(serializers.Serializer):
    id = serializers.IntegerField(allow_null=True, help_text="Null if nothing was stored.")
    summary = serializers.CharField()
    fleets = serializers.ListField(child=serializers.CharField())
    incidents = ImportTally()
    attempts = ImportTally()
    skipped = serializers.DictField(child=serializers.IntegerField())
    notes = serializers.ListField(child=serializers.CharField())
    warnings = serializers.ListField(child=serializers.CharField())
    corrections = serializers.ListField(child=serializers.CharField())
    replaces = serializers.IntegerField(allow_null=True)
    removed = serializers.IntegerField()
    columns = ImportColumn(many=True)
    sample = ImportSample(many=True)
    preview = serializers.BooleanField()


class ImportSerializer(serializers.ModelSerializer[ImportRecord]):
    outcome = ImportOutcome(allow_null=True)
    problems = serializers.DictField(
        source="errors", child=serializers.ListField(child=serializers.CharField())
    )

    class Meta:
        model = ImportRecord
        fields = [
            *("id", "format", "file_name", "options", "preview", "state", "progress", "outcome"),
            *("problems", "replaces", "created_at", "created_by", "finished_at"),
            *("undone_at", "undone_by"),
        ]


class ExportFilter(Body):
    fleet = Name(required=False)
    run = Name(required=False)
    since = Time(required=False)
    until = Until(required=False)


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
        responses={200: ImportOutcome, 202: ImportSerializer},
    )
    def post(self, request: Request, kind: str) -> Response:
        """Store all of a file or none of it. Sending it again changes nothing."""
        if kind not in FORMATS:
            raise NotFound(f"The formats are: {', '.join(FORMATS)}.")
        query, files = self._options(), uploads(request, "file")
        if len(files) > 1:
            raise serializers.ValidationError({"file": "Upload one file at a time."})
        data, wait = files[0][1].read(MAX_FILE_BYTES + 1), query.pop("wait")
        about = {
            "name": query.pop("name", files[0][0] or ""),
            "preview": query.pop("preview"),
            "replace": query.pop("replace", None),
        }
        source = new_import(kind, data, Options(**query), actor=self.actor, **about)
        submit(source, data, wait=wait, as_job=not wait)
        if not wait:
            location = {"Location": f"/api/v1/imports/{source.pk}/"}
            return Response(ImportSerializer(source).data, 202, headers=location)
        if source.errors:
            raise ValidationError(source.errors)
        return Response(source.outcome)

    def _options(self) -> dict[str, Any]:
        given = self.request.query_params
        columns = {"column": given.getlist("column")} if "column" in given else {}
        return dict(ImportOptions().run_validation(given.dict() | columns))


class Imports(ApiView):
    @extend_schema(responses=ImportSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The imports, newest first."""
        return self.page(list_imports(), ImportSerializer)


class ImportDetail(ApiView):
    @extend_schema(operation_id="import_retrieve", responses=ImportSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """Its state, its progress and, once it has ended, its outcome or its problems."""
        return Response(ImportSerializer(get_object_or_404(ImportRecord, pk=pk)).data)


class ImportUndo(ApiView):
    @extend_schema(request=None, responses=ImportSerializer)
    def post(self, request: Request, pk: int) -> Response:
        """Withdraw what it added, and take back what it corrected."""
        source = undo_import(get_object_or_404(ImportRecord, pk=pk), actor=self.actor, wait=False)
        return Response(ImportSerializer(source).data)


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
