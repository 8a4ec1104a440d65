import re

import pytest
from django.test import Client
from django.utils import timezone

from kb.fleet.nodes import record_check, set_state
from kb.models.fleet import Node
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Drill
from registry.nodes import merge_nodes
from tests.kb.helpers import ok
from trainkeep_site.accounts.users import create_user

TRAINED = ["doubled", "drilled", "gone", "screened", "undecided", "untested"]


@pytest.fixture
def nodes(api, settings, tmp_path):
    settings.STORAGE_ROOTS = [str(tmp_path)]
    for _ in range(2):
        ok(api.post("/api/v1/runs/llama/attempts/", {"nodes": TRAINED}), 201)
    ok(api.post("/api/v1/incidents/", {"title": "Fan", "nodes": ["idle", "old-name"]}), 201)
    ok(api.post("/api/v1/checkpoints/", {"run": "llama", "step": 1, "uri": f"{tmp_path}/1"}), 201)
    found, checkpoint = Node.objects.in_bulk(field_name="name"), Checkpoint.objects.get()
    for name, kind, passed in [
        ("doubled", "double_run", True),
        ("screened", "selfcheck", False),
        ("undecided", "selfcheck", None),
        ("untested", "manual", True),
    ]:
        record_check(found[name], kind=kind, passed=passed)
    for name, kind, status in [
        ("old-name", "resume", "passed"),
        ("undecided", "load", "inconclusive"),
        ("undecided", "double_run", "passed"),  # On one device, with no witness to confirm it.
    ]:
        drill = Drill(run=checkpoint.run, checkpoint=checkpoint, kind=kind, status=status)
        drill.finished_at = timezone.now()
        drill.save()
        drill.runs.create(number=1, worker="w", device="cpu", nodes=[name])
    merge_nodes(found["old-name"], into=found["drilled"], actor="test")
    set_state(found["gone"], "retired", actor="test")


def test_the_api_lists_the_training_nodes_that_never_had_each_test(nodes, api, api_as):
    def names(query):
        return [each["name"] for each in ok(api.get(f"/api/v1/drills/nodes/?{query}"))["results"]]

    assert names("never=any") == ["undecided", "untested"]
    assert names("never=double_run") == ["drilled", "screened", "undecided", "untested"]
    assert names("never=drill") == ["doubled", "screened", "undecided", "untested"]
    assert names("never=selfcheck") == ["doubled", "drilled", "undecided", "untested"]
    assert names("fleet=other") == []
    first = ok(api.get("/api/v1/drills/nodes/?limit=3"))
    assert [
        [key for key in row if key.endswith("_at") and row[key]] for row in first["results"]
    ] == [["last_started_at", f"last_{test}_at"] for test in ("double_run", "drill", "selfcheck")]
    assert [row["name"] for row in ok(api.get(first["next"]))["results"]] == TRAINED[-2:]
    assert api.get("/api/v1/drills/nodes/?never=manual").status_code == 400
    assert api_as("viewer", runs=["other"]).get("/api/v1/drills/nodes/").status_code == 403


def test_the_pages_say_so_too(nodes):
    web = Client()
    web.force_login(create_user(username="reader", role="viewer", password=None, actor="test"))

    page = web.get("/drills/nodes/?never=any").text

    assert "4 of 5 training nodes</a> have never had a double-run" in page
    assert re.findall(r'href="/nodes/([\w-]+)/"', page) == ["undecided", "untested"]
    told = [
        "never had" in web.get(f"/nodes/{name}/").text for name in ("untested", "doubled", "idle")
    ]
    assert told == [True, False, False]
