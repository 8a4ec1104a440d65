"""Mask the secrets that release 1.0 stored."""

from django.db import migrations

from trainkeep_site.core.masking.stored import mask_columns

_FREE_TEXT = {
    "Attempt": ["environment"],
    "Checkpoint": ["metadata"],
    "Copy": ["detail"],
    "Hold": ["reason"],
    "Bisection": ["summary"],
    "Drill": ["summary", "result"],
    "DrillRun": ["fingerprint", "log"],
    "RunPolicy": ["override_reason"],
    "AcceptedFinding": ["reason"],
    "RunEvent": ["text"],
}


class Migration(migrations.Migration):
    dependencies = [("registry", "0007_fill_retention_facts")]
    operations = [
        migrations.RunPython(mask_columns("registry", _FREE_TEXT), migrations.RunPython.noop),
    ]
