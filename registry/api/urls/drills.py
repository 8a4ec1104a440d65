"""The routes of drills and witnesses."""

from django.urls import path

from registry.api import drills, training_nodes, witnesses

urlpatterns = [
    path("checkpoints/<uuid:id>/drills/", drills.CheckpointDrills.as_view()),
    path("checkpoints/<uuid:id>/drills/clear/", drills.ClearFailedDrill.as_view()),
    path("drills/", drills.Drills.as_view()),
    path("drills/nodes/", training_nodes.TrainingNodeList.as_view()),
    path("drills/overdue/", drills.OverdueDrills.as_view()),
    path("drills/<uuid:id>/", drills.OneDrill.as_view()),
    path("drills/<uuid:id>/cancel/", drills.CancelDrill.as_view()),
    path("recipes/", drills.Recipes.as_view()),
    path("runs/<str:run>/drill-schedule/", drills.RunDrillSchedule.as_view()),
    path("runs/<str:run>/bisections/", drills.RunBisections.as_view()),
    path("bisections/<uuid:id>/", drills.OneBisection.as_view()),
    path("bisections/<uuid:id>/cancel/", drills.CancelBisection.as_view()),
    path("checkpoints/<uuid:id>/witness/", witnesses.CheckpointWitness.as_view()),
]
