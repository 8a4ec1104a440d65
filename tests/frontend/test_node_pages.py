"""The forms that name, place, swap, merge and remove nodes."""

import re

import pytest

from kb.fleet import nodes
from kb.fleet.inventory import ensure_fleet, ensure_nodes
from kb.models.fleet import Node
from kb.models.incident import Incident
from tests.kb.helpers import state_of


def box_in(answer):
    return re.search(r'name="make_nodes" value="(\w+)"', answer.text)[1]


@pytest.mark.parametrize(
    "address", ["/incidents/new/", "/fleets/default/spares/reserve/", "/place-nodes/"]
)
def test_a_form_asks_before_it_makes_a_node(web, address):
    ensure_nodes(["gpu017"], ensure_fleet())
    asked = web.post(address, {"title": "Fault", "nodes": "GPU17"})
    assert asked.status_code == 400 and "Did you mean gpu017?" in asked.text

    other = web.post(address, {"title": "Fault", "nodes": "gpu18", "make_nodes": box_in(asked)})
    assert other.status_code == 400 and Node.objects.count() == 1
    agreed = web.post(address, {"title": "Fault", "nodes": "gpu18", "make_nodes": box_in(other)})
    assert agreed.status_code == 302 and Node.objects.filter(name="gpu18").exists()


def test_a_slip_in_an_edit_leaves_the_quarantine_as_it_was(web, log_incident):
    address = f"/incidents/{log_incident(cause='sdc', nodes=['gpu017'])['id']}/edit/"
    form = web.get(address).context["form"]
    shown = {one.name: one.value() or "" for one in form}
    typed = shown | {f"initial-{name}": value for name, value in shown.items()} | {"nodes": "gpu17"}
    asked = web.post(address, typed)
    assert (asked.status_code, state_of("gpu017")) == (400, "quarantined")
    assert web.post(address, typed | {"make_nodes": box_in(asked)}).status_code == 302
    assert state_of("gpu17") == "quarantined"


def test_a_node_is_placed_swapped_merged_and_removed_from_its_page(web):
    *_, spare = ensure_nodes(["a", "a.local", "slip", "spare"], ensure_fleet())
    nodes.reserve(spare.fleet, ["spare"], actor="ana")
    nodes.record_check(spare, kind="manual", passed=True)

    web.post("/place-nodes/", {"nodes": "a", "rack": "r1", "switch": "leaf7"})
    web.post("/place-nodes/", {"nodes": "a", "switch": "-"})
    web.post("/nodes/a/swap/", {"reason": "Coolant leak"})
    web.post("/nodes/a.local/merge/", {"into": "a"})
    web.post("/nodes/slip/remove/")

    assert list(Node.objects.order_by("name").values_list("name", "state", "rack", "switch")) == [
        ("a", "in_repair", "r1", ""),
        ("spare", "in_service", "", ""),
    ]
    assert "Also named a.local" in web.get("/nodes/a.local/", follow=True).text
    assert "merge it into that" in web.post("/nodes/a/remove/").text
    assert Incident.objects.get().title == "a was sent to repair: Coolant leak"


def test_faults_on_one_switch_are_shown_together(web, api, log_incident):
    api.patch("/api/v1/nodes/", {"nodes": "n[1-3]", "switch": "leaf7"})
    first, beside, _ = (log_incident(nodes=[name]) for name in ("n1", "n2", "n9"))
    log_incident(nodes=["n3"], occurred_at="2025-01-01T00:00:00Z")
    rows = web.get(f"/incidents/{first['id']}/").context["beside"].rows
    assert [str(one.id) for one in rows] == [beside["id"]]
