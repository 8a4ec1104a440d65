"""Mask the secrets that release 1.0 stored."""

import hashlib
import logging
from typing import Any

from django.core.exceptions import ValidationError
from django.db import migrations

from trainkeep_site.core.masking.files import masked_file
from trainkeep_site.core.masking.stored import mask_columns
from trainkeep_site.core.masking.values import masked, masked_pattern

_FREE_TEXT = {
    "NodeEvent": ["reason", "command_output"],
    "NodeCheck": ["summary", "details"],
    "Run": ["description"],
    "Incident": ["title", "root_cause", "recovery_action", "advice", "details"],
    "TimelineEntry": ["text", "changes"],
    "Alert": ["labels"],
    "Evidence": ["title", "marks"],
    "Job": ["note"],
    "Notification": ["title", "text", "data"],
    "Delivery": ["error"],
    "Runbook": ["text"],
    "UserSignature": ["advice"],
}


def mask_evidence(apps: Any, editor: Any) -> None:
    """Evidence that had a secret gets the digest and the size of what it now holds."""
    evidence = apps.get_model("kb", "Evidence").objects.using(editor.connection.alias)
    files = apps.get_model("kb", "EvidenceFile").objects.using(editor.connection.alias)
    for key, kind in list(evidence.values_list("pk", "kind")):
        if kind == "file":
            before = bytes(files.get(pk=key).content)
            try:
                after = masked_file(before)
            except ValidationError as error:
                logging.getLogger(__name__).warning("evidence %s: %s", key, error.messages[0])
                continue
            if after == before:
                continue
            files.filter(pk=key).update(content=after)
        else:
            name = "url" if kind == "link" else "text"
            stored = evidence.values_list(name, flat=True).get(pk=key)
            if (text := masked(stored, name)) == stored:
                continue
            evidence.filter(pk=key).update(**{name: text})
            after = text.encode()
        digest = f"sha256:{hashlib.sha256(after).hexdigest()}"
        evidence.filter(pk=key).update(size=len(after), digest=digest)


def mask_patterns(apps: Any, editor: Any) -> None:
    signatures = apps.get_model("kb", "UserSignature").objects.using(editor.connection.alias)
    for key, pattern in list(signatures.values_list("pk", "pattern")):
        signatures.filter(pk=key).update(pattern=masked_pattern(pattern))


class Migration(migrations.Migration):
    dependencies = [("kb", "0004_incident_taint_facts")]
    operations = [
        migrations.RunPython(mask_columns("kb", _FREE_TEXT), migrations.RunPython.noop),
        migrations.RunPython(mask_evidence, migrations.RunPython.noop),
        migrations.RunPython(mask_patterns, migrations.RunPython.noop),
    ]
