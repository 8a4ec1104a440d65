"""Mask the secrets that release 1.0 stored."""

from django.db import migrations

from trainkeep_site.core.masking.stored import mask_columns

_FREE_TEXT = {
    "GameDay": ["title", "notes"],
    "Scenario": ["command_output", "rollback_detail", "problems"],
}


class Migration(migrations.Migration):
    dependencies = [("workers", "0001_initial")]
    operations = [
        migrations.RunPython(mask_columns("workers", _FREE_TEXT), migrations.RunPython.noop),
    ]
