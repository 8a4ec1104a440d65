"""Keeps a form that arrived after its session had ended, and shows it again after sign-in."""

from collections.abc import Callable, Collection
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseBase, QueryDict
from django.shortcuts import redirect
from django.utils.http import url_has_allowed_host_and_scheme
from django.views import csrf

from trainkeep_site.core.masking.values import masked

# Anyone can send a form, so the server keeps only so much. The browser's draft has the rest.
MAX_CHARACTERS = 300_000
_SECRETS = ("csrfmiddlewaretoken", "password", "current", "target")
_KEY = "unsent"


class LoginRequired(LoginRequiredMiddleware):
    def handle_no_permission(self, request: HttpRequest, view_func: Callable[..., Any]) -> Any:
        return to_sign_in(request, getattr(view_func, "methods", ()))


def to_sign_in(request: HttpRequest, methods: Collection[str]) -> HttpResponseBase:
    """`methods` are those that the page takes."""
    if "HX-Request" in request.headers:
        # A redirect would put the sign-in page inside a fragment.
        return HttpResponse(status=401, headers={"HX-Refresh": "true"})
    if request.method != "POST":
        return redirect_to_login(request.get_full_path())
    messages.warning(request, "Your session had ended, so nothing was saved. Sign in to go on.")
    return redirect_to_login(_set_aside(request, methods))


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponseBase:
    """Signing in, in any tab, outdates the forms that are open. Those are shown again."""
    ours = (f"{request.scheme}://{request.get_host()}", *settings.CSRF_TRUSTED_ORIGINS)
    methods = getattr(request.resolver_match and request.resolver_match.func, "methods", ())
    if not methods or request.headers.get("Origin") not in ours:
        return csrf.csrf_failure(request, reason)
    if "HX-Request" in request.headers or not request.user.is_authenticated:
        return to_sign_in(request, methods)
    messages.warning(request, "That page had expired, so nothing was saved. Try again.")
    return redirect(_set_aside(request, methods))


def bring_back(request: HttpRequest, form: forms.Form) -> None:
    """Fill an empty form with what was set aside for its page. It is shown, not saved."""
    kept = request.session.get(_KEY)
    if form.is_bound or not kept or kept["path"] != request.path:
        return
    del request.session[_KEY]
    data = QueryDict(mutable=True)
    for name, values in kept["fields"].items():
        data.setlist(name, values)
    form.data, form.is_bound = data, True
    form.full_clean()
    files = " Choose the files again." if kept["had_files"] else ""
    messages.warning(request, f"This is what you had typed. It is not saved yet.{files}")


def page_behind(request: HttpRequest) -> str:
    """The page on which a button was pressed."""
    url = request.POST.get("back", "")
    local = url.startswith("/") and url.isprintable() and url_has_allowed_host_and_scheme(url, None)
    return url if local else "/"


def _set_aside(request: HttpRequest, methods: Collection[str]) -> str:
    """Keep what was typed, and return the page on which to go on."""
    if "GET" not in methods:
        return page_behind(request)
    fields, room = {}, MAX_CHARACTERS
    for name, values in sorted(request.POST.lists(), key=lambda item: sum(map(len, item[1]))):
        room -= len(name) + sum(map(len, values))
        if room >= 0 and name not in _SECRETS:
            fields[name] = [masked(value, name) for value in values]
    if fields:
        had_files = bool(request.FILES)
        request.session[_KEY] = {"path": request.path, "fields": fields, "had_files": had_files}
    return request.get_full_path()
