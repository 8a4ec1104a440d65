"""Noting what the snapshots lack, and asking a worker to catch up."""

from datetime import timedelta

from django.db import transaction

from registry.models.snapshot import Change
from trainkeep_site.core import jobs

# A burst of writes within this time leads to one refresh.
_DEBOUNCE = timedelta(seconds=3)


def note_change(fleet_id: int, run_id: int | None = None, *, outages: bool) -> None:
    Change.objects.create(fleet_id=fleet_id, run_id=run_id, outages=outages)


def note_bulk_change(fleet_id: int) -> None:
    """Anything may have changed: the outages, and every run."""
    note_change(fleet_id, outages=True)
    note_change(fleet_id, outages=False)


def request_refresh(fleet_id: int, delay: timedelta = _DEBOUNCE) -> None:
    """After the commit, so that writers do not queue on the job's row. The schedule backs it up."""
    transaction.on_commit(
        lambda: jobs.enqueue("figures", key=str(fleet_id), delay=delay, priority=-1), robust=True
    )
