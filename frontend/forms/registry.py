from django import forms

from frontend.forms.fields import MAX_INTEGER, Text, TypedDuration, TypedTime, optional_choice
from registry.models.checkpoint import Status
from registry.rules.retention import MIN_KEPT

MIB = 2**20


class RunFilters(forms.Form):
    q = forms.CharField(label="Name contains", required=False, widget=forms.SearchInput)
    fleet = forms.CharField(required=False)
    outcome = optional_choice(
        [("resume", "Yes"), ("unsafe", "No"), ("undecided", "Not known yet")],
        label="Safe checkpoint",
    )


class HistoryWindow(forms.Form):
    until = TypedTime()


class CheckpointFilters(forms.Form):
    run = forms.CharField(required=False)
    step = forms.IntegerField(required=False, min_value=0)
    status = optional_choice(Status.choices)
    only = optional_choice(
        [
            ("safe", "Safe"),
            ("tainted", "Tainted"),
            ("pinned", "Pinned"),
            ("drill_failed", "Failed a drill"),
        ],
        "All",
    )
    incident = forms.UUIDField(required=False, widget=forms.HiddenInput)

    def clean_step(self) -> int | None:
        step: int | None = self.cleaned_data["step"]
        if step is not None and not self.cleaned_data.get("run"):
            raise forms.ValidationError("Name the run too.")
        return step


class ReasonForm(forms.Form):
    reason = Text(required=True, max_length=2000, help_text="It is kept on the record.")


class PolicyForm(forms.Form):
    keep_last = forms.IntegerField(label="Keep the last", min_value=MIN_KEPT, max_value=100_000)
    keep_days = forms.IntegerField(
        label="Keep older ones for (days)",
        min_value=0,
        max_value=36_500,
        help_text="They are kept at growing intervals, since silent corruption is found days late.",
    )
    delete_enabled = forms.BooleanField(
        label="Delete the files that the plan drops", required=False
    )
    grace_seconds = TypedDuration(label="Grace before deleting")
    allow_quarantined_nodes = forms.BooleanField(
        label="Let jobs start on quarantined nodes",
        required=False,
        help_text="What they save on a node that is suspected of SDC is tainted.",
    )
    accept_pending = forms.BooleanField(
        label="Resume from a checkpoint that is not yet verified",
        required=False,
        help_text="Each rank then checks its shards as it loads.",
    )
    restore_bytes_per_second_per_node = forms.FloatField(
        label="Restore rate (MiB/s a node)", min_value=0, max_value=MIB, help_text="0 is unlimited."
    )
    restore_stagger_seconds = TypedDuration(label="Stagger restores over")

    def clean_grace_seconds(self) -> int:
        if self.cleaned_data["grace_seconds"] > MAX_INTEGER:
            raise forms.ValidationError("This is too long. To keep everything, turn deletion off.")
        return round(self.cleaned_data["grace_seconds"])

    def clean_restore_bytes_per_second_per_node(self) -> int:
        return round(self.cleaned_data["restore_bytes_per_second_per_node"] * MIB)
