"""The period that a reliability page shows. It is kept in the address."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpRequest, QueryDict
from django.utils import timezone

from frontend.pages import show_error
from registry.reliability.periods import Period, month_of, quarter_of, read_period
from trainkeep.times import TimeError, parse_time, parse_until


class _UtcTime(forms.CharField):
    def __init__(self, label: str, example: str, parse: Callable[[str], datetime]) -> None:
        self._parse = parse
        widget = forms.TextInput({"placeholder": example})
        super().__init__(label=label, required=False, widget=widget)

    def clean(self, value: str) -> datetime | None:
        text = super().clean(value)
        try:
            return self._parse(text) if text else None
        except TimeError as error:
            raise ValidationError(f"{error}.") from None


class PeriodForm(forms.Form):
    month = forms.CharField(
        required=False, widget=forms.TextInput({"type": "month", "placeholder": "2025-01"})
    )
    quarter = forms.CharField(required=False, widget=forms.TextInput({"placeholder": "2025-Q1"}))
    since = _UtcTime("From (UTC)", "2025-01-01", parse_time)
    until = _UtcTime("Up to and including", "2025-01-31", parse_until)


@dataclass(frozen=True)
class Choice:
    period: Period
    form: PeriodForm
    # What else the page's address has to keep.
    kept: dict[str, str]

    @property
    def query(self) -> str:
        """To put after another page's path, so that it shows the same period."""
        return f"?{urlencode(self.period.query)}" if self.period else ""

    @property
    def links(self) -> list[tuple[str, str, bool]]:
        """(query, label, whether it is shown) of the usual periods and this one's neighbours."""
        now = timezone.now()
        usual = [Period(), month_of(now), month_of(now, 1), quarter_of(now), quarter_of(now, 1)]
        offered = [(period, period.label) for period in dict.fromkeys([*usual, self.period])]
        earlier, later = self.period.shifted(-1), self.period.shifted(1)
        if earlier:
            offered.append((earlier, "← Earlier"))
        if later and later.since and later.since < now:
            offered.append((later, "Later →"))
        return [
            (urlencode(self.kept | period.query), label, period == self.period)
            for period, label in offered
        ]


def period_in(query: QueryDict) -> tuple[Period, PeriodForm]:
    """One that cannot be read gives all records, and the form says what is wrong with it."""
    form = PeriodForm(query, auto_id="period_%s")
    if form.is_valid():
        try:
            return read_period(**form.cleaned_data), form
        except ValidationError as error:
            show_error(form, error)
    return Period(), form


def choose_period(request: HttpRequest, *kept: str) -> Choice:
    others = {name: request.GET[name] for name in kept if name in request.GET}
    return Choice(*period_in(request.GET), others)
