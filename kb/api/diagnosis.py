"""Diagnosing a log."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.settings import api_settings

from kb import signatures
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, LogText
from trainkeep_site.core.api.uploads import BINARY, WholeBody, uploads


class LogOptions(Body):
    zone = serializers.CharField(required=False, help_text="For time stamps that have none.")
    encoding = serializers.CharField(required=False, help_text="For a file that is not UTF-8.")


class PastedLog(Body):
    log = LogText()


class EvidenceLine(serializers.Serializer):
    line = serializers.IntegerField()
    text = serializers.CharField()
    file = serializers.CharField(allow_null=True)


class XidSerializer(serializers.Serializer):
    kind = serializers.ChoiceField(["Xid", "SXid"])
    code = serializers.IntegerField()
    device = serializers.CharField()
    count = serializers.IntegerField()
    line = serializers.IntegerField()
    file = serializers.CharField(allow_null=True)


class DiagnosisSerializer(serializers.Serializer):
    cause = serializers.ChoiceField([*CAUSES, "none"])
    title = serializers.CharField()
    advice = serializers.CharField()
    node = serializers.CharField(allow_null=True)
    sure = serializers.BooleanField(help_text="The log proves the cause, and the node if named.")
    cause_is_sure = serializers.BooleanField()
    rank = serializers.IntegerField(allow_null=True)
    evidence = EvidenceLine(many=True)
    signature = serializers.CharField(allow_null=True)
    occurred_at = serializers.DateTimeField(allow_null=True)
    detected_at = serializers.DateTimeField(allow_null=True)
    timeout_only = serializers.BooleanField()
    recovered = serializers.BooleanField()
    xids = XidSerializer(many=True)


class Diagnose(ApiView):
    write_role = "viewer"
    run_scoped = True
    parser_classes = [*api_settings.DEFAULT_PARSER_CLASSES, MultiPartParser, WholeBody]

    @extend_schema(
        parameters=[LogOptions],
        request={
            "application/json": PastedLog,
            "multipart/form-data": {
                "type": "object",
                "properties": {"log": {"type": "array", "items": BINARY}},
                "required": ["log"],
            },
            "application/octet-stream": BINARY,
        },
        responses=DiagnosisSerializer,
    )
    def post(self, request: Request) -> Response:
        """Name the cause in a log, or in one job's logs. Nothing is stored."""
        options = self.query(LogOptions)
        zone, encoding = options.get("zone"), options.get("encoding")
        if request.content_type.startswith("application/json"):
            found = signatures.diagnose_log(self.body(PastedLog)["log"], zone)
        else:
            found = signatures.diagnose_uploads(uploads(request, "log"), zone, encoding=encoding)
        return Response(found.to_dict())
