from django import forms

from frontend.forms.fields import Text, TypedDuration, TypedTime, optional_choice
from kb.models.budget import Budget
from kb.models.fleet import Node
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


class NodeFilters(forms.Form):
    q = forms.CharField(label="Name contains", required=False, widget=forms.SearchInput)
    fleet = forms.CharField(required=False)
    state = optional_choice(Node.State.choices)
    rack = forms.CharField(required=False)
    switch = forms.CharField(required=False)


class NodeStateForm(forms.Form):
    state = forms.ChoiceField(choices=Node.State.choices)
    reason = Text(2, max_length=2000)


class NodeCheckForm(forms.Form):
    passed = forms.TypedChoiceField(
        label="Result", choices=[("yes", "Passed"), ("no", "Failed")], coerce="yes".__eq__
    )
    summary = Text(2, label="What was tested", max_length=2000)
    checked_at = TypedTime(label="When", help_text="Empty is now.")


class SwapForm(forms.Form):
    node = forms.CharField(label="Node to take out")
    spare = forms.CharField(
        label="Spare to put in",
        required=False,
        help_text="Leave empty to use the ready spare that has waited longest.",
        widget=forms.TextInput({"list": "suggestions"}),
    )

    def clean_spare(self) -> str | None:
        return self.cleaned_data["spare"] or None
