"""Takes over models from `workers`, with the tables that it made."""

import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("workers", "0003_move_models"),
        ("kb", "0007_move_models"),
        ("registry", "0010_allow_quarantined_nodes"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name="Change",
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
                        ("fleet_id", models.BigIntegerField(db_index=True)),
                        ("run_id", models.BigIntegerField(null=True)),
                        ("outages", models.BooleanField()),
                    ],
                    options={
                        "db_table": "workers_change",
                    },
                ),
                migrations.CreateModel(
                    name="RunSnapshot",
                    fields=[
                        (
                            "run",
                            models.OneToOneField(
                                on_delete=django.db.models.deletion.CASCADE,
                                primary_key=True,
                                related_name="snapshot",
                                serialize=False,
                                to="kb.run",
                            ),
                        ),
                        ("computed_at", models.DateTimeField()),
                        ("basis", models.CharField(max_length=32)),
                        ("settled", models.BooleanField()),
                        ("under_way", models.BooleanField()),
                        ("ettr", models.FloatField(null=True)),
                        ("figures", models.JSONField()),
                        ("interval", models.JSONField()),
                        ("tally", models.JSONField()),
                    ],
                    options={
                        "db_table": "workers_runsnapshot",
                    },
                ),
                migrations.CreateModel(
                    name="GameDay",
                    fields=[
                        (
                            "id",
                            models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False),
                        ),
                        ("request_digest", models.CharField(blank=True, max_length=32)),
                        ("title", models.CharField(max_length=200)),
                        ("notes", models.TextField(blank=True)),
                        (
                            "status",
                            models.CharField(
                                choices=[
                                    ("planned", "Planned"),
                                    ("running", "Running"),
                                    ("passed", "Passed"),
                                    ("failed", "Failed"),
                                    ("cancelled", "Cancelled"),
                                ],
                                default="planned",
                                max_length=10,
                            ),
                        ),
                        ("planned_for", models.DateTimeField()),
                        ("finished_at", models.DateTimeField(null=True)),
                        ("weights_match", models.BooleanField(null=True)),
                        ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                        ("created_by", models.CharField(max_length=200)),
                        (
                            "fleet",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="game_days",
                                to="kb.fleet",
                            ),
                        ),
                        (
                            "run",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="game_days",
                                to="kb.run",
                            ),
                        ),
                    ],
                    options={
                        "db_table": "workers_gameday",
                    },
                ),
                migrations.CreateModel(
                    name="Swap",
                    fields=[
                        (
                            "id",
                            models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False),
                        ),
                        ("request_digest", models.CharField(blank=True, max_length=32)),
                        ("at", models.DateTimeField(default=django.utils.timezone.now)),
                        ("actor", models.CharField(max_length=200)),
                        (
                            "fleet",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="swaps",
                                to="kb.fleet",
                            ),
                        ),
                        (
                            "incident",
                            models.ForeignKey(
                                null=True,
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="swaps",
                                to="kb.incident",
                            ),
                        ),
                        (
                            "node",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="+",
                                to="kb.node",
                            ),
                        ),
                        (
                            "spare",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="+",
                                to="kb.node",
                            ),
                        ),
                    ],
                    options={
                        "db_table": "workers_swap",
                    },
                ),
                migrations.CreateModel(
                    name="FleetSnapshot",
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
                        (
                            "part",
                            models.CharField(
                                choices=[
                                    ("reliability", "Reliability"),
                                    ("nodes", "Nodes"),
                                    ("spares", "Spares"),
                                    ("ettr", "Ettr"),
                                    ("audit", "Audit"),
                                ],
                                max_length=12,
                            ),
                        ),
                        ("computed_at", models.DateTimeField()),
                        ("compute_seconds", models.FloatField()),
                        ("basis", models.CharField(max_length=32)),
                        ("data", models.JSONField()),
                        (
                            "fleet",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="snapshots",
                                to="kb.fleet",
                            ),
                        ),
                    ],
                    options={
                        "db_table": "workers_fleetsnapshot",
                        "constraints": [
                            models.UniqueConstraint(
                                fields=("fleet", "part"), name="one_snapshot_per_part"
                            )
                        ],
                    },
                ),
                migrations.CreateModel(
                    name="Scenario",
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
                        (
                            "kind",
                            models.CharField(
                                choices=[
                                    ("kill_node", "Kill a node"),
                                    ("cut_link", "Cut a link"),
                                    ("slow_node", "Slow a node"),
                                    ("inject_sdc", "Inject silent data corruption"),
                                ],
                                max_length=12,
                            ),
                        ),
                        (
                            "status",
                            models.CharField(
                                choices=[
                                    ("planned", "Planned"),
                                    ("running", "Running"),
                                    ("passed", "Passed"),
                                    ("failed", "Failed"),
                                    ("cancelled", "Cancelled"),
                                ],
                                default="planned",
                                max_length=10,
                            ),
                        ),
                        ("node", models.CharField(blank=True, max_length=200)),
                        ("injected_at", models.DateTimeField(null=True)),
                        ("injected_by", models.CharField(blank=True, max_length=200)),
                        ("by_command", models.BooleanField(default=False)),
                        ("command_output", models.TextField(blank=True)),
                        ("detection_seconds", models.FloatField(null=True)),
                        ("detection_budget_seconds", models.FloatField(null=True)),
                        ("recovery_seconds", models.FloatField(null=True)),
                        ("recovery_budget_seconds", models.FloatField(null=True)),
                        ("rollback_correct", models.BooleanField(null=True)),
                        ("rollback_detail", models.TextField(blank=True)),
                        ("problems", models.JSONField(default=list)),
                        ("scored_at", models.DateTimeField(null=True)),
                        (
                            "game_day",
                            models.ForeignKey(
                                on_delete=django.db.models.deletion.CASCADE,
                                related_name="scenarios",
                                to="registry.gameday",
                            ),
                        ),
                        (
                            "incident",
                            models.ForeignKey(
                                null=True,
                                on_delete=django.db.models.deletion.SET_NULL,
                                related_name="scenarios",
                                to="kb.incident",
                            ),
                        ),
                    ],
                    options={
                        "db_table": "workers_scenario",
                        "ordering": ["id"],
                        "constraints": [
                            models.UniqueConstraint(
                                fields=("game_day", "kind"), name="scenario_once_a_day"
                            )
                        ],
                    },
                ),
            ]
        )
    ]
