"""Search, similar incidents, evidence, runbooks and postmortems."""

import gzip
import hashlib

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from markdown_it import MarkdownIt

from frontend.drawings.excerpt import whole_log
from kb.incidents import logs
from kb.models.evidence import Evidence
from kb.models.incident import Incident
from kb.search import fulltext
from kb.search.similar import similar_to
from registry.models.attempt import Attempt
from tests.kb.helpers import XID_79, at, listed, ok, refused, start_attempt, url
from trainkeep.causes import CAUSES

TOKEN = "hf_" + "a1B2" * 9


@pytest.mark.parametrize("many", [1, 2_000])
def test_search_finds_words_in_english_and_chinese(api, log_incident, monkeypatch, many):
    monkeypatch.setattr(fulltext, "_MANY", many)
    titles = {
        "bus": log_incident("Card lost", log=XID_79),
        "zh": log_incident("训练时GPU显存错误导致掉卡", recovery_action="更换节点"),
        "oom": log_incident("torch.OutOfMemoryError on Xid 790", nodes=["h100-rack3-07"]),
        "fr": log_incident("Câble réseau failures", run="llama-70b"),
    }
    ok(api.post(url(titles["fr"], "comments"), {"text": "The transceiver was dirty"}), 201)
    names = {incident["id"]: name for name, incident in titles.items()}
    expected = {
        "xid 79": ["bus"],
        "FALLEN bus": ["bus"],
        "gpu017": ["bus"],
        "掉卡": ["zh"],
        "显存": ["zh"],
        "卡": ["zh"],
        "显存错误 gpu": ["zh"],
        "ＧＰＵ　节点": ["zh"],
        "内存": [],
        "存显": [],
        "outofmemoryerror": ["oom"],
        "out of memory": ["oom"],
        "h100-rack3-07": ["oom"],
        "cable reseau failure": ["fr"],
        "llama-70b transcei": ["fr"],
        "xid": ["oom", "bus"],
        "xid cable": [],
        '"xid" (79)* -': ["bus"],
        "x'; OR NOT NEAR( :* & | \\": [],
        "%": [],
    }
    assert {q: [names[one["id"]] for one in listed(api, q=q)] for q in expected} == expected


def test_the_index_follows_edits_and_deletions(api, log_incident):
    incident = log_incident("Walrus")
    ok(api.patch(url(incident), {"title": "Penguin"}))
    assert (len(listed(api, q="walrus")), len(listed(api, q="penguin"))) == (0, 1)
    Incident.objects.all().delete()
    log_incident("Otter")
    assert listed(api, q="penguin") == []


def test_search_works_with_filters_and_pages(api, log_incident):
    for second in range(5):
        log_incident("Link flap", cause="network" if second else "gpu", occurred_at=at(second))
    first = ok(api.get("/api/v1/incidents/", {"q": "flap", "cause": "network", "limit": 3}))
    assert (len(first["results"]), len(ok(api.get(first["next"]))["results"])) == (3, 1)


def test_similar_incidents_lead_with_the_one_that_says_what_fixed_it(api, log_incident):
    log_incident("Card lost", log=XID_79, recovery_action="Reseated the riser", occurred_at=at(0))
    for second in range(1, 26):
        log_incident("Card lost", log=XID_79.replace("017", "005"), occurred_at=at(second))
    log_incident("Disk full", cause="storage")
    ok(api.post(url(log_incident("Card lost", log=XID_79), "dismiss"), {}))
    new = log_incident("Job died", log=XID_79.replace("017", "900"))

    similar = ok(api.get(url(new, "similar")))["results"]
    assert similar[0]["recovery_action"] == "Reseated the riser"
    assert "same signature" in similar[0]["reasons"]
    assert {one["title"] for one in similar} == {"Card lost"}


def test_words_alone_find_a_similar_incident(log_incident):
    for title in ("交换机光模块过热", "Tokenizer mismatch on resume", "Fan failure on a switch"):
        log_incident(title)
    for title, match in (
        ("光模块过热", "交换机光模块过热"),
        ("Tokenizer mismatch again", "Tokenizer"),
    ):
        (found,) = similar_to(Incident.objects.get(id=log_incident(title)["id"]))
        assert found.incident.title.startswith(match)


def test_a_log_fills_in_what_was_not_given_and_is_stored_masked(api, log_incident):
    incident = log_incident(log=f"export HF_TOKEN={TOKEN}\0\n{XID_79}")
    assert (incident["cause"], incident["nodes"]) == ("gpu", ["gpu017"])
    (evidence,) = ok(api.get(url(incident, "evidence")))["results"]
    content = b"".join(api.get(f"/api/v1/evidence/{evidence['id']}/content/").streaming_content)
    assert TOKEN.encode() not in content and XID_79.encode() in content
    assert evidence["digest"] == f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert (evidence["author"], evidence["marks"][0]["line"]) == ("admin", 2)
    assert listed(api, q=TOKEN) == []

    stated = log_incident(cause="host", nodes=["other"], log=XID_79)
    assert (stated["cause"], stated["nodes"]) == ("host", ["other"])
    assert log_incident(log="step 10 loss 2.3")["cause"] == "unknown"


