"""The spans of time in which a fleet was observed."""

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb import spans
from kb.api.lookups import fleet_named
from kb.models.span import ObservedSpan
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Id, Time, Until


class NewSpan(Body):
    id = Id(required=False)
    since = Time()
    until = Until(
        required=False,
        allow_null=True,
        help_text="A date includes its day. Leave it out while it goes on.",
    )
    label = serializers.CharField(max_length=200, required=False, allow_blank=True)  # type: ignore[assignment]


class SpanSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="source")

    class Meta:
        model = ObservedSpan
        fields = ["id", "label", "since", "until"]


class Spans(ApiView):
    ordering = ("-since", "-pk")

    @extend_schema(responses=SpanSerializer(many=True))
    def get(self, request: Request, fleet: str) -> Response:
        """The spans that imports and people have stated, latest first."""
        return self.page(fleet_named(fleet).spans.all(), SpanSerializer)

    @extend_schema(request=NewSpan, responses={200: SpanSerializer, 201: SpanSerializer})
    def post(self, request: Request, fleet: str) -> Response:
        """Say that all of the fleet's faults between two times are on record."""
        span, new = spans.state_span(fleet_named(fleet), **self.body(NewSpan))
        return Response(SpanSerializer(span).data, status=201 if new else 200)


class OneSpan(ApiView):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, fleet: str, id: str) -> Response:
        """Withdraw a span. Its incidents stay, and then show by themselves what was observed."""
        span = fleet_named(fleet).spans.filter(source=id).first()
        if span is None:
            raise Http404(f"{fleet} has no span {id}.")
        spans.withdraw_span(span)
        return Response(status=204)
