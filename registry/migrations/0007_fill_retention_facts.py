from typing import Any

from django.db import migrations

from registry.checkpoints.contents import algorithm_of


def fill_facts(apps: Any, schema_editor: Any) -> None:
    checkpoints = apps.get_model("registry", "Checkpoint").objects
    manifests = apps.get_model("registry", "Manifest").objects
    # A list of files can take megabytes, so few are read at a time.
    rows = manifests.values_list("checkpoint", "files", "profile__has_optimizer")
    for key, files, has_optimizer in rows.iterator(chunk_size=20):
        checkpoints.filter(id=key).update(
            contents_algorithm=algorithm_of(files), has_optimizer=has_optimizer
        )


class Migration(migrations.Migration):
    dependencies = [("registry", "0006_retention_dates")]

    operations = [migrations.RunPython(fill_facts, migrations.RunPython.noop)]
