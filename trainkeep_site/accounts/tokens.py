"""Making, finding and revoking tokens."""

import contextlib
import hashlib
import secrets
import uuid
from collections.abc import Iterable
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import DatabaseError, transaction
from django.utils import timezone

from trainkeep_site.accounts import audit
from trainkeep_site.accounts.models import Role, Token, User
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.names import SYSTEM_ACTOR

_USE_RESOLUTION = timedelta(minutes=10)


@transaction.atomic
def create_token(
    *,
    name: str,
    role: str,
    actor: str,
    expires_at: datetime | None = None,
    runs: Iterable[str] | None = None,
    id: uuid.UUID | None = None,
    user: User | None = None,
) -> tuple[Token, str]:
    """Return the token and its secret, which cannot be had again. `user` is who gets to see it."""
    if user and role != Role.TRAINER:
        # Locked, so that a token cannot slip past a user who is being disabled.
        user = User.objects.select_for_update().get(pk=user.pk)
        if not (user.is_active and user.has_role(role)):
            raise ValidationError({"role": f"{user.username} is disabled, or has a lower role."})
    run_names = _run_names(runs)
    if run_names is not None and not (run_names and all(run_names)):
        raise ValidationError({"runs": "Name at least one run, or leave this out for every run."})
    if run_names and role == Role.ADMIN:
        raise ValidationError({"runs": "An admin token cannot be limited to some runs."})
    if expires_at and expires_at <= timezone.now():
        raise ValidationError({"expires_at": "That time has passed."})
    if not name.isprintable():
        raise ValidationError({"name": "Use printable characters only."})

    if name.strip() == SYSTEM_ACTOR:
        raise ValidationError({"name": "The service signs its own edits with this name."})

    secret = f"tk_{secrets.token_hex(24)}"
    token = Token(
        id=id or uuid.uuid4(),
        name=name.strip(),
        role=role,
        digest=_digest(secret),
        prefix=secret[:11],
        runs=run_names,
        created_by=actor,
        user=user,
        expires_at=expires_at,
    )
    token.full_clean()
    token.save(force_insert=True)
    audit.record(actor, "token.create", token.name, token=token.prefix, role=role, runs=run_names)
    return token, secret


def made_before(
    *,
    name: str,
    role: str,
    expires_at: datetime | None = None,
    runs: Iterable[str] | None = None,
    id: uuid.UUID | None = None,
) -> Token | None:
    """The token that an earlier request with this id made, if there was one."""
    token = Token.objects.filter(id=id).first() if id else None
    wanted = (name.strip(), role, expires_at, _run_names(runs))
    if token and wanted != (token.name, token.role, token.expires_at, token.runs):
        raise Conflict("Another token has this id.")
    return token


def _run_names(runs: Iterable[str] | None) -> list[str] | None:
    return None if runs is None else sorted(set(runs))


@transaction.atomic
def revoke_token(token: Token, *, actor: str) -> None:
    """Refuse the token from the next request on. Repeating the call changes nothing."""
    if Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=timezone.now()):
        audit.record(actor, "token.revoke", token.name, token=token.prefix)
    token.refresh_from_db()


def person_behind(caller: object) -> User | None:
    if isinstance(caller, Token):
        return caller.user
    return caller if isinstance(caller, User) else None


def withdraw_tokens(user: User, *, actor: str, has_left: bool = False) -> None:
    """Take back the tokens above a user's role, or all of them if the user `has_left`.

    A trainer's token belongs to the installation, and jobs depend on it. It is only flagged.
    """
    for token in user.tokens.filter(revoked_at=None):
        if not has_left and user.has_role(token.role):
            continue
        if token.role != Role.TRAINER:
            revoke_token(token, actor=actor)
        elif token.rotate_since is None:
            Token.objects.filter(pk=token.pk).update(rotate_since=timezone.now())
            audit.record(actor, "token.flag", token.name, token=token.prefix)


def find_token(secret: str) -> Token | None:
    """The row is read on every request, so that a revocation holds at once."""
    return Token.objects.filter(digest=_digest(secret)).first()


def note_use(token: Token) -> None:
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > _USE_RESOLUTION:
        # A full disk must not stop anyone from asking where to resume.
        with contextlib.suppress(DatabaseError):
            Token.objects.filter(pk=token.pk).update(last_used_at=now)


def _digest(secret: str) -> str:
    # 192 random bits cannot be guessed, so a slow, salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
