from typing import Any

from django import forms

from frontend.forms.fields import optional_choice
from registry.drills import routing
from registry.drills.training_nodes import Test
from registry.models.drill import Drill, DrillStatus
from trainkeep.drill.mode import INJECTION_TARGETS


class DrillFilters(forms.Form):
    run = forms.CharField(required=False)
    kind = optional_choice(Drill.Kind.choices)
    status = optional_choice(DrillStatus.choices)


class TrainingNodeFilters(forms.Form):
    never = optional_choice(Test.choices, label="Has never had")
    fleet = forms.CharField(required=False)


class RecipeForm(forms.Form):
    recipe = forms.CharField(
        required=False,
        widget=forms.Select,
        help_text="A training command from a worker's trainkeep.toml.",
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.workers = routing.drill_workers()
        offered = {name for worker in self.workers for name in worker.recipes}
        # The present one stays on offer while its worker is down, or saving would drop it.
        names = sorted({*offered, self.initial.get("recipe", "")} - {""})
        blank = "The run's own" if names else "No live worker has a recipe"
        self.fields["recipe"].widget.choices = [("", blank), *((name, name) for name in names)]


class DrillForm(RecipeForm):
    kind = forms.ChoiceField(choices=Drill.Kind.choices)
    inject = optional_choice(
        [(target, f"Flip a bit: {target}") for target in INJECTION_TARGETS],
        "None",
        label="Injected fault",
        help_text="Only to test a double-run. It is recorded on the result.",
    )

    field_order = ["kind"]


class ScheduleForm(RecipeForm):
    every_days = forms.IntegerField(
        label="Drill every (days)", help_text="0 turns drills off, and double-runs with them."
    )
    double_run_every_days = forms.IntegerField(
        label="Double-run every (days)", help_text="0 turns only double-runs off."
    )
    sample = forms.IntegerField(label="Checkpoints drawn from each tier")
