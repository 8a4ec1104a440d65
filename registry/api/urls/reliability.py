"""The routes of reliability metrics and game days."""

from django.urls import path

from registry.api import game_days, reliability, report, spans

urlpatterns = [
    path("game-days/", game_days.GameDays.as_view()),
    path("game-days/<uuid:id>/", game_days.OneGameDay.as_view()),
    path("game-days/<uuid:id>/scenarios/<str:kind>/inject/", game_days.InjectScenario.as_view()),
    path("game-days/<uuid:id>/scenarios/<str:kind>/score/", game_days.ScoreScenario.as_view()),
    path("game-days/<uuid:id>/finish/", game_days.FinishGameDay.as_view()),
    path("game-days/<uuid:id>/cancel/", game_days.CancelGameDay.as_view()),
    path("incidents/<uuid:id>/game-day/", game_days.MarkIncident.as_view()),
    path("fleets/<str:fleet>/reliability/", reliability.FleetReliability.as_view()),
    path("fleets/<str:fleet>/report/", report.Report.as_view()),
    path("fleets/<str:fleet>/report.md", report.ReportMarkdown.as_view()),
    path("fleets/<str:fleet>/report.csv", report.ReportCsv.as_view()),
    path("fleets/<str:fleet>/report/send/", report.SendReport.as_view()),
    path("fleets/<str:fleet>/spans/", spans.Spans.as_view()),
    path("fleets/<str:fleet>/spans/<str:id>/", spans.OneSpan.as_view()),
    path("fleets/<str:fleet>/spares/", reliability.FleetSpares.as_view()),
    path("fleets/<str:fleet>/ettr/", reliability.FleetEttr.as_view()),
    path("fleets/<str:fleet>/audit/", reliability.FleetAudit.as_view()),
    path("nodes/<str:node>/reliability/", reliability.NodeReliability.as_view()),
    path("runs/<str:run>/ettr/", reliability.RunEttr.as_view()),
    path("runs/<str:run>/interval/", reliability.RunInterval.as_view()),
    path("runs/<str:run>/audit/", reliability.RunAudit.as_view()),
    path("plan/", reliability.Plan.as_view()),
]
