from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("registry", "0011_move_models")]

    operations = [migrations.RenameField("RunSnapshot", "figures", "metrics")]
