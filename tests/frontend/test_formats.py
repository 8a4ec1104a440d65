from datetime import UTC, datetime

import pytest
from django.utils import timezone

from frontend import formats
from frontend.charts import Axis, Chart, Series
from frontend.drawings.metric_charts import daily_ettr
from frontend.forms.fields import TypedTime
from frontend.templatetags.ui import estimate


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (None, "–"),
        (float("inf"), "–"),
        (0, "0 s"),
        (0.0123, "12.3 ms"),
        (0.9999, "1 s"),
        (60, "60 s"),
        (300, "5 min"),
        (9000, "2.5 h"),
        (234.3 * 86_400, "234.3 d"),
        (7348.3 * 86_400, "7,348 d"),
    ],
)
def test_durations(seconds, shown):
    assert formats.duration(seconds) == shown


@pytest.mark.parametrize(
    ("value", "shown"), [(9.08e-5, "<0.001"), (0.00293, "0.00293"), (999.97, "1,000"), (0, "0")]
)
def test_numbers_have_no_exponent(value, shown):
    assert formats.number(value) == shown


def test_an_estimate_takes_the_unit_that_suits_it():
    assert estimate(0.0035, [0.001, 0.25], "h") == "<b>12.6 s</b>95%: 3.6 s to 15 min"
    assert estimate(None, [0.5, None], "d") == "<b>over 12 h</b>a 95% bound"


def test_a_time_in_the_hour_that_happens_twice_reads_back():
    second_half_past_two = datetime(2025, 10, 26, 1, 30, tzinfo=UTC)
    with timezone.override("Europe/Paris"):
        assert (
            TypedTime().clean(TypedTime().prepare_value(second_half_past_two))
            == second_half_past_two
        )


def test_a_charts_table_holds_its_points():
    series = [Series("a", [(2, 0.5), (1, None)]), Series("b", [(2, 0.25)])]

    assert Chart("", Axis("x"), Axis("y", "percent"), series).rows == [
        ["1", "–", ""],
        ["2", "50.0%", "25.0%"],
    ]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "UTC", "Etc/GMT+12"])
def test_a_days_ettr_keeps_its_date_in_every_zone(zone):
    with timezone.override(zone):
        chart = daily_ettr({"daily": [{"date": "2025-03-03", "ettr": 0.9}], "objective": 0.9})
        assert formats.local_time(chart.series[0].points[0][0]).startswith("2025-03-03")
