"""Acknowledging an incident, and giving it an owner."""

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from kb.incidents import add_note
from kb.incidents.storing import lock_surviving
from kb.models.assignment import Assignment
from kb.models.incident import Incident
from kb.notifications.paging import follow_incident
from trainkeep_site.accounts.models import Role, User
from trainkeep_site.core.errors import Conflict


@transaction.atomic
def acknowledge(incident: Incident, *, actor: str) -> tuple[Assignment, bool]:
    """Say that someone is on it, which stops its pages. They own it, unless somebody does.

    Returns the assignment, and whether this call was the one that acknowledged it.
    """
    incident = lock_surviving(incident)
    if incident.status == Incident.Status.DISMISSED:
        raise Conflict("This incident was dismissed, so there is nothing to acknowledge.")
    assignment, _ = Assignment.objects.get_or_create(incident=incident)
    if assignment.acknowledged_at:
        return assignment, False
    assignment.acknowledged_at, assignment.acknowledged_by = timezone.now(), actor
    assignment.owner = assignment.owner or actor
    assignment.save()
    add_note(incident, "Acknowledged.", actor=actor)
    follow_incident(incident)
    return assignment, True


@transaction.atomic
def assign(incident: Incident, owner: str, *, actor: str) -> Assignment:
    """Hand an incident to a user, or with a blank name to nobody."""
    incident = lock_surviving(incident)
    assignment, _ = Assignment.objects.get_or_create(incident=incident)
    if owner != assignment.owner:
        if owner and not possible_owners().filter(username=owner).exists():
            raise ValidationError({"owner": f"No active on-call user or admin is named {owner!r}."})
        assignment.owner = owner
        assignment.save()
        add_note(incident, f"{owner or 'Nobody'} now owns it.", actor=actor)
    return assignment


def possible_owners() -> QuerySet[User]:
    return User.objects.filter(is_active=True, role__in=[Role.ONCALL, Role.ADMIN])
