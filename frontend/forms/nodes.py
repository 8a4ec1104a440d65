"""The forms that name nodes, and those of the pages of nodes and spares."""

from typing import Any

from django import forms

from frontend.forms.fields import HostList, Text, TypedTime, optional_choice
from kb.fleet import inventory
from kb.models.fleet import Fleet, Node
from trainkeep import hostlist
from trainkeep_site.core.idempotency import request_digest
from trainkeep_site.core.names import MAX_NAME_LENGTH


class NamesNodes(forms.Form):
    """A form with a field `nodes`, which asks before a name in it makes a new node."""

    def clean(self) -> None:
        super().clean()
        unknown = inventory.unknown_nodes(self.cleaned_data.get("nodes", []))
        if not unknown:
            return
        # The answer holds for these names alone, so that a second slip is asked about too.
        question = request_digest({"nodes": sorted(unknown)})
        listed = hostlist.compress(unknown)[:200]
        self.fields["make_nodes"] = forms.BooleanField(
            label=f"Add {listed} to the nodes",
            required=False,
            widget=forms.CheckboxInput({"value": question}, lambda _: self._agreed(question)),
        )
        names = [name for name in self.fields if name != "make_nodes"]
        self.order_fields([*names[: names.index("nodes") + 1], "make_nodes"])
        if not self._agreed(question):
            meant = " or ".join(inventory.similar_names(unknown[0]))
            hint = f"Did you mean {meant}?" if meant else "Check the spelling."
            self.add_error(
                "nodes", f"No node is named {listed}. {hint} If it is new, tick the box."
            )

    def _agreed(self, question: str) -> bool:
        return self.data.get("make_nodes") == question


class NewFleetForm(NamesNodes):
    fleet = forms.CharField(label="Name")
    nodes = HostList(help_text="Optional. Their number becomes the fleet's size.")


class ReserveForm(NamesNodes):
    nodes = HostList(required=True, help_text="A spare is ready once it passes a self-check.")


class PlaceForm(NamesNodes):
    nodes = HostList(required=True)
    fleet = forms.ModelChoiceField(
        Fleet.objects.order_by("name"),
        to_field_name="name",
        required=False,
        empty_label="Leave them where they are",
        label="Move to the fleet",
    )
    with_history = forms.BooleanField(
        label="They were always in it: bring along their incidents that stopped no run",
        required=False,
    )
    rack = forms.CharField(required=False, max_length=MAX_NAME_LENGTH)
    switch = forms.CharField(
        required=False,
        max_length=MAX_NAME_LENGTH,
        help_text="Empty leaves the rack or the switch as it is, and a single - takes it away.",
    )

    def clean_rack(self) -> str | None:
        return _place(self.cleaned_data["rack"])

    def clean_switch(self) -> str | None:
        return _place(self.cleaned_data["switch"])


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


class SwapOutForm(SwapForm):
    node: Any = None
    reason = Text(2, label="What is wrong with it", max_length=2000)


class MergeNodeForm(forms.Form):
    into = forms.CharField(
        label="The node to keep",
        max_length=MAX_NAME_LENGTH,
        help_text="Keep the name by which the scheduler knows the machine.",
    )

    def clean_into(self) -> Node:
        if found := inventory.find_node(self.cleaned_data["into"]):
            return found
        raise forms.ValidationError(f"No node is named {self.cleaned_data['into']}.")


def _place(typed: str) -> str | None:
    return "" if typed == "-" else typed or None
