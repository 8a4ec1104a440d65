import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("kb", "0004_incident_taint_facts"),
        ("registry", "0003_fill_checkpoint_contents"),
    ]

    operations = [
        migrations.CreateModel(
            name="Exposure",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("taints_from", models.DateTimeField(null=True)),
                ("lost_hours", models.FloatField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="PendingDerivation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
            ],
        ),
        migrations.RemoveField(
            model_name="attempt",
            name="exposed",
        ),
        migrations.RemoveField(
            model_name="taintscope",
            name="exposed_attempts",
        ),
        migrations.RemoveField(
            model_name="taintscope",
            name="inferred_from",
        ),
        migrations.AddField(
            model_name="attempt",
            name="clock_offset_seconds",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="attempt",
            name="received_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="attempt",
            name="reported_started_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="attempt_inferred",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="reported_saved_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="taintscope",
            name="automatic",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                fields=["attempt", "-step", "-saved_at"], name="checkpoint_by_lineage"
            ),
        ),
        migrations.AddField(
            model_name="exposure",
            name="attempt",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="exposures",
                to="registry.attempt",
            ),
        ),
        migrations.AddField(
            model_name="exposure",
            name="scope",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="exposures",
                to="registry.taintscope",
            ),
        ),
    ]
