from typing import Any

from django.db import migrations
from django.utils import timezone


def keep_cleared(apps: Any, schema_editor: Any) -> None:
    """A node that its job's recovery has released stays so, though the incident is edited."""
    links = apps.get_model("kb", "IncidentNode").objects.using(schema_editor.connection.alias)
    links.filter(
        cleared_at__isnull=False,
        cleared_by="",
        holds=True,
        incident__run__isnull=False,
        incident__cause__in=["gpu", "gpu_memory", "nvlink", "host", "network"],
    ).update(cleared_by="trainkeep (automatic)")


def undate_future_checks(apps: Any, schema_editor: Any) -> None:
    """Nobody knows when such a check was made. A failure still counts, and a pass does not."""
    checks = apps.get_model("kb", "NodeCheck").objects.using(schema_editor.connection.alias)
    now = timezone.now()
    for check in checks.filter(checked_at__gt=now):
        result = {True: "passed", False: "failed", None: "inconclusive"}[check.passed]
        said = f"Recorded as {result} on {check.checked_at:%Y-%m-%d %H:%M} UTC, a future time."
        check.summary = f"{check.summary} {said}".strip()
        check.checked_at, check.passed = now, None if check.passed else check.passed
        check.save()


class Migration(migrations.Migration):
    dependencies = [("kb", "0017_node_life")]

    operations = [
        migrations.RunPython(keep_cleared, migrations.RunPython.noop),
        migrations.RunPython(undate_future_checks, migrations.RunPython.noop),
    ]
