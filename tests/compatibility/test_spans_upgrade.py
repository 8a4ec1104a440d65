"""What release 1.0 imported gets its spans, and what its cancelled game days hid counts again."""

from datetime import UTC, datetime, timedelta
from importlib import import_module
from types import SimpleNamespace

from django.apps import apps
from django.db import connection

from kb.fleet.inventory import ensure_fleet, ensure_run
from kb.models.incident import Incident

EDITOR = SimpleNamespace(connection=connection)


def day(month, number):
    return datetime(2025, month, number, tzinfo=UTC)


def test_each_earlier_import_gets_its_own_span(db):
    fleet = ensure_fleet("lab")
    fleet.sizes.create(since=day(1, 1), nodes=10)
    sheets = {day(6, 1): (day(1, 3), day(1, 24)), day(6, 2): (day(3, 5), day(3, 20))}
    for imported_at, rows in sheets.items():
        for number, at in enumerate(rows):
            fleet.incidents.create(
                source="import",
                occurred_at=at,
                recovered_at=at + timedelta(days=1),
                created_at=imported_at + timedelta(milliseconds=number),
            )
    fleet.incidents.create(source="manual", occurred_at=day(7, 1))

    import_module("kb.migrations.0013_fill_observed_spans").fill(apps, EDITOR)

    spans = list(fleet.spans.order_by("since").values_list("since", "until"))
    assert spans == [(day(1, 1), day(1, 25)), (day(3, 5), day(3, 21))]


def test_only_a_game_day_that_was_held_keeps_its_incidents(db):
    run = ensure_run("llm", ensure_fleet("lab"))
    for status, at in (("cancelled", day(1, 1)), ("passed", day(2, 1))):
        game_day = run.game_days.create(fleet=run.fleet, title="Q1", status=status, planned_for=at)
        game_day.scenarios.create(kind="kill_node", status=status, node="n1", injected_at=at)
        times = {"occurred_at": at, "detected_at": at + timedelta(minutes=1)}
        incident = run.incidents.create(fleet=run.fleet, title=status, game_day=True, **times)
        incident.timeline.create(kind="note", text="Part of the game day “Q1” (Kill a node), so…")

    import_module("registry.migrations.0022_fill_game_day_claims").fill(apps, EDITOR)

    rows = Incident.objects.order_by("occurred_at").values_list("game_day", "claim__marked")
    assert list(rows) == [(False, None), (True, True)]
