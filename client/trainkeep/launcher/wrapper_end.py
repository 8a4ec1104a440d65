"""What `trainkeep run` reports when its command has ended."""

import signal
from pathlib import Path
from typing import Any

from trainkeep.api.run_context import RunContext
from trainkeep.diagnose import mask_secrets
from trainkeep.distributed import launch
from trainkeep.launcher.wrapper import Ending


def report_end(
    context: RunContext,
    ending: Ending,
    command: list[str],
    notes: dict[str, Any],
    *,
    is_leader: bool,
) -> None:
    """`notes` say what a trainer that uses the library has reported by itself."""
    context.reporter.attempt = notes.get("attempt") or context.reporter.attempt
    reason = _reason(ending, notes.get("reason"))
    if reason == "failed" and not notes.get("explained"):
        how = f"exited with status {ending.status}"
        if ending.killed_by:
            how = f"was killed by signal {ending.killed_by} ({signal.strsignal(ending.killed_by)})"
        log = mask_secrets(ending.log_tail.decode(errors="replace")).replace("\0", "")
        context.reporter.file_incident(
            f"{Path(command[0]).name} {how}",
            source="crash",
            log=log if log.strip() else None,
            details={"exit_status": ending.status, "host": launch.node_name()},
        )
    if reason != notes.get("reason") and (is_leader or reason == "failed"):
        context.reporter.end_attempt(reason)


def _reason(ending: Ending, reported: str | None) -> str:
    if reported not in (None, "completed", "failed"):
        return reported
    if ending.status == 0 and not ending.received:
        return reported or "completed"
    if reason := launch.scheduler_stop_reason():
        return reason
    if signal.SIGINT in ending.received:
        return "cancelled"
    if ending.was_told_to_stop:
        return launch.outside_stop_reason()
    return "failed" if ending.status else "completed"
