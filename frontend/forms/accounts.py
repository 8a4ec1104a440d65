from typing import Any

from django import forms

from frontend.forms.fields import Text, TypedDuration
from trainkeep_site.accounts.models import Role

_ROLES = (
    "A viewer reads. A trainer also reports attempts, checkpoints and incidents. On-call also "
    "acts on them. An admin also manages access and settings."
)


def _new_password(**options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": "new-password"})
    return forms.CharField(widget=widget, strip=False, max_length=1000, **options)


class NewUserForm(forms.Form):
    username = forms.CharField(label="Name", max_length=150)
    role = forms.ChoiceField(choices=Role.choices, initial=Role.ONCALL, help_text=_ROLES)
    password = _new_password()


class UserForm(forms.Form):
    role = forms.ChoiceField(choices=Role.choices, help_text=_ROLES)
    is_active = forms.BooleanField(label="May sign in", required=False)
    password = _new_password(
        label="New password", required=False, help_text="Leave empty to keep the current value."
    )


class PasswordForm(forms.Form):
    current = forms.CharField(
        label="Current password",
        strip=False,
        widget=forms.PasswordInput({"autocomplete": "current-password"}),
    )
    password = _new_password(label="New password")


class TokenForm(forms.Form):
    name = forms.CharField(max_length=150)
    role = forms.ChoiceField(choices=Role.choices, initial=Role.TRAINER, help_text=_ROLES)
    expires_at = TypedDuration(
        label="Valid for",
        required=False,
        help_text="Such as 90d. Leave empty for a token that never expires.",
    )
    runs = Text(2, label="Only these runs", help_text="One name a line. Empty allows every run.")

    def clean_expires_at(self) -> float | None:
        seconds: float | None = self.cleaned_data["expires_at"]
        if seconds is not None and seconds > 100 * 365 * 86_400:
            raise forms.ValidationError("Leave this empty for a token that never expires.")
        return seconds


class AccessLogFilters(forms.Form):
    actor = forms.CharField(label="Who", required=False)
    action = forms.CharField(required=False)
