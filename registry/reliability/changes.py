"""Noting what the snapshots lack, and asking a worker to catch up."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from kb.models.incident import Incident
from kb.models.run import Run
from registry.models.snapshot import Change
from trainkeep_site.core import jobs

# A burst of writes within this time leads to one refresh.
_DEBOUNCE = timedelta(seconds=3)
_MAY_HAVE_SETTLED = timedelta(days=29)


def note_change(fleet_id: int, run_id: int | None = None, *, outages: bool) -> None:
    Change.objects.create(fleet_id=fleet_id, run_id=run_id, outages=outages)


def note_bulk_change(fleet_id: int) -> None:
    """Anything may have changed: the outages, and every run."""
    note_change(fleet_id, outages=True)
    note_change(fleet_id, outages=False)
    request_refresh(fleet_id)


def note_run(run: Run) -> None:
    note_change(run.fleet_id, run.pk, outages=False)
    request_refresh(run.fleet_id)


def note_incident(incident: Incident) -> None:
    note_change(incident.fleet_id, incident.run_id, outages=True)
    if incident.occurred_at < timezone.now() - _MAY_HAVE_SETTLED:
        # It may have struck a run that it does not name, whose snapshot is no longer renewed.
        note_change(incident.fleet_id, outages=False)
    request_refresh(incident.fleet_id)
    if incident.run and incident.run.fleet_id != incident.fleet_id:
        note_run(incident.run)


def request_refresh(fleet_id: int, delay: timedelta = _DEBOUNCE) -> None:
    """After the commit, so that writers do not queue on the job's row. The schedule backs it up."""
    transaction.on_commit(
        lambda: jobs.enqueue("refresh_metrics", key=str(fleet_id), delay=delay, priority=-1),
        robust=True,
    )
