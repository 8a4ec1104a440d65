"""Starting, watching and cancelling drills; their schedules; bisections."""

import uuid

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api import drill_serializers as shapes
from registry.api.lookups import RegistryView
from registry.drills import routing, schedules
from registry.drills.bisecting import start_bisection
from registry.drills.finishing import cancel_bisection, cancel_drill, clear_failure
from registry.drills.starting import start_drill
from registry.models.drill import Bisection, Drill


class DrillView(RegistryView):
    ordering = ("-created_at", "-id")

    def drills(self, **filters: object) -> Response:
        rows = Drill.objects.filter(**filters).defer("result")
        return self.page(
            self.visible(rows).prefetch_related("run", "checkpoint", "copy"), shapes.DrillSerializer
        )

    def drill_with(self, id: uuid.UUID) -> Drill:
        drill = Drill.objects.select_related("run", "checkpoint", "copy").filter(id=id).first()
        if drill is None:
            raise Http404(f"No drill has the id {id}.")
        self.require_run(drill.run.name)
        return drill

    def bisection_with(self, id: uuid.UUID) -> Bisection:
        bisection = Bisection.objects.select_related("run").filter(id=id).first()
        if bisection is None:
            raise Http404(f"No bisection has the id {id}.")
        self.require_run(bisection.run.name)
        return bisection


class CheckpointDrills(DrillView):
    @extend_schema(responses=shapes.DrillSerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """A checkpoint's drills, newest first."""
        return self.drills(checkpoint=self.checkpoint_with(id))

    @extend_schema(
        request=shapes.NewDrill,
        responses={200: shapes.DrillSerializer, 202: shapes.DrillSerializer},
    )
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Start a drill. Without `recipe`, the run's own is used."""
        checkpoint, body = self.checkpoint_with(id), self.body(shapes.NewDrill)
        recipe = body.pop("recipe", None) or ""
        drill, new = start_drill(checkpoint, recipe=recipe, actor=self.actor, **body)
        return Response(shapes.DrillSerializer(drill).data, 202 if new else 200)


class ClearFailedDrill(DrillView):
    @extend_schema(request=shapes.DrillClearance, responses={204: None})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Offer the checkpoint for resume again, although a drill failed."""
        clear_failure(
            self.checkpoint_with(id), actor=self.actor, **self.body(shapes.DrillClearance)
        )
        return Response(status=204)


class Drills(DrillView):
    @extend_schema(parameters=[shapes.DrillFilter], responses=shapes.DrillSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Drills, newest first."""
        return self.drills(**self.query(shapes.DrillFilter))


class OneDrill(DrillView):
    @extend_schema(responses=shapes.DrillDetail)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """A drill with its progress, its evidence and the log of each run."""
        return Response(shapes.DrillDetail(self.drill_with(id)).data)


class CancelDrill(DrillView):
    @extend_schema(request=None, responses=shapes.DrillSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Stop a drill. One that already has a verdict gives 409."""
        drill = self.drill_with(id)
        cancel_drill(drill, actor=self.actor)
        return Response(shapes.DrillSerializer(drill).data)


class Recipes(DrillView):
    @extend_schema(responses=shapes.RecipeSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The recipes that live workers have. Their commands stay on the workers."""
        offered = routing.workers_by_recipe()
        results = [{"name": name, "workers": workers} for name, workers in offered.items()]
        return Response({"results": results, "next": None})


class RunDrillSchedule(DrillView):
    @extend_schema(responses=shapes.DrillScheduleSerializer)
    def get(self, request: Request, run: str) -> Response:
        """When the run is drilled."""
        return Response(
            shapes.DrillScheduleSerializer(schedules.schedule_of(self.run_named(run))).data
        )

    @extend_schema(request=shapes.DrillScheduleEdit, responses=shapes.DrillScheduleSerializer)
    def patch(self, request: Request, run: str) -> Response:
        """Change the run's recipe, or how often it is drilled."""
        changes = self.body(shapes.DrillScheduleEdit)
        schedule = schedules.update_schedule(self.run_named(run), actor=self.actor, **changes)
        return Response(shapes.DrillScheduleSerializer(schedule).data)


class OverdueDrills(DrillView):
    ordering = ("overdue_at", "pk")

    @extend_schema(responses=shapes.DrillScheduleSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The runs whose last drill with a verdict is longer ago than their schedule allows."""
        return self.page(
            self.visible(schedules.overdue_schedules()), shapes.DrillScheduleSerializer
        )


class RunBisections(DrillView):
    @extend_schema(responses=shapes.BisectionSerializer(many=True))
    def get(self, request: Request, run: str) -> Response:
        """The run's bisections, newest first."""
        found = Bisection.objects.filter(run=self.run_named(run)).select_related("run")
        return self.page(found, shapes.BisectionSerializer)

    @extend_schema(
        request=shapes.NewBisection,
        responses={200: shapes.BisectionSerializer, 202: shapes.BisectionSerializer},
    )
    def post(self, request: Request, run: str) -> Response:
        """Search the run's lineage for the first checkpoint that does not replay."""
        body = self.body(shapes.NewBisection)
        bisection, new = start_bisection(self.run_named(run), actor=self.actor, **body)
        return Response(shapes.BisectionSerializer(bisection).data, 202 if new else 200)


class OneBisection(DrillView):
    @extend_schema(responses=shapes.BisectionSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """A bisection. `failed` means that it found a checkpoint that does not replay."""
        return Response(shapes.BisectionSerializer(self.bisection_with(id)).data)


class CancelBisection(DrillView):
    @extend_schema(request=None, responses=shapes.BisectionSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Stop a bisection and the drill that it is running."""
        bisection = self.bisection_with(id)
        cancel_bisection(bisection, actor=self.actor)
        return Response(shapes.BisectionSerializer(bisection).data)
