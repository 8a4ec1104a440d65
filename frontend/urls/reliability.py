"""The pages of fleets, their metrics and game days."""

from django.urls import path

from frontend.views import fleets, game_days, planner, report, spans

urlpatterns = [
    path("fleets/", fleets.fleet_list, name="fleets"),
    path("add-fleet/", fleets.new_fleet, name="fleet-new"),
    path("fleets/<name>/", fleets.failures, name="fleet"),
    path("fleets/<name>/time-lost/", fleets.losses, name="fleet-losses"),
    path("fleets/<name>/settings/", fleets.edit_fleet, name="fleet-edit"),
    path("fleets/<name>/report/", report.report_page, name="fleet-report"),
    path("fleets/<name>/report/send/", report.send_report, name="report-send"),
    path("fleets/<name>/observed/", spans.state_span, name="span-new"),
    path("fleet-spans/<int:pk>/withdraw/", spans.withdraw_span, name="span-withdraw"),
    path("fleet-sizes/<int:pk>/withdraw/", fleets.withdraw_size, name="size-withdraw"),
    path("audit/", fleets.audit, name="audit"),
    path("audit/<name>/", fleets.audit, name="fleet-audit"),
    path("game-days/", game_days.game_day_list, name="game-days"),
    path("game-days/new/", game_days.plan, name="game-day-new"),
    path("game-days/<uuid:pk>/", game_days.game_day_page, name="game-day"),
    path("game-days/<uuid:pk>/finish/", game_days.finish, name="game-day-finish"),
    path("game-days/<uuid:pk>/cancel/", game_days.cancel, name="game-day-cancel"),
    path("game-days/scenarios/<int:pk>/inject/", game_days.inject, name="scenario-inject"),
    path("game-days/scenarios/<int:pk>/score/", game_days.score, name="scenario-score"),
    path("incidents/<uuid:pk>/game-day/mark/", game_days.mark, name="game-day-mark"),
    path("incidents/<uuid:pk>/game-day/unmark/", game_days.unmark, name="game-day-unmark"),
    path("planner/", planner.planner, name="planner"),
]
