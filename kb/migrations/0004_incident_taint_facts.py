from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("kb", "0003_installation"),
    ]

    operations = [
        migrations.AddField(
            model_name="incident",
            name="attempt_inferred",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="incident",
            name="limited_to_runs",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="taints_nothing",
            field=models.BooleanField(default=False),
        ),
    ]
