"""Every route, with every role. A new route is walked without being listed here."""

import re
import uuid

import pytest
from django.db import transaction
from django.test import Client
from django.urls import URLResolver, get_resolver
from rest_framework.test import APIClient

from trainkeep_site.terminal import ROLES

pytestmark = pytest.mark.slow

OPEN = {"/healthz", "/readyz", "/sign-in/", "/sign-in/oidc/", "/sign-in/oidc/callback/"}
# The policy, stated apart from the views so that a slip in one of them shows.
ADMIN_ONLY = r"/api/v1/(tokens|users|audit-log|channels)/|/settings/(tokens|users|audit-log|notif)"
ADMIN_WRITES = r"(/api/v1)?/(fleets/\w+/budgets|installation/activate)/"
VIEWER_MAY_POST = r"(/api/v1/(runs/\w+/resume|diagnose|signatures/matches)|/sign-out|/settings)/$"
TRAINER_MAY_WRITE = (
    r"/api/v1/(runs/\w+/(attempts/.*|telemetry/|rotated/|start-check/|decisions/)"
    r"|runs/\w+/loss-changes/(\S{36}/end/)?"
    r"|checkpoints/(\S{36}/(witness/|verify/|copies/.*)?)?"
    r"|incidents/(\S{36}/(comments/|evidence/|files/)?)?"
    r"|incidents/\S{36}/(comments|evidence)/\S{36}/"
    r"|nodes/\w+/selfchecks/|alerts/alertmanager/)$"
    r"|/incidents/(new/.*|\S{36}/(comment|evidence)/|(comments|evidence)/\S{36}/remove/)$"
)
SAMPLES = {"uuid": str(uuid.UUID(int=1)), "int": "1"}


def walk(patterns, prefix="/"):
    for pattern in patterns:
        route = prefix + str(pattern.pattern)
        if isinstance(pattern, URLResolver):
            yield from walk(pattern.url_patterns, route)
        else:
            path = re.sub(r"<(?:(\w+):)?\w+>", lambda part: SAMPLES.get(part[1], "x"), route)
            yield path, pattern.callback


ROUTES = dict(walk(get_resolver().url_patterns))
API = [
    (method.upper(), path)
    for path, view in ROUTES.items()
    for method in ("get", "post", "put", "patch", "delete")
    if hasattr(getattr(view, "cls", None), method)
]
PAGES = [path for path, view in ROUTES.items() if not hasattr(view, "cls") and path not in OPEN]


def status_of(client, method, path):
    with transaction.atomic():
        answer = client.generic(method, path, "" if method == "GET" else "{}", "application/json")
        transaction.set_rollback(True)
    return answer.status_code


def expected_role(method, path):
    if re.match(ADMIN_ONLY, path):
        return "admin"
    if method == "GET" or re.match(VIEWER_MAY_POST, path):
        return "viewer"
    if re.match(ADMIN_WRITES, path) or (method, path) == ("DELETE", "/api/v1/runs/x/"):
        return "admin"
    return "trainer" if re.match(TRAINER_MAY_WRITE, path) else "oncall"


def test_the_walk_finds_the_routes():
    assert {("POST", "/api/v1/checkpoints/"), ("GET", "/metrics")} <= set(API)
    assert "/" in PAGES and set(ROUTES) >= OPEN


def test_nothing_else_is_open(db):
    assert [(m, path) for m, path in API if status_of(APIClient(), m, path) != 401] == []
    for path in PAGES:
        for answer in (Client().get(path), Client().post(path)):
            assert answer.get("Location", "").startswith("/sign-in/"), path


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("by", ["token", "login"])
def test_each_role_gets_exactly_its_part_of_the_api(api_as, client, make_user, role, by):
    if by == "token":
        client = api_as(role)
    else:
        client.force_login(make_user(role=role))

    wrong = []
    for method, path in API:
        allowed = ROLES.index(role) >= ROLES.index(expected_role(method, path))
        status = status_of(client, method, path)
        if status >= 500 or status == 401 or (status == 403) == allowed:
            wrong.append((method, path, status))
    assert wrong == []


@pytest.mark.parametrize("role", ROLES)
def test_each_role_gets_exactly_its_pages(client, make_user, role):
    user = make_user(role=role)

    wrong = []
    for path in PAGES:
        client.force_login(user)
        declared = getattr(ROUTES[path], "role", "viewer")
        statuses = {method: status_of(client, method, path) for method in ("GET", "POST")}
        for method, status in statuses.items():
            needed = max(declared, expected_role(method, path), key=ROLES.index)
            allowed = ROLES.index(role) >= ROLES.index(needed)
            if status >= 500 or (status != 405 and (status == 403) == allowed):
                wrong.append((method, path, status))
    assert wrong == []


def test_a_token_limited_to_one_run_sees_and_changes_nothing_of_another(api, api_as, settings):
    attempt = api.post("/api/v1/runs/secret/attempts/", {"nodes": ["n1"]}).json()["id"]
    checkpoint = {"run": "secret", "step": 1, "uri": f"{settings.STORAGE_ROOTS[0]}/1"}
    incident = {"run": "secret", "title": "secret"}
    ids = {
        "attempts": attempt,
        "checkpoints": api.post("/api/v1/checkpoints/", checkpoint).json()["id"],
        "incidents": api.post("/api/v1/incidents/", incident).json()["id"],
    }
    drill = api.post(f"/api/v1/checkpoints/{ids['checkpoints']}/drills/", {"kind": "load"})
    ids["drills"] = drill.json()["id"]
    limited = api_as("oncall", runs=["mine"])

    wrong = []
    for method, template in API:
        path = template.replace("/runs/x/", "/runs/secret/")
        for name, id in ids.items():
            path = path.replace(f"/{name}/{SAMPLES['uuid']}/", f"/{name}/{id}/")
        if path != template:
            if status_of(limited, method, path) not in (403, 404):
                wrong.append((method, template))
        elif method == "GET" and path != "/api/v1/schema/" and "secret" in limited.get(path).text:
            wrong.append((method, path))
    assert wrong == []
    assert limited.post("/api/v1/checkpoints/", checkpoint).status_code == 403
    assert limited.post("/api/v1/incidents/", incident).status_code == 403
    assert limited.get("/api/v1/runs/mine/resume/").status_code == 200
