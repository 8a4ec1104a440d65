"""Who is calling the API, and whether they may."""

from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed, PermissionDenied
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from trainkeep_site.accounts.models import Role, Token
from trainkeep_site.accounts.tokens import find_token, note_use


class BearerToken(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[Token, Token] | None:
        scheme, _, secret = request.META.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
        if scheme.lower() != "bearer":
            return None
        token = find_token(secret.strip())
        if token is None:
            raise AuthenticationFailed("This token is not known here.")
        if token.state != "active":
            raise AuthenticationFailed(f"This token is {token.state}.")
        note_use(token)
        return token, token

    def authenticate_header(self, request: Request) -> str:
        return 'Bearer realm="trainkeep"'


def needed_role(view: object, method: str) -> str:
    if method in SAFE_METHODS:
        return getattr(view, "read_role", Role.VIEWER.value)
    return getattr(view, "write_role", Role.ONCALL.value)


class HasRole(BasePermission):
    """Enforces a view's `read_role`, `write_role` and `run_scoped`."""

    def has_permission(self, request: Request, view: Any) -> bool:
        caller: Any = request.user
        if not caller.is_authenticated:
            return False
        needed = needed_role(view, str(request.method))
        if not caller.has_role(needed):
            raise PermissionDenied(f"This needs the role {needed}; yours is {caller.role}.")
        if caller.allowed_runs is not None and not getattr(view, "run_scoped", False):
            raise PermissionDenied(
                "This token is limited to some runs, and this request is not about one of them."
            )
        return True
