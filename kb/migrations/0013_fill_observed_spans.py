"""Give each import of release 1.0, which kept no record of them, the span that it covers."""

from datetime import timedelta
from typing import Any

from django.db import migrations

# The rows of one file were stamped one straight after another.
_SAME_IMPORT = timedelta(seconds=1)
_LABELS = {"infinitehbd": "An imported trace", "dmesg": "An imported kernel log"}


def _imports(incidents: Any) -> Any:
    """Each import's rows. A row that brought its own `created_at` cannot be placed in one."""
    trace: list[Any] = []
    files: list[list[Any]] = []
    columns = ("created_at", "occurred_at", "recovered_at", "version", "details__imported_from")
    for row in incidents.order_by("created_at").values_list(*columns, named=True).iterator():
        if row.details__imported_from == "infinitehbd":
            trace.append(row)
        elif row.details__imported_from == "sacct":
            continue  # Its jobs show what it covers.
        elif files and row.created_at - files[-1][-1].created_at <= _SAME_IMPORT:
            files[-1].append(row)
        else:
            files.append([row])
    return [rows for rows in files if len(rows) > 1] + ([trace] if trace else [])


def _last_event(row: Any) -> Any:
    """An end that somebody added later says nothing about what the file covered."""
    is_from_file = row.recovered_at and (row.version == 1 or row.details__imported_from)
    return max(row.occurred_at, row.recovered_at) if is_from_file else row.occurred_at


def fill(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    for fleet in apps.get_model("kb", "Fleet").objects.using(alias):
        sizes = list(fleet.sizes.values_list("since", flat=True))
        found = sorted(
            (
                min(row.occurred_at for row in rows),
                max(map(_last_event, rows)),
                _LABELS.get(rows[0].details__imported_from, "An imported table"),
            )
            for rows in _imports(fleet.incidents.filter(source="import"))
        )
        covered = None
        for number, (first, last, label) in enumerate(found, 1):
            if label == _LABELS["infinitehbd"] and fleet.history_ends_at:
                last = min(last, max(first, fleet.history_ends_at))
            # An import's `--start` was kept as the date of a size.
            starts = [at for at in sizes if at <= first and (covered is None or at > covered)]
            since, source = max(starts, default=first), f"earlier-import:{number}"
            fleet.spans.create(source=source, label=label, since=since, until=last)
            covered = max(last, covered or last)


class Migration(migrations.Migration):
    dependencies = [("kb", "0012_observed_spans")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
