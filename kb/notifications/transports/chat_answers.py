"""What a chat tool answered. Apprise keeps that to itself, and takes any 200 as delivered."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from kb.notifications.transports.base import NotSent

_answers: ContextVar[list[Any] | None] = ContextVar("chat_answers", default=None)


class _Requests:
    """Stands for the `requests` module in one of Apprise's own, which offers no hook."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def post(self, *arguments: Any, **options: Any) -> Any:
        try:
            answer = self._real.post(*arguments, **options)
        except self._real.RequestException as error:
            # Its message holds the webhook's address, which is a secret, and Apprise may log it.
            raise self._real.RequestException(type(error).__name__) from None
        if (answers := _answers.get()) is not None:
            answers.append(answer)
        return answer


@contextmanager
def answers_to(service: Any) -> Iterator[list[Any]]:
    """The HTTP answers that this Apprise service gets in this thread, while the block lasts."""
    module: Any = sys.modules[type(service).__module__]
    if not isinstance(module.requests, _Requests):
        module.requests = _Requests(module.requests)
    answers: list[Any] = []
    token = _answers.set(answers)
    try:
        yield answers
    finally:
        _answers.reset(token)


def require_receipt(answer: Any, label: str, code_field: str) -> None:
    """For a tool that refuses with status 200, and a code other than 0 in the body.

    It is tried again, since the same status covers a rate limit and a keyword that can be mended.
    """
    try:
        body = answer.json()
        code = body[code_field]
    except (ValueError, KeyError, TypeError):
        raise NotSent(f"The answer is not {label}'s receipt. A proxy may have sent it.") from None
    if code not in (0, "0"):
        reason = body.get("errmsg") or body.get("msg") or "no reason given"
        raise NotSent(f"{label} refused the message with code {code}: {reason}"[:500])
