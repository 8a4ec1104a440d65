"""What has happened here since a backup was made, and must not be undone unseen by loading it."""

from kb.models.incident import Incident
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.accounts.models import Token, User


def keep_access_withdrawn(backup: str) -> None:
    """Have the database with this alias give nobody a way in that has been taken from them here."""
    tokens = Token.objects.using(backup)
    for field in ("revoked_at", "rotate_since"):
        for digest, at in Token.objects.exclude(**{field: None}).values_list("digest", field):
            tokens.filter(digest=digest, **{field: None}).update(**{field: at})
    # A name alone may be another person's, in a backup of another installation.
    here = {(user.username, user.created_at): user for user in User.objects.all()}
    for user in User.objects.using(backup):
        if now := here.get((user.username, user.created_at)):
            User.objects.using(backup).filter(pk=user.pk).update(
                is_active=user.is_active and now.is_active,
                role=user.role if now.has_role(user.role) else now.role,
                password=now.password,
            )


def taints_lacking(backup: str) -> list[Incident]:
    """The incidents that taint checkpoints here, and do not in the database with this alias."""
    tainting = Incident.objects.filter(
        cause__in=TAINTING_CAUSES, status__in=Incident.STANDING, taints_nothing=False, demo=False
    )
    kept = set(tainting.using(backup).values_list("id", flat=True))
    return [one for one in tainting.order_by("occurred_at") if one.id not in kept]
