"""Release 1.0 marked a scenario's incidents with only a note, and kept the marks if cancelled."""

from datetime import timedelta
from typing import Any

from django.db import migrations
from django.db.models import Q


def fill(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    marked = apps.get_model("kb", "Incident")._base_manager.using(alias).filter(game_day=True)
    claims = apps.get_model("registry", "Claim").objects.using(alias)
    scenarios = apps.get_model("registry", "Scenario").objects.using(alias)
    for scenario in scenarios.exclude(injected_at=None).order_by("injected_at"):
        day, began = scenario.game_day, scenario.injected_at
        window = (began, min(filter(None, [began + timedelta(hours=6), scenario.scored_at])))
        own = marked.filter(
            Q(run=day.run_id) | Q(node_links__node__name=scenario.node),
            Q(detected_at__range=window) | Q(detected_at=None, created_at__range=window),
            timeline__text__startswith=f"Part of the game day “{day.title}” (",
            claim=None,
        )
        keys = set(own.values_list("pk", flat=True))
        if scenario.status == "cancelled":
            marked.filter(pk__in=keys).update(game_day=False)
        else:
            claims.bulk_create(
                claims.model(incident_id=key, scenario=scenario, marked=True) for key in keys
            )


def forget_metrics(apps: Any, schema_editor: Any) -> None:
    """They counted these incidents otherwise, and unobserved time. Workers compute them again."""
    snapshots = apps.get_model("registry", "FleetSnapshot").objects
    snapshots.using(schema_editor.connection.alias).all().delete()


class Migration(migrations.Migration):
    dependencies = [("registry", "0021_game_day_claims")]
    operations = [
        migrations.RunPython(fill, migrations.RunPython.noop),
        migrations.RunPython(forget_metrics, migrations.RunPython.noop),
    ]
