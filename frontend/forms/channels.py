from typing import Any

from django import forms

from kb.notifications import EVENTS
from kb.notifications.transports import TRANSPORTS

_TARGET = "A webhook's URL, e-mail addresses, or PagerDuty's integration key."


class Patterns(forms.CharField):
    """Names with commas between them."""

    def __init__(self, label: str) -> None:
        hint = "With commas between them; * stands for any text. Empty for all."
        super().__init__(label=label, required=False, help_text=hint)

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> Any:
        return [name.strip() for name in super().clean(value).split(",") if name.strip()]


class ChannelForm(forms.Form):
    name = forms.CharField(max_length=200)
    target = forms.CharField(
        label="Send to",
        required=False,
        help_text=f"{_TARGET} Leave empty to keep the current value.",
    )
    severity = forms.ChoiceField(
        required=False,
        choices=[
            ("", "The default: critical for PagerDuty, else everything"),
            ("info", "Everything"),
            ("warning", "Warning and critical"),
            ("critical", "Only critical: what needs a person now"),
        ],
    )
    fleets = Patterns("Only these fleets")
    runs = Patterns("Only these runs")
    events = forms.MultipleChoiceField(
        label="Only these events (none ticked sends every alert)",
        choices=EVENTS,
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    enabled = forms.BooleanField(required=False, initial=True)


class NewChannelForm(ChannelForm):
    kind = forms.ChoiceField(choices=[(kind, each.label) for kind, each in TRANSPORTS.items()])
    target = forms.CharField(label="Send to", help_text=_TARGET)

    field_order = ["name", "kind"]
