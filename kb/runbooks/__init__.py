"""What to do about each cause: a text that ships with trainkeep, until a team edits it."""

import functools
from importlib import resources

import tomllib
from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import OuterRef, Subquery

from kb.models.runbook import Runbook
from trainkeep.causes import CAUSES
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.text import check_text


def runbook_for(cause: str) -> Runbook:
    """The revision in force. One step is on each line of its text."""
    if cause not in CAUSES:
        raise ValidationError({"cause": f"Must be one of: {', '.join(CAUSES)}."})
    return Runbook.objects.filter(cause=cause).order_by("-version").first() or _shipped(cause)


def all_runbooks() -> list[Runbook]:
    newest = Runbook.objects.filter(cause=OuterRef("cause")).order_by("-version")
    edited = {
        one.cause: one for one in Runbook.objects.filter(id=Subquery(newest.values("id")[:1]))
    }
    return [edited.get(cause) or _shipped(cause) for cause in CAUSES]


def save_runbook(cause: str, text: str, *, actor: str, version: int | None = None) -> Runbook:
    """Add a revision; earlier ones are kept. A blank text brings back the one that ships.

    With the `version` that the editor saw, a revision that someone saved since raises Conflict.
    """
    current = runbook_for(cause)
    text = check_text(text, "text").replace("\r\n", "\n").strip() or _shipped(cause).text
    if text == current.text:
        return current
    if version in (None, current.version):
        try:
            with transaction.atomic():
                return Runbook.objects.create(
                    cause=cause, version=current.version + 1, text=text, author=actor
                )
        except IntegrityError:
            current = runbook_for(cause)
    raise Conflict(
        f"{current.author or 'Someone'} saved version {current.version} while you were editing. "
        "Nothing was saved. Compare the two, then send yours again."
    )


def _shipped(cause: str) -> Runbook:
    return Runbook(cause=cause, version=0, text=_shipped_texts()[cause], saved_at=None)


@functools.cache
def _shipped_texts() -> dict[str, str]:
    steps = tomllib.loads(resources.files(__name__).joinpath("steps.toml").read_text("utf-8"))
    return {
        cause: "\n".join(f"{number}. {step}" for number, step in enumerate(steps[cause], 1))
        for cause in CAUSES
    }
