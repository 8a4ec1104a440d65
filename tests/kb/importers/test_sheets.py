"""Sheets as people keep them: their headings, times, durations and workbooks."""

import io
import json
import re
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from django.core.exceptions import ValidationError

from kb.fleet.inventory import ensure_fleet, ensure_nodes
from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.span import ObservedSpan

NIGHT = ("2025-01-14 22:30", "2025-01-15 01:00", ["g1", "g2"], "resolved")


def stored():
    return [
        (f"{one.occurred_at:%F %R}", one.recovered_at and f"{one.recovered_at:%F %R}")
        + (sorted(one.nodes.values_list("name", flat=True)), one.status)
        for one in Incident.objects.order_by("occurred_at")
    ]


def spans():
    return [(f"{one.since:%F %R}", f"{one.until:%F %R}") for one in ObservedSpan.objects.all()]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Start Date;Start Time;End Date;End Time", "2025-01-14;22:30;2025-01-15;01:00"),
        ("Start Time;Start Date;End Time", "10:30 PM;1/14/2025;1:00 AM"),
        ("Date;Start;End", "14.01.2025;22h30;01h00"),
        ("Date;Time", "2025-01-14 00:00:00;22:30-01:00"),
        ("Start Date;Start Time;End Time", "45671;0.9375;0.0416667"),
        ("Start;End", "2025-01-14 22:30;01:00"),
        ("Start;End", "2025-01-15T07:30:00+09:00;10:00"),
        ("Date;Timestamp;Resolved", "2025-01-14;2025-01-14 22:30;2025-01-15 01:00"),
        ("Day;Start;End", "Tue;2025-01-14 22:30;01:00"),
        ("Start;Duration", "2025-01-14 22:30;2h 30m"),
        ("Start;Duration", "2025-01-14 22:30;2:30"),
        ("Start;Duration", "2025-01-14 22:30;PT2H30M"),
        ("Start;Duration (min)", "2025-01-14 22:30;150"),
        ("Start;Duration (min)", "2025-01-14 22:30;1.5E+02"),
        ("Start;Duration (s)", "2025-01-14 22:30;9 000"),
        ("Start;Duration (s)", "2025-01-14 22:30;9,000.0"),
        ("Start;Downtime hours", "2025-01-14 22:30;2,5"),
        ("Start;Hours down", "2025-01-14 22:30;2.5"),
        ("Start;End;Duration", "2025-01-14 22:30;2025-01-15 01:00;3"),
    ],
)
def test_the_times_of_a_night_however_they_are_written(load, header, row):
    load("csv", f"{header};Affected nodes;Status\n{row};g1 and g2;Completed\n")
    assert stored() == [NIGHT]


def test_midnight_is_that_of_the_sheets_zone(load):
    outcome = load("csv", "Date,Start,End\n2025-03-29,23:00,04:00\n", zone="Europe/Paris")
    # The clocks went forward that night, so it lasted four hours.
    assert stored() == [("2025-03-29 22:00", "2025-03-30 02:00", [], "resolved")]
    assert "Read as ending on the next day: 1 row, from line 2." in outcome.notes


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (
            "date,node\n2025-01-05,a\n2062-01-06,a\n",
            "Line 3: occurred_at: 2062-01-06 is in the fut",
        ),
        ("date,node\n1/25/62,a\n", "Is the year right"),
        ("start,end\n2025-01-05 10:00,2062-01-05 11:00\n", "recovered_at: 2062"),
        ("date,start,end\n2025-01-05,14:00,13:50\n", "'13:50' is before the start"),
        ("start date,start time\n2025-01-05,morning\n", "not a time of day"),
        ("start date,start time\n2025-01-05,930\n", "not a time of day"),
    ],
)
def test_a_time_that_is_likely_a_slip_is_questioned(load, content, reason):
    with pytest.raises(ValidationError, match=reason):
        load("csv", content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("date,box\n2025-01-05,a\n", "No column names the nodes"),
        ("date,Nodes affected\n2025-01-05,4\n", "No column names the nodes"),
        (
            "date,node\n2025-01-05,a\n2025-01-06,TBD\n",
            "no node do not count .*: 1 row, from line 3",
        ),
        ("date,node,duration (min)\n2025-01-05,a,1.440\n", "or cannot be read"),
        ("date,node,duration\n2025-01-05,a,90\n", "The duration has no unit"),
        ("date,node\n2015-01-05,a\n2025-01-06,a\n2025-01-07,b\n", "Line 2 is dated 2015-01-05"),
        ("date,node\n2025-01-05,a\n", "The size of default is not known"),
    ],
)
def test_the_preview_warns_of_rows_that_will_not_count(load, content, warning):
    assert matches(warning, load("csv", content, preview=True).warnings)


def matches(pattern, messages):
    return [message for message in messages if re.search(pattern, message)]


def test_a_clean_sheet_gets_no_warning(load):
    assert load("csv", "date,node,status\n2025-01-05,a,done\n", nodes=10).warnings == []


def test_a_duration_with_no_unit_is_not_guessed_and_leaves_no_node_down(load):
    load("csv", "date,node,duration\n2025-01-05,a,90\n")
    incident = Incident.objects.get()
    assert (incident.status, incident.recovered_at) == ("resolved", None)
    assert incident.details == {"duration": "90", "repair_unknown": True}


FOREIGN = "Día;Hora;Equipo;Minutos;Host;Clave\n14/01/2025;22:30;g[1-2];150;login1;x\n"


