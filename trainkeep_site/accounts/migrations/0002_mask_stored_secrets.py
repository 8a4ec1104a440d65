"""Mask the secrets that release 1.0 stored."""

from django.db import migrations

from trainkeep_site.core.masking.stored import mask_columns

_FREE_TEXT = {
    "AuditEntry": ["actor", "target"],
}


class Migration(migrations.Migration):
    dependencies = [("accounts", "0001_initial")]
    operations = [
        migrations.RunPython(mask_columns("accounts", _FREE_TEXT), migrations.RunPython.noop),
    ]
