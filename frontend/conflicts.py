"""Where two people changed one field, the second chooses: theirs, their own, or both."""

from collections.abc import Mapping

from django import forms
from django.http import QueryDict


def offer(form: forms.Form, theirs: Mapping[str, object], version: int) -> None:
    """Show the stored values beside those typed. Saving again then applies the choices."""
    form.data["version"] = str(version)  # type: ignore[index]
    for name, value in theirs.items():
        field = form.fields[name]
        can_join = isinstance(field.widget, forms.Textarea)
        vars(field)["conflict"] = {"theirs": _typed(value), "can_join": can_join}


def settled(posted: QueryDict, stored: Mapping[str, object]) -> QueryDict:
    """A copy of what was sent, with the choices applied. `stored` is as the fields show it."""
    data = posted.copy()
    for name, value in stored.items():
        choice, theirs = data.get(f"keep-{name}"), _typed(value)
        if choice == "theirs":
            data[name] = data[f"initial-{name}"] = theirs
        elif choice == "both":
            mine = posted.get(name, "").replace("\r\n", "\n").strip()
            data[name] = mine if theirs in mine else f"{theirs}\n\n{mine}"
    return data


def _typed(value: object) -> str:
    return "" if value is None else str(value)
