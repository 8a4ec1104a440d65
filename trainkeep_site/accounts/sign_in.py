"""Signing in with a password, at a limited pace."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.views import LoginView
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from trainkeep_site.accounts import audit
from trainkeep_site.accounts.models import SignInAttempt
from trainkeep_site.core.address import client_address

WINDOW = timedelta(minutes=15)
TRIES_PER_NAME_AND_ADDRESS = 5
TRIES_PER_ADDRESS = 50
# Higher than one address can reach, so that one stranger cannot lock the on-call out.
TRIES_PER_NAME = 50


class SignInForm(AuthenticationForm):
    error_messages = {
        **AuthenticationForm.error_messages,
        "invalid_login": "The name or the password is wrong.",
    }

    def clean(self) -> dict[str, Any]:
        username = self.cleaned_data.get("username")
        if not (username and self.cleaned_data.get("password") and self.request):
            return self.cleaned_data
        attempt = _begin_attempt(username, self.request)
        try:
            cleaned = super().clean()
        except ValidationError:
            audit.record(username, "sign_in.failed", address=attempt.address)
            raise
        SignInAttempt.objects.filter(username=attempt.username, address=attempt.address).delete()
        return cleaned


def _begin_attempt(username: str, request: HttpRequest) -> SignInAttempt:
    """Count the try before the password is checked, so that parallel guesses count too."""
    SignInAttempt.objects.filter(at__lt=timezone.now() - WINDOW).delete()
    attempt = SignInAttempt.objects.create(
        username=username.lower()[:150], address=client_address(request)
    )
    by_name = SignInAttempt.objects.filter(username=attempt.username)
    if (
        by_name.filter(address=attempt.address).count() > TRIES_PER_NAME_AND_ADDRESS
        or by_name.count() > TRIES_PER_NAME
        or SignInAttempt.objects.filter(address=attempt.address).count() > TRIES_PER_ADDRESS
    ):
        attempt.delete()
        raise ValidationError(
            f"Too many failed sign-ins. Try again in {WINDOW.seconds // 60} minutes.",
            code="throttled",
        )
    return attempt


class SignIn(LoginView):
    template_name = "frontend/sign_in.html"
    form_class = SignInForm

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(oidc_enabled=settings.OIDC is not None, **kwargs)

    def form_invalid(self, form: AuthenticationForm) -> HttpResponse:
        response = super().form_invalid(form)
        if form.has_error("__all__", "throttled"):
            response.status_code = 429
            response["Retry-After"] = str(WINDOW.seconds)
        return response
