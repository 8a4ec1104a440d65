from django import forms

from frontend.forms.fields import TypedDuration, TypedTime, TypedUntil, optional_choice
from kb.models.budget import Budget
from trainkeep.causes import CAUSES


class FleetForm(forms.Form):
    gpus_per_node = forms.IntegerField(label="GPUs per node")
    ettr_objective = forms.FloatField(label="ETTR objective (%)", min_value=1, max_value=99.99)
    price_per_gpu_hour = forms.FloatField(
        label="Price of a GPU-hour",
        required=False,
        help_text="If set, losses are also shown in money.",
    )
    currency = forms.CharField(max_length=8)
    nodes = forms.IntegerField(
        label="New size, in nodes",
        required=False,
        help_text="Count those that never failed too. Empty leaves the size as it is.",
    )
    since = TypedTime(
        label="That size holds from",
        help_text="By default a first size covers all history, and a later one starts now.",
    )

    def clean_ettr_objective(self) -> float:
        return round(self.cleaned_data["ettr_objective"] / 100, 6)


class BudgetForm(forms.Form):
    phase = forms.ChoiceField(choices=Budget.Phase.choices)
    cause = optional_choice(CAUSES.items(), "Any cause without its own budget")
    seconds = TypedDuration(
        label="Budget",
        required=False,
        help_text="Such as 90s or 5 min. Empty restores the default.",
    )


class SpanForm(forms.Form):
    since = TypedTime(label="From", required=True)
    until = TypedUntil(label="Up to", help_text="A date is included. Empty if it goes on.")
    label = forms.CharField(label="Where the record comes from", required=False, max_length=200)
