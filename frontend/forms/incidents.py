import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta, tzinfo
from itertools import chain
from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from frontend.formats import local_time
from frontend.forms.fields import (
    EncodingName,
    HostList,
    ManyFiles,
    Text,
    TypedTime,
    TypedUntil,
    optional_choice,
    record_id,
)
from frontend.forms.nodes import NamesNodes
from kb.assignments import possible_owners
from kb.fleet.budgets import TIMES
from kb.incidents.clocks import is_ahead
from kb.incidents.logs import MAX_LOG_BYTES
from kb.incidents.rules import MAX_TITLE_LENGTH, WINDOW
from kb.models.incident import Incident
from kb.signatures.diagnosing import decode_upload
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Drill
from trainkeep.causes import CAUSES
from trainkeep.times import TimeError, parse_zone
from trainkeep_site.core.config import config

_SECONDS = re.compile(r"\d:\d\d:\d\d")


class IncidentFilters(forms.Form):
    q = forms.CharField(
        label="Search",
        required=False,
        max_length=1000,
        widget=forms.SearchInput({"placeholder": "Titles, causes, logs, comments"}),
    )
    status = optional_choice([*Incident.Status.choices, ("all", "All")], "Open, resolved")
    cause = optional_choice(CAUSES.items())
    run = forms.CharField(required=False)
    node = forms.CharField(required=False)
    fleet = forms.CharField(required=False)
    kind = optional_choice(Incident.Kind.choices)
    source = optional_choice(Incident.Source.choices, label="Noticed by")
    since = TypedTime(widget=forms.TextInput({"placeholder": "7 days ago"}))
    until = TypedUntil()
    timeout_only = optional_choice([("yes", "Only by the timeout")], label="NCCL timeout")

    def clean_timeout_only(self) -> bool | None:
        return True if self.cleaned_data["timeout_only"] else None


class IncidentForm(NamesNodes):
    title = forms.CharField(max_length=MAX_TITLE_LENGTH)
    cause = forms.ChoiceField(choices=CAUSES, initial="unknown", required=False)
    kind = forms.ChoiceField(choices=Incident.Kind.choices, required=False)
    run = forms.CharField(required=False, widget=forms.TextInput({"list": "runs"}))
    nodes = HostList(label="Nodes at fault")
    occurred_at = TypedTime(label="Occurred")
    detected_at = TypedTime(label="Detected")
    localized_at = TypedTime(label="Localized")
    restarted_at = TypedTime(label="Restarted")
    recovered_at = TypedTime(label="Recovered")
    suspect_since = TypedTime(help_text="By default the last clean check, or the attempt's start.")
    suspect_until = TypedTime(help_text="By default until the node is cleared or the attempt ends.")
    taints_nothing = forms.BooleanField(label="It taints no checkpoint", required=False)
    root_cause = Text(2)
    recovery_action = Text(2, label="What was done")
    remedy = optional_choice(Incident.Remedy.choices, "Not yet known")
    timeout_only = forms.BooleanField(label="Only the NCCL timeout noticed it", required=False)

    @property
    def times(self) -> list[forms.BoundField]:
        return [self[name] for name in TIMES]

    @property
    def window(self) -> list[forms.BoundField]:
        return [self[name] for name in (*WINDOW, "taints_nothing")]

    def clean_cause(self) -> str:
        return self.cleaned_data["cause"] or "unknown"

    def clean_kind(self) -> str:
        return self.cleaned_data["kind"] or Incident.Kind.UNPLANNED

    def clean(self) -> None:
        super().clean()
        latest = None
        for name in TIMES:
            time = self.cleaned_data.get(name)
            if name not in self.changed_data:
                # The stored time, with the fraction of a second that the form does not show.
                time = self.initial.get(name)
            elif time and is_ahead(time) and self.cleaned_data.get("kind") != Incident.Kind.PLANNED:
                self.add_error(name, f"{local_time(time)} lies in the future. Check the zone.")
                continue
            elif time and latest and time < latest < time + self._precision(name):
                time = self.cleaned_data[name] = latest
            latest = time or latest
        opens = self.cleaned_data.get("suspect_since")
        if opens and "suspect_since" in self.changed_data and is_ahead(opens):
            self.add_error(
                "suspect_since", f"{local_time(opens)} lies in the future. Check the zone."
            )

    def _precision(self, name: str) -> timedelta:
        """`17:51` stands for all of that minute, so it is not before 17:51:06."""
        to_the_minute = not self.cleaned_data[name].second and not _SECONDS.search(self[name].data)
        return timedelta(seconds=60 if to_the_minute else 1)

    @contextmanager
    def in_its_own_words(self) -> Iterator[None]:
        """Have a refusal name times by their labels, and in the viewer's zone."""
        try:
            yield
        except ValidationError as error:
            for problem in chain.from_iterable(getattr(error, "error_dict", {}).values()):
                if problem.code == "out_of_order":
                    parts = problem.params
                    parts["other"] = f"“{self[parts['other']].label}”"
                    parts["when"] = local_time(parts["at"])
            raise


