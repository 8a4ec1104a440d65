"""Text on its way into a record or a sentence."""

import re
import unicodedata

from django.core.exceptions import ValidationError

from trainkeep_site.core.masking.values import masked

MAX_TEXT_LENGTH = 100_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def check_text(text: str, field: str, limit: int = MAX_TEXT_LENGTH, required: bool = False) -> str:
    if required and not text.strip():
        raise ValidationError({field: "This field may not be blank."})
    if len(text) > limit:
        raise ValidationError({field: f"At most {limit:,} characters."})
    if "\0" in text:
        raise ValidationError({field: "Null characters are not allowed."})
    return text


def clean_text(text: str, field: str, limit: int = MAX_TEXT_LENGTH, required: bool = False) -> str:
    """What somebody typed, checked, and without the colours and secrets pasted along with it."""
    plain = unicodedata.normalize("NFC", _COLOUR.sub("", text))
    return masked(check_text(plain, field, limit, required), field)[:limit]


def storable(text: str) -> str:
    """JSON can spell NULs and lone surrogates, which no database takes."""
    return text.replace("\0", "").encode(errors="replace").decode()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