@pytest.mark.parametrize(
    "column",
    [
        ["Día=occurred_at", "hora=occurred_at", "Equipo=nodes", "Minutos=duration_minutes"],
        ["start=Día", "start=Hora", "nodes=Equipo", "#4=duration_minutes"],
    ],
)
def test_any_column_can_be_mapped(load, column):
    load("csv", FOREIGN, column=[*column, "Clave=ignore"])
    assert stored() == [NIGHT]
    assert Incident.objects.get().details == {"Host": "login1"}


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        (["Fecha=occurred_at"], "names no column. The header has: 'Día'"),
        (["Día=weather"], "names no field"),
        (["Día"], "as HEADING=FIELD"),
        (["Equipo=nodes", "Host=nodes"], "2 columns are mapped to nodes"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(load, column, reason):
    with pytest.raises(ValidationError, match=reason):
        load("csv", FOREIGN, column=column)


def test_a_sheet_covers_its_events_or_what_is_stated(load):
    sheet = "start,end\n2025-01-05 10:00,2025-01-20 12:00\n2025-01-09 08:00,\n"
    load("csv", sheet)
    assert spans() == [("2025-01-05 10:00", "2025-01-20 12:00")]
    load("csv", sheet, start="2025-01-01", end="2025-01-31")
    assert spans() == [("2025-01-01 00:00", "2025-02-01 00:00")]
    load("csv", "start,end\n", start="2025-02-01", end="2025-02-28 12:00")
    assert spans()[1] == ("2025-02-01 00:00", "2025-02-28 12:00")


def test_a_node_that_is_new_to_a_known_fleet_is_accepted_with_a_warning(load):
    sheet = "date,node\n2025-01-05,gpu01\n2025-01-06,gpu1\n"
    assert not matches("gpu1", load("csv", sheet, fleet="a", preview=True).warnings)
    ensure_nodes(["gpu01"], ensure_fleet("a"))
    for preview in (True, False):
        outcome = load("csv", sheet, fleet="a", preview=preview)
        assert matches("No node was named gpu1 ", outcome.warnings)
    assert Node.objects.count() == 2


def test_a_sheet_can_place_its_nodes(load):
    load("csv", "date,node,Rack,Leaf\n2025-01-09,g1,R2,\n2025-01-05,g[1-2],R1,s1\n")
    places = Node.objects.order_by("name").values_list("rack", "switch")
    assert list(places) == [("R2", "s1"), ("R1", "s1")]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, fill in sheets.items():
        fill(book.create_sheet(name))
    book.save(file)
    return file.getvalue()


def january(sheet):
    sheet["B2"] = "Fault log"
    rows = [
        ["Ticket", "Start Date", "Start Time", "Duration", "Affected nodes"],
        [7, date(2025, 1, 14), time(22, 30), timedelta(hours=2.5), "g1\ng2"],
        [8, None, time(23, 0), timedelta(hours=26), "g3"],
    ]
    for number, row in enumerate(rows, 4):
        for column, value in enumerate(row, 2):
            sheet.cell(number, column, value)
    sheet.merge_cells("C5:C6")


def february(sheet):
    sheet.append(["When", "Node"])
    sheet.append([datetime(2025, 2, 3, 4, 5), "g9"])


def test_a_workbook_is_read_with_its_own_dates_and_merged_cells(load):
    data = workbook(Notes=lambda sheet: sheet.append(["Read me"]), Jan=january, Feb=february)
    outcome = load("xlsx", data)
    assert stored() == [NIGHT, ("2025-01-14 23:00", "2025-01-16 01:00", ["g3"], "resolved")]
    assert [row.line for row in outcome.sample] == [5, 6]
    assert Incident.objects.earliest("occurred_at").details == {"id": "7"}
    assert matches("Only the sheet 'Jan' was read, and not 'Feb'", outcome.warnings)

    load("csv", data, sheet="feb")
    assert stored()[2:] == [("2025-02-03 04:05", None, ["g9"], "open")]
    with pytest.raises(ValidationError, match="The workbook has: 'Notes', 'Jan', 'Feb'"):
        load("xlsx", data, sheet="March")


def test_a_workbook_with_a_cell_in_the_far_corner_is_refused_and_ends_no_process(load):
    def fill(sheet):
        february(sheet)
        sheet["XFD1048576"] = "x"

    with pytest.raises(ValidationError, match="too large to read"):
        load("xlsx", workbook(Log=fill))


def test_colour_codes_do_not_make_ascii_pass_for_utf_16(load):
    load("csv", "Ticket,Summary,Start Date\nINC-1,\x1b[32mXid 79\x1b[0m,2025-01-14\n\n")
    assert Incident.objects.get().title == "Xid 79"


@pytest.mark.parametrize(
    "text",
    [
        "Start,Nodes,Duration (min)\n2025-01-14 22:30,g[1-2],１５０．０\n",
        "Title,Start,Nodes,Hours down,Step\nFan,2025-01-14 22:30,g[1-2],2.5,7\nTotal,,,2.5 h,7\n",
        "Start,Nodes,Duration\n(UTC+1),-,min\n2025-01-14 23:30,g[1-2],150\n",
    ],
)
def test_full_width_digits_a_row_of_totals_and_a_row_of_units(load, text):
    load("csv", text)
    assert stored() == [NIGHT]


def test_an_export_whose_counts_were_rewritten_as_fractions_or_text(load):
    sizes = [{"since": "2025-01-01T00:00:00Z", "nodes": "12"}]
    fleets = [{"name": "default", "gpus_per_node": 4.0, "sizes": sizes}]
    load("json", json.dumps({"fleets": fleets, "incidents": [{"occurred_at": "2025-01-14"}]}))
    fleet = Incident.objects.get().fleet
    assert (fleet.gpus_per_node, fleet.sizes.get().nodes) == (4, 12)
