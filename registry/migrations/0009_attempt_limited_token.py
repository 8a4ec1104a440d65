from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0008_mask_stored_secrets"),
    ]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="limited_token",
            field=models.BooleanField(default=False),
        ),
    ]
