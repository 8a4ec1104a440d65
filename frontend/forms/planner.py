import math
from typing import Any

from django import forms

from frontend.forms.fields import TypedDuration
from trainkeep.reliability import DAY, HOUR

# The range of each slider. A value outside it can still be typed.
_SLIDERS = {
    "gpus": (8, 262_144),
    "node_mtbf": (5 * DAY, 2000 * DAY),
    "save": (0.5, 1800),
    "recovery": (30, 6 * HOUR),
}


class PlannerForm(forms.Form):
    gpus = forms.IntegerField(label="GPUs")
    node_mtbf = TypedDuration(label="Node MTBF")
    save = TypedDuration(label="A save blocks for")
    recovery = TypedDuration(label="Recovery time")
    gpus_per_node = forms.IntegerField(label="GPUs per node")
    objective = forms.FloatField(label="ETTR objective (%)", min_value=0, max_value=100)
    repair = TypedDuration(label="Repair time", required=False)
    interval = TypedDuration(label="Save every", required=False, help_text="Empty takes Daly's.")
    time_limit = TypedDuration(label="Job time limit")
    requeue = TypedDuration(label="Wait for new nodes", help_text="With no spare left in the job.")

    def clean_objective(self) -> float:
        return self.cleaned_data["objective"] / 100

    @property
    def sliders(self) -> list[dict[str, Any]]:
        """Each on a logarithmic scale, as the values span orders of magnitude."""
        return [
            {
                "field": self[name],
                "min": math.log2(low),
                "max": math.log2(high),
                "value": math.log2(min(max(self.cleaned_data.get(name) or low, low), high)),
            }
            for name, (low, high) in _SLIDERS.items()
        ]

    @property
    def others(self) -> list[forms.BoundField]:
        return [bound for bound in self if bound.name not in _SLIDERS]
