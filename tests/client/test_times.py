from datetime import datetime, timezone

import pytest

from trainkeep.times import TimeError, parse_duration, parse_time

NOW = datetime(2025, 4, 2, 1, 30, tzinfo=timezone.utc)  # Wednesday, 03:30 in Paris.


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("now", "2025-04-02 01:30:00"),
        ("10 min ago", "2025-04-02 01:20:00"),
        ("1h30m ago", "2025-04-02 00:00:00"),
        ("an hour ago", "2025-04-02 00:30:00"),
        ("-5m", "2025-04-02 01:25:00"),
        ("03:12", "2025-04-02 01:12:00"),
        ("03:32", "2025-04-02 01:32:00"),
        ("23:10", "2025-04-01 21:10:00"),
        ("Yesterday at 11:10 PM", "2025-04-01 21:10:00"),
        ("3am yesterday", "2025-04-01 01:00:00"),
        ("today 12am", "2025-04-01 22:00:00"),
        ("Monday noon", "2025-03-31 10:00:00"),
        ("Dec 31st 10:00", "2024-12-31 09:00:00"),
        ("2024-03-30", "2024-03-29 23:00:00"),
        ("2024-03-30T12:00:00Z", "2024-03-30 12:00:00"),
        ("2024-03-30T12:00", "2024-03-30 11:00:00"),
        ("2024-03-30 12:00:00,25+0800", "2024-03-30 04:00:00.250000"),
        ("2024-03-30 12:00:00 -0700 PDT", "2024-03-30 19:00:00"),
        ("2024/3/30 12:00 UTC", "2024-03-30 12:00:00"),
        ("2024-03-30 12:00 Asia/Shanghai", "2024-03-30 04:00:00"),
        ("2024年3月30日 12:00", "2024-03-30 11:00:00"),
        ("20240330T120000Z", "2024-03-30 12:00:00"),
        ("30/03/2024 12:00", "2024-03-30 11:00:00"),
        ("3/30/24 1:00 pm", "2024-03-30 12:00:00"),
        ("01.02.2024 12:00", "2024-02-01 11:00:00"),
        ("30-Mar-24 12:00", "2024-03-30 11:00:00"),
        ("March 30, 2024, 12:00", "2024-03-30 11:00:00"),
        ("Sat Mar 30 12:00:00 CET 2024", "2024-03-30 11:00:00"),
        ("Sat, 30 Mar 2024 12:00:00 GMT", "2024-03-30 12:00:00"),
        ("2024-03-30T12:00-07:00", "2024-03-30 19:00:00"),
        ("2024-03-30 12:00:00-07:00", "2024-03-30 19:00:00"),
        ("2024-03-30 12:00 UTC-11:00", "2024-03-30 23:00:00"),
        ("2024-03-30 12:00 UTC+8", "2024-03-30 04:00:00"),
        ("Tues 9:05 p.m.", "2025-04-01 19:05:00"),
        ("Wednesday 04:00", "2025-03-26 03:00:00"),
        ("30-Mar-24", "2024-03-29 23:00:00"),
        ("29 Dec 03 10:00", "2003-12-29 09:00:00"),
        ("1711800000", "2024-03-30 12:00:00"),
        ("1711800000000", "2024-03-30 12:00:00"),
    ],
)
def test_times_as_people_type_them(text, utc):
    assert parse_time(text, "Europe/Paris", NOW) == datetime.fromisoformat(utc + "+00:00")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("01/02/2024", "day or the month first"),
        ("2024-10-27 02:30", r"happened twice.*\+0200 or \+0100"),
        ("2024-03-31 02:30", "does not exist"),
        ("2024-03-30 12:00 CST", "ambiguous zone CST"),
        ("2026-12-30 10:00-11:00", "looks like a range"),
        ("2026-12-30 10:00 - 11:00", "looks like a range"),
        ("yesterday 10:00-11", "looks like a range"),
        ("3pm-4pm", "looks like a range"),
        ("Dec 29 03", "a year or in an hour"),
        ("29 Dec 03", "a year or in an hour"),
        ("Dec 29 2024 03", "not a time such as"),
        ("March 2024", "not a time such as"),
        ("01 02 2024", "not a time such as"),
        ("12/03", "not a time such as"),
        ("2024-02-30", "not a real time"),
        ("25:00", "not a real time"),
        ("10 ago", "no unit"),
        ("0001-01-01T00:00:00Z", "between the years"),
        ("99999999 years ago", "not a real time"),
        ("soon", "not a time such as"),
        ("12", "not a time such as"),
        ("", "not a time such as"),
    ],
)
def test_what_is_unclear_is_refused_with_the_reason(text, reason):
    with pytest.raises(TimeError, match=reason):
        parse_time(text, "Europe/Paris", NOW)


def test_options_settle_what_is_unclear():
    assert parse_time("01/02/2024", day_first=True).month == 2
    assert parse_time("01/02/2024", day_first=False).month == 1
    assert parse_time("2024-10-27 02:30", "Europe/Paris", fold=1).hour == 1
    assert parse_time("2024-01-02", day_first=True).month == 1
    with pytest.raises(TimeError, match="not a real time"):
        parse_time("3/30/2024", day_first=True)
    with pytest.raises(TimeError, match="lacks a full date"):
        parse_time("03:12", relative=False)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("42d", 3628800), ("1.5 H", 5400), ("1h 30m", 5400), ("90", 90), ("1-00:00:30", 86430)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5m", "nan", "inf", "5 parsecs", "1:30", "1,5h"])
def test_bad_durations(text):
    with pytest.raises(TimeError, match="not a duration"):
        parse_duration(text)
