"""No route stores a secret. A new route or field is walked without being listed here."""

import gzip
import hashlib
import io
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.test import Client
from drf_spectacular.generators import SchemaGenerator

from kb.models.evidence import Evidence, EvidenceFile
from kb.models.incident import Incident
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from trainkeep_site.accounts import audit
from trainkeep_site.accounts.users import create_user

TOKEN = "hf_" + "qVxTzLmNbRkWpYdGsHcJfAeUoIiKlMnBvC"
SENTENCE = "failed on S3 authorization: the bucket policy lost its grant, see /b?key=OPS-1234"
# Records are found by these, so they are stored as given.
ADDRESSES = {"name", "username", "run", "fleet", "node", "spare", "host", "hosts", "uri", "recipe"}
ADDRESSES |= {"key", "currency", "job_id", "directory"}
# A channel's are its own credentials, which only admins reach.
NOT_WALKED = r"/api/v1/(channels|users|tokens)/"


def stored_anywhere(text):
    """The tables that hold this text."""
    return [
        model._meta.label
        for model in apps.get_models()
        if any(text.lower() in repr(row).lower() for row in model._base_manager.values_list())
    ]


@pytest.fixture
def records(api, settings):
    attempt = api.post("/api/v1/runs/r/attempts/", {"nodes": ["n1"]}).json()["id"]
    saved = {"run": "r", "step": 1, "uri": f"{settings.STORAGE_ROOTS[0]}/1"}
    checkpoint = api.post("/api/v1/checkpoints/", saved).json()["id"]
    Checkpoint.objects.update(status="verified")
    Checkpoint.objects.get().copies.update(status="verified")
    incident = {"title": "t", "run": "r", "nodes": ["n1"], "cause": "gpu"}
    signature = {"name": "s", "pattern": "pdu tripped", "cause": "host"}
    return {
        "attempts": attempt,
        "checkpoints": checkpoint,
        "incidents": api.post("/api/v1/incidents/", incident).json()["id"],
        "signatures": api.post("/api/v1/signatures/", signature).json()["id"],
    }


