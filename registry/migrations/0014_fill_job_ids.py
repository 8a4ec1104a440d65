from typing import Any

from django.db import migrations
from django.db.models import F, Q

from registry.slurm.jobs import ids_in


def fill_facts(apps: Any, schema_editor: Any) -> None:
    attempts = apps.get_model("registry", "Attempt").objects
    reported = attempts.exclude(environment__has_key="imported_from").exclude(reason="lost")
    reported.update(reported_reason=F("reason"), reported_ended_at=F("ended_at"))
    in_slurm = Q(environment__has_key="slurm_job_id") | Q(environment__has_key="imported_from")
    for key, environment in list(attempts.filter(in_slurm).values_list("id", "environment")):
        attempts.filter(id=key).update(**ids_in(environment))


class Migration(migrations.Migration):
    dependencies = [("registry", "0013_slurm_allocations")]

    operations = [migrations.RunPython(fill_facts, migrations.RunPython.noop)]
