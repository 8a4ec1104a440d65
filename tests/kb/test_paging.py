"""Pagers and chat tools, against a receiver on loopback."""

import base64
import hmac
import io
import json
import logging
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
from django.utils import timezone
from requests.adapters import HTTPAdapter

from frontend.attention import needs_attention
from kb.models.incident import Incident
from kb.models.notification import Delivery, Notification
from kb.notifications import notify, rearm
from kb.notifications.incidents import tell_of_running_overruns
from registry.models.taint import TaintScope
from tests.kb.helpers import ok, refused, url
from tests.kb.test_notifications import CHANNELS, serving
from trainkeep_site.accounts.users import create_user

KEY = "R0123456789abcdef0123456789ABCDE"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.received.append(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receiver(monkeypatch):
    """Apprise's requests go here too, whatever they name. `asked` has what they named."""
    with serving(HTTPServer(("127.0.0.1", 0), Receiver)) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}/", []
        server.answer = b'{"errcode": 0, "errmsg": "ok", "code": 0, "msg": "success"}'
        send = HTTPAdapter.send

        def send_here(adapter, request, **options):
            server.asked.append(request.url)
            request.url = server.url
            return send(adapter, request, **{**options, "proxies": {}})

        monkeypatch.setattr(HTTPAdapter, "send", send_here)
        yield server


def add_channel(api, kind, target, name=None, **more):
    body = {"name": name or kind, "kind": kind, "target": target, **more}
    return ok(api.post(CHANNELS, body), 201)


@pytest.fixture
def pager(api, receiver, run_jobs):
    """Delivers what is due, and gives the actions that PagerDuty was sent since the last call."""
    channel = add_channel(api, "pagerduty", f"{receiver.url}v2/enqueue?routing_key={KEY}")
    seen = []

    def actions():
        run_jobs(delayed=True)
        new = receiver.received[len(seen) :]
        seen.extend(new)
        return [event["event_action"] for event in new]

    actions.url = f"{CHANNELS}{channel['id']}/"
    return actions


def recover(api, incident):
    ok(api.patch(url(incident), {"recovered_at": timezone.now()}))


def let_time_pass(minutes):
    then = timezone.now() - timedelta(minutes=minutes)
    Incident.objects.update(occurred_at=then, detected_at=then, created_at=then)
    tell_of_running_overruns()


def test_an_alert_is_triggered_acknowledged_and_resolved(api, pager, receiver, log_incident):
    incident = log_incident("GPU lost", cause="gpu", run="llama", nodes=["gpu017"])
    assert pager() == ["trigger"]
    for _ in range(2):
        assert ok(api.post(url(incident, "acknowledge")))["owner"] == "admin"
    let_time_pass(20)
    assert pager() == ["acknowledge"]
    recover(api, incident)
    ok(api.patch(url(incident), {"root_cause": "A riser"}))
    assert pager() == ["resolve"]

    # As the Events API v2 has them.
    trigger, acknowledge, resolve = receiver.received
    common = {"routing_key": KEY, "dedup_key": f"incident:{incident['id']}"}
    assert acknowledge == {**common, "event_action": "acknowledge"}
    assert resolve == {**common, "event_action": "resolve"}
    payload, link = trigger.pop("payload"), f"http://127.0.0.1:8000/incidents/{incident['id']}/"
    links = [{"href": link, "text": "Open in trainkeep"}]
    assert trigger == {**common, "event_action": "trigger", "links": links}
    assert datetime.fromisoformat(payload.pop("timestamp")).tzinfo
    assert payload.pop("custom_details")["nodes"] == "gpu017"
    assert payload == {
        "summary": "GPU lost",
        "source": "llama",
        "severity": "critical",
        "class": "gpu",
    }
    assert KEY not in api.get(CHANNELS).text


