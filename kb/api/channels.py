"""Where notifications go, and how their delivery went. For admins only."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.models.notification import Channel, Delivery, Severity
from kb.notifications import EVENTS, channels
from kb.notifications.transports import TRANSPORTS
from trainkeep_site.core.api.base import AdminView
from trainkeep_site.core.api.fields import Body, Id, Name

_PATTERNS = "Names, or patterns such as llama-*. Empty for all."


class ChannelEdit(Body):
    name = Name()
    target = serializers.CharField(help_text="A URL, e-mail addresses, or PagerDuty's key.")
    events = serializers.ListField(
        child=serializers.ChoiceField(list(EVENTS)),
        required=False,
        max_length=100,
        help_text="Empty for every event.",
    )
    fleets = serializers.ListField(child=Name(), required=False, help_text=_PATTERNS)
    runs = serializers.ListField(child=Name(), required=False, help_text=_PATTERNS)
    severity = serializers.ChoiceField(
        Severity.values,
        required=False,
        help_text="The least that it is sent: by default info, and for PagerDuty critical.",
    )
    enabled = serializers.BooleanField(required=False)


class NewChannel(ChannelEdit):
    id = Id(required=False)
    kind = serializers.ChoiceField(list(TRANSPORTS))


class ChannelSerializer(serializers.ModelSerializer):
    target = serializers.SerializerMethodField()
    events = serializers.ListField(child=serializers.CharField())
    fleets = serializers.ListField(child=serializers.CharField())
    runs = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Channel
        fields = [
            "id",
            "name",
            "kind",
            "target",
            "events",
            "fleets",
            "runs",
            "severity",
            "enabled",
            "created_at",
            "created_by",
        ]

    def get_target(self, channel: Channel) -> str:
        return channels.shown_target(channel)


class CreatedChannel(ChannelSerializer):
    class Meta(ChannelSerializer.Meta):
        fields = [*ChannelSerializer.Meta.fields, "secret"]


class DeliverySerializer(serializers.ModelSerializer):
    event = serializers.CharField(source="notification.event")
    title = serializers.CharField(source="notification.title")
    severity = serializers.CharField(source="notification.severity")

    class Meta:
        model = Delivery
        fields = [
            "notification",
            "event",
            "title",
            "severity",
            "action",
            "state",
            "tries",
            "error",
            "tried_at",
        ]


class Channels(AdminView):
    ordering = ("name",)

    @extend_schema(responses=ChannelSerializer(many=True))
    def get(self, request: Request) -> Response:
        return self.page(Channel.objects.all(), ChannelSerializer)

    @extend_schema(request=NewChannel, responses={200: CreatedChannel, 201: CreatedChannel})
    def post(self, request: Request) -> Response:
        """Add a channel. A webhook's signing secret is in this answer only."""
        channel, new = channels.create_channel(actor=self.actor, **self.body(NewChannel))
        return Response(CreatedChannel(channel).data, status=201 if new else 200)


class OneChannel(AdminView):
    @extend_schema(responses=ChannelSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return Response(ChannelSerializer(get_object_or_404(Channel, id=id)).data)

    @extend_schema(request=ChannelEdit, responses=ChannelSerializer)
    def patch(self, request: Request, id: uuid.UUID) -> Response:
        channel, changes = get_object_or_404(Channel, id=id), self.body(ChannelEdit, partial=True)
        return Response(ChannelSerializer(channels.update_channel(channel, **changes)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: uuid.UUID) -> Response:
        get_object_or_404(Channel, id=id).delete()
        return Response(status=204)


class TestMessage(AdminView):
    @extend_schema(request=None, responses={202: DeliverySerializer})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Queue a test message."""
        delivery = channels.send_test(get_object_or_404(Channel, id=id), actor=self.actor)
        return Response(DeliverySerializer(delivery).data, status=202)


class Deliveries(AdminView):
    @extend_schema(responses=DeliverySerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        deliveries = get_object_or_404(Channel, id=id).deliveries.select_related("notification")
        return self.page(deliveries, DeliverySerializer)
