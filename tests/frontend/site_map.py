"""An address for every page, over the synthetic history and a few records that it lacks."""

from django.urls import reverse

from frontend import urls
from kb import incidents, signatures
from kb.models.evidence import Evidence
from kb.models.incident import Incident
from kb.notifications.channels import create_channel
from registry import game_days
from registry.aliases.editing import follow_metric
from registry.checkpoints.metrics import record_metrics
from registry.importers import Options, import_file, list_imports, undo_import
from registry.models.checkpoint import Checkpoint
from registry.models.drill import Bisection, Drill
from trainkeep_site.accounts.tokens import create_token
from trainkeep_site.accounts.users import create_user
from trainkeep_site.demo import history
from trainkeep_site.demo.history import definitions

DOWNLOADS = {"incident-export", "postmortem", "evidence-download", "node-pack"}


def takes(route, method):
    return method in route.callback.methods


def fill_site():
    """Store the records, and return {name: address} for every route that shows a page."""
    fleet = history.create()
    run = fleet.runs.get(name=definitions.LARGE.name)
    incident = Incident.objects.get(fleet=fleet, cause="sdc")
    log = Evidence.objects.get(kind="log", incident__fleet=fleet)
    incidents.add_log(incident, log.text, actor="test")
    incidents.add_link(incident, "http://dashboards.invalid/d/1", title="Graphs", actor="test")
    incidents.add_file(incident, "ecc.txt", b"0 errors", actor="test")
    failed = Drill.objects.get(run__fleet=fleet, status="failed")
    failed.runs.create(
        number=1, worker="w", device="cpu", fingerprint={"torch": "2"}, log="Loaded."
    )
    corrupt = Checkpoint.objects.get(run__fleet=fleet, status="corrupt")
    tainted = run.checkpoints.filter(tainted=True).latest("step")
    for checkpoint in run.checkpoints.order_by("-step")[:30]:
        record_metrics(checkpoint, {"loss": 1 + 1000 / checkpoint.step, "eval/accuracy": 0.5})
    follow_metric(run.name, "best", "loss", "min", actor="test")
    bisection = Bisection.objects.create(
        run=run, recipe="r", status="failed", first_bad=tainted, finished_at=tainted.saved_at
    )
    held = fleet.game_days.get()
    planned, _ = game_days.plan_game_day(definitions.SMALL.name, actor="test")
    signature, _ = signatures.create_signature(
        actor="test", name="Pump", pattern="coolant pump stalled", cause="host"
    )
    channel, _ = create_channel(
        actor="test", name="Mail", kind="email", target="oncall@example.com", enabled=False
    )
    create_token(name="cluster", role="trainer", actor="test")
    user = create_user(username="reader", role="viewer", password=None, actor="test")
    sheet = b"title,node,start,end\nFan failed,old1,2024-01-05 10:00,2024-01-05 12:00\n"
    imported = import_file("csv", sheet, Options(fleet="past"), actor="test", name="old.csv")
    undo_import(list_imports().get(), actor="test")

    subjects = {
        incident.pk: "incident incident-edit incident-comment incident-dismiss incident-merge "
        "incident-owner incident-split evidence-new spare-swap",
        log.pk: "evidence signature-from-log",
        run.name: "run run-retention run-policy drill-schedule bisection-new run-aliases "
        "alias-rule run-relocate run-delete",
        tainted.pk: "checkpoint override drill-new alias-set",
        corrupt.pk: "finding-accept",
        failed.checkpoint.pk: "drill-clear",
        failed.pk: "drill",
        bisection.pk: "bisection",
        fleet.name: "fleet fleet-losses fleet-edit fleet-audit fleet-spares spare-reserve "
        "spare-rotate fleet-report span-new fleet-budgets budget-set",
        definitions.LEMONS[1]: "node node-state node-check node-swap node-merge node-remove",
        held.pk: "game-day",
        "sdc": "runbook-edit",
        "sacct": "import",
        signature.pk: "signature-edit",
        channel.pk: "channel-edit",
    }
    arguments = {name: [subject] for subject, names in subjects.items() for name in names.split()}
    arguments |= {"user": [user.pk], "scenario-inject": [planned.scenarios.first().pk]}
    arguments |= {"import-detail": [imported.id], "import-undo": [imported.id]}
    pages = {
        route.name: reverse(route.name, args=arguments.get(route.name))
        for route in urls.urlpatterns
        if takes(route, "GET") and route.name not in (*DOWNLOADS, "time-preview")
    }
    return pages | {
        "checkpoint-corrupt": reverse("checkpoint", args=[corrupt.pk]),
        "checkpoint-drilled": reverse("checkpoint", args=[failed.checkpoint.pk]),
        "checkpoints-sorted": reverse("checkpoints") + f"?run={run.name}&ordering=metrics.loss",
        "run-small": reverse("run", args=[definitions.SMALL.name]),
        "incident-resolved": reverse("incident", args=[log.incident_id]),
        "game-day-planned": reverse("game-day", args=[planned.pk]),
        "incident-search": reverse("incidents") + "?q=bus",
        "planner-for-fleet": reverse("planner") + f"?fleet={fleet.name}",
    }
