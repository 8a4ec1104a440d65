"""The check that an attempt made of its own resume."""

import uuid

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.drills.resume_checks import record_check
from registry.models.attempt import Attempt
from registry.models.drill import ResumeCheck
from trainkeep_site.core.api.fields import Body, Id, Number

_MOST_ITEMS = 100


class Part(serializers.CharField):
    def __init__(self) -> None:
        super().__init__(
            max_length=40,
            help_text="weights, optimizer, scheduler, rng, data, step, lr, layout or other.",
        )


class UncheckedPart(Body):
    part = Part()
    message = serializers.CharField(max_length=2000)


class ResumeDifference(UncheckedPart):
    proven = serializers.BooleanField(help_text="It has no innocent explanation.")


class NewResumeCheck(Body):
    checkpoint = Id()
    matched = serializers.ListField(child=Part(), max_length=_MOST_ITEMS)
    differences = ResumeDifference(many=True, max_length=_MOST_ITEMS)  # type: ignore[call-arg]
    unchecked = UncheckedPart(many=True, max_length=_MOST_ITEMS)  # type: ignore[call-arg]
    steps = serializers.IntegerField(min_value=0, max_value=1000, help_text="Compared so far.")
    has_stopped = serializers.BooleanField(help_text="The job raised StateMismatch.")
    seconds = Number(min_value=0, max_value=1e7, help_text="How long the check held up the job.")


class ResumeCheckSerializer(NewResumeCheck):
    attempt = serializers.UUIDField(source="attempt_id")
    checkpoint = Id(source="checkpoint_id")
    status = serializers.ChoiceField(ResumeCheck.Status.values)
    checked_at = serializers.DateTimeField()


class AttemptResumeCheck(RegistryView):
    write_role = "trainer"

    @extend_schema(responses=ResumeCheckSerializer)
    def get(self, request: Request, run: str, id: uuid.UUID) -> Response:
        """How the attempt's resume compared with the witness of its checkpoint."""
        check = ResumeCheck.objects.filter(attempt=self._attempt(run, id)).first()
        if check is None:
            raise Http404("The attempt has reported no check of a resume.")
        return Response(ResumeCheckSerializer(check).data)

    @extend_schema(request=NewResumeCheck, responses=ResumeCheckSerializer)
    def put(self, request: Request, run: str, id: uuid.UUID) -> Response:
        """Store the check. The client library does this by itself."""
        attempt, found = self._attempt(run, id), self.body(NewResumeCheck)
        checkpoint = self.checkpoint_in_body(found.pop("checkpoint"))
        return Response(ResumeCheckSerializer(record_check(attempt, checkpoint, **found)).data)

    def _attempt(self, run: str, id: uuid.UUID) -> Attempt:
        attempt = self.run_named(run).attempts.filter(id=id).first()
        if attempt is None:
            raise Http404(f"{run} has no attempt with the id {id}.")
        return attempt
