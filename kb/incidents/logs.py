"""Prepares a log for storage: decoded, masked, diagnosed, and cut down to the relevant part."""

from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

from django.core.exceptions import ValidationError

from kb.signatures import diagnose_log
from trainkeep.diagnose import Diagnosis, LogError, read_text
from trainkeep_site.core.masking.values import masked

MAX_EXCERPT_CHARACTERS = 1_000_000
MAX_LOG_BYTES = 64 * 2**20
_LINES_BEFORE = 200


@dataclass(frozen=True)
class Log:
    text: str
    first_line: int
    diagnosis: Diagnosis
    # As `Evidence.gap`.
    gap: list[int] | None = None

    @property
    def marks(self) -> list[dict[str, Any]]:
        return [
            {"line": shown.line, "text": shown.text, "file": shown.file}
            for shown in self.diagnosis.evidence
        ]


def read_log(log: str | bytes | Log, zone: tzinfo | None = None) -> Log:
    """Diagnose a whole log. Of a long one, keep the part around the first cause, and its end."""
    if isinstance(log, Log):
        return log
    data = log.encode(errors="replace") if isinstance(log, str) else log
    try:
        text = read_text(data, MAX_LOG_BYTES)
    except LogError as error:
        raise ValidationError({"log": str(error)}) from error
    diagnosis = diagnose_log(text, zone)
    if len(text) <= MAX_EXCERPT_CHARACTERS:
        return Log(masked(text, "log"), 1, diagnosis)
    last_part = start = _start_of_last(text, MAX_EXCERPT_CHARACTERS)
    if diagnosis.evidence:
        skipped = max(0, min(shown.line for shown in diagnosis.evidence) - _LINES_BEFORE)
        start = min(start, len(text) - len(text.split("\n", skipped)[-1]))
    first_line = 1 + text.count("\n", 0, start)
    if start == last_part:
        return Log(masked(text[start:], "log"), first_line, diagnosis)
    end = _start_of_last(text, MAX_EXCERPT_CHARACTERS // 4)
    cut = start + MAX_EXCERPT_CHARACTERS - MAX_EXCERPT_CHARACTERS // 4
    cut = text.rfind("\n", start, cut) + 1 or cut
    head = masked(text[start:cut], "log").removesuffix("\n")
    kept = f"{head}\n[{end - cut:,} characters are left out]\n{masked(text[end:], 'log')}"
    gap = [head.count("\n") + 2, 1 + text.count("\n", 0, end)]
    return Log(kept, first_line, diagnosis, gap)


def _start_of_last(text: str, characters: int) -> int:
    """Where its last characters begin: at a line's start, unless that would cost half of them."""
    start = len(text) - characters
    return text.find("\n", start, start + characters // 2) + 1 or start
