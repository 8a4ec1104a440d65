"""E-mail, through the SMTP server in the settings."""

import smtplib
from typing import TYPE_CHECKING

from django.core.exceptions import ValidationError
from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend
from django.core.validators import validate_email

from kb.notifications.transports.base import TIMEOUT_SECONDS, NotSent, Transport
from trainkeep_site.core.config import ConfigError, config

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification


class Email(Transport):
    label = "E-mail"

    def clean_target(self, text: str) -> str:
        addresses = text.replace(",", " ").replace(";", " ").split()
        for address in addresses or [text]:
            try:
                validate_email(address)
            except ValidationError:
                message = f"{address!r} is not an e-mail address."
                raise ValidationError({"target": message}) from None
        return ", ".join(addresses)

    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        headers = {"Message-ID": f"<{notification.sending_id}@trainkeep>"}
        if notification.data.get("revision"):
            headers["In-Reply-To"] = headers["References"] = f"<{notification.id}@trainkeep>"
        try:
            EmailMessage(
                subject=f"[trainkeep] {' '.join(notification.title.split())[:200]}",
                body=f"{notification.text}\n\n{link}".strip(),
                from_email=config().smtp_from,
                to=channel.target.split(", "),
                headers=headers,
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
