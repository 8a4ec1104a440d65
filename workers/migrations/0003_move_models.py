"""These models now belong to `registry`. Their tables stay as they are."""

from django.db import migrations

_MODELS = ("Change", "FleetSnapshot", "RunSnapshot", "Scenario", "GameDay", "Swap")


class Migration(migrations.Migration):
    dependencies = [("workers", "0002_mask_stored_secrets")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.DeleteModel(name) for name in _MODELS]
        )
    ]
