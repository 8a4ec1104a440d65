"""Logging, finding, correcting and closing incidents."""

import uuid

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb import incidents
from kb.api.incident_serializers import (
    IncidentEdit,
    IncidentFilter,
    IncidentSerializer,
    NewIncident,
    TimelineEntrySerializer,
)
from kb.api.incident_view import IncidentView
from kb.incidents.clocks import believable, refuse_future
from kb.incidents.reports import JOINED_SOURCES
from kb.incidents.rules import MAX_TITLE_LENGTH
from trainkeep_site.core.api.fields import Body, Hosts, Id, Text, Time
from trainkeep_site.core.idempotency import request_digest


class Dismissal(Body):
    reason = Text()


class Merge(Body):
    into = Id()
    preview = serializers.BooleanField(default=False, help_text="Answer, but change nothing.")


class Split(Body):
    id = Id(required=False)
    nodes = Hosts()
    title = Text(max_length=MAX_TITLE_LENGTH)


class Clearance(Body):
    nodes = Hosts(required=False, help_text="By default, all of the incident's nodes.")
    at = Time(required=False)
    reason = Text()


class NewComment(Body):
    id = Id(required=False)
    text = Text(required=True, allow_blank=False)


class Incidents(IncidentView):
    write_role = "trainer"
    ordering = ("-occurred_at", "-id")

    @extend_schema(parameters=[IncidentFilter], responses=IncidentSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Incidents, newest first. `q` searches their words, nodes, comments and logs."""
        found = self.visible(incidents.list_incidents(**self.query(IncidentFilter)))
        return self.page(found.prefetch_related("run", "fleet", "assignment"), IncidentSerializer)

    @extend_schema(
        request=NewIncident, responses={200: IncidentSerializer, 201: IncidentSerializer}
    )
    def post(self, request: Request) -> Response:
        """Log an incident. A `crash` or `guard` report may join the one open for the same fault."""
        body = self.body(NewIncident)
        self.require_run(body.get("run"))
        body = believable(body) | {"request_digest": request_digest(body)}
        if body.get("source") in JOINED_SOURCES:
            key = str(body.get("id") or uuid.uuid4())
            incident, new = incidents.report_fault(key=key, actor=self.actor, **body)
        else:
            incident, new = incidents.create_incident(actor=self.actor, **body)
        return self.answer(incident, 201 if new else 200)


class OneIncident(IncidentView):
    write_role = "trainer"

    @extend_schema(responses=IncidentSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return self.answer(self.incident(id))

    @extend_schema(request=IncidentEdit, responses=IncidentSerializer)
    def patch(self, request: Request, id: uuid.UUID) -> Response:
        """Change some fields. A change that could lift taint takes the oncall role."""
        incident, changes = self.incident(id), self.body(IncidentEdit, partial=True)
        if "run" in changes:
            self.require_run(changes["run"])
        changes = believable(changes, incident)
        return self.answer(incidents.update_incident(incident, actor=self.actor, **changes))


class Confirm(IncidentView):
    run_scoped = False

    @extend_schema(request=None, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Confirm a run-limited token's report: it then excludes nodes and taints in all runs."""
        return self.answer(incidents.confirm_incident(self.incident(id), actor=self.actor))


class Dismiss(IncidentView):
    @extend_schema(request=Dismissal, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Mark a false alarm. Its taint lifts and its nodes are released."""
        incident, body = self.incident(id), self.body(Dismissal)
        return self.answer(incidents.dismiss_incident(incident, actor=self.actor, **body))


class Restore(IncidentView):
    @extend_schema(request=None, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Undo a dismissal."""
        return self.answer(incidents.restore_incident(self.incident(id), actor=self.actor))


class MergeInto(IncidentView):
    @extend_schema(request=Merge, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Merge this incident into another, and answer with that one."""
        duplicate, body = self.incident(id), self.body(Merge)
        into = self.incident(body["into"])
        if body["preview"]:
            with incidents.previewed_merge(duplicate, into=into, actor=self.actor) as merged:
                return self.answer(merged)
        return self.answer(incidents.merge_incidents(duplicate, into=into, actor=self.actor))


class Unmerge(IncidentView):
    run_scoped = False

    @extend_schema(request=None, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Undo the merge of this incident into another."""
        return self.answer(incidents.undo_merge(self.incident(id), actor=self.actor))


class SplitOff(IncidentView):
    run_scoped = False

    @extend_schema(request=Split, responses={200: IncidentSerializer, 201: IncidentSerializer})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Move some of its nodes to a new incident, and answer with that."""
        part, new = incidents.split_incident(
            self.incident(id), actor=self.actor, **self.body(Split)
        )
        return self.answer(part, 201 if new else 200)


class Clear(IncidentView):
    @extend_schema(request=Clearance, responses=IncidentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Declare nodes fit again. For `sdc`, what they compute from then on is not tainted."""
        incident, body = self.incident(id), self.body(Clearance)
        refuse_future({"at": body.get("at")})
        return self.answer(incidents.clear_nodes(incident, actor=self.actor, **body))


class Timeline(IncidentView):
    ordering = ("at", "id")

    @extend_schema(responses=TimelineEntrySerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """Every report, edit, comment and attachment, oldest first."""
        return self.page(self.incident(id).timeline.all(), TimelineEntrySerializer)


class Comments(IncidentView):
    write_role = "trainer"

    @extend_schema(
        request=NewComment, responses={200: TimelineEntrySerializer, 201: TimelineEntrySerializer}
    )
    def post(self, request: Request, id: uuid.UUID) -> Response:
        incident, body = self.incident(id), self.body(NewComment)
        entry, new = incidents.add_comment(incident, actor=self.actor, **body)
        return Response(TimelineEntrySerializer(entry).data, status=201 if new else 200)
