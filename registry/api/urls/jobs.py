"""The routes that training jobs and their scheduler report to."""

from django.urls import path

from registry.api import attempts, copies, resume_checks, slurm, starts, supervision, telemetry

urlpatterns = [
    path("runs/<str:run>/attempts/", attempts.Attempts.as_view()),
    path("runs/<str:run>/attempts/<uuid:id>/", attempts.OneAttempt.as_view()),
    path(
        "runs/<str:run>/attempts/<uuid:id>/resume-check/",
        resume_checks.AttemptResumeCheck.as_view(),
    ),
    path("checkpoints/<uuid:id>/copies/", copies.Copies.as_view()),
    path("checkpoints/<uuid:id>/copies/<uuid:copy>/report/", copies.Report.as_view()),
    path("runs/<str:run>/rotated/", copies.Rotated.as_view()),
    path("runs/<str:run>/start-check/", starts.CheckStart.as_view()),
    path("runs/<str:run>/standing/", supervision.RunStanding.as_view()),
    path("runs/<str:run>/decisions/", supervision.Decisions.as_view()),
    path("clusters/<str:cluster>/", slurm.OneCluster.as_view()),
    path("clusters/<str:cluster>/jobs/", slurm.Jobs.as_view()),
    path("clusters/<str:cluster>/other-jobs/", slurm.OtherJobs.as_view()),
    path("clusters/<str:cluster>/outages/", slurm.Outages.as_view()),
    path("runs/<str:run>/telemetry/", telemetry.Telemetry.as_view()),
]
