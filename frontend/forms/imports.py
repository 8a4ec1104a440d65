from typing import Any

from django import forms

from frontend.forms.fields import EncodingName, optional_choice
from registry.importers import FORMATS, Options


class _Columns(forms.MultipleChoiceField):
    """The `HEADING=FIELD` of each column that was mapped by hand, in the last preview."""

    def clean(self, value: Any) -> list[str]:
        return [pair for pair in self.to_python(value) if pair]


class ImportForm(forms.Form):
    file = forms.FileField()
    fleet = forms.CharField(required=False, help_text="The fleet is created if it does not exist.")
    nodes = forms.IntegerField(label="Nodes in the fleet", required=False)
    start = forms.CharField(
        label="It covers the time from", required=False, help_text="By default its first event."
    )
    end = forms.CharField(
        label="Up to", required=False, help_text="By default its last event. A date is included."
    )
    sheet = forms.CharField(
        label="Sheet of a workbook", required=False, help_text="By default the one with the table."
    )
    zone = forms.CharField(
        label="Time zone",
        required=False,
        help_text="The zone of times that have none, such as Europe/Paris. Leave empty for UTC.",
    )
    dates = optional_choice(
        [("day-first", "1 February"), ("month-first", "2 January")],
        "Tell from the file",
        label="01/02/2024 means",
    )
    encoding = EncodingName(
        help_text="If empty, a table's encoding is detected and other files are read as UTF-8."
    )
    runs = optional_choice([("name", "The same job name")], "The same job id", label="One run is")
    node = forms.CharField(label="The node whose log it is", required=False)
    boot = forms.CharField(
        label="When it booted",
        required=False,
        help_text="Needed if the log's times are seconds since boot.",
    )
    column = _Columns(label="Columns", required=False, widget=forms.MultipleHiddenInput)
    replace = forms.IntegerField(label="Replaces", required=False, widget=forms.HiddenInput)

    def __init__(self, format: str, **options: object) -> None:
        super().__init__(**options)  # type: ignore[arg-type]
        wanted = ("file", "replace", *FORMATS[format].options)
        self.fields = {name: field for name, field in self.fields.items() if name in wanted}

    def options(self) -> Options:
        given = self.cleaned_data.items()
        return Options(**{name: one for name, one in given if name not in ("file", "replace")})