def test_a_fault_that_recovers_within_budget_wakes_nobody(api, pager, log_incident):
    incident = log_incident(cause="gpu", run="llama", source="crash")
    let_time_pass(2)
    assert pager() == []
    recover(api, incident)
    log_incident("Maintenance", kind="planned")
    assert pager() == []
    assert sorted(Notification.objects.values_list("severity", flat=True)) == ["info", "warning"]


@pytest.mark.parametrize("events", [[], ["incident"]])
def test_one_that_passes_its_budget_does(api, pager, log_incident, events):
    ok(api.patch(pager.url, {"events": events}))
    incident = log_incident(cause="gpu", run="llama", source="crash")
    let_time_pass(6)
    assert pager() == ["trigger"]
    ok(api.post(url(incident, "dismiss")))
    assert pager() == ["resolve"]
    ok(api.post(url(incident, "restore")))
    assert pager() == ["trigger"]


def test_a_page_that_was_held_up_does_not_follow_its_resolve(api, pager, receiver, log_incident):
    receiver.statuses = [429]
    incident = log_incident()
    assert pager() == []
    recover(api, incident)
    assert pager() + pager() == ["resolve"]
    assert list(Delivery.objects.order_by("id").values_list("state", flat=True)) == [
        "skipped",
        "sent",
    ]


def test_a_merged_incidents_alert_lasts_until_the_fault_is_over(api, pager, log_incident):
    first, second, third = (log_incident(title) for title in "ABC")
    ok(api.post(url(third, "merge"), {"into": second["id"]}))
    ok(api.post(url(second, "merge"), {"into": first["id"]}))
    assert pager() == ["trigger"] * 3
    recover(api, first)
    assert pager() == ["resolve"] * 3


def test_confirming_taint_ends_the_alert_of_an_incident_merged_into_it(api, pager, log_incident):
    kept, merged = log_incident("A", cause="sdc", nodes=["n1"]), log_incident("B")
    notify("taint_waiting", merged["id"], title="Confirm or dismiss")
    ok(api.post(url(merged, "merge"), {"into": kept["id"]}))
    TaintScope.objects.update(approval=TaintScope.Approval.WAITING)
    pager()

    ok(api.post(url(kept, "taint/confirm")))

    assert pager() == ["resolve"]


def test_a_condition_that_clears_resolves_its_alert(pager, receiver):
    notify("no_safe_checkpoint", "7", title="None is safe")
    assert pager() == ["trigger"]
    rearm("no_safe_checkpoint", "7")
    assert pager() == ["resolve"]
    assert len({event["dedup_key"] for event in receiver.received}) == 1


def test_channels_filter_by_fleet_run_and_severity(api, receiver, log_incident):
    filters = {
        "all": {},
        "east": {"fleets": ["east"]},
        "llamas": {"runs": ["llama-*"]},
        "urgent": {"severity": "critical"},
    }
    for name, chosen in filters.items():
        add_channel(api, "webhook", receiver.url, name, **chosen)
    log_incident("a", fleet="east", run="llama-7b")
    log_incident("b", fleet="west", run="llama-70b", source="crash")
    log_incident("c", fleet="east", nodes=["gpu1"], kind="planned")
    notify("checkpoint_corrupt", "1", title="d", data={"run": "llama-70b"})

    got = dict.fromkeys(filters, "")
    for one in Delivery.objects.order_by("id"):
        got[one.channel.name] += one.notification.title
    assert got == {"all": "abcd", "east": "ac", "llamas": "abd", "urgent": "a"}


def test_a_runs_channel_hears_of_an_alert_once_its_crash_joins(api, receiver, log_incident):
    add_channel(api, "webhook", receiver.url, "all")
    add_channel(api, "webhook", receiver.url, "llama", runs=["llama"])
    fault = {"cause": "gpu", "nodes": ["gpu1"]}
    alert = log_incident(source="alert", **fault)
    assert log_incident(source="crash", run="llama", **fault)["id"] == alert["id"]
    ok(api.patch(url(alert), {"root_cause": "A riser"}))

    sent = Delivery.objects.order_by("id")
    assert [one.channel.name for one in sent] == ["all", "llama"]
    assert "Run: llama" in sent[1].notification.text


