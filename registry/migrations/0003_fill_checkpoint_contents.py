from typing import Any

from django.db import migrations

from registry.checkpoints.contents import contents_of


def fill_contents(apps: Any, schema_editor: Any) -> None:
    checkpoints = apps.get_model("registry", "Checkpoint").objects
    manifests = apps.get_model("registry", "Manifest").objects
    # A list of files can take megabytes, so few are read at a time.
    for key, files in manifests.values_list("checkpoint", "files").iterator(chunk_size=20):
        if contents := contents_of(files):
            checkpoints.filter(id=key).update(contents=contents)


class Migration(migrations.Migration):
    dependencies = [("registry", "0002_checkpoint_contents")]

    operations = [migrations.RunPython(fill_contents, migrations.RunPython.noop)]
