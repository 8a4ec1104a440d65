"""Add to the search index the ends of logs, attached text files, and words such as `xid79`."""

from typing import Any

from django.db import migrations
from django.db.models.functions import Left, Right

from kb.search.files import END_CHARACTERS, text_of_file
from kb.search.index import joined_terms
from trainkeep_site.core.batches import batched


def index_more(apps: Any, editor: Any) -> None:
    def rows(name: str) -> Any:
        return apps.get_model("kb", name)._base_manager.using(editor.connection.alias)

    for key in list(rows("EvidenceFile").values_list("pk", flat=True)):
        file = rows("EvidenceFile").filter(pk=key)
        file.update(searched_text=text_of_file(bytes(file.get().content)))

    for keys in batched(list(rows("IncidentTerms").values_list("incident", flat=True)), 50):
        incidents = rows("Incident").filter(id__in=keys)
        own = incidents.values_list("id", "title", "root_cause", "recovery_action")
        said = rows("TimelineEntry").filter(incident__in=keys, kind__in=["comment", "report"])
        ends = Right("text", END_CHARACTERS), "file__searched_text", Left("text", END_CHARACTERS)
        evidence = rows("Evidence").filter(incident__in=keys).values_list("incident", *ends)
        texts: dict[Any, list[str]] = {key: [] for key in keys}
        for key, *more in (*own, *said.values_list("incident", "text"), *evidence):
            texts[key] += filter(None, more)
        for row in rows("IncidentTerms").filter(incident__in=keys):
            terms = joined_terms(texts[row.incident_id], known=row.terms)
            if terms != row.terms:
                rows("IncidentTerms").filter(pk=row.pk).update(terms=terms)


class Migration(migrations.Migration):
    dependencies = [("kb", "0019_paging_and_owners")]
    operations = [migrations.RunPython(index_more, migrations.RunPython.noop)]
