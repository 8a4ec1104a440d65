from typing import Any

from django.db import migrations


def mark_cleared(apps: Any, schema_editor: Any) -> None:
    """These failures stood when they were found. Who lifted them is on their incidents."""
    drills = apps.get_model("registry", "Drill").objects.using(schema_editor.connection.alias)
    lifted = drills.filter(status="failed", standing=False, kind__in=["load", "resume"])
    lifted = lifted.exclude(code="bytes").exclude(result__has_key="accused")
    lifted.update(cleared="Cleared by an operator, or by a later drill that passed.")


class Migration(migrations.Migration):
    dependencies = [("registry", "0019_relocations_and_drill_notes")]

    operations = [migrations.RunPython(mark_cleared, migrations.RunPython.noop)]
