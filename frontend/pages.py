"""What every page shares: sign-in, roles, the viewer's zone, and calling a service from a form."""

import functools
from collections.abc import Callable
from datetime import tzinfo
from typing import Any
from urllib.parse import unquote

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import redirect, render
from django.utils import timezone
from django.utils.cache import add_never_cache_headers
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_http_methods

from frontend import sending, unsent
from trainkeep.errors import TrainkeepError
from trainkeep.times import TimeError, parse_zone
from trainkeep_site.core import authority
from trainkeep_site.core.commits import noting_commits
from trainkeep_site.core.masking.notice import collect_masked

View = Callable[..., HttpResponseBase]
ZONE_COOKIE = "trainkeep_zone"


def page(
    role: str = "viewer", methods: tuple[str, ...] = ("GET", "HEAD")
) -> Callable[[View], View]:
    """Let only a signed-in user of at least this role reach the view."""

    def decorate(view: View) -> View:
        checked = require_http_methods(list(methods))(view)

        def answer(request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
            with noting_commits(request):
                return checked(request, **kwargs)

        @functools.wraps(view)
        def guarded(request: HttpRequest, **kwargs: Any) -> HttpResponseBase:
            if not request.user.is_authenticated:
                return unsent.to_sign_in(request, methods)
            if not has_role(request, role):
                raise PermissionDenied(f"This needs the {role} role.")
            if "\0" in unquote(request.get_full_path()):
                raise Http404
            with (
                timezone.override(_viewer_zone(request)),
                authority.acting_as(request.user.authority),
                collect_masked() as masked,
            ):
                response = sending.once(request, lambda: answer(request, kwargs))
            if masked:
                _tell_of_masking(request, response, masked)
            add_never_cache_headers(response)
            return response

        vars(guarded).update(role=role, methods=methods)
        return guarded

    return decorate


def form_page(role: str = "oncall") -> Callable[[View], View]:
    """A page that shows a form and takes it back."""
    return page(role, ("GET", "HEAD", "POST"))


def button(role: str = "oncall") -> Callable[[Callable[..., str]], View]:
    """Decorate a view for a POST with no form fields.

    The view returns the message to show, and the user stays on the same page.
    """

    def decorate(view: Callable[..., str]) -> View:
        @page(role, ("POST",))
        @functools.wraps(view)
        def pressed(request: HttpRequest, **kwargs: Any) -> HttpResponseBase:
            back = redirect(unsent.page_behind(request))
            try:
                messages.success(request, view(request, **kwargs))
                return back
            except ValidationError as error:
                messages.error(request, " ".join(error.messages))
            except TrainkeepError as error:
                messages.error(request, str(error))
            return sending.refused(back)

        return pressed

    return decorate


def run_form(
    request: HttpRequest,
    form: forms.Form,
    save: Callable[[dict[str, Any]], str | HttpResponseBase | None],
    *,
    title: str,
    back: str,
    submit: str = "Save",
    template: str = "frontend/form.html",
    **context: Any,
) -> HttpResponseBase:
    """Show a form, or hand its values to `save` and go to the URL it returns, else `back`.

    What a service refuses is shown beside the field that it names, with all that was typed.
    """
    if form.is_bound and form.is_valid():
        try:
            outcome = save(form.cleaned_data)
        except (ValidationError, TrainkeepError) as error:
            show_error(form, error)
        else:
            return outcome if isinstance(outcome, HttpResponseBase) else redirect(outcome or back)
    status = 400 if form.errors else 200
    unsent.bring_back(request, form)
    context.update(form=form, title=title, back=back, submit=submit)
    return render(request, template, context, status=status)


def posted(request: HttpRequest) -> dict[str, Any]:
    """The arguments that bind a form on POST and leave it unbound otherwise."""
    return {"data": request.POST, "files": request.FILES} if request.method == "POST" else {}


def chosen(filters: forms.Form) -> dict[str, Any]:
    """The filters that are set and valid. The form shows what is wrong with the others."""
    filters.is_valid()
    return {
        name: value for name, value in filters.cleaned_data.items() if value not in ("", None, [])
    }


def show_error(form: forms.Form, error: ValidationError | TrainkeepError) -> None:
    if isinstance(error, ValidationError) and hasattr(error, "error_dict"):
        for name, problems in error.message_dict.items():
            shown = name in form.fields and not form[name].is_hidden
            form.add_error(name if shown else None, ValidationError(problems))
    else:
        form.add_error(None, error if isinstance(error, ValidationError) else str(error))


def actor(request: HttpRequest) -> str:
    return request.user.get_username()


def has_role(request: HttpRequest, role: str) -> bool:
    user: Any = request.user
    return bool(user.is_authenticated and user.has_role(role))


def as_download(response: HttpResponseBase, filename: str) -> HttpResponseBase:
    response["Content-Disposition"] = content_disposition_header(True, filename) or "attachment"
    return response


def _tell_of_masking(request: HttpRequest, response: HttpResponseBase, fields: set[str]) -> None:
    # A page redirects once it has saved. Any other answer is a preview or a refusal.
    if request.method == "POST" and response.status_code == 302:
        names = ", ".join(sorted(fields)).replace("_", " ")
        messages.warning(request, f"What looked like a secret was masked in: {names}.")


def _viewer_zone(request: HttpRequest) -> tzinfo:
    try:
        return parse_zone(unquote(request.COOKIES.get(ZONE_COOKIE, "")))
    except TimeError:
        return parse_zone(None)
