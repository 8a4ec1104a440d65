"""An incident's evidence. It lives here because drills and checkpoints are among it."""

import io
import uuid
from typing import Any

from django.http import FileResponse, Http404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from kb import incidents
from kb.api.incident_view import IncidentView
from kb.incidents.evidence import MAX_FILE_BYTES, content_of
from kb.incidents.logs import MAX_LOG_BYTES
from kb.incidents.rules import MAX_TITLE_LENGTH
from kb.models.evidence import Evidence
from kb.models.incident import Incident
from kb.signatures.diagnosing import decode_upload
from registry.evidence import attach_record
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Drill
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.api.fields import Body, Id, LogText, Text

_CONTENTS = ("log", "url", "checkpoint", "drill")


class NewEvidence(Body):
    """Exactly one of `log`, `url`, `checkpoint` and `drill`."""

    id = Id(required=False)
    title = Text(max_length=MAX_TITLE_LENGTH)
    log = LogText(required=False)
    url = serializers.CharField(required=False)
    checkpoint = Id(required=False)
    drill = Id(required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        given = [name for name in _CONTENTS if name in attrs]
        if len(given) != 1:
            message = f"Give exactly one of: {', '.join(_CONTENTS)}."
            raise serializers.ValidationError({given[-1] if given else "log": message})
        return attrs


class UploadedEvidence(Body):
    id = Id(required=False)
    file = serializers.FileField(max_length=MAX_TITLE_LENGTH)
    kind = serializers.ChoiceField(
        ["file", "log"], default="file", help_text="A log is unpacked, masked and diagnosed."
    )
    encoding = serializers.CharField(default="", help_text="For a log that is not UTF-8.")


class MarkSerializer(serializers.Serializer):
    line = serializers.IntegerField()
    text = serializers.CharField(allow_blank=True)
    file = serializers.CharField(allow_null=True, allow_blank=True)


class EvidenceSerializer(serializers.ModelSerializer):
    marks = MarkSerializer(many=True)

    class Meta:
        model = Evidence
        exclude = ["request_digest", "text"]


_ADDED = {200: EvidenceSerializer, 201: EvidenceSerializer}


class EvidenceList(IncidentView):
    write_role = "trainer"
    ordering = ("added_at", "id")

    @extend_schema(responses=EvidenceSerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return self.page(self.incident(id).evidence.defer("text"), EvidenceSerializer)

    @extend_schema(request=NewEvidence, responses=_ADDED)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Attach a log, a link, a checkpoint or a drill."""
        return _added(*self._add(self.incident(id), self.body(NewEvidence)))

    def _add(self, incident: Incident, body: dict[str, Any]) -> tuple[Evidence, bool]:
        if "log" in body:
            return incidents.add_log(incident, actor=self.actor, **body)
        if "url" in body:
            return incidents.add_link(incident, actor=self.actor, **body)
        field = "drill" if "drill" in body else "checkpoint"
        rows: Any = Drill.objects if field == "drill" else Checkpoint.objects
        record = self.visible(rows.filter(id=body[field])).first()
        if record is None:
            raise serializers.ValidationError({field: f"No {field} has the id {body[field]}."})
        return attach_record(incident, record, actor=self.actor, id=body.get("id"))


class Uploads(IncidentView):
    write_role = "trainer"
    parser_classes = [MultiPartParser]

    @extend_schema(request={"multipart/form-data": UploadedEvidence}, responses=_ADDED)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Attach a file."""
        incident, body = self.incident(id), self.body(UploadedEvidence)
        file = body["file"]
        common: dict[str, Any] = {"actor": self.actor, "id": body.get("id")}
        # One byte past the limit is enough for the service to refuse it.
        if body["kind"] == "log":
            log = decode_upload(file.read(MAX_LOG_BYTES + 1), body["encoding"], MAX_LOG_BYTES)
            return _added(*incidents.add_log(incident, log, title=file.name, **common))
        content = file.read(MAX_FILE_BYTES + 1)
        return _added(*incidents.add_file(incident, file.name, content, **common))


class Content(Download, IncidentView):
    @extend_schema(responses={(200, "application/octet-stream"): OpenApiTypes.BINARY})
    def get(self, request: Request, id: uuid.UUID) -> FileResponse:
        """The bytes that the evidence's digest covers."""
        evidence = Evidence.objects.filter(id=id).first()
        if evidence is None:
            raise Http404(f"No evidence has the id {id}.")
        self.incident(evidence.incident_id)
        # Never shown inline: an uploaded HTML page must not run with this site's origin.
        return FileResponse(
            io.BytesIO(content_of(evidence)),
            as_attachment=True,
            filename=evidence.title if evidence.kind == "file" else f"{evidence.kind}-{id}.txt",
            content_type="application/octet-stream",
        )


def _added(evidence: Evidence, new: bool) -> Response:
    return Response(EvidenceSerializer(evidence).data, status=201 if new else 200)
