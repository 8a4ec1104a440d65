"""Masking a text or a JSON value."""

import json
from functools import lru_cache
from typing import Any, TypeVar

from django.core.exceptions import ValidationError

from trainkeep.diagnose.secrets import MASK, mask_secrets, replace_secrets
from trainkeep_site.core.masking.notice import note_masked

Value = TypeVar("Value")


def masked(value: Value, field: str) -> Value:
    """A text or a JSON value without its secrets. If it had any, the writer is told of `field`."""
    if not value:
        return value
    try:
        result: Value = _masked(value, "")
    except RecursionError:
        raise ValidationError({field: "It is nested too deeply."}) from None
    if result == value:
        return value
    note_masked(field)
    return result


def masked_pattern(pattern: str) -> str:
    """A regular expression may well spell `password=`, so only whole tokens are taken out."""
    result = replace_secrets(pattern, lambda _: r"\S+", only_tokens=True)
    if result != pattern:
        note_masked("pattern")
    return result


def _masked(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        # Kubernetes lists an environment as [{"name": ..., "value": ...}].
        names = {"value": value["name"]} if isinstance(value.get("name"), str) else {}
        return {
            _masked(key, ""): _masked(one, names.get(key, str(key))) for key, one in value.items()
        }
    if isinstance(value, list | tuple):
        # In a command line, an option names the word after it.
        options = (one if isinstance(one, str) and one.startswith("--") else name for one in value)
        items = [_masked(one, key) for one, key in zip(value, [name, *options], strict=False)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    return (_masked_word if len(value) + len(name) < 100 else _masked_text)(value, name)


def _masked_text(value: str, name: str) -> str:
    text = mask_secrets(value)
    if not name:
        return text
    setting = f"{mask_secrets(name)}={json.dumps(text, ensure_ascii=False)}"
    return text if mask_secrets(setting) == setting else MASK


# The records of an import repeat the same few keys and values.
_masked_word = lru_cache(maxsize=4_096)(_masked_text)
