from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("kb", "0004_incident_taint_facts"),
        ("registry", "0005_mark_derived_facts"),
    ]

    operations = [
        migrations.AddField(
            model_name="checkpoint",
            name="compacted",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="contents_algorithm",
            field=models.CharField(blank=True, max_length=13),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="has_optimizer",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="released",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="uncounted_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                fields=["step", "contents_algorithm"], name="checkpoint_by_algorithm"
            ),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("has_optimizer", True)), fields=["run"], name="checkpoint_full"
            ),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("released", True)), fields=["run"], name="checkpoint_released"
            ),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(
                condition=models.Q(("compacted", False), ("status", "deleted")),
                fields=["run"],
                name="checkpoint_uncompacted",
            ),
        ),
    ]
