"""Alertmanager's webhook."""

from dataclasses import asdict

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.alerts.receiving import receive_alerts
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Name
from trainkeep_site.core.names import check_name


class AlertmanagerDelivery(serializers.Serializer):
    """Alertmanager's body, version 4. Its other fields are ignored."""

    alerts = serializers.ListField(max_length=50_000)
    truncatedAlerts = serializers.IntegerField(min_value=0, max_value=2**53, default=0)


class AlertDestination(Body):
    fleet = Name(required=False, help_text="For alerts that have no `fleet` label.")


class IgnoredAlert(serializers.Serializer):
    index = serializers.IntegerField()
    reason = serializers.CharField()


class AlertReceipt(serializers.Serializer):
    incidents = serializers.ListField(child=serializers.UUIDField())
    ignored = IgnoredAlert(many=True)
    truncated = serializers.IntegerField()


class Alertmanager(ApiView):
    write_role = "trainer"
    # Alertmanager never sends again after a 429.
    throttle_classes = ()

    @extend_schema(
        parameters=[AlertDestination], request=AlertmanagerDelivery, responses=AlertReceipt
    )
    def post(self, request: Request) -> Response:
        """Take firing and resolved alerts. Sending them again changes nothing."""
        body, fleet = self.body(AlertmanagerDelivery), self.query(AlertDestination).get("fleet")
        receipt = receive_alerts(
            body["alerts"],
            actor=self.actor,
            truncated=body["truncatedAlerts"],
            fleet=fleet and check_name(fleet, "fleet"),
        )
        return Response(asdict(receipt))
