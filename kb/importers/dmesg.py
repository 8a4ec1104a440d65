"""Kernel logs: one incident for each fault in them."""

import re
from collections.abc import Iterator
from datetime import timedelta

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone

from kb.fleet.inventory import known_fleet
from kb.importers.base import (
    MAX_FILE_BYTES,
    Options,
    record_id,
    refuse,
    unreadable,
)
from kb.importers.staging import Staging
from kb.importers.storing import add_sample, without_known_end
from kb.incidents import PastIncident
from kb.models.incident import Incident
from kb.signatures import enabled_signatures
from trainkeep.causes import HARDWARE_CAUSES
from trainkeep.diagnose import LogError
from trainkeep.diagnose.episodes import QUIET, Episode, split_episodes, telling_events
from trainkeep.diagnose.events import Event
from trainkeep_site.core.names import check_node_name
from trainkeep_site.core.text import counted

OPTIONS = ("fleet", "node", "boot", "zone", "dates", "encoding")
MAX_EPISODES = 10_000
_XID = re.compile(r"(S?Xid) \([^)]{0,50}\): (\d+)")


def read(data: bytes, options: Options, staging: Staging) -> None:
    if not data.strip():
        raise refuse("The file is empty.")
    try:
        episodes = split_episodes(_placed_events(data, options))
    except LogError as error:
        raise unreadable(error) from error
    if len(episodes) > MAX_EPISODES:
        raise refuse(f"The log has more than {MAX_EPISODES:,} faults. Split it.")
    outcome, hosts = staging.outcome, sorted({one.host for one in episodes if one.host})
    if not episodes:
        outcome.summary = "The log shows no fault."
        return
    outcome.summary = f"{counted(len(episodes), 'fault')} on {counted(len(hosts), 'node')}."
    usual = None if options.fleet else known_fleet(hosts)
    # One node's log does not show that the rest of its fleet was sound, so it covers no span.
    fleet, records, known = staging.fleet(usual.name if usual else options.fleet), [], []
    for episode in episodes:
        record = _record(episode)
        add_sample(outcome, episode.events[0].line, record)
        if same := _already_known(record.incident, episode, staging.replaced_batches):
            known.append(same)
        else:
            records.append(record)
    outcome.incidents.unchanged += len(known)
    staging.keep(known)
    staging.add_incidents(fleet, records)
    if any(record.nodes for record in records):
        outcome.notes.append(
            "A kernel log does not say when a node was repaired. These faults count as failures, "
            "add no downtime, and take no node out of service."
        )


def _placed_events(data: bytes, options: Options) -> Iterator[Event]:
    """The events, each with a machine and a time."""
    node, boot = options.node and check_node_name(options.node, "node"), options.time("boot")
    now = timezone.now().astimezone(options.tzinfo)
    for event in telling_events(data, enabled_signatures(), now, MAX_FILE_BYTES, options.encoding):
        event.writer = node or event.writer
        if event.time is None and boot and event.uptime is not None:
            event.time = boot + timedelta(seconds=event.uptime)
        lacks = {}
        if not event.writer:
            lacks["node"] = f"Line {event.line} names no host. Name the node that this log is from."
        if event.time is None and event.uptime is None:
            lacks["file"] = f"Line {event.line} has no time. Use `dmesg --time-format iso`."
        elif event.time is None:
            lacks["boot"] = (
                f"Line {event.line} has only seconds since boot. Give the time of that boot "
                "(`uptime -s`), or use `dmesg --time-format iso`."
            )
        if not lacks:
            event.writer = check_node_name(event.writer or "", "node")
            yield event
        elif event.signature.names_cause:
            raise ValidationError(lacks)


def _record(episode: Episode) -> PastIncident:
    found, host = episode.diagnosis, episode.host or ""
    began, ended = episode.events[0].time, episode.events[-1].time
    assert began and ended
    xids = {" ".join(match.groups()) for e in episode.events if (match := _XID.search(e.text))}
    incident = Incident(
        id=record_id("dmesg", host, int(began.timestamp())),
        title=found.title if found.node else f"{found.title} on {host}",
        cause=found.cause,
        source=Incident.Source.IMPORT,
        occurred_at=began,
        signature=(found.signature or "")[:200],
        advice=found.advice,
        details={
            "imported_from": "dmesg",
            "host": host,
            "last_line_at": int(ended.timestamp()),
            "xids": sorted(xids),
        },
    )
    # A job's own bug, or a file server's outage, is no failure of the node that logged it.
    at_fault = found.node == host and found.cause in HARDWARE_CAUSES | {"storage"}
    record = without_known_end(incident, [host] if at_fault else [])
    record.log = "\n".join(event.text[:2000] for event in episode.events)
    return record


def _already_known(incident: Incident, episode: Episode, replaced: set[int]) -> Incident | None:
    """The fault as an alert or another copy of the log already reported it.

    Copies can differ, because times drift and old lines are dropped.
    """
    began, ended = incident.occurred_at, episode.events[-1].time or incident.occurred_at
    from_log = Q(
        details__imported_from="dmesg",
        details__host=episode.host,
        details__last_line_at__gte=int((began - QUIET).timestamp()),
        occurred_at__range=(began - timedelta(days=7), ended + QUIET),
    )
    reported = Q(
        cause=incident.cause,
        nodes__name=episode.host,
        occurred_at__range=(began - QUIET, began + QUIET),
    )
    others = Incident.objects.exclude(import_batch__in=replaced).only("import_batch")
    return others.filter(from_log).first() or others.filter(reported).first()
