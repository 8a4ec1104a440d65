"""What an alert says: which machine, what kind of fault, and since when."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any

from django.utils import timezone

from kb.fleet.inventory import find_nodes
from kb.importers.causes import cause_from_words
from kb.incidents.clocks import is_ahead
from kb.incidents.rules import MAX_TITLE_LENGTH
from kb.models.fleet import Fleet
from trainkeep.causes import CAUSES
from trainkeep.diagnose import Diagnosis, diagnose
from trainkeep.times import TimeError, parse_duration, parse_time
from trainkeep_site.core.masking.values import masked
from trainkeep_site.core.names import MAX_NAME_LENGTH, NODE_NAME
from trainkeep_site.core.text import storable

_HOST_LABELS = ("node", "hostname", "Hostname", "nodename", "kubernetes_node", "host", "instance")
_NOT_A_HOST = re.compile(r"localhost.*|127\..*|0\.0\.0\.0|.*-exporter(?:-.*)?")
# Alerts that always fire, to show that alerting works.
_NOT_FAULTS = ("Watchdog", "InfoInhibitor", "DeadMansSwitch")
_EVENTS = re.compile(r"(?i)xid|ecc|[sd]be\b|remap")
_MAX_LABELS = 100
_SOME_HOST = "somehost0"


class Ignored(Exception):
    """The alert opens no incident. The argument says why."""


@dataclass
class Firing:
    key: str
    name: str
    # What its labels call the machine, likeliest first.
    hosts: list[str]
    labels: dict[str, str]
    title: str
    cause: str
    signature: str
    advice: str
    details: dict[str, Any]
    occurred_at: datetime
    started_at: datetime
    resolved_at: datetime | None
    ends_fault: bool
    # Set by `name_hosts`: its node, and that node's fleet if it is known.
    host: str = ""
    host_fleet: str | None = None


def read_alert(raw: Any) -> Firing:
    if not isinstance(raw, dict) or not (labels := _texts(raw.get("labels"))):
        raise Ignored("It has no labels.")
    notes = _texts(raw.get("annotations"))
    name = labels.get("alertname", "Alert")[:200]
    if name in _NOT_FAULTS or labels.get("severity") == "none":
        raise Ignored("It reports no fault.")
    if (started_at := _time(raw.get("startsAt"))) is None:
        raise Ignored("Its startsAt is not a time.")
    resolved_at = None
    if raw.get("status") == "resolved":
        resolved_at = max(started_at, _time(raw.get("endsAt")) or timezone.now())

    xid = next((labels[key] for key in ("xid", "err_code") if labels.get(key, "").isdecimal()), "")
    hosts = _hosts(labels)
    words = f"{notes.get('summary', '')}\n{notes.get('description', '')}"
    for host in hosts:
        # A thousand alerts of one fault then read the same, and are diagnosed once.
        words = re.sub(r"[\w.-]+", partial(_unnamed, _short(host)), words)
    cause, found = _cause(name, labels.get("cause", ""), words, xid)
    title = notes.get("summary") or (found.title if found else name)
    title, advice = (
        text.replace(_SOME_HOST, "".join(hosts[:1]))
        for text in (title, found.advice if found else "")
    )
    marks = [raw.get("fingerprint") or labels, started_at.isoformat(timespec="milliseconds")]
    # After the marks are taken, so that it is still known when it comes again.
    if is_ahead(started_at):
        started_at = timezone.now()
    if resolved_at and is_ahead(resolved_at):
        resolved_at = max(started_at, timezone.now())
    is_event = bool(xid or _EVENTS.search(name))
    return Firing(
        key=f"alert:{hashlib.sha256(json.dumps(marks, sort_keys=True).encode()).hexdigest()}",
        name=name,
        hosts=hosts,
        labels=labels,
        title=" ".join(title.split())[:MAX_TITLE_LENGTH] or "Alert",
        cause=cause,
        signature=(found and found.signature) or "",
        advice=advice,
        details={"alert": {"labels": labels, "annotations": notes}},
        occurred_at=started_at - _pending(notes.get("pending_for", "")),
        started_at=started_at,
        resolved_at=resolved_at,
        ends_fault=labels.get("ends_fault", "false" if is_event else "true") == "true",
    )


def name_hosts(firings: list[Firing]) -> None:
    """Settle which node each is about."""
    # Exporters give gpu07.example.com where the scheduler and the trainer say gpu07.
    spellings = [[name for host in one.hosts for name in (host, _short(host))] for one in firings]
    known = find_nodes(list({name for names in spellings for name in names}))
    fleets = dict(Fleet.objects.values_list("id", "name")) if known else {}
    for firing, names in zip(firings, spellings, strict=True):
        if node := next((known[name] for name in names if name in known), None):
            firing.host, firing.host_fleet = node.name, fleets[node.fleet_id]
        elif names:
            firing.host = names[0]
        if firing.host not in firing.title:
            firing.title = f"{firing.title} on {firing.host}"[:MAX_TITLE_LENGTH]


def _texts(given: Any) -> dict[str, str]:
    pairs = list(given.items())[:_MAX_LABELS] if isinstance(given, dict) else []
    texts = {_text(key): _text(value) for key, value in pairs if value not in (None, "")}
    return {key[:100]: value[:1000] for key, value in masked(texts, "labels").items()}


def _text(value: Any) -> str:
    return storable(str(value)[:4000])


def _time(value: Any) -> datetime | None:
    """None also for the year 1, which is how Alertmanager writes no time."""
    try:
        return parse_time(value, relative=False) if isinstance(value, str) else None
    except TimeError:
        return None


def _pending(text: str) -> timedelta:
    try:
        return timedelta(seconds=min(parse_duration(text), 86_400))
    except TimeError:
        return timedelta()


def _unnamed(host: str, word: re.Match[str]) -> str:
    return _SOME_HOST if _short(word[0].rstrip(".")) == host else word[0]


@lru_cache(maxsize=256)
def _cause(name: str, stated: str, words: str, xid: str) -> tuple[str, Diagnosis | None]:
    """The label `cause`, else what the Xid code means, else the name, else the annotations."""
    code = xid or "".join(re.findall(r"(?i)\bxid\D{0,15}(\d{1,3})\b", words)[:1])
    found = diagnose(f"NVRM: Xid (PCI:0000:00:00): {code[:6]}," if code else words)
    if code and found.cause == "none" and stated not in CAUSES:
        raise Ignored(f"Xid {code} alone is not a fault.")
    by_name = cause_from_words(name)
    choices = [stated, *([found.cause, by_name] if code else [by_name, found.cause])]
    cause = next((one for one in choices if one in CAUSES and one != "unknown"), "unknown")
    if cause == "unknown":
        cause = cause_from_words(words)
    return cause, found if found.cause == cause != "unknown" else None


def _hosts(labels: dict[str, str]) -> list[str]:
    pods = {labels.get("pod"), labels.get("exported_pod")}
    hosts = []
    for label in _HOST_LABELS:
        host = re.sub(r":\d+$", "", labels.get(label, ""))
        usable = len(host) <= MAX_NAME_LENGTH and re.fullmatch(NODE_NAME, host)
        if usable and host not in pods and not _NOT_A_HOST.fullmatch(host):
            hosts.append(host)
    return hosts


def _short(host: str) -> str:
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]