class NewIncidentForm(IncidentForm):
    log = Text(5, code=True, label="Paste a log", strip=False)
    log_files = ManyFiles(label="Or choose files: a job log, dmesg, or one file a rank")
    log_encoding = EncodingName(label="Encoding of the files, if it is not UTF-8")
    log_zone = forms.CharField(
        label="Zone of the log's times",
        required=False,
        max_length=100,
        initial=lambda: str(config().log_zone or "UTC"),
        widget=forms.TextInput({"list": "zones", "spellcheck": "false"}),
    )
    # Kept by the page's script: the fields that a log has filled in, and those that a person set.
    filled = forms.CharField(required=False, widget=forms.HiddenInput)
    typed = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.fields["log"].widget.attrs["autofocus"] = not self.is_bound

    def clean_log_zone(self) -> tzinfo:
        try:
            return parse_zone(self.cleaned_data["log_zone"] or config().log_zone)
        except TimeError as error:
            raise ValidationError(f"{error}.") from None

    def stated(self) -> dict[str, Any]:
        """What the form says of the incident itself."""
        values = {name: self.cleaned_data[name] for name in IncidentForm.base_fields}
        typed = values.keys() & self.cleaned_data["typed"].split()
        return values | {
            "left_empty": [n for n in typed if not values[n] or values[n] == "unknown"]
        }

    def logs(self) -> list[tuple[str, str | bytes]]:
        pasted = self.cleaned_data.get("log", "")
        encoding = self.cleaned_data.get("log_encoding", "")
        uploads = [
            (one.name, decode_upload(one.read(), encoding, MAX_LOG_BYTES))
            for one in self.cleaned_data.get("log_files", [])
        ]
        return [("Log", pasted), *uploads] if pasted.strip() else uploads


class EditIncidentForm(IncidentForm):
    version = forms.IntegerField(widget=forms.HiddenInput, min_value=0)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # What the editor first saw travels with the form, so that only their own changes are sent.
        for name, field in self.fields.items():
            field.show_hidden_initial = name != "version"

    def changes(self) -> dict[str, Any]:
        changed = {*self.changed_data, "version"} - {"make_nodes"}
        return {name: self.cleaned_data[name] for name in changed}


class CommentForm(forms.Form):
    text = Text(2, label="Comment", required=True)


class OwnerForm(forms.Form):
    def __init__(self, current: str, **options: Any) -> None:
        super().__init__(initial={"owner": current}, **options)
        names = {current, *possible_owners().values_list("username", flat=True)}
        choices = [(name, name or "Nobody") for name in sorted({"", *names})]
        self.fields["owner"] = forms.ChoiceField(choices=choices, required=False)


class DismissForm(forms.Form):
    reason = Text(2, max_length=2000)


class MergeForm(forms.Form):
    into = forms.CharField(
        label="The incident to keep",
        help_text="The incident's URL or id. Incidents from about the same time are suggested.",
        widget=forms.TextInput({"list": "suggestions"}),
    )

    def clean_into(self) -> Incident:
        found = Incident.objects.filter(pk=record_id(self.cleaned_data["into"])).first()
        if found is None:
            raise forms.ValidationError("No incident has this id.")
        return found


class SplitForm(forms.Form):
    nodes = HostList(required=True, label="Nodes that had another fault")
    title = forms.CharField(label="Its title", required=False, max_length=MAX_TITLE_LENGTH)


class EvidenceForm(forms.Form):
    log = Text(6, code=True, label="A log", strip=False, help_text="Tokens and keys are masked.")
    file = forms.FileField(label="A file", required=False)
    url = forms.CharField(label="A link", required=False)
    reference = forms.CharField(
        label="A checkpoint or a drill", required=False, help_text="Its address or id."
    )
    title = forms.CharField(label="Title of the log or link", required=False)

    def clean_reference(self) -> Checkpoint | Drill | None:
        if not (text := self.cleaned_data["reference"]):
            return None
        pk = record_id(text)
        found = Checkpoint.objects.filter(pk=pk).first() or Drill.objects.filter(pk=pk).first()
        if found is None:
            raise forms.ValidationError("No checkpoint or drill has this id.")
        return found

    def clean(self) -> None:
        given = [self.cleaned_data.get(name) for name in ("log", "file", "url", "reference")]
        if not any(given) and not self.errors:
            raise forms.ValidationError("Give a log, a file, a link, a checkpoint or a drill.")
