"""Keeps each run's stored resume answer up to date."""

from django.db import transaction

from kb.models.run import Run
from registry import notifications
from registry.models.resume import ResumeState
from registry.resume import resume_point


@transaction.atomic
def refresh_state(run_id: int) -> None:
    # Locked first, so that an older answer cannot overwrite a newer one.
    state, _ = ResumeState.objects.select_for_update().get_or_create(run_id=run_id)
    run = Run.objects.select_related("policy").get(id=run_id)
    answer, previous = resume_point(run), state.outcome
    chosen = answer.checkpoint.id if answer.checkpoint else None
    if (previous, state.checkpoint_id) != (answer.outcome, chosen):
        state.outcome, state.checkpoint = answer.outcome, answer.checkpoint
        state.save()
    if previous != answer.outcome:
        notifications.tell_of_unsafe_run(run, answer.outcome)
    waiting = answer.awaiting_confirmation
    if waiting and waiting.fallback and not waiting.incidents:
        notifications.tell_of_waiting_rollback(run, waiting.fallback, answer.warnings)
    for incident in waiting.incidents if waiting else ():
        notifications.tell_of_waiting_taint(incident, incident.taint_scope)
