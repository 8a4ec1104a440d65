"""Signing in through an OpenID Connect provider. Authlib runs the protocol and checks the token."""

import functools
import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.django_client import OAuth
from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_GET
from joserfc.errors import JoseError
from requests import RequestException

from trainkeep_site.accounts import audit
from trainkeep_site.accounts.models import Role, User
from trainkeep_site.accounts.oidc_settings import Oidc
from trainkeep_site.accounts.tokens import withdraw_tokens
from trainkeep_site.accounts.users import end_access
from trainkeep_site.core.address import client_address, public_link

logger = logging.getLogger(__name__)

_PROVIDER_FAULTS = (AuthlibBaseError, JoseError, RequestException, ValueError, KeyError)


@login_not_required
@require_GET
def start(request: HttpRequest) -> HttpResponse:
    provider = _provider(_config())
    request.session["oidc_next"] = request.GET.get("next", "")[:2000]
    try:
        return provider.authorize_redirect(request, public_link(reverse("oidc-finish")))
    except _PROVIDER_FAULTS as error:
        logger.error("cannot reach the OIDC provider: %r", error)
        return _back(request, "The sign-on provider cannot be reached.")


@login_not_required
@require_GET
def finish(request: HttpRequest) -> HttpResponse:
    config = _config()
    try:
        claims = _claims(request, config)
    except _PROVIDER_FAULTS as error:
        logger.warning("an OIDC sign-in failed: %r", error)
        return _back(request, "Single sign-on failed. Try again; the server's log has the cause.")
    try:
        user = _user_for(claims, config)
    except PermissionDenied as refusal:
        audit.record(_preferred_name(claims), "sign_in.failed", reason=str(refusal))
        return _back(request, str(refusal))
    onward = request.session.pop("oidc_next", "")
    auth.login(request, user)
    audit.record(user.username, "sign_in", address=client_address(request))
    is_ours = onward.startswith("/") and url_has_allowed_host_and_scheme(onward, None)
    return redirect(onward if is_ours else settings.LOGIN_REDIRECT_URL)


def _config() -> Oidc:
    if settings.OIDC is None:
        raise Http404("Single sign-on is not set up.")
    return settings.OIDC


@functools.cache
def _provider(config: Oidc) -> Any:
    return OAuth().register(
        "oidc",
        client_id=config.client_id,
        client_secret=config.client_secret or None,
        server_metadata_url=f"{config.issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": config.scopes,
            "code_challenge_method": "S256",
            "default_timeout": 10,
        },
    )


def _claims(request: HttpRequest, config: Oidc) -> Mapping[str, Any]:
    """The ID token's claims, with the userinfo endpoint's if it names no groups, as Okta's."""
    provider = _provider(config)
    token = provider.authorize_access_token(request)
    claims: Mapping[str, Any] = token["userinfo"]
    if not config.groups or claims.get(config.groups_claim) is not None:
        return claims
    if "userinfo_endpoint" not in provider.load_server_metadata():
        return claims
    more = provider.userinfo(token=token)
    if more.get("sub") != claims["sub"]:
        raise ValueError("the userinfo endpoint answered about another subject")
    return {**more, **claims, config.groups_claim: more.get(config.groups_claim)}


def _user_for(claims: Mapping[str, Any], config: Oidc) -> User:
    identity = f"{config.issuer} {claims['sub']}"
    role = _role_for(claims, config)
    with transaction.atomic():
        user = User.objects.filter(oidc_identity=identity).first()
        if user and not user.is_active:
            raise PermissionDenied("Your account is disabled.")
        if user and config.groups:
            _follow_groups(user, role)
        if role:
            return user or _new_user(_preferred_name(claims), role, identity)
    # After the commit, so that what was withdrawn stays so.
    raise PermissionDenied("You are in no group that may use trainkeep.")


def _new_user(name: str, role: str, identity: str) -> User:
    # Never joined to a local account by name or address: the provider's users choose those.
    user = User(username=_free_name(name), role=role, oidc_identity=identity)
    user.set_unusable_password()
    user.save()
    audit.record("oidc", "user.create", user.username, role=role)
    return user


def _follow_groups(user: User, role: str) -> None:
    """Someone with no role is not disabled, so that joining a group lets them in again."""
    if not role:
        end_access(user, actor="oidc")
    if user.role != (role := role or Role.VIEWER):
        user.role = role
        user.save(update_fields=["role"])
        audit.record("oidc", "user.update", user.username, role=role)
        withdraw_tokens(user, actor="oidc")


def _role_for(claims: Mapping[str, Any], config: Oidc) -> str:
    given = claims.get(config.groups_claim) or []
    member_of = given if isinstance(given, list) else [given]
    earned = [config.default_role, *(role for group, role in config.groups if group in member_of)]
    return next((role for role in reversed(Role.values) if role in earned), "")


def _preferred_name(claims: Mapping[str, Any]) -> str:
    name = claims.get("preferred_username") or claims.get("email") or claims["sub"]
    return re.sub(r"[^\w.@+-]+", "-", str(name))[:140]


def _free_name(name: str) -> str:
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in candidates if not User.objects.filter(username__iexact=each))


def _back(request: HttpRequest, message: str) -> HttpResponse:
    messages.error(request, message)
    return redirect("sign-in")
