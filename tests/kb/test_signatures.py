"""Diagnosis over REST, and users' signatures."""

import gzip
import io
import uuid

import pytest

from kb import incidents, signatures
from kb.models.evidence import Evidence
from kb.models.fleet import Node
from tests.client.diagnose.cases import TIMEOUT

LINE = "[rank3]: 2025-01-01 10:00:00 rack agent: breaker 12 tripped (code 7) at /dev/pdu/4"
SIGNATURE = {"name": "Breaker tripped", "pattern": r"breaker \d+ tripped", "cause": "host"}


def log_incident(log):
    return incidents.create_incident(title="Crash", log=log, actor="test")[0]


def test_a_log_is_pasted_uploaded_or_sent_as_the_body(api_as):
    viewer, url = api_as("viewer"), "/api/v1/diagnose/"
    oom = "torch.OutOfMemoryError: CUDA out of memory\0"
    first, second = io.BytesIO(TIMEOUT.encode()), io.BytesIO(oom.encode("utf-16"))
    first.name, second.name = "rank0.log", "rank5.log"
    answers = [
        viewer.post(url, {"log": oom}).json(),
        viewer.post(url, gzip.compress(oom.encode()), content_type="application/gzip").json(),
        viewer.post(url, oom, content_type="application/x-www-form-urlencoded").json(),
        viewer.post(url, {"log": [first, second]}, format="multipart").json(),
    ]
    assert [answer["cause"] for answer in answers] == ["gpu_oom"] * 4
    assert (answers[3]["rank"], answers[3]["evidence"][0]["file"]) == (5, "rank5.log")
    assert "zone" in viewer.post(f"{url}?zone=Mars", {"log": oom}).json()["error"]["fields"]
    assert "log" in viewer.post(url, {}).json()["error"]["fields"]
    assert viewer.post(url, b"PK\x03\x04", content_type="application/zip").status_code == 400


def test_from_a_line_of_evidence_to_the_next_diagnosis(api, api_as):
    other = LINE.replace("12", "3").replace("rank3", "rank9").replace("/4", "/1")
    past = [log_incident(f"step 1 loss 2\n{line}\n{TIMEOUT}") for line in (LINE, other)]
    log_incident(LINE.replace("code 7", "code 8"))
    assert past[0].cause == "hang"

    tried = api.post("/api/v1/signatures/matches/", {"line": LINE}).json()
    assert tried["pattern"] == r"rack agent: breaker \d+ tripped \(code 7\) at \S+"
    assert [(match["incident"], match["line"], match["text"]) for match in tried["results"]] == [
        (str(past[1].id), 2, other),
        (str(past[0].id), 2, LINE),
    ]
    assert tried["complete"]

    body = {**SIGNATURE, "id": str(uuid.uuid4()), "incident": str(past[0].id), "advice": "Call."}
    assert api_as("trainer").post("/api/v1/signatures/", body).status_code == 403
    assert [api.post("/api/v1/signatures/", body).status_code for _ in "12"] == [201, 200]
    new = log_incident(f"{other}\n{TIMEOUT}")
    assert (new.cause, new.signature, new.advice) == ("host", "user:Breaker tripped", "Call.")

    url = f"/api/v1/signatures/{body['id']}/"
    assert api.patch(url, {"enabled": False}).status_code == 200
    assert signatures.diagnose_log(f"{other}\n{TIMEOUT}").cause == "hang"
    assert (api.delete(url).status_code, api.get(url).status_code) == (204, 404)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("pattern", r"(a)\1", "back-references"),
        ("pattern", "(x{99}){99}", "not valid RE2"),
        ("pattern", "a.{0,999}b", "too complex"),
        ("pattern", "a|", "every log"),
        ("name", "Taken", "already named"),
    ],
)
def test_a_bad_signature_is_refused(api, field, value, reason):
    api.post("/api/v1/signatures/", SIGNATURE | {"name": "Taken"})
    refused = api.post("/api/v1/signatures/", SIGNATURE | {field: value})
    assert reason in refused.json()["error"]["fields"][field][0]
    assert len(api.get("/api/v1/signatures/").json()["results"]) == 1


def test_a_search_says_when_it_stopped_early(db, monkeypatch):
    log_incident("a" * 50_000 + "!")
    assert signatures.matching_incidents("^(a+)+$") == signatures.Matches([], 1, True)
    monkeypatch.setattr(signatures.matching, "SEARCH_SECONDS", -1)
    assert not signatures.matching_incidents("a").complete


def test_a_stored_log_is_masked(db):
    log_incident("HF_TOKEN=abcdef123456\nValueError: HF_TOKEN=abcdef123456 is wrong")
    assert "abcdef" not in str(list(Evidence.objects.values()))


def test_only_a_sure_diagnosis_takes_a_node_out_of_service(api):
    logs = [
        f"gpu1 kernel: NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus.\n{TIMEOUT}",
        f"gpu2 kernel: mlx5_core 0000:5e:00.0 ib0: Link down\n{TIMEOUT}",
    ]
    answers = [api.post("/api/v1/diagnose/", {"log": log}).json() for log in logs]
    _, unsure = map(log_incident, logs)

    assert [(one["node"], one["sure"]) for one in answers] == [("gpu1", True), ("gpu2", False)]
    assert list(Node.objects.values_list("name", "state")) == [("gpu1", "suspect")]
    assert unsure.cause == "network"
    assert "points to gpu2" in unsure.advice


def test_an_unsure_diagnosis_quarantines_no_node_that_was_stated(db):
    guess = "Found 3 NaN-value memory elements\nsrun: error: gpu2: task 1: Exited with exit code 1"
    proof = "host=gpu1 Found 3 NaN-value memory elements"
    for node, log in (("gpu1", proof), ("gpu2", guess)):
        incidents.create_incident(title="Crash", nodes=[node], log=log, actor="test")

    states = dict(Node.objects.values_list("name", "state"))
    assert states == {"gpu1": "quarantined", "gpu2": "in_service"}


def test_an_exception_that_a_launcher_relays_is_offered_a_signature(db):
    lines = ["Traceback (most recent call last):", "ZorbleError: the frob is ajar"]
    found = [log_incident("".join(f"INFO [worker] {line}\n" for line in lines)) for _ in "12"]

    assert found[0].signature == "exception-relayed"
    assert [len(miss.incidents) for miss in signatures.recurring_misses()] == [2]
