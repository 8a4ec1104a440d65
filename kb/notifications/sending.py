"""One try at sending one notification to one channel."""

import base64
import hashlib
import hmac
import html
import http.client
import json
import smtplib
import time
import urllib.error
import urllib.request
from typing import Any

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from kb.models.notification import Channel, Notification
from trainkeep_site.core import installation
from trainkeep_site.core.config import ConfigError, config

SECRET_PREFIX = "whsec_"
PAYLOAD_VERSION = 1
TIMEOUT_SECONDS = 10
_TRY_AGAIN = (408, 425, 429)


class NotSent(Exception):
    def __init__(self, reason: str, *, final: bool = False) -> None:
        super().__init__(reason)
        # The receiver refused it, so trying again cannot help.
        self.final = final


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn the POST into a GET, to a host that no admin chose."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def send(notification: Notification, channel: Channel) -> None:
    if not installation.is_active():
        raise NotSent(installation.INACTIVE, final=True)
    link = settings.PUBLIC_URL.rstrip("/") + notification.path
    if channel.kind == Channel.Kind.EMAIL:
        _send_email(notification, channel, link)
    elif channel.kind == Channel.Kind.SLACK:
        _post(channel.target, _slack_message(notification, link), {})
    else:
        body = _webhook_body(notification, link)
        _post(channel.target, body, _signature(channel.secret, str(notification.id), body))


def _slack_message(notification: Notification, link: str) -> bytes:
    # Escaping & < > is what keeps a title from mentioning a channel or hiding a link.
    title, text, url = (
        html.escape(part, quote=False)
        for part in (notification.title, notification.text[:3_000], link)
    )
    lines = filter(None, [title, text, f"<{url}>"])
    return json.dumps({"text": "\n".join(lines), "mrkdwn": False, "unfurl_links": False}).encode()


def _webhook_body(notification: Notification, link: str) -> bytes:
    payload = {
        "version": PAYLOAD_VERSION,
        "id": str(notification.id),
        "event": notification.event,
        "at": notification.created_at.isoformat(),
        "title": notification.title,
        "text": notification.text,
        "url": link,
        "data": notification.data,
    }
    return json.dumps(payload).encode()


def _signature(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    """The headers of the Standard Webhooks specification."""
    now = str(int(time.time()))
    key = base64.b64decode(secret.removeprefix(SECRET_PREFIX))
    digest = hmac.digest(key, f"{message_id}.{now}.".encode() + body, hashlib.sha256)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


def _post(url: str, body: bytes, headers: dict[str, str]) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "trainkeep", **headers}
    request = urllib.request.Request(url, body, headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        final = error.code < 500 and error.code not in _TRY_AGAIN
        raise NotSent(f"The receiver answered {error.code}.", final=final) from error
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise NotSent(f"No answer: {getattr(error, 'reason', None) or error!r}") from error


def _send_email(notification: Notification, channel: Channel, link: str) -> None:
    try:
        EmailMessage(
            subject=f"[trainkeep] {' '.join(notification.title.split())[:200]}",
            body=f"{notification.text}\n\n{link}".strip(),
            from_email=config().smtp_from,
            to=channel.target.split(", "),
            # The same on every try, so that mail clients show a repeat once.
            headers={"Message-ID": f"<{notification.id}@trainkeep>"},
            connection=_mail_server(),
        ).send()
    except smtplib.SMTPResponseException as error:
        reason = f"The mail server answered {error.smtp_code}."
        raise NotSent(reason, final=error.smtp_code >= 500) from error
    except smtplib.SMTPRecipientsRefused as error:
        final = all(code >= 500 for code, _ in error.recipients.values())
        raise NotSent("The mail server refused every address.", final=final) from error
    except (OSError, ValueError, ConfigError) as error:
        raise NotSent(f"Cannot send mail: {error}") from error


def _mail_server() -> EmailBackend:
    host = config().smtp_host
    security = config().smtp_security
    ports = {"starttls": 587, "tls": 465, "none": 25}
    if not host:
        raise ConfigError("TRAINKEEP_SMTP_HOST is not set.")
    return EmailBackend(
        host=host,
        port=config().smtp_port or ports[security],
        username=config().smtp_user,
        password=config().smtp_password,
        use_tls=security == "starttls",
        use_ssl=security == "tls",
        timeout=TIMEOUT_SECONDS,
    )
