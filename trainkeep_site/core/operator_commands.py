"""Runs a command from the operator's configuration, without a shell or the server's secrets."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Literal

from trainkeep.diagnose import mask_secrets
from trainkeep_site.core import installation
from trainkeep_site.core.config import ConfigError, config

TIME_LIMIT_SECONDS = 60
_OUTPUT_BYTES = 4_000
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SERVER_SECRETS = ("TRAINKEEP_", "DATABASE_", "REDIS_", "AWS_", "S3_", "PG", "POSTGRES_")


def run_configured(
    table: Literal["node_commands", "game_day"], name: str, values: Mapping[str, str]
) -> tuple[bool, str]:
    """Run `name` of a table, filling in {placeholders}. Returns its success and its output."""
    if not installation.is_active():
        return False, installation.INACTIVE
    try:
        arguments = _arguments(table, name, values)
    except ConfigError as error:
        return False, str(error)
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(_SERVER_SECRETS)
    }
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return False, f"Cannot start {arguments[0]}: {error}"
        try:
            status = process.wait(TIME_LIMIT_SECONDS)
            ending = f"Exit status {status}." if status else ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status, ending = process.wait(), f"Stopped after {TIME_LIMIT_SECONDS} s."
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        printed = mask_secrets(output.read().decode(errors="replace").replace("\0", ""))
    return status == 0, f"{printed.strip()}\n{ending}".strip()


def _arguments(table: str, name: str, values: Mapping[str, str]) -> list[str]:
    template = getattr(config(), table).get(name)
    try:
        words = shlex.split(template) if isinstance(template, str) else template
    except ValueError as error:
        raise ConfigError(f"{table}.{name}: {error}.") from error
    if not (isinstance(words, list) and words and all(isinstance(word, str) for word in words)):
        raise ConfigError(f"{table}.{name} must be a command, or a list of its words.")
    plain = {key: _plain(value) for key, value in values.items()}
    # Filled in after splitting, so that a value stays within its one argument.
    return [_PLACEHOLDER.sub(lambda found: plain.get(found[1], found[0]), word) for word in words]


def _plain(text: str) -> str:
    """Make user-supplied text safe, even if the command passes it to a shell, as ssh does."""
    return re.sub(r"[^\w.,:+-]+", " ", text).lstrip("- ")[:200].strip() or "none"