def test_a_page_that_did_not_arrive_shows_until_one_does(api, pager, receiver, log_incident):
    def warnings():
        failing = 'trainkeep_channel_failing{channel="pagerduty"} 1.0' in api.get("/metrics").text
        return [one.text for one in needs_attention() if one.label == "Not notified"], failing

    receiver.statuses = [400]
    log_incident()
    assert pager() == []
    assert warnings() == (["The last message to pagerduty did not arrive"], True)
    log_incident()
    assert pager() == ["trigger"]
    assert warnings() == ([], False)


def test_an_incident_has_an_owner(api, api_as, log_incident):
    incident = log_incident()
    assert (incident["owner"], incident["acknowledged_at"]) == (None, None)
    for name, role in [("ada", "oncall"), ("bo", "viewer")]:
        create_user(username=name, role=role, password=None, actor="test")
    assert refused(api.put(url(incident, "owner"), {"owner": "bo"})) == ["owner"]
    ok(api.put(url(incident, "owner"), {"owner": "ada"}))
    ok(api_as("oncall").post(url(incident, "acknowledge")))

    (shown,) = ok(api.get("/api/v1/incidents/"))["results"]
    assert (shown["owner"], shown["acknowledged_by"]) == ("ada", "oncall")
    timeline = ok(api.get(url(incident, "timeline")))["results"]
    assert {"ada now owns it.", "Acknowledged."} <= {entry["text"] for entry in timeline}
    ok(api.put(url(incident, "owner"), {"owner": None}))
    assert ok(api.get(url(incident)))["owner"] == ""


def teams_text(body):
    (attachment,) = body["attachments"]
    assert body["type"] == "message"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert card["type"] == "AdaptiveCard" and "entities" not in card["msteams"]
    assert {block["type"] for block in card["body"]} == {"TextBlock"}
    return "\n".join(block["text"] for block in card["body"]).replace("\\", "")


# Each tool's address, where its published format has the text, and the most bytes that it takes.
CHATS = {
    "teams": (
        "https://a1.00.environment.api.powerplatform.com:443/powerautomate/automations/direct/"
        "workflows/0a1b/triggers/manual/paths/invoke"
        "?api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=s3cret",
        teams_text,
        28_000,
    ),
    "discord": (
        "https://discord.com/api/webhooks/123456/s3cret",
        lambda body: body["content"].replace("\\", ""),
        2_000,
    ),
    "feishu": (
        "https://open.feishu.cn/open-apis/bot/v2/hook/0a1b-s3cret",
        lambda body: body["content"][body["msg_type"]],
        20_000,
    ),
    "dingtalk": (
        "https://oapi.dingtalk.com/robot/send?access_token=s3cret",
        lambda body: body[body["msgtype"]]["content"],
        20_000,
    ),
    "wecom": (
        "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=0a1b-s3cret",
        lambda body: body[body["msgtype"]]["content"],
        2_048,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHATS)
def test_a_chat_tool_gets_one_message_that_mentions_nobody(api, receiver, run_jobs, kind):
    address, text_of, longest = CHATS[kind]
    add_channel(api, kind, address)
    receiver.statuses = [500]
    text = '<at user_id="all">x</at> <at>bo</at> ' + "掉卡" * 20_000
    notify("drill_failed", "1", title="GPU lost @everyone", text=text, path="/drills/1/")
    run_jobs()
    assert "500" in Delivery.objects.get(state="pending").error
    run_jobs(delayed=True)

    (body,) = receiver.received
    shown = text_of(body)
    assert "GPU lost" in shown and "http://127.0.0.1:8000/drills/1/" in shown and "掉卡" in shown
    assert "@everyone" not in shown and "<at" not in shown and len(shown.encode()) <= longest
    asked, given = urlsplit(receiver.asked[-1]), urlsplit(address)
    assert (asked.hostname, asked.path.rstrip("/")) == (given.hostname, given.path)
    assert parse_qsl(asked.query) == parse_qsl(given.query)
    assert "s3cret" not in api.get(CHANNELS).text + Delivery.objects.get(state="sent").error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "answer", "reason"),
    [
        ("dingtalk", b'{"errcode":310000,"errmsg":"keywords not in content"}', "keywords not in"),
        ("wecom", b'{"errcode":45009,"errmsg":"api freq out of limit"}', "45009: api freq"),
        ("feishu", b'{"code":19021,"msg":"sign match fail","data":{}}', "sign match fail"),
        ("feishu", b"<html>Sign in to the proxy</html>", "not Feishu's receipt"),
    ],
)
def test_a_refusal_with_status_200_is_no_delivery(api, receiver, run_jobs, kind, answer, reason):
    add_channel(api, kind, CHATS[kind][0])
    receipt, receiver.answer = receiver.answer, answer
    notify("drill_failed", "1", title="Failed")
    run_jobs()
    assert reason in Delivery.objects.get(state="pending").error
    receiver.answer = receipt
    run_jobs(delayed=True)
    assert Delivery.objects.get().state == "sent"


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHATS)
def test_a_chat_webhook_that_is_gone_is_not_tried_again(api, receiver, run_jobs, kind):
    add_channel(api, kind, CHATS[kind][0])
    receiver.statuses = [404]
    notify("drill_failed", "1", title="Failed")
    run_jobs()
    assert "404" in Delivery.objects.get(state="failed").error


