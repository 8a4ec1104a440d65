"""A run's loss curve, its divergences, and the changes that its script announced."""

import uuid
from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.models.loss import LossChange, LossCurve
from registry.telemetry import divergences
from registry.telemetry.loss_curves import points_of
from trainkeep_site.core.api.fields import Body, Id, Step, Text, Time

Outcome = LossChange.Outcome


class NewLossChange(Body):
    id = Id(required=False)
    attempt = Id()
    kind = serializers.ChoiceField(LossChange.Kind.values)
    title = Text(required=True, allow_blank=False, max_length=500)
    step = Step(help_text="Where it was found or announced.")
    onset_step = Step(required=False)
    has_stopped = serializers.BooleanField(required=False)
    is_repeat = serializers.BooleanField(
        required=False, help_text="It came again after a rollback, so it taints nothing."
    )
    occurred_at = Time(required=False)
    detected_at = Time(required=False)
    suspect_since = Time(required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if attrs.get("onset_step", 0) > attrs["step"]:
            raise serializers.ValidationError({"onset_step": "Cannot be after step."})
        return attrs


class LossChangeEnd(Body):
    outcome = serializers.ChoiceField(
        [Outcome.CAME_BACK.value, Outcome.SETTLED.value, Outcome.ANNOUNCED.value]
    )
    step = Step()
    ended_at = Time(required=False)


class LossAcceptance(Body):
    reason = Text()


class LossChangeFilter(Body):
    kind = serializers.ChoiceField(LossChange.Kind.values, required=False)


class LossChangeSerializer(serializers.ModelSerializer):
    outcome = serializers.CharField(
        help_text="Blank, came_back, settled, announced, repeated or accepted."
    )

    class Meta:
        model = LossChange
        exclude = ["request_digest", "reported_outcome"]


class LossCurveFilter(Body):
    attempt = Id(required=False, help_text="By default, the newest that sent a loss.")


class LossPointSerializer(serializers.Serializer):
    step = serializers.IntegerField()
    loss = serializers.FloatField(allow_null=True)
    highest_loss = serializers.FloatField(allow_null=True)
    grad_norm = serializers.FloatField(allow_null=True)
    highest_grad_norm = serializers.FloatField(allow_null=True)


class LossCurveSerializer(serializers.Serializer):
    attempt = serializers.UUIDField()
    stride = serializers.IntegerField(help_text="How many steps a point stands for.")
    points = LossPointSerializer(many=True)


class Loss(RegistryView):
    @extend_schema(parameters=[LossCurveFilter], responses=LossCurveSerializer)
    def get(self, request: Request, run: str) -> Response:
        """An attempt's loss and gradient norm."""
        curves = LossCurve.objects.filter(
            attempt__run=self.run_named(run), **self.query(LossCurveFilter)
        )
        curve = curves.order_by("-attempt__started_at").first()
        if curve is None:
            raise Http404(f"{run} has sent no loss.")
        facts = {"attempt": curve.attempt_id, "stride": curve.stride, "points": points_of(curve)}
        return Response(LossCurveSerializer(facts).data)


class LossChanges(RegistryView):
    write_role = "trainer"
    ordering = ("-created_at", "-id")

    @extend_schema(parameters=[LossChangeFilter], responses=LossChangeSerializer(many=True))
    def get(self, request: Request, run: str) -> Response:
        """The run's divergences and announced changes, newest first."""
        rows = LossChange.objects.filter(
            attempt__run=self.run_named(run), **self.query(LossChangeFilter)
        )
        return self.page(rows.select_related("incident"), LossChangeSerializer)

    @extend_schema(
        request=NewLossChange, responses={200: LossChangeSerializer, 201: LossChangeSerializer}
    )
    def post(self, request: Request, run: str) -> Response:
        """Report a divergence, which files an incident, or announce a change that is meant."""
        self.require_run(run)
        body = self.body(NewLossChange)
        attempt = self.attempt_in_body(run, body.pop("attempt"))
        change, new = divergences.report(attempt, actor=self.actor, **body)
        return Response(LossChangeSerializer(change).data, status=201 if new else 200)


class LossChangeView(RegistryView):
    def change(self, run: str, id: uuid.UUID) -> LossChange:
        change = LossChange.objects.filter(id=id, attempt__run=self.run_named(run)).first()
        if change is None:
            raise Http404(f"{run} has no change of its loss with the id {id}.")
        return change


class EndLossChange(LossChangeView):
    write_role = "trainer"

    @extend_schema(request=LossChangeEnd, responses=LossChangeSerializer)
    def post(self, request: Request, run: str, id: uuid.UUID) -> Response:
        """Say that a divergence is over. Its taint lifts, unless a person has taken it over."""
        change = divergences.end(self.change(run, id), **self.body(LossChangeEnd))
        return Response(LossChangeSerializer(change).data)


class AcceptLossChange(LossChangeView):
    @extend_schema(request=LossAcceptance, responses=LossChangeSerializer)
    def post(self, request: Request, run: str, id: uuid.UUID) -> Response:
        """Lift a divergence's taint. The trainer takes the loss's level for its new baseline."""
        body = self.body(LossAcceptance)
        change = divergences.accept(self.change(run, id), actor=self.actor, **body)
        return Response(LossChangeSerializer(change).data)
