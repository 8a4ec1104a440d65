import re
from collections.abc import Callable
from typing import Any, TypeVar

from django import forms

from frontend.forms.fields import (
    MAX_INTEGER,
    Text,
    TypedDuration,
    TypedUntil,
    optional_choice,
)
from registry.checkpoints import listing
from registry.models.alias import Mode
from registry.models.checkpoint import Status
from registry.rules.retention import MIN_KEPT
from trainkeep_site.core.api.fields import MAX_STEP

MIB = 2**20
_STEPS = re.compile(r"([0-9]{1,16})?(?:(-|–|\.\.)([0-9]{1,16})?)?")
_Parsed = TypeVar("_Parsed")


class RunFilters(forms.Form):
    q = forms.CharField(label="Name contains", required=False, widget=forms.SearchInput)
    fleet = forms.CharField(required=False)
    outcome = optional_choice(
        [("resume", "Yes"), ("unsafe", "No"), ("undecided", "Not known yet")],
        label="Safe checkpoint",
    )
    archived = optional_choice([("only", "Only those"), ("all", "Shown")], "Hidden, unless named")


class HistoryWindow(forms.Form):
    until = TypedUntil()


class CheckpointFilters(forms.Form):
    run = forms.CharField(label="Run, or part of its name", required=False)
    step = forms.CharField(
        label="Steps",
        required=False,
        widget=forms.TextInput({"placeholder": "900, 100-500 or 100-"}),
    )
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
    metrics = forms.CharField(
        required=False, widget=forms.TextInput({"placeholder": "loss<2, accuracy>=0.9"})
    )
    ordering = forms.CharField(
        label="Sort by",
        required=False,
        widget=forms.TextInput({"placeholder": "loss, or -accuracy"}),
    )
    incident = forms.UUIDField(required=False, widget=forms.HiddenInput)

    def clean_step(self) -> tuple[int, int] | None:
        if not (text := re.sub(r"[\s,_]", "", self.cleaned_data["step"])):
            return None
        if not (found := _STEPS.fullmatch(text)):
            raise forms.ValidationError("Give a step, or a range such as 100-500 or 100-.")
        first, dash, last = found.groups()
        low = int(first or 0)
        high = int(last or MAX_STEP) if dash else low
        if low > high:
            raise forms.ValidationError("The range ends before it begins.")
        return low, high

    def clean_metrics(self) -> list[listing.Condition]:
        return _parsed(listing.parse_conditions, self.cleaned_data["metrics"])

    def clean_ordering(self) -> listing.Ordering | None:
        text = self.cleaned_data["ordering"]
        name = text.removeprefix("-").removeprefix("metrics.")
        sign = "-" if text.startswith("-") else ""
        return _parsed(listing.parse_ordering, f"{sign}metrics.{name}") if text else None


def _parsed(parse: Callable[[str], _Parsed], text: str) -> _Parsed:
    """A field's own check may not raise errors by field name, as services do."""
    try:
        return parse(text)
    except forms.ValidationError as error:
        raise forms.ValidationError(error.messages) from None


class AliasForm(forms.Form):
    alias = forms.CharField(help_text="Such as release. Letters, digits and . _ -")


class AliasRuleForm(AliasForm):
    metric = forms.CharField(widget=forms.TextInput({"list": "suggestions"}))
    mode = forms.ChoiceField(label="The best is the", choices=Mode.choices)


class RelocationForm(forms.Form):
    old_prefix = forms.CharField(label="They were under", max_length=4096)
    new_prefix = forms.CharField(
        label="They are now under",
        max_length=4096,
        help_text="A directory or an s3:// URI, within a storage root.",
    )


class DeletionForm(forms.Form):
    with_files = forms.BooleanField(label="Remove its checkpoints' files too", required=False)
    name = forms.CharField(label="Type the run's name to confirm")

    def __init__(self, run_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._run_name = run_name

    def clean_name(self) -> str:
        if self.cleaned_data["name"] != self._run_name:
            raise forms.ValidationError("This is not the run's name.")
        return self._run_name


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
    copy_to = forms.CharField(
        label="Copy checkpoints on to",
        required=False,
        max_length=700,
        help_text="An s3:// prefix within the storage roots. A copy counts once verified there.",
    )
    copy_every_seconds = TypedDuration(
        label="Least time between copies", required=False, help_text="0 copies each checkpoint."
    )
    copy_bytes_per_second = forms.FloatField(
        label="Copy rate (MiB/s)",
        required=False,
        min_value=0,
        max_value=MIB,
        help_text="0 is unlimited.",
    )
    copy_keep_last = forms.IntegerField(
        label="Keep the last copies there", required=False, min_value=1, max_value=10_000
    )

    def clean_copy_every_seconds(self) -> int | None:
        seconds = self.cleaned_data["copy_every_seconds"]
        if seconds and seconds > 365 * 86_400:
            raise forms.ValidationError("This is more than a year.")
        return None if seconds is None else round(seconds)

    def clean_copy_bytes_per_second(self) -> int | None:
        rate = self.cleaned_data["copy_bytes_per_second"]
        return None if rate is None else round(rate * MIB)

    def clean_grace_seconds(self) -> int:
        if self.cleaned_data["grace_seconds"] > MAX_INTEGER:
            raise forms.ValidationError("This is too long. To keep everything, turn deletion off.")
        return round(self.cleaned_data["grace_seconds"])

    def clean_restore_bytes_per_second_per_node(self) -> int:
        return round(self.cleaned_data["restore_bytes_per_second_per_node"] * MIB)
