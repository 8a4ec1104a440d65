import base64
import email
import email.policy
import hmac
import json
import socketserver
import threading
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.utils import timezone

from kb.models.notification import Delivery, Notification
from kb.notifications.incidents import tell_of_running_overruns
from registry.checkpoints.status import set_copy_status
from registry.models.attempt import Attempt
from registry.models.checkpoint import Status
from registry.resume.state import refresh_state
from tests.kb.helpers import at, ok, refused, start_attempt, url

CHANNELS = "/api/v1/channels/"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.headers, body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/moved")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Mailbox(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 test\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"QUIT"):
                self.wfile.write(b"221 bye\r\n")
                return
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.received.append(
                    email.message_from_bytes(data, policy=email.policy.default)
                )
            self.wfile.write(b"250 ok\r\n")


@contextmanager
def serving(server):
    server.received, server.statuses = [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture
def hook():
    with serving(HTTPServer(("127.0.0.1", 0), Hook)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/T0/s3cret"
        yield server


def add_channel(api, kind, target, **more):
    return ok(api.post(CHANNELS, {"name": kind, "kind": kind, "target": target, **more}), 201)


def events():
    return list(Notification.objects.order_by("created_at").values_list("event", flat=True))


def test_a_webhook_is_signed_retried_and_not_repeated(api, hook, log_incident, run_jobs):
    secret = add_channel(api, "webhook", hook.url)["secret"]
    hook.statuses = [503, 429]
    incident = log_incident("GPU lost", cause="gpu", nodes=["gpu[1-2]"])
    ok(api.patch(url(incident), {"root_cause": "A riser"}))
    for _ in range(5):
        run_jobs(delayed=True)

    assert len(hook.received) == 3
    assert len({headers["webhook-id"] for headers, _ in hook.received}) == 1
    headers, body = hook.received[-1]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    digest = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
    payload = json.loads(body)
    assert (payload["event"], payload["data"]["nodes"]) == ("incident", "gpu[1-2]")
    assert payload["url"].endswith(f"/incidents/{incident['id']}/")
    assert Delivery.objects.get().state == "sent"


@pytest.mark.parametrize(("statuses", "tries"), [([404], 1), ([302], 1), ([500] * 20, 15)])
def test_a_delivery_that_cannot_succeed_is_given_up_with_its_reason(
    api, hook, log_incident, run_jobs, statuses, tries
):
    channel = add_channel(api, "slack", hook.url)
    hook.statuses = list(statuses)
    log_incident()
    for _ in range(tries + 1):
        run_jobs(delayed=True)
    (delivery,) = ok(api.get(f"{CHANNELS}{channel['id']}/deliveries/"))["results"]
    assert (delivery["state"], delivery["tries"], len(hook.received)) == ("failed", tries, tries)
    assert str(statuses[0]) in delivery["error"]


def test_a_title_cannot_mention_a_slack_channel(api, hook, log_incident, run_jobs):
    add_channel(api, "slack", hook.url)
    log_incident("<!channel> & co")
    run_jobs()
    assert json.loads(hook.received[0][1])["text"].startswith("&lt;!channel&gt; &amp; co\n")


def test_mail_goes_to_every_address(api, log_incident, run_jobs, configure):
    with serving(socketserver.TCPServer(("127.0.0.1", 0), Mailbox)) as smtp:
        configure(
            f'smtp_host="127.0.0.1"\nsmtp_port={smtp.server_address[1]}\nsmtp_security="none"'
        )
        add_channel(api, "email", "a@example.com; b@example.com")
        log_incident("掉卡\nBcc: c@example.com", run="llama")
        run_jobs()
    (message,) = smtp.received
    assert message["Subject"] == "[trainkeep] 掉卡 Bcc: c@example.com"
    assert (message["To"], message["Bcc"]) == ("a@example.com, b@example.com", None)
    assert "Run: llama" in message.get_content()


def test_a_test_message_says_what_is_not_set_up(api, run_jobs):
    channel = add_channel(api, "email", "a@example.com")
    ok(api.post(f"{CHANNELS}{channel['id']}/test/"), 202)
    run_jobs()
    assert "TRAINKEEP_SMTP_HOST is not set" in Delivery.objects.get(state="failed").error


def test_only_admins_see_or_set_channels_and_never_their_secrets(api, api_as, hook):
    secret = add_channel(api, "webhook", hook.url)["secret"]
    shown = api.get(CHANNELS).content.decode()
    assert secret not in shown and "s3cret" not in shown
    ok(api_as("oncall").get(CHANNELS), 403)
    ok(api_as("oncall").post(CHANNELS, {"name": "x", "kind": "slack", "target": hook.url}), 403)
    for body, field in [
        ({"name": "x", "kind": "slack", "target": "not a url"}, "target"),
        ({"name": "x", "kind": "email", "target": "nobody"}, "target"),
        ({"name": "webhook", "kind": "slack", "target": hook.url}, "name"),
    ]:
        assert refused(api.post(CHANNELS, body)) == [field]


def test_a_channel_gets_only_the_events_that_it_chose(api, hook, log_incident, run_jobs):
    add_channel(api, "webhook", hook.url, events=["budget_overrun"])
    now = timezone.now()
    log_incident(cause="gpu", occurred_at=now - timedelta(seconds=90), detected_at=now)
    log_incident("Long ago", cause="gpu", occurred_at=at(0), detected_at=at(90))
    run_jobs()
    ((_, body),) = hook.received
    assert json.loads(body)["title"].startswith("Over budget: detect took 90 s of 60 s")


def test_a_job_that_stays_down_is_told_of_once(api, log_incident):
    log_incident(run="a", detected_at=timezone.now() - timedelta(seconds=100))
    late = log_incident(run="b", detected_at=timezone.now() - timedelta(seconds=400))
    tell_of_running_overruns()
    tell_of_running_overruns()
    ok(api.patch(url(late), {"localized_at": timezone.now()}))
    assert events() == ["incident", "incident", "budget_overrun"]


def test_a_fault_that_turns_out_to_taint_is_told_again(api, log_incident):
    incident = log_incident(run="a")
    ok(api.patch(url(incident), {"cause": "sdc"}))
    ok(api.patch(url(incident), {"title": "Wrong sums"}))
    assert events() == ["incident", "incident"]


def test_a_corrupt_checkpoint_and_each_spell_without_a_safe_one_are_told(api):
    attempt = Attempt.objects.get(id=start_attempt(api, started_at=at(0)))

    def save(step, status):
        checkpoint = attempt.checkpoints.create(run=attempt.run, step=step, saved_at=at(step))
        return judge(checkpoint.copies.create(uri=f"/c/{step}"), status)

    def judge(copy, status):
        set_copy_status(copy, status)
        refresh_state(attempt.run_id)
        return copy

    save(1, Status.CORRUPT)
    assert events() == ["checkpoint_corrupt", "no_safe_checkpoint"]
    save(2, Status.UNREACHABLE)
    judge(save(3, Status.VERIFIED), Status.VERIFIED)
    assert len(events()) == 2
    for copy in attempt.checkpoints.get(step=2).copies.all():
        judge(copy, Status.DELETED)
    judge(attempt.checkpoints.get(step=3).copies.get(), Status.CORRUPT)
    assert events()[2:] == ["checkpoint_corrupt", "no_safe_checkpoint"]


def test_a_merge_does_not_repeat_an_overrun(api, log_incident):
    now = timezone.now()
    began = (now - timedelta(minutes=20)).isoformat()
    slow = log_incident(occurred_at=began, detected_at=now.isoformat())
    kept = log_incident(occurred_at=began)
    ok(api.post(url(slow, "merge"), {"into": kept["id"]}))
    assert Notification.objects.filter(event="budget_overrun").count() == 1
