"""What a job asks before it starts."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.checkpoint_serializers import Uri
from registry.api.lookups import RegistryView
from registry.attempts import starts
from trainkeep_site.core.api.fields import Body, Hosts, Name
from trainkeep_site.core.names import check_name


class StartCheck(Body):
    nodes = Hosts(required=False)
    fleet = Name(required=False, allow_null=True, help_text="For a run that is new.")
    directory = Uri(required=False, allow_null=True, help_text="The job's checkpoint directory.")
    saves_there = serializers.BooleanField(
        required=False, help_text="The job will register checkpoints in that directory."
    )
    name_inferred = serializers.BooleanField(
        required=False, help_text="Nobody named the run: it has the name of its job."
    )
    array_run = Name(
        required=False, allow_null=True, help_text="The name before an array task's id was added."
    )


class StartRefusalSerializer(serializers.Serializer):
    code = serializers.CharField()
    message = serializers.CharField()


class StartVerdictSerializer(serializers.Serializer):
    refusals = StartRefusalSerializer(many=True, help_text="Empty if the job may start.")


class CheckStart(RegistryView):
    write_role = "trainer"

    @extend_schema(request=StartCheck, responses=StartVerdictSerializer)
    def post(self, request: Request, run: str) -> Response:
        """Return any reasons why the job should not start.

        Each is recorded and sends a notification.
        """
        self.require_run(check_name(run, "run"))
        given = self.body(StartCheck)
        refusals = starts.check_start(run, actor=self.actor, **given)
        return Response(StartVerdictSerializer({"refusals": refusals}).data)
