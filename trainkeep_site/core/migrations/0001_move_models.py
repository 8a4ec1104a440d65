"""Takes over models from `kb`, with the tables that it made."""

import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("kb", "0007_move_models"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name="Installation",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True,
                                primary_key=True,
                                serialize=False,
                                verbose_name="ID",
                            ),
                        ),
                        ("database_location", models.TextField(blank=True)),
                        ("restored_at", models.DateTimeField(null=True)),
                    ],
                    options={
                        "db_table": "kb_installation",
                    },
                ),
                migrations.CreateModel(
                    name="Worker",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True,
                                primary_key=True,
                                serialize=False,
                                verbose_name="ID",
                            ),
                        ),
                        ("name", models.CharField(max_length=250, unique=True)),
                        ("node", models.CharField(max_length=200)),
                        ("version", models.CharField(blank=True, max_length=50)),
                        ("queues", models.JSONField(default=list)),
                        ("slots", models.JSONField(default=dict)),
                        ("devices", models.JSONField(default=list)),
                        ("recipes", models.JSONField(default=list)),
                        ("started_at", models.DateTimeField(default=django.utils.timezone.now)),
                        ("last_seen_at", models.DateTimeField(default=django.utils.timezone.now)),
                    ],
                    options={
                        "db_table": "kb_worker",
                    },
                ),
                migrations.CreateModel(
                    name="Job",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True,
                                primary_key=True,
                                serialize=False,
                                verbose_name="ID",
                            ),
                        ),
                        ("kind", models.CharField(max_length=50)),
                        ("key", models.CharField(blank=True, max_length=200)),
                        ("payload", models.JSONField(default=dict)),
                        ("queue", models.CharField(default="default", max_length=50)),
                        ("needs", models.CharField(blank=True, max_length=300)),
                        ("priority", models.BigIntegerField(default=0)),
                        (
                            "state",
                            models.CharField(
                                choices=[
                                    ("queued", "Queued"),
                                    ("running", "Running"),
                                    ("done", "Done"),
                                    ("failed", "Failed"),
                                    ("cancelled", "Cancelled"),
                                ],
                                default="queued",
                                max_length=10,
                            ),
                        ),
                        ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                        ("run_after", models.DateTimeField(default=django.utils.timezone.now)),
                        ("started_at", models.DateTimeField(null=True)),
                        ("finished_at", models.DateTimeField(null=True)),
                        ("tries", models.PositiveIntegerField(default=0)),
                        ("crashes", models.PositiveIntegerField(default=0)),
                        ("worker", models.CharField(blank=True, max_length=250)),
                        ("lease_token", models.UUIDField(null=True)),
                        ("lease_until", models.DateTimeField(null=True)),
                        ("progress", models.FloatField(null=True)),
                        ("note", models.TextField(blank=True)),
                    ],
                    options={
                        "db_table": "kb_job",
                        "indexes": [
                            models.Index(
                                fields=["state", "queue", "-priority", "id"], name="job_next"
                            ),
                            models.Index(fields=["key", "kind", "state"], name="job_by_key"),
                            models.Index(fields=["worker", "state"], name="job_by_worker"),
                        ],
                        "constraints": [
                            models.UniqueConstraint(
                                condition=models.Q(("state", "queued")),
                                fields=("kind", "key"),
                                name="one_queued_job_per_key",
                            )
                        ],
                    },
                ),
            ]
        )
    ]
