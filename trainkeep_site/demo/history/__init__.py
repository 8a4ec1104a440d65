"""A synthetic quarter of one fleet's history, so that every page has something to show.

It is drawn from a seeded model and ends at the present. All of it hangs from one fleet that is
marked as a demo, and its checkpoints have no files.
"""

import random

from django.db import transaction
from django.utils import timezone

from frontend.metrics import SYNTHETIC_FLEET
from kb.models.fleet import Fleet
from registry.reliability.snapshots import refresh
from registry.resume.state import refresh_state
from trainkeep_site.core.locks import lock_history
from trainkeep_site.demo.history import evening, quarter

SEED = 11


def create() -> Fleet:
    """Store the history and its metrics, unless they are there already."""
    with transaction.atomic():
        lock_history()
        if known := Fleet.objects.filter(name=SYNTHETIC_FLEET).first():
            return known
        past = quarter.Quarter(random.Random(SEED), timezone.now().replace(microsecond=0))
        past.store()
        evening.store(past)
        for run in past.runs.values():
            refresh_state(run.pk)
    refresh(past.fleet)
    return past.fleet
