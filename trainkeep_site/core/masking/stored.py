"""For migrations: masking what is already in the database."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainkeep_site.core.batches import batched
from trainkeep_site.core.masking.values import masked


def mask_columns(app: str, columns: Mapping[str, Iterable[str]]) -> Callable[[Any, Any], None]:
    """A function for `RunPython` that masks these fields of these models."""

    def run(apps: Any, editor: Any) -> None:
        for model_name, names in columns.items():
            rows = apps.get_model(app, model_name).objects.using(editor.connection.alias)
            for batch in batched(list(rows.values_list("pk", flat=True))):
                for row in rows.filter(pk__in=batch).values("pk", *names):
                    key = row.pop("pk")
                    if changes := _changes(rows.model, row):
                        rows.filter(pk=key).update(**changes)

    return run


def _changes(model: Any, row: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for name, value in row.items():
        if (result := masked(value, name)) != value:
            limit = model._meta.get_field(name).max_length
            changes[name] = result[:limit] if limit else result
    return changes
