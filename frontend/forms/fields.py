"""Fields that take times, durations and host lists as people type them."""

import re
import uuid
from datetime import datetime
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.urls import reverse_lazy
from django.utils import timezone

from frontend import formats
from kb.fleet.inventory import node_names
from trainkeep.diagnose.reading import LogError, find_encoding
from trainkeep.times import TimeError, parse_duration, parse_time, parse_until

# The largest whole number that every database column used here can hold.
MAX_INTEGER = 2**31 - 1


class TypedTime(forms.CharField):
    """`03:12`, `yesterday 23:10`, `10 min ago` or a full date, in the viewer's zone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"required": False, **options})

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        """Have the page show how the time is read while it is typed."""
        return super().widget_attrs(widget) | {"data-time-preview": reverse_lazy("time-preview")}

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, datetime):
            return value
        local = timezone.localtime(value)
        # In the hour that happens twice, the clock time alone would not read back.
        twice = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
        return formats.local_time(value) + (f" {local:%z}" if twice else "")

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return self.parse(text) if text else None
        except TimeError as error:
            raise ValidationError(f"{error}.") from None

    def parse(self, text: str) -> datetime:
        return parse_time(text, timezone.get_current_timezone())


class TypedUntil(TypedTime):
    """The end of a span. A day with no time is included whole."""

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return super().widget_attrs(widget) | {"data-until": True}

    def parse(self, text: str) -> datetime:
        return parse_until(text, timezone.get_current_timezone())


class TypedDuration(forms.CharField):
    """`30s`, `10 min` or `42d`, as seconds."""

    def prepare_value(self, value: Any) -> Any:
        if not isinstance(value, int | float):
            return value
        units = ((86_400, "d"), (3600, "h"), (60, "min"))
        unit, name = next(((u, n) for u, n in units if value and value % u == 0), (1, "s"))
        return f"{value / unit:.10g} {name}"

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return parse_duration(text) if text else None
        except TimeError as error:
            raise ValidationError(f"{error}.") from None


class EncodingName(forms.CharField):
    def __init__(self, **options: Any) -> None:
        widget = forms.TextInput({"placeholder": "gbk, shift_jis, cp1251", "spellcheck": "false"})
        super().__init__(**{"required": False, "widget": widget, **options})

    def validate(self, value: Any) -> None:
        try:
            find_encoding(value)
        except LogError as error:
            raise ValidationError(f"{error}.") from None


class HostList(forms.CharField):
    def __init__(self, **options: Any) -> None:
        widget = forms.TextInput({"placeholder": "gpu[001-004,17]", "spellcheck": "false"})
        super().__init__(**{"required": False, "widget": widget, **options})

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return node_names(text) if text else []
        except ValidationError as error:
            raise ValidationError(error.messages) from None


class Text(forms.CharField):
    """Several lines, with the browser's CRLF turned back into LF."""

    def __init__(self, rows: int = 3, code: bool = False, **options: Any) -> None:
        look = {"class": "code", "spellcheck": "false"} if code else {}
        widget = forms.Textarea({"rows": rows, **look})
        super().__init__(**{"required": False, "widget": widget, **options})

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")


def optional_choice(choices: Any, blank: str = "Any", **options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(choices=[("", blank), *choices], required=False, **options)


class _ManyFilesInput(forms.FileInput):
    allow_multiple_selected = True


class ManyFiles(forms.FileField):
    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, allow_empty_file=True, widget=_ManyFilesInput, **options)

    def clean(self, data: Any, initial: Any = None) -> list[Any]:
        return [forms.FileField.clean(self, one) for one in data or []]


def record_id(text: str) -> uuid.UUID:
    """The id in a pasted address."""
    if found := re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text, re.IGNORECASE):
        return uuid.UUID(found[0])
    raise ValidationError("Paste the address of its page, or its id.")
