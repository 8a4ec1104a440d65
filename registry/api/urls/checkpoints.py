"""The routes of runs, checkpoints and the resume point."""

from django.urls import path

from registry.api import aliases, checkpoints, descendants, housekeeping, resume, retention, runs

urlpatterns = [
    path("checkpoints/", checkpoints.Checkpoints.as_view()),
    path("checkpoints/<uuid:id>/", checkpoints.OneCheckpoint.as_view()),
    path("checkpoints/<uuid:id>/verify/", checkpoints.Verify.as_view()),
    path("checkpoints/<uuid:id>/accept/", checkpoints.Accept.as_view()),
    path("checkpoints/<uuid:id>/descendants/", descendants.Descendants.as_view()),
    path("runs/<str:run>/resume/", resume.ResumePoint.as_view()),
    path("runs/<str:run>/resume/override/", resume.Override.as_view()),
    path("incidents/<uuid:id>/taint/", resume.IncidentTaint.as_view()),
    path("incidents/<uuid:id>/taint/confirm/", resume.ConfirmTaint.as_view()),
    path("runs/", runs.Runs.as_view()),
    path("runs/<str:run>/", runs.OneRun.as_view()),
    path("runs/<str:run>/aliases/", aliases.Aliases.as_view()),
    path("runs/<str:run>/aliases/<str:alias>/", aliases.OneAlias.as_view()),
    path("runs/<str:run>/aliases/<str:alias>/history/", aliases.AliasHistory.as_view()),
    path("runs/<str:run>/policy/", runs.Policy.as_view()),
    path("runs/<str:run>/retention/", retention.Retention.as_view()),
    path("runs/<str:run>/retention/release-suspects/", retention.ReleaseSuspects.as_view()),
    path("runs/<str:run>/retention/spare/", retention.Spare.as_view()),
    path("runs/<str:run>/archive/", housekeeping.Archive.as_view()),
    path("runs/<str:run>/deletion/", housekeeping.Deletion.as_view()),
    path("runs/<str:run>/relocations/", housekeeping.Relocations.as_view()),
    path("runs/<str:run>/relocations/<uuid:id>/", housekeeping.OneRelocation.as_view()),
    path("runs/<str:run>/storage/", housekeeping.RunStorage.as_view()),
    path("storage/", housekeeping.Storage.as_view()),
    path("runs/<str:run>/events/", runs.Events.as_view()),
    path("runs/<str:run>/accepted-findings/<int:id>/", runs.OneAcceptance.as_view()),
]