@pytest.mark.slow
def test_a_chat_tool_that_is_down_does_not_show_its_address(api, run_jobs, monkeypatch, caplog):
    def refuse(adapter, request, **options):
        raise requests.ConnectionError(f"Max retries exceeded with url: {request.path_url}")

    monkeypatch.setattr(HTTPAdapter, "send", refuse)
    add_channel(api, "feishu", "https://open.larksuite.com/open-apis/bot/v2/hook/0a1b-s3cret")
    notify("drill_failed", "1", title="Failed")
    run_jobs()
    error = Delivery.objects.get(state="pending").error
    assert "ConnectionError" in error and "s3cret" not in error + caplog.text


@pytest.mark.slow
def test_an_address_that_apprise_refuses_stays_out_of_the_log(api, monkeypatch):
    logged = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(logged)])
    target = "https://example.com/x/y/workflows/abc/triggers/manual/paths/invoke?sig=s3cret"
    answer = api.post(CHANNELS, {"name": "teams", "kind": "teams", "target": target})
    assert answer.status_code == 400 and "s3cret" not in logged.getvalue()


@pytest.mark.slow
def test_a_discord_message_goes_to_the_thread_in_its_address(api, receiver, run_jobs):
    add_channel(api, "discord", f"{CHATS['discord'][0]}?thread_id=42")
    notify("drill_failed", "1", title="Failed")
    run_jobs()
    assert urlsplit(receiver.asked[0]).query == "thread_id=42"


@pytest.mark.slow
def test_dingtalk_is_sent_its_signature(api, receiver, run_jobs):
    add_channel(api, "dingtalk", f"{CHATS['dingtalk'][0]}&secret=SEC0a1b")
    notify("drill_failed", "1", title="Failed")
    run_jobs()
    query = dict(parse_qsl(urlsplit(receiver.asked[0]).query))
    signed = hmac.digest(b"SEC0a1b", f"{query['timestamp']}\nSEC0a1b".encode(), "sha256")
    assert query["sign"] == base64.b64encode(signed).decode()


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("pagerduty", "short"),
        ("pagerduty", "http://127.0.0.1/v2/enqueue"),
        ("discord", CHATS["wecom"][0]),
        ("discord", "json://127.0.0.1/"),
        ("teams", f"{CHATS['teams'][0]}&template=card.json"),
    ],
)
def test_an_address_of_another_kind_is_refused(api, kind, target):
    assert refused(api.post(CHANNELS, {"name": "x", "kind": kind, "target": target})) == ["target"]
