from typing import Any

from django.db import migrations

_RENAMED = {"figures": "refresh_metrics", "figures_due": "metrics_due"}


def rename_jobs(apps: Any, schema_editor: Any) -> None:
    for old, new in _RENAMED.items():
        apps.get_model("core", "Job").objects.filter(kind=old).update(kind=new)


class Migration(migrations.Migration):
    dependencies = [("core", "0001_move_models")]

    operations = [migrations.RunPython(rename_jobs, migrations.RunPython.noop)]
