"""Making and changing users."""

import secrets

from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F

from trainkeep.errors import TrainkeepError
from trainkeep_site.accounts import audit
from trainkeep_site.accounts.models import Role, SignInAttempt, User
from trainkeep_site.accounts.tokens import withdraw_tokens


def generate_password() -> str:
    return "-".join(secrets.token_hex(3) for _ in range(4))


def find_user(name: str) -> User:
    if user := User.objects.filter(username=name).first():
        return user
    raise TrainkeepError(f"there is no user named {name!r}; see `trainkeep user list`")


def create_user(*, username: str, role: str, password: str | None, actor: str) -> User:
    """With no password, the user cannot sign in by one."""
    user = User(username=username.strip(), role=role)
    _give_password(user, password)
    with transaction.atomic():
        user.full_clean()
        if User.objects.filter(username__iexact=user.username).exists():
            raise ValidationError({"username": "A user with this name already exists."})
        user.save()
        audit.record(actor, "user.create", user.username, role=role)
    return user


def create_first_admin() -> str | None:
    """On an installation with no users, make `admin` and return its new password."""
    if User.objects.exists():
        return None
    password = generate_password()
    create_user(username="admin", role=Role.ADMIN, password=password, actor="trainkeep")
    return password


@transaction.atomic
def update_user(
    user: User, *, actor: str, role: str | None = None, is_active: bool | None = None
) -> User:
    """Change a role, or switch a user off or on. The last admin stays one."""
    admins = list(User.objects.select_for_update().filter(role=Role.ADMIN, is_active=True))
    given = {"role": role, "is_active": is_active}
    changes = {field: value for field, value in given.items() if value is not None}
    if admins == [user] and (role not in (None, Role.ADMIN) or is_active is False):
        field = "is_active" if is_active is False else "role"
        raise ValidationError({field: "This is the only admin. Make another one first."})
    for field, value in changes.items():
        setattr(user, field, value)
    user.full_clean()
    user.save(update_fields=list(changes))
    audit.record(actor, "user.update", user.username, **changes)
    if user.is_active:
        withdraw_tokens(user, actor=actor)
    else:
        end_access(user, actor=actor)
    return user


def end_access(user: User, *, actor: str) -> None:
    """End the user's sessions and personal tokens for good."""
    User.objects.filter(pk=user.pk).update(times_disabled=F("times_disabled") + 1)
    withdraw_tokens(user, actor=actor, has_left=True)


def set_password(user: User, password: str, *, actor: str) -> None:
    """Also ends the user's sessions, and lifts a lock-out."""
    _give_password(user, password)
    with transaction.atomic():
        user.save(update_fields=["password"])
        SignInAttempt.objects.filter(username=user.username.lower()).delete()
        audit.record(actor, "user.password", user.username)


def _give_password(user: User, password: str | None) -> None:
    if password is not None:
        try:
            validate_password(password, user)
        except ValidationError as error:
            raise ValidationError({"password": error.messages}) from error
    user.set_password(password)
