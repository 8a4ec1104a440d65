import json
import uuid

import torch

from kb.models.fleet import Node
from kb.models.incident import Incident
from tests.support.server import trainkeep
from trainkeep.drill import screening

SOUND = {"matmul float32": "aa", "sum float32": "bb"}
WRONG = {**SOUND, "matmul float32": "ab"}


def report(api, node, digests=SOUND, model="H100", **fields):
    device = {"device": "cuda:0", "fingerprint": {"device": model}, "digests": digests, **fields}
    answer = api.post(f"/api/v1/nodes/{node}/selfchecks/", {"devices": [device]})
    assert answer.status_code == 201, answer.json()
    return answer.json()["passed"]


def record(name):
    node = Node.objects.get(name=name)
    return node.state, [check.passed for check in node.checks.order_by("id")]


def test_the_odd_device_out_is_quarantined_even_if_it_came_first(api):
    assert [report(api, "bad", WRONG), report(api, "a")] == [None, None]
    assert not Incident.objects.exists()
    assert report(api, "b") is True
    assert (record("a"), record("bad")) == (("in_service", [True]), ("quarantined", [False]))
    assert "matmul float32" in Incident.objects.get(cause="sdc").root_cause


def test_a_device_is_no_peer_of_itself_or_of_another_model(api):
    assert [report(api, "a"), report(api, "a"), report(api, "b")] == [None, None, True]
    assert report(api, "c", WRONG, model="A100") is None


def test_uncorrected_ecc_errors_fail_a_device_and_corrected_ones_do_not(api):
    assert report(api, "a", ecc={"corrected": 12, "uncorrected": 0}) is None
    assert report(api, "b", ecc={"corrected": 0, "uncorrected": 1}) is False
    assert Incident.objects.get().cause == "gpu_memory"


def test_a_report_sent_twice_counts_once_and_a_bad_one_not_at_all(api):
    device = {"device": "cpu", "fingerprint": {}, "digests": SOUND}
    body = {"id": uuid.uuid4(), "devices": [device]}
    assert [api.post("/api/v1/nodes/a/selfchecks/", body).status_code for _ in "12"] == [201, 200]
    assert api.post("/api/v1/nodes/a/selfchecks/", {"devices": []}).status_code == 400
    assert api.post("/api/v1/nodes/-x/selfchecks/", {"devices": [device]}).status_code == 400
    assert record("a")[1] == [None]


def test_memory_that_drops_a_bit_is_noticed_without_a_peer(monkeypatch):
    write = torch.Tensor.__setitem__

    def stuck(tensor, where, value):
        write(tensor, where, value)
        tensor.numpy()[5] |= 4

    assert screening._wrong_words(1 << 20, torch.device("cpu")) == 0
    monkeypatch.setattr(torch.Tensor, "__setitem__", stuck)
    assert screening._wrong_words(1 << 20, torch.device("cpu")) == 2


def test_the_command_compares_nodes_through_the_server(server):
    def check(node, *options):
        arguments = ("selfcheck", "--device=cpu", "--rounds=2", "--memory=8", "--json", *options)
        done = trainkeep(*arguments, "--node", node, env=server.env, check=False)
        (device,) = json.loads(done.stdout)["devices"]
        return done.returncode, device["passed"]

    assert check("screened-1")[0] == 0
    assert check("screened-2") == (0, True)
    assert check("screened-3", "--inject") == (1, False)
    assert server.get("nodes/screened-3/").json()["state"] == "in_service"
