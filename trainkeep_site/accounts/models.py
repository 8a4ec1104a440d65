"""Who may call: people who sign in, and tokens that programs carry."""

import uuid
from collections.abc import Collection

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.contrib.auth.validators import UnicodeUsernameValidator
from django.db import models
from django.utils import timezone

from trainkeep_site.core.authority import Authority
from trainkeep_site.core.masking.fields import MaskedCharField


class Role(models.TextChoices):
    """In rising order: each role may do all that the ones before it may."""

    VIEWER = "viewer"
    TRAINER = "trainer"
    ONCALL = "oncall", "On-call"
    ADMIN = "admin"


_RANKS = {role: rank for rank, role in enumerate(Role.values)}


class HoldsRole:
    role: object

    def has_role(self, needed: str) -> bool:
        return _RANKS[str(self.role)] >= _RANKS[needed]

    @property
    def allowed_runs(self) -> Collection[str] | None:
        return None

    @property
    def authority(self) -> Authority:
        runs = self.allowed_runs
        return Authority(self.has_role(Role.ONCALL), None if runs is None else frozenset(runs))


class User(HoldsRole, AbstractBaseUser):
    username = models.CharField(
        max_length=150, unique=True, validators=[UnicodeUsernameValidator()]
    )
    role = models.CharField(max_length=10, choices=Role, default=Role.VIEWER)
    is_active = models.BooleanField(default=True)
    # "issuer subject" for someone who signs in through OIDC. Names can be reassigned; this cannot.
    oidc_identity = models.CharField(max_length=600, null=True, blank=True, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    times_disabled = models.PositiveIntegerField(default=0)

    objects = BaseUserManager["User"]()

    USERNAME_FIELD = "username"

    class Meta:
        ordering = ["username"]

    def get_session_auth_hash(self) -> str:
        """Django ends a session when this changes, so enabling the user again revives none."""
        return f"{super().get_session_auth_hash()}{self.times_disabled or ''}"


class Token(HoldsRole, models.Model):
    """A bearer token. It stands in for `request.user`; only a hash of its secret is kept."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=150)
    role = models.CharField(max_length=10, choices=Role)
    digest = models.CharField(max_length=64, unique=True)
    prefix = models.CharField(max_length=16, help_text="The secret's first characters.")
    runs = models.JSONField(null=True, blank=True, help_text="Null for every run.")
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200)
    # The person who has seen the secret: its maker, or the person behind the token that made it.
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="tokens")
    # When that person lost the right to it. Only a trainer's token outlives that.
    rotate_since = models.DateTimeField(null=True, blank=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, blank=True)

    is_authenticated = True
    is_anonymous = False

    class Meta:
        ordering = ["-created_at"]

    def __str__(self) -> str:
        return self.name

    def get_username(self) -> str:
        return self.name

    @property
    def allowed_runs(self) -> Collection[str] | None:
        return self.runs

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        if self.expires_at and self.expires_at <= timezone.now():
            return "expired"
        return "active"

    @property
    def needs_rotation(self) -> bool:
        return self.rotate_since is not None and self.state == "active"


class AuditEntry(models.Model):
    """One thing that someone did, or was refused. Never edited."""

    at = models.DateTimeField(default=timezone.now, db_index=True)
    actor = MaskedCharField(max_length=200, db_index=True)
    action = models.CharField(max_length=40)
    target = MaskedCharField(max_length=500, blank=True)
    details = models.JSONField(default=dict)

    class Meta:
        ordering = ["-id"]


class SignInAttempt(models.Model):
    """A recent try at a password that has not succeeded."""

    at = models.DateTimeField(default=timezone.now, db_index=True)
    username = models.CharField(max_length=150)
    address = models.CharField(max_length=64)


class SentForm(models.Model):
    """A form that was sent lately, kept so that sending it again does nothing."""

    digest = models.CharField(max_length=64, primary_key=True)
    at = models.DateTimeField(default=timezone.now, db_index=True)
    # The page that it led to. Blank while it is being saved.
    led_to = models.TextField(blank=True)
