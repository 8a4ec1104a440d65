"""Chat tools, through Apprise.

A channel takes the webhook address that the tool shows, never an Apprise URL: those can name
services and options that read files or run programs on this machine.
"""

import re
from dataclasses import dataclass
from email import charset
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ValidationError

from kb.notifications.transports.base import TIMEOUT_SECONDS, NotSent, Transport, require_success
from kb.notifications.transports.chat_answers import answers_to, require_receipt

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification

_TYPES = {"info": "info", "warning": "warning", "critical": "failure"}
# What starts a mention: `@everyone`, `<@id>` and `<at ...>`. A space of no width breaks it.
_MENTION = re.compile(r"@|<(?=/?at\b)", re.IGNORECASE)


@dataclass
class Chat(Transport):
    label: str
    example: str
    # The tool's own address, and the Apprise URL that it stands for.
    address: str
    apprise_url: str = r"\g<0>"
    # Where the body of its answer has a 0 if it took the message.
    code_field: str = ""

    def clean_target(self, text: str) -> str:
        if self._service(text) is None:
            raise ValidationError({"target": f"Expected a webhook's address: {self.example}"})
        return text

    def shown_target(self, target: str) -> str:
        return f"https://{urlsplit(target).netloc}/…"

    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        import apprise

        if (service := self._service(channel.target)) is None:
            raise NotSent("The channel's address is not understood.", final=True)
        service.redirects, service.socket_read_timeout = False, TIMEOUT_SECONDS
        title = _harmless(f"[trainkeep] {' '.join(notification.title.split())[:200]}")
        # The link comes first, as each tool cuts a long message. Some count its bytes.
        room = service.body_maxlen - len(f"{title}\r\n{link}\n".encode())
        text = _harmless(notification.text).encode()[: max(room, 0)].decode(errors="ignore")
        with (
            answers_to(service) as answers,
            apprise.Apprise([service]).notify(
                body=f"{link}\n{text}".strip(),
                title=title,
                notify_type=_TYPES[notification.severity],
                body_format=apprise.NotifyFormat.TEXT,
            ) as result,
        ):
            # The last one counts, since Apprise waits out one of Discord's rate limits by itself.
            for answer in answers[-1:]:
                require_success(answer.status_code)
                if self.code_field:
                    require_receipt(answer, self.label, self.code_field)
            if not result:
                reasons = " ".join(entry.message for entry in result.logs())
                raise NotSent(reasons[:500] or f"{self.label} did not take the message.")

    def _service(self, target: str) -> Any:
        # Imported late: it loads every service that it knows.
        import apprise

        if not (match := re.fullmatch(self.address, target, re.ASCII)):
            return None
        # Without images, which the tool would fetch from Apprise's site.
        asset = apprise.AppriseAsset(
            app_id="trainkeep", app_desc="trainkeep", image_url_mask="", async_mode=False
        )
        url = match.expand(self.apprise_url).replace("://@", "://")
        service: Any = apprise.Apprise.instantiate(url, asset=asset)
        # Loading its services changes how the whole process encodes mail. This is the default.
        charset.add_charset("utf-8", charset.SHORTEST, charset.BASE64, "utf-8")
        if service is None:
            return None
        if thread := match.groupdict().get("thread"):
            # Apprise's own option for it would also turn the message into Markdown.
            service.thread_id = thread
        if url.startswith("dingtalk:"):
            # Apprise percent-encodes the signature, and then has `requests` do so again.
            sign = service.get_signature
            service.get_signature = lambda: tuple(map(unquote, sign()))
        return service


def _harmless(text: str) -> str:
    return _MENTION.sub("\\g<0>\u200b", text)


CHATS = {
    "teams": Chat(
        "Microsoft Teams",
        "https://HOST/…/workflows/ID/triggers/manual/paths/invoke?…&sig=SIGNATURE",
        r"https://[\w.:-]+(/[\w-]+)*/workflows/[\w-]+/triggers/manual/paths/invoke/?"
        r"\?((api-version|sp|sv|sig|tenantId|environmentName)=[\w%./-]+(&|$))+",
    ),
    "discord": Chat(
        "Discord",
        "https://discord.com/api/webhooks/ID/TOKEN",
        r"https://discord(?:app)?\.com/api/webhooks/(\d+)/([\w-]+)/?(?:\?thread_id=(?P<thread>\d+))?",
        r"discord://\1/\2/",
    ),
    "feishu": Chat(
        "Feishu",
        "https://open.feishu.cn/open-apis/bot/v2/hook/TOKEN",
        r"https://open\.(?:(feishu)\.cn|(lark)suite\.com)/open-apis/bot/v2/hook/([\w-]+)/?",
        r"\1\2://\3",
        code_field="code",
    ),
    "dingtalk": Chat(
        "DingTalk",
        "https://oapi.dingtalk.com/robot/send?access_token=TOKEN, then &secret=SECRET if it signs",
        r"https://oapi\.dingtalk\.com/robot/send\?access_token=(\w+)(?:&secret=(\w+))?",
        r"dingtalk://\2@\1/",
        code_field="errcode",
    ),
    "wecom": Chat(
        "WeCom",
        "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=KEY",
        r"https://qyapi\.weixin\.qq\.com/cgi-bin/webhook/send\?key=([\w-]+)",
        r"wecombot://\1",
        code_field="errcode",
    ),
}
