"""Reminds each fleet of its quarterly game day."""

from kb.jobs import Lease
from kb.models.fleet import Fleet
from workers.game_days.reminders import remind


def run(lease: Lease) -> None:
    with lease.commit():
        for fleet in Fleet.objects.all():
            remind(fleet)