@pytest.mark.parametrize("filler", ["waiting\n", "45%|####\r", "one long line "])
@pytest.mark.parametrize("cause", [XID_79, ""])
def test_of_a_long_log_the_first_cause_and_the_end_are_kept(
    api, log_incident, monkeypatch, cause, filler
):
    monkeypatch.setattr(logs, "MAX_EXCERPT_CHARACTERS", 5_000)
    log = "loading\n" * 3_000 + cause + filler * 3_000 + "the okapi left\n"
    incident = log_incident(log=log)

    evidence = Evidence.objects.get()
    assert 2_500 < len(evidence.text) < 5_050
    assert [one["id"] for one in listed(api, q="okapi")] == [incident["id"]]
    lines = {line.number: line.text for line in whole_log(evidence)}
    assert lines[max(lines)].endswith("the okapi left")
    if cause:
        assert lines[3_001] == XID_79[:-1]
    if "\r" not in filler:
        (match,) = ok(api.post("/api/v1/signatures/matches/", {"pattern": "okapi left"}))["results"]
        assert max(lines) == match["line"] == log.count("\n")


def test_files_links_and_checkpoints_are_evidence_too(api, log_incident):
    incident = log_incident()
    attempt = Attempt.objects.get(id=start_attempt(api))
    checkpoint = attempt.checkpoints.create(run=attempt.run, step=5, saved_at=at(0), uri="/c/5")

    def upload(name, content, **more):
        body = {"file": SimpleUploadedFile(name, content), **more}
        return ok(api.post(url(incident, "files"), body, format="multipart"), 201)

    picture = upload("plot.png", b"\x89PNG\0\xff")
    download = api.get(f"/api/v1/evidence/{picture['id']}/content/")
    assert b"".join(download.streaming_content) == b"\x89PNG\0\xff"
    assert download["Content-Disposition"].startswith("attachment")
    assert upload("env.txt", f"HF_TOKEN={TOKEN}".encode())["size"] < len(TOKEN)
    upload("dmesg.gz", gzip.compress(XID_79.encode()), kind="log")
    assert ok(api.get(url(incident)))["cause"] == "gpu"

    add = url(incident, "evidence")
    ok(api.post(add, {"url": "http://grafana:3000/d/gpu?from=1"}), 201)
    assert ok(api.post(add, {"checkpoint": checkpoint.id}), 201)["title"] == "llama: step 5"
    assert refused(api.post(add, {"url": "javascript:alert(1)"})) == ["url"]
    assert refused(api.post(add, {"drill": checkpoint.id})) == ["drill"]
    assert refused(api.post(add, {})) == ["log"]
    assert Evidence.objects.count() == 5


def test_every_cause_has_a_runbook_and_that_for_sdc_rules_out_the_rest_first(api):
    runbooks = {one["cause"]: one["text"] for one in ok(api.get("/api/v1/runbooks/"))["results"]}
    assert runbooks.keys() == CAUSES.keys()
    steps = ("Seeds", "Dataset checksums", "num_workers=0", "ECC counters", "Double-run")
    assert sorted(steps, key=runbooks["sdc"].index) == list(steps)


def test_two_people_editing_a_runbook_lose_nothing(api):
    route = "/api/v1/runbooks/gpu/"
    shipped = ok(api.get(route))
    ok(api.put(route, {"text": "Call Facilities", "version": 0}))
    ok(api.put(route, {"text": "Call the vendor", "version": 0}), 409)
    assert ok(api.put(route, {"text": "", "version": 1}))["text"] == shipped["text"]
    assert ok(api.get(route + "revisions/"))["results"][1]["text"] == "Call Facilities"


def test_a_postmortem_tells_the_story_and_users_markup_stays_text(api, log_incident):
    markup = "<img src=x> [a](b) | *c* `d` _e_"
    incident = log_incident(
        markup,
        log=XID_79.replace("bus.", "bus. ``` <b>"),
        root_cause=f"# {markup}\n1. one\n- two\n===",
        occurred_at=at(0),
        detected_at=at(250),
    )
    ok(api.post(url(incident, "comments"), {"text": markup}), 201)

    document = api.get(url(incident, "postmortem")).content.decode()
    assert "| detect | 2025-03-01 03:04:10 UTC | 4.17 min | 60 s | over |" in document
    page = MarkdownIt().enable("table").render(document)
    assert page.count("&lt;img src=x&gt; [a](b) | *c* `d` _e_") == 4
    assert page.count("<h1>") == 1 and "GPU has fallen off the bus" in page
    assert not any(tag in page for tag in ("<img", "<em", "<b>", "<li"))
    assert page.count("<a ") == page.count('<a href="http://127.0.0.1:8000/incidents/') == 1
