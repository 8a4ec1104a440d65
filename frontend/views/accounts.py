"""Users, tokens and the log of what they did."""

import uuid
from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone

from frontend.forms import accounts as forms
from frontend.pages import actor, button, chosen, form_page, page, posted, run_form
from frontend.paging import paginate
from frontend.sending import shown_once
from trainkeep_site.accounts import tokens, users
from trainkeep_site.accounts.models import AuditEntry, Token, User


@form_page("viewer")
def account(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> None:
        me = User.objects.get(username=actor(request))
        if not me.check_password(values["current"]):
            raise ValidationError({"current": "This is not your current password."})
        _set_password(request, me, values["password"])
        messages.success(request, "Your password is changed.")

    return run_form(
        request,
        forms.PasswordForm(**posted(request)),
        save,
        title="Account",
        back=request.path,
        submit="Change it",
        template="frontend/settings/account.html",
    )


@form_page("admin")
def user_list(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> None:
        added = users.create_user(actor=actor(request), **values)
        messages.success(request, f"{added.username} can now sign in.")

    return run_form(
        request,
        forms.NewUserForm(**posted(request)),
        save,
        title="Users",
        back=request.path,
        submit="Add",
        template="frontend/settings/users.html",
        page=paginate(request, User.objects.all()),
    )


@form_page("admin")
def edit_user(request: HttpRequest, pk: int) -> HttpResponseBase:
    user = get_object_or_404(User, pk=pk)

    @transaction.atomic
    def save(values: dict[str, Any]) -> None:
        password = values.pop("password")
        users.update_user(user, actor=actor(request), **values)
        if password:
            _set_password(request, user, password)

    form = forms.UserForm(
        **posted(request), initial={"role": user.role, "is_active": user.is_active}
    )
    return run_form(request, form, save, title=user.username, back=reverse("users"), parent="Users")


def _set_password(request: HttpRequest, user: User, password: str) -> None:
    users.set_password(user, password, actor=actor(request))
    if user == request.user:
        update_session_auth_hash(request, user)


@form_page("admin")
def token_list(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> HttpResponseBase:
        seconds = values["expires_at"]
        token, secret = tokens.create_token(
            name=values["name"],
            role=values["role"],
            actor=actor(request),
            user=tokens.person_behind(request.user),
            expires_at=None if seconds is None else timezone.now() + timedelta(seconds=seconds),
            runs=[line.strip() for line in values["runs"].splitlines() if line.strip()] or None,
        )
        # Shown in this answer: a redirect would have to store the secret somewhere.
        context = {"title": "Tokens", "token": token, "secret": secret}
        return shown_once(render(request, "frontend/settings/new_token.html", context))

    return run_form(
        request,
        forms.TokenForm(**posted(request)),
        save,
        title="Tokens",
        back=request.path,
        submit="Make it",
        template="frontend/settings/tokens.html",
        page=paginate(request, Token.objects.select_related("user")),
    )


@button("admin")
def revoke_token(request: HttpRequest, pk: uuid.UUID) -> str:
    token = get_object_or_404(Token, pk=pk)
    tokens.revoke_token(token, actor=actor(request))
    return f"The token “{token.name}” is revoked."


@page("admin")
def access_log(request: HttpRequest) -> HttpResponseBase:
    filters = forms.AccessLogFilters(request.GET)
    entries = AuditEntry.objects.filter(**chosen(filters))
    context = {"title": "Audit log", "filters": filters, "page": paginate(request, entries)}
    return render(request, "frontend/settings/access_log.html", context)
