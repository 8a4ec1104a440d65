"""The observed spans were filled from it, and have taken its place."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("kb", "0021_spreads_and_merges")]
    operations = [migrations.RemoveField("fleet", "history_ends_at")]
