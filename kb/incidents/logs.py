"""Prepares a log for storage: decoded, masked, diagnosed, and cut down to the relevant part."""

from dataclasses import dataclass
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

    @property
    def marks(self) -> list[dict[str, Any]]:
        return [
            {"line": shown.line, "text": shown.text, "file": shown.file}
            for shown in self.diagnosis.evidence
        ]


def read_log(log: str | bytes | Log) -> Log:
    """Diagnose a whole log. Of a long one, keep the part around the first cause, else its end."""
    if isinstance(log, Log):
        return log
    data = log.encode(errors="replace") if isinstance(log, str) else log
    try:
        text, first_line = read_text(data, MAX_LOG_BYTES), 1
    except LogError as error:
        raise ValidationError({"log": str(error)}) from error
    diagnosis = diagnose_log(text)
    if len(text) > MAX_EXCERPT_CHARACTERS:
        start = text.find("\n", len(text) - MAX_EXCERPT_CHARACTERS, -1) + 1
        if diagnosis.evidence:
            skipped = max(0, min(shown.line for shown in diagnosis.evidence) - _LINES_BEFORE)
            start = min(start, len(text) - len(text.split("\n", skipped)[-1]))
        first_line += text.count("\n", 0, start)
        text = text[start : start + MAX_EXCERPT_CHARACTERS]
    return Log(masked(text, "log"), first_line, diagnosis)
