from django import forms

from frontend.forms.fields import EncodingName, optional_choice
from registry.importers import FORMATS, Options


class ImportForm(forms.Form):
    file = forms.FileField()
    fleet = forms.CharField(required=False, help_text="The fleet is created if it does not exist.")
    nodes = forms.IntegerField(label="Nodes in the fleet", required=False)
    start = forms.CharField(label="Its history starts", required=False, help_text="A date.")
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

    def __init__(self, format: str, **options: object) -> None:
        super().__init__(**options)  # type: ignore[arg-type]
        wanted = ("file", *FORMATS[format].options)
        self.fields = {name: field for name, field in self.fields.items() if name in wanted}

    def options(self) -> Options:
        return Options(**{name: one for name, one in self.cleaned_data.items() if name != "file"})
