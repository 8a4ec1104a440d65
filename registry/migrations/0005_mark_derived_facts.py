"""Tells what release 1.0 guessed from what was reported, and asks for taint to be derived anew."""

from typing import Any

from django.db import migrations
from django.db.models import F, Min
from django.utils import timezone


def mark_derived_facts(apps: Any, schema_editor: Any) -> None:
    attempts = apps.get_model("registry", "Attempt").objects
    checkpoints = apps.get_model("registry", "Checkpoint").objects
    incidents = apps.get_model("kb", "Incident").objects

    checkpoints.filter(attempt__implicit=True).update(attempt_inferred=True)
    ahead = checkpoints.filter(saved_at__gt=F("registered_at"))
    ahead.update(reported_saved_at=F("saved_at"))
    ahead.update(saved_at=F("registered_at"))

    # Release 1.0 did not record when an attempt was reported. It was before its first checkpoint.
    now = timezone.now()
    reported = attempts.filter(implicit=False).annotate(known_by=Min("checkpoints__registered_at"))
    for key, started_at, known_by in list(reported.values_list("id", "started_at", "known_by")):
        if started_at > (received_at := known_by or now):
            attempts.filter(id=key).update(reported_started_at=started_at, received_at=received_at)

    incidents.filter(source="alert").exclude(attempt_id=None).update(attempt_inferred=True)
    # A guard that was not armed gave an empty window, to taint nothing.
    harmless = incidents.filter(details__armed=False, suspect_since=F("suspect_until"))
    harmless.update(taints_nothing=True)

    # A fault that was injected into a drill or a self-check says nothing about its node.
    tests = incidents.filter(source__in=["double_run", "selfcheck"], game_day=True)
    injected = [
        key
        for key, details in tests.values_list("id", "details")
        if details.get("injection") or details.get("device", {}).get("injected")
    ]
    incidents.filter(id__in=injected).update(taints_nothing=True)
    apps.get_model("kb", "IncidentNode").objects.filter(incident__in=injected).update(holds=False)

    if injected or attempts.exists():
        apps.get_model("registry", "PendingDerivation").objects.create()


class Migration(migrations.Migration):
    dependencies = [("registry", "0004_reported_times_and_exposures")]

    operations = [migrations.RunPython(mark_derived_facts, migrations.RunPython.noop)]