def free_fields(schema):
    """Each writing route's text and object fields, as (method, path, field, a value with TOKEN)."""
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if not body or "$ref" not in body["schema"] or re.match(NOT_WALKED, path):
                continue
            shape = schema["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]
            for name, field in shape["properties"].items():
                if name in ADDRESSES or field.keys() & {"format", "enum"}:
                    continue
                if field.get("type") == "string":
                    yield method, path, name, f"https://example.org/?t={TOKEN}"
                elif field.get("type") == "object":
                    yield method, path, name, {"env": [f"use {TOKEN}"], TOKEN: 1}


def test_no_route_stores_a_secret_and_each_tells_its_writer(api, records, settings):
    required = {
        "runs/{run}/attempts/": {"nodes": ["n1"]},
        "checkpoints/": {"run": "r", "step": 2, "uri": f"{settings.STORAGE_ROOTS[0]}/2"},
        "runs/{run}/resume/override/": {"checkpoint": records["checkpoints"]},
        "incidents/": {"title": "t"},
        "nodes/{node}/": {"state": "in_repair"},
        "signatures/": {"name": "other", "pattern": "fan stopped", "cause": "host"},
        "game-days/": {"run": "r"},
    }
    masked, untold = set(), []
    for method, template, field, value in free_fields(SchemaGenerator().get_schema(public=True)):
        route = template.removeprefix("/api/v1/")
        path = re.sub(r"(\w+)/\{id}", lambda m: f"{m[1]}/{records.get(m[1])}", template)
        path = re.sub(r"\{(\w+)}", lambda m: {"run": "r", "node": "n1"}.get(m[1], "gpu"), path)
        body = required.get(route, {}) | {field: value}
        if route.endswith("evidence/") and field == "title":
            body["log"] = "a line"
        with transaction.atomic():
            answer = getattr(api, method)(path, body)
            assert stored_anywhere(TOKEN) == [], (method, route, field)
            if stored_anywhere("[masked]"):
                masked.add(f"{route} {field}")
                if not answer.json().get("masked") or TOKEN in answer.text:
                    untold.append((method, route, field))
            transaction.set_rollback(True)

    assert untold == []
    assert masked >= {
        "runs/{run}/attempts/ environment",
        "checkpoints/ metadata",
        "runs/{run}/resume/override/ reason",
        "incidents/ log",
        "incidents/{id}/ details",
        "incidents/{id}/comments/ text",
        "incidents/{id}/evidence/ url",
        "incidents/{id}/dismiss/ reason",
        "nodes/{node}/ reason",
        "runbooks/{cause}/ text",
        "signatures/ advice",
        "game-days/ title",
    }


def test_the_answer_names_the_field_and_a_repeat_is_still_a_repeat(api):
    environment = {
        "HF_TOKEN": "abcdefgh12",
        "env": [{"name": "DB_PASSWORD", "value": "two words"}],
        "note": SENTENCE,
        "authorization": "the bucket policy lost its grant",
    }
    body = {"id": "0" * 31 + "1", "nodes": ["n1"], "environment": environment}

    answer = api.post("/api/v1/runs/r/attempts/", body)

    assert answer["Trainkeep-Masked"] == "environment"
    assert answer.json()["masked"] == ["environment"]
    assert answer.json()["environment"] == environment | {
        "HF_TOKEN": "[masked]",
        "env": [{"name": "DB_PASSWORD", "value": "[masked]"}],
    }
    assert api.post("/api/v1/runs/r/attempts/", body).status_code == 200


def test_a_sentence_is_stored_whole_and_nothing_is_said(api):
    answer = api.post("/api/v1/incidents/", {"title": SENTENCE, "root_cause": SENTENCE})

    assert (answer.json()["title"], answer.json()["root_cause"]) == (SENTENCE, SENTENCE)
    assert "masked" not in answer.json() and "Trainkeep-Masked" not in answer


def test_the_evidence_pack_holds_no_secret(api, records):
    line = f"login {TOKEN}\n".encode()
    for name, content in {"nul.log": b"\0" + line, "job.log.gz": gzip.compress(line)}.items():
        upload = {"file": SimpleUploadedFile(name, content)}
        route = f"/api/v1/incidents/{records['incidents']}/files/"
        assert api.post(route, upload, format="multipart").json()["masked"] == ["file"]

    pack = zipfile.ZipFile(io.BytesIO(api.get("/api/v1/nodes/n1/evidence-pack/").getvalue()))

    files = {Path(name).name: pack.read(name) for name in pack.namelist()}
    assert files["01-nul.log"] == b"\0login [masked]\n"
    assert gzip.decompress(files["02-job.log.gz"]) == b"login [masked]\n"


def test_a_page_tells_its_writer(records):
    web = Client()
    web.force_login(create_user(username="ann", role="oncall", password=None, actor="test"))
    route = f"/incidents/{records['incidents']}/comment/"

    assert "was masked" not in web.post(route, {"text": SENTENCE}, follow=True).text
    page = web.post(route, {"text": f"tried {TOKEN}"}, follow=True).text
    assert "What looked like a secret was masked in: text." in page and TOKEN not in page


def test_the_audit_log_and_updates_are_masked(records):
    audit.record(TOKEN, "sign_in.failed", f"GET /runs/{TOKEN}/", reason=f"bad {TOKEN}")
    Incident.objects.update(root_cause=f"leaked {TOKEN}")

    assert stored_anywhere(TOKEN) == []
    assert Incident.objects.get().root_cause == "leaked [masked]"


def test_what_an_earlier_release_stored_is_masked_by_the_upgrade(api, records):
    route = f"/api/v1/incidents/{records['incidents']}/files/"
    api.post(route, {"file": SimpleUploadedFile("job.log.gz", b"x")}, format="multipart")
    loader = MigrationLoader(connection)
    # The models that migrations see do not mask, as those of release 1.0 did not.
    plain = loader.project_state().apps
    plain.get_model("registry.Attempt").objects.update(environment={"HF_TOKEN": TOKEN, "lr": 0.1})
    plain.get_model("registry.Checkpoint").objects.update(metadata={"argv": ["--token", TOKEN]})
    plain.get_model("kb.Incident").objects.update(root_cause=f"{SENTENCE} {TOKEN}")
    EvidenceFile.objects.update(content=gzip.compress(f"login {TOKEN}\n".encode()))
    assert len(stored_anywhere(TOKEN)) == 3

    for key, migration in loader.disk_migrations.items():
        if migration.name.endswith("mask_stored_secrets"):
            for operation in migration.operations:
                operation.code(
                    loader.project_state(key).apps, SimpleNamespace(connection=connection)
                )

    assert stored_anywhere(TOKEN) == []
    assert Attempt.objects.get().environment == {"HF_TOKEN": "[masked]", "lr": 0.1}
    assert Incident.objects.get().root_cause == f"{SENTENCE} [masked]"
    content = bytes(EvidenceFile.objects.get().content)
    assert gzip.decompress(content) == b"login [masked]\n"
    assert Evidence.objects.get().digest == f"sha256:{hashlib.sha256(content).hexdigest()}"
