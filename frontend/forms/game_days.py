from django import forms

from frontend.forms.fields import Text, TypedTime
from registry.models.game_day import Scenario


class GameDayForm(forms.Form):
    run = forms.CharField(label="The run to break", widget=forms.TextInput({"list": "suggestions"}))
    throwaway = forms.BooleanField(
        label="It is a new run, started only for this",
        required=False,
        help_text="The whole run is then left out of the metrics.",
    )
    planned_for = TypedTime(label="When", help_text="Empty is now.")
    title = forms.CharField(required=False, max_length=200)
    scenarios = forms.MultipleChoiceField(
        choices=Scenario.Kind.choices,
        initial=Scenario.Kind.values,
        widget=forms.CheckboxSelectMultiple,
    )
    notes = Text(max_length=10_000)


class InjectionForm(forms.Form):
    node = forms.CharField()
    by_command = forms.BooleanField(
        label="Have a worker cause the fault with the configured command", required=False
    )
    at = TypedTime(label="Caused by hand at", help_text="Empty is now.")
