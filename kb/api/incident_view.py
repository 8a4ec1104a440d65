"""What the routes under one incident share."""

import uuid

from django.http import Http404
from rest_framework.response import Response

from kb.api.incident_serializers import IncidentSerializer
from kb.incidents import find_incident
from kb.models.incident import Incident
from trainkeep_site.core.api.base import ApiView


class IncidentView(ApiView):
    run_scoped = True

    def incident(self, incident_id: uuid.UUID) -> Incident:
        """The incident, or the one that a report sent with this id was joined to."""
        incident = find_incident(incident_id)
        if incident is None:
            raise Http404(f"No incident has the id {incident_id}.")
        self.require_run(incident.run.name if incident.run else None)
        return incident

    def answer(self, incident: Incident, status: int = 200) -> Response:
        return Response(IncidentSerializer(incident).data, status=status)
