"""What the end of alerts means for their incident and its nodes."""

from collections import defaultdict
from datetime import datetime

from django.db.models import Max, Q

from kb import incidents
from kb.fleet.node_state import lies_in_its_nodes
from kb.incidents.editing import clear_links
from kb.models.alert import Alert
from kb.models.incident import Incident
from trainkeep import hostlist
from trainkeep_site.core.bulk import save_fields

# Listed, since an index finds these, and not what differs from one value.
_OTHER_SOURCES = [one for one in Incident.Source.values if one != Incident.Source.ALERT]


def resolve_alerts(incident: Incident, ended: list[Alert], *, actor: str) -> None:
    """Store the `resolved_at` that these alerts of a locked incident have been given."""
    save_fields(ended, ["resolved_at"])
    times = [(alert, alert.resolved_at) for alert in ended if alert.resolved_at]
    incidents.add_note(incident, _note(times), actor=actor)
    if incident.status not in Incident.STANDING or incident.cause == "sdc":
        return
    own = Alert.objects.filter(incident__in=[incident, *incident.merged.all()])
    lasting = own.filter(Q(resolved_at=None) | Q(ends_fault=False))
    ends: dict[str, datetime] = {}
    for alert, at in times:
        ends[alert.host] = max(at, ends.get(alert.host, incident.occurred_at))
    for host in lasting.filter(host__in=list(ends)).values_list("host", flat=True).distinct():
        del ends[host]
    down = incident.node_links.filter(cleared_at=None)
    blamed = down.filter(node__name__in=list(ends)).select_related("node")
    cleared = {link: ends[link.node.name] for link in blamed}
    only_alerts = not incident.reports.filter(source__in=_OTHER_SOURCES).exists()
    # An alert also ends once the job has left a broken node, or the node has merely rebooted.
    if only_alerts or not (incident.run_id and lies_in_its_nodes(incident)):
        clear_links(incident, cleared, actor=actor, reason="Its alerts ended.")
    # The first is read from an index, and is the answer until the last alert of thousands ends.
    if own.filter(resolved_at=None).exists() or lasting.exists() or down.exists():
        return
    # If a crash or a person also reported the fault, the end of the alert does not resolve it.
    if only_alerts:
        incidents.stamp_recovery(incident, own.aggregate(at=Max("resolved_at"))["at"], actor=actor)


def _note(times: list[tuple[Alert, datetime]]) -> str:
    alike = defaultdict(list)
    for alert, at in times:
        alike[alert.name, alert.ends_fault].append((alert.host, at))
    lines = []
    for (name, ends_fault), some in list(alike.items())[:20]:
        hosts = hostlist.compress(host for host, _ in some if host)[:2_000]
        last = max(at for _, at in some).isoformat(timespec="seconds")
        caution = (
            "" if ends_fault else " A resolved alert does not show that the fault is repaired."
        )
        lines.append(f"The alert {name}{hosts and f' on {hosts}'} resolved at {last}.{caution}")
    return "\n".join(lines)
