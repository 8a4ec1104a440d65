from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("kb", "0007_move_models"),
    ]

    operations = [
        migrations.AlterField(
            model_name="channel",
            name="kind",
            field=models.CharField(max_length=10),
        ),
    ]
