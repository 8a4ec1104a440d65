"""What must hold on every page."""

import re
from datetime import timedelta
from urllib.parse import urljoin

import pytest
from django.apps import apps
from django.db import connection, models
from django.db.models.functions import Concat, Left
from django.test.utils import CaptureQueriesContext
from django.urls import NoReverseMatch, resolve, reverse
from django.utils import timezone

from frontend import urls
from kb import incidents, signatures
from kb.fleet import inventory, nodes
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from kb.models.run import Run
from kb.notifications.channels import create_channel, send_test
from registry import game_days
from registry.drills.schedules import update_schedule
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Drill
from registry.models.resume import ResumeState
from registry.reliability.snapshots import refresh
from tests.frontend.reading import Document, text_of
from tests.frontend.site_map import takes
from trainkeep_site.accounts.tokens import create_token
from trainkeep_site.accounts.users import create_user
from trainkeep_site.core.models.job import Worker
from trainkeep_site.demo import history
from trainkeep_site.demo.history import definitions

pytestmark = pytest.mark.slow

# It would leave a text, an attribute in either quotes or a textarea; and it is a valid run name.
MARKUP = "\"'><img src=x onerror=alert(1) data-planted>{{7*7}}"
CLOSING = f"</textarea></title>{MARKUP}"


def planted(response):
    return [tag for tag, attrs in Document(response).tags if "data-planted" in attrs]


def test_every_page_opens_with_nothing_inline_and_no_dead_link(web, pages):
    links = set()
    for name, url in pages.items():
        response = web.get(url)
        assert response.status_code == 200, name
        assert "'unsafe" not in response["Content-Security-Policy"]
        for tag, attrs in Document(response).tags:
            assert tag != "style" and (tag != "script" or "src" in attrs), name
            assert not [key for key in attrs if key == "style" or key.startswith("on")], name
            if tag == "a" and attrs["href"][0] in "/?":
                links.add(urljoin(url, attrs["href"]))
    one_of_each = {re.sub(r"[0-9a-f-]{36}|\d+", "", link): link for link in sorted(links)}
    assert len(one_of_each) > 80
    assert [link for link in one_of_each.values() if web.get(link).status_code != 200] == []


def test_every_page_that_needs_no_record_opens_on_an_empty_installation(web):
    Fleet.objects.all().delete()
    opened = 0
    for route in urls.urlpatterns:
        try:
            url = reverse(route.name)
        except NoReverseMatch:
            continue
        if takes(route, "GET"):
            assert web.get(url).status_code == 200, url
            opened += 1
    assert opened > 20
    assert "export TRAINKEEP_URL=http://127.0.0.1:8000" in text_of(web.get("/"))


def test_a_viewer_is_offered_nothing_that_would_be_refused(signed_in, client, pages):
    viewer = signed_in("viewer")
    for name, url in pages.items():
        assert client.get(url).url.startswith("/sign-in/"), name
        response = viewer.get(url)
        if resolve(url.partition("?")[0]).func.role != "viewer":
            assert response.status_code == viewer.post(url).status_code == 403, name
            continue
        for _, attrs in Document(response).tags:
            target = attrs.get("href") or attrs.get("action") or ""
            if target.startswith("/") and not target.startswith("/static/"):
                view = resolve(re.split("[?#]", target)[0]).func
                assert getattr(view, "role", "viewer") == "viewer", (name, target)


@pytest.mark.parametrize("typed", [CLOSING, "9" * 400, "\0", "1e400 d"])
def test_whatever_is_typed_into_any_form_stays_text_and_is_kept(web, pages, typed):
    sent = 0
    for name, url in pages.items():
        for form in Document(web.get(url)).forms:
            if not form["typed"]:
                continue
            values = form["values"] | dict.fromkeys(form["typed"], typed)
            send = getattr(web, form["method"])
            response = send(form.get("action", url.partition("?")[0]), values, follow=True)
            assert response.status_code in (200, 400, 404), name
            assert planted(response) == [], name
            if response.status_code == 400:
                kept = Document(response).form(form["typed"][0])
                assert {kept[field] for field in form["typed"]} == {typed}, name
            sent += 1
    assert sent > 35


