"""The schema is valid, and Schemathesis finds no 500 and no answer that breaks it.

TRAINKEEP_TEST_EXAMPLES=200 searches deeper. No worker runs, so no made-up address is ever called.
"""

import os
import re
import socket

import pytest
import schemathesis
from django.core import signals
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import close_old_connections, transaction
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import CHECKS, load_all_checks

from tests.trainkeep_site.checkpoints import save
from trainkeep_site.accounts.tokens import create_token
from trainkeep_site.api.schema import openapi_schema

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("TRAINKEEP_TEST_EXAMPLES", 6))
load_all_checks()
CONFORMANCE = CHECKS.get_by_names(
    [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
    ]
)


def test_the_schema_is_valid_and_nothing_in_it_is_guessed(tmp_path):
    call_command("spectacular", validate=True, fail_on_warn=True, file=str(tmp_path / "schema"))


@pytest.fixture
def records(api, make_user, run_jobs, settings, tmp_path):
    """One real record for each name that a path or a body can hold."""
    settings.STORAGE_ROOTS = [str(tmp_path)]

    def create(path, body):
        answer = api.post(f"/api/v1/{path}/", body)
        assert answer.status_code in (201, 202), answer.text
        return answer.json()["id"]

    known = {"run": "r", "fleet": "f", "node": "n1", "nodes": ["n1"], "cause": "gpu"}
    known |= {"username": make_user().username, "uri": str(save(tmp_path / "2"))}
    known["attempts"] = create("runs/r/attempts", {"nodes": ["n1", "n2"], "fleet": "f"})
    known["checkpoints"] = create(
        "checkpoints", {"run": "r", "step": 1, "uri": str(save(tmp_path / "1"))}
    )
    known["incidents"] = create(
        "incidents", {"title": "x", "run": "r", "nodes": ["n1"], "log": "NVRM: Xid (PCI:0): 79"}
    )
    known["tokens"] = create("tokens", {"name": "t", "role": "viewer"})
    run_jobs()
    known["drills"] = create(f"checkpoints/{known['checkpoints']}/drills", {"kind": "load"})
    return known


@pytest.fixture
def application(monkeypatch):
    def refuse(*address):
        raise AssertionError("a request must never make the web process open a connection")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    # As Django's test client does: each case is rolled back, so its connection must stay open.
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
    yield get_wsgi_application()
    for signal in (signals.request_started, signals.request_finished):
        signal.connect(close_old_connections)


def aim(case, records):
    """Made-up names would nearly all end in 404, so put real ones in their place."""
    for collection, name in re.findall(r"([\w-]+)/\{(\w+)\}", case.path):
        if real := records.get(name) or records.get(collection):
            case.path_parameters[name] = real
    if isinstance(case.body, dict):
        case.body.update({name: records[name] for name in case.body.keys() & records.keys()})


def areas():
    return sorted({path.split("/")[3] for path in openapi_schema()["paths"]})


@pytest.mark.parametrize("area", areas())
def test_no_request_breaks_the_server_or_the_schema(area, records, application):
    schema = schemathesis.openapi.from_dict(openapi_schema())
    _, secret = create_token(name="fuzz", role="admin", actor="test")
    faults, statuses = [], set()

    for found in schema.include(path_regex=f"^/api/v1/{area}/").get_all_operations():
        operation = found.ok()
        operation.app = application
        cases = st.one_of(
            operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode
        )

        @settings(
            max_examples=EXAMPLES,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(cases)
        def attempt(case):
            for real in (False, True):
                if real:
                    aim(case, records)
                with transaction.atomic():
                    answer = case.call(
                        app=application, headers={"Authorization": f"Bearer {secret}"}
                    )
                    transaction.set_rollback(True)
                statuses.add(answer.status_code)
                try:
                    case.validate_response(answer, checks=CONFORMANCE)
                except schemathesis.errors.FailureGroup as group:
                    sent = f"{case.path_parameters} {case.query} {case.body}"
                    faults.append(
                        (case.operation.label, str(group.exceptions[0])[:400], sent[:400])
                    )

        attempt()

    assert statuses - {401, 403, 429, 503}, "no request reached a view"
    assert not faults, "\n\n".join(
        {label: f"{label}\n{why}\n{sent}" for label, why, sent in faults}.values()
    )
