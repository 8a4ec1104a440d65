import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("kb", "0014_imports"),
        ("registry", "0015_run_event_key"),
    ]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="import_batch",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="kb.importbatch",
            ),
        ),
    ]
