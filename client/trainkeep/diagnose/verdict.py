"""From the events of a job's logs to its first cause."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from trainkeep.causes import CAUSES, HARDWARE_CAUSES
from trainkeep.diagnose.chain import explain
from trainkeep.diagnose.culprit import find_culprit
from trainkeep.diagnose.diagnosis import Diagnosis, Evidence
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.scan import Scan
from trainkeep.diagnose.secrets import mask_secrets
from trainkeep.diagnose.signatures import advice_for
from trainkeep.diagnose.timeline import FAILURES, in_order, predating_the_job, sort_out

_MAX_EVIDENCE = 12
_MAX_TEXT = 600
_WAITED = re.compile(r"ran for (\d{1,10}) milliseconds|Timeout\(ms\)=(\d{1,10})|(\d{1,10}) ?ms")
_FRAME = re.compile(r'File "[^"]*", line \d+, in |  raise \w')
_XID_CODE = re.compile(r"S?Xid(?= \([^)]{0,50}\): (\d+))")
_MODELS_TEXT = re.compile(
    r"(?i)\b(prompt|completion|question|answer|response|generation|sample|assistant)\W?\s?[:=]"
)
_QUOTING = re.compile(r"(?i)[a-z] [\"“][^\"”]*$")


def judge(scans: list[Scan]) -> Diagnosis:
    """Return the diagnosis of the logs of one job."""
    events = in_order([scan.events for scan in scans])
    xids = tuple(xid for scan in scans for xid in scan.xids)
    history = sort_out(events)
    standing = history.before_restart + history.standing
    chain = explain(history.standing, history.before_restart)
    recovered = False
    overcome = [event for event in history.overcome if not _follows(_MODELS_TEXT, event)]
    if not chain and (earlier := explain(overcome, [])):
        recovered, chain, standing = True, earlier, overcome + standing
    if not chain:
        cause = "none" if events else "unknown"
        title = "No fault found" if events else "Nothing in the log is recognised"
        if events and _FRAME.search(events[-1].text[:_MAX_TEXT]):
            cause, title = "unknown", "The log ends in a traceback, before its error"
        evidence = _evidence(_xid_lines(events))
        return Diagnosis(cause, title, advice_for(cause), evidence=evidence, xids=xids)

    root = chain[-1]
    hosts = [placed for scan in scans for placed in scan.hosts]
    if not recovered and root not in history.before_restart:
        standing = history.standing
    agreeing = [root, *(e for e in standing if e.cause == root.cause and e is not root)]
    node, rank, placed = find_culprit(agreeing, standing, hosts)
    # Any line about a broken part confirms the first, but two bugs need not be the same one.
    witnesses = agreeing if root.cause in HARDWARE_CAUSES else [root]
    if recovered:
        witnesses = [event for event in witnesses if not _follows(_QUOTING, event)]
    if root in predating_the_job(events):
        witnesses = []
    proven = any(event.signature.proves_cause and event.role in FAILURES for event in witnesses)
    failures = [event for event in standing if event.role in FAILURES]
    timeout = next((event for event in failures if event.role == "timeout"), None)
    # The launcher's own lines show that it saw a worker die; a kernel line stops nothing.
    stops = (e for e in failures if e.role in ("timeout", "echo") and not e.signature.fallback)
    noticed = next(stops, None)
    occurred_at = _occurred_at(root)
    detected_at = (noticed or chain[0]).time
    if occurred_at and detected_at:
        detected_at = max(detected_at, occurred_at)
    title = root.signature.title or CAUSES[root.cause]
    return Diagnosis(
        cause=root.cause,
        title=f"{title} on {node}" if node else title,
        advice=root.signature.advice or advice_for(root.cause),
        node=node,
        rank=rank,
        evidence=_evidence(
            [*reversed(chain), *_xid_lines(events), *_distinct(agreeing), *_distinct(failures)[:4]]
        ),
        signature=root.signature.id,
        occurred_at=occurred_at,
        detected_at=detected_at,
        timeout_only=timeout is not None and timeout is noticed,
        recovered=recovered,
        xids=xids,
        sure=proven and (node is None or placed),
        cause_is_sure=proven,
    )


def _follows(opening: re.Pattern[str], event: Event) -> bool:
    """Whether this comes before the message in its line, as a prompt's label or a quote may."""
    start = max(0, event.text.find(event.matched))
    return bool(opening.search(event.text[:start][:_MAX_TEXT]))


def _occurred_at(root: Event) -> datetime | None:
    if root.time and root.role == "timeout" and (waited := _WAITED.search(root.text)):
        return root.time - timedelta(milliseconds=int(waited[waited.lastindex or 0]))
    return root.time


def _distinct(events: Iterable[Event]) -> list[Event]:
    first: dict[str, Event] = {}
    for event in events:
        first.setdefault(event.signature.id, event)
    return list(first.values())


def _xid_lines(events: list[Event]) -> list[Event]:
    first: dict[tuple[str, str], Event] = {}
    for event in events:
        if match := _XID_CODE.search(event.text):
            first.setdefault((match[0], match[1]), event)
    return list(first.values())


def _evidence(events: list[Event]) -> tuple[Evidence, ...]:
    lines = (Evidence(event.line, _quoted(event), event.file) for event in events)
    return tuple(dict.fromkeys(lines))[:_MAX_EVIDENCE]


def _quoted(event: Event) -> str:
    # Masked before it is cut, since half a secret is not recognised.
    text = mask_secrets(event.shown).strip()
    if len(text) <= _MAX_TEXT:
        return text
    start = max(0, min(text.find(event.matched[:40]) - 150, len(text) - _MAX_TEXT))
    end = start + _MAX_TEXT
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