def test_markup_in_any_stored_text_shows_as_text(web, pages):
    for label in ("kb", "registry", "workers", "accounts"):
        for model in apps.get_app_config(label).get_models():
            _plant_in_texts(model)
    for drill in Drill.objects.all():
        drill.result = _planted_in(drill.result, ("message", "batch", "part"))
        drill.save()
    for checkpoint in Checkpoint.objects.filter(status="corrupt"):
        checkpoint.findings = _planted_in(checkpoint.findings, ("message", "file", "code"))
        checkpoint.save()
    Incident.objects.filter(cause="sdc").update(details={CLOSING: CLOSING})
    incident = Incident.objects.get(cause="sdc")
    incidents.add_log(incident, f"NVRM: Xid (PCI:0000:9a:00): 79, {CLOSING}", actor=MARKUP)
    incidents.update_incident(incident, actor=MARKUP, recovery_action=CLOSING)
    web.post("/settings/runbooks/sdc/", {"text": f"{CLOSING} [x](javascript:x)", "version": 0})
    renamed = {definitions.LARGE.name: f"run{MARKUP}", "synthetic-h100": f"fleet{MARKUP}"}
    for old, new in renamed.items():
        for model in (Run, Fleet):
            model.objects.filter(name=old).update(name=new)
    refresh(Fleet.objects.get(name=renamed["synthetic-h100"]))

    showing = 0
    for name, url in pages.items():
        for old, new in renamed.items():
            url = url.replace(old, new)
        response = web.get(url)
        assert response.status_code == 200, name
        assert planted(response) == [], name
        assert b'href="javascript' not in response.content
        showing += MARKUP in text_of(response)
    assert showing > 45


def _plant_in_texts(model):
    # Names are in addresses, and the rest are not for people.
    kept = {"username", "password", "digest", "key", "url", "outcome", "terms", "kind", "target"}
    kept |= {"oidc_identity"}
    kept |= {"name"} if model in (Run, Fleet, Node) else set()
    changes = {
        field.name: Concat(Left(field.name, 20), models.Value(CLOSING), output_field=field)
        for field in model._meta.concrete_fields
        if isinstance(field, models.CharField | models.TextField)
        and not (field.choices or field.name in kept or (field.max_length or 1000) < 100)
    }
    if changes:
        model.objects.update(**changes)


def _planted_in(value, keys):
    if isinstance(value, dict):
        return {
            key: CLOSING if key in keys else _planted_in(one, keys) for key, one in value.items()
        }
    return [_planted_in(one, keys) for one in value] if isinstance(value, list) else value


def test_each_page_makes_the_same_queries_however_many_records_there_are(web, pages):
    _add_more_of_everything(range(1))
    # A report is computed when it is asked for, and audits each of its runs.
    pages = {name: url for name, url in pages.items() if name != "fleet-report"}
    before = _query_counts(web, pages)
    _add_more_of_everything(range(1, 5))

    assert _query_counts(web, pages) == before
    assert max(before.values()) <= 40


def _query_counts(web, pages):
    counts = {}
    for name, url in pages.items():
        with CaptureQueriesContext(connection) as queries:
            assert web.get(url).status_code == 200
        counts[name] = len(queries)
    return counts


def _add_more_of_everything(numbers):
    synthetic = history.create()
    large, open_one = (
        synthetic.runs.get(name=definitions.LARGE.name),
        Incident.objects.get(cause="sdc"),
    )
    tainted = large.checkpoints.filter(tainted=True).latest("step")
    for number in numbers:
        name = f"more{number}"
        fleet = Fleet.objects.create(name=name, demo=True)
        run = inventory.ensure_run(name, fleet)
        ResumeState.objects.create(run=run, outcome="unsafe")
        update_schedule(run, actor="t", every_days=7)
        game_days.plan_game_day(name, actor="t")
        for spare in (
            *inventory.ensure_nodes([name], fleet),
            synthetic.nodes.get(name=definitions.NODES[490 + number]),
        ):
            nodes.set_state(spare, "spare", actor="t")
        long_ago = timezone.now() - timedelta(days=1)
        for target in (run, large):
            incidents.create_incident(
                actor="t",
                title="Replica weights differ",
                run=target,
                nodes=[definitions.LEMONS[1]],
                occurred_at=long_ago,
            )
        incidents.add_comment(open_one, name, actor="t")
        incidents.add_log(open_one, name, actor="t")
        open_one.node_links.create(node=synthetic.nodes.get(name=definitions.NODES[480 + number]))
        drill = tainted.drills.create(run=large, kind="load", status="failed", standing=True)
        drill.runs.create(number=1, worker=name, device="cpu")
        tainted.copies.create(uri=f"synthetic://{name}", place=name, status="verified")
        tainted.events.create(run=large, actor="t", kind="pinned", text=name)
        large.accepted_findings.create(key=name, reason=name, actor="t")
        signatures.create_signature(
            actor="t", name=name, pattern=f"{name} broke down", cause="host"
        )
        channel, _ = create_channel(actor="t", name=name, kind="email", target="a@example.com")
        send_test(channel, actor="t")
        create_token(name=name, role="viewer", actor="t")
        create_user(username=name, role="viewer", password=None, actor="t")
        Worker.objects.create(name=name, node=name)
        refresh(fleet)
    refresh(synthetic)
