from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0009_attempt_limited_token"),
    ]

    operations = [
        migrations.AddField(
            model_name="runpolicy",
            name="allow_quarantined_nodes",
            field=models.BooleanField(default=False),
        ),
    ]
