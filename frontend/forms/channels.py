from django import forms

from kb.notifications import EVENTS
from kb.notifications.transports import TRANSPORTS


class ChannelForm(forms.Form):
    name = forms.CharField(max_length=200)
    target = forms.CharField(
        label="Send to",
        required=False,
        help_text="A URL or e-mail addresses. Leave empty to keep the current value.",
    )
    events = forms.MultipleChoiceField(
        label="Only these events (none ticked sends all)",
        choices=EVENTS,
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    enabled = forms.BooleanField(required=False, initial=True)


class NewChannelForm(ChannelForm):
    kind = forms.ChoiceField(choices=[(kind, each.label) for kind, each in TRANSPORTS.items()])
    target = forms.CharField(label="Send to", help_text="A webhook's URL, or e-mail addresses.")

    field_order = ["name", "kind"]
