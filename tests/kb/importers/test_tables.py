"""Incidents from CSV and JSON, and back."""

import csv
import gzip
import io
import json
import re
from datetime import UTC, datetime

import pytest
from django.core.exceptions import ValidationError

from kb import incidents
from kb.exports.exporting import EXPORTERS, select_incidents
from kb.fleet.fleets import set_size
from kb.models.fleet import Fleet, FleetSize, Node
from kb.models.incident import Incident, IncidentNode
from kb.models.notification import Notification
from trainkeep_site.core.models.job import Job

HEADER = ["title", "cause", "nodes", "occurred_at", "recovered_at", "root_cause"]
ROWS = [
    ["Xid 79", "gpu", "gpu[01-02,7]", "2025-03-30 14:05", "2025-03-30 15:00", 'a "loose"\nriser'],
    ["链路抖动", "network", "gpu03", "2025-04-01 09:00", "", "cable; replaced"],
]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def stored():
    return [
        (one.title, one.cause, sorted(one.nodes.values_list("name", flat=True)), one.status)
        + (f"{one.occurred_at:%F %R}", one.root_cause)
        for one in Incident.objects.order_by("occurred_at")
    ]


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table(delimiter=";"),
        table(delimiter="\t").encode("utf-16"),
        table(delimiter="|", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        table().encode("gbk"),
        gzip.compress(table().encode()),
        f"```csv\n{table()}```\n",
        "sep=;\r\n" + table(delimiter=";"),
        table([["Incident log, by date"], [], HEADER, [""] * 6, ROWS[0], HEADER, ROWS[1], ROWS[1]]),
        table([["Summary", "CATEGORY", "Host", "Start (UTC)", "End", "Root Cause"], *ROWS]),
        table([["", *row, ""] for row in (HEADER, *ROWS)]),
        table().replace(",gpu,", ", GPU ,").replace("network", "InfiniBand link"),
        table().replace("2025-03-30", "30/03/2025").replace("2025-04-01", "01/04/2025"),
        table().replace("2025-03-30", "3/30/25").replace("2025-04-01", "4/1/25"),
        table().replace("2025-04-01 09:00", "45748.375"),
    ],
)
def test_ordinary_files_read_like_a_clean_one(load, content):
    assert load("csv", content).incidents.created == 2
    assert stored() == [
        ("Xid 79", "gpu", ["gpu01", "gpu02", "gpu7"], "resolved", "2025-03-30 14:05", ROWS[0][5]),
        ("链路抖动", "network", ["gpu03"], "open", "2025-04-01 09:00", ROWS[1][5]),
    ]
    assert vars(load("csv", table()).incidents) == {"created": 0, "updated": 0, "unchanged": 2}


def titled(*titles):
    rows = [[title, f"2025-03-0{day} 10:00"] for day, title in enumerate(titles, 1)]
    return table([["title", "occurred_at"], *rows])


@pytest.mark.parametrize(
    "encoding, titles",
    [
        ("cp1251", ["Отказ видеокарты", "Потеря связи с узлом"]),
        ("shift_jis", ["ノードが応答しない", "メモリ障害"]),
        ("gbk", ["显卡掉线"]),
        ("cp1252", ["coût élevé", "Lüfter defekt"]),
        ("utf-8", ["45%|████▌ | ▏▎▍ ✗✗ ⚠️ →→→"] * 5),
    ],
)
def test_the_encoding_of_a_table_is_detected_and_a_guess_is_shown(load, encoding, titles):
    outcome = load("csv", titled(*titles).encode(encoding))
    assert [row[0] for row in stored()] == titles
    assert any("set the option encoding" in note for note in outcome.notes) == (encoding != "utf-8")


def test_a_named_encoding_wins_over_detection(load):
    load("csv", titled("Błąd pamięci węzła").encode("cp1250"), encoding="cp1250")
    assert stored()[0][0] == "Błąd pamięci węzła"


def test_history_pages_no_one_and_holds_no_node(load, api):
    api.post("/api/v1/channels/", {"name": "a", "kind": "email", "target": "a@example.com"})
    load("csv", table())
    assert set(Node.objects.values_list("state", flat=True)) == {"in_service"}
    assert not Notification.objects.exists()
    assert not Job.objects.filter(kind__contains="deliver").exists()


def test_a_preview_stores_nothing(load):
    outcome = load("csv", table(), preview=True, zone="Asia/Shanghai", fleet="a")
    assert outcome.incidents.created == 2
    first = outcome.sample[0]
    assert (first.line, first.at.hour, first.nodes) == (2, 6, "gpu[7,01-02]")
    assert not (Incident.objects.exists() or Fleet.objects.exists() or Node.objects.exists())


def test_a_later_copy_adds_the_ending(load):
    load("csv", table())
    ended = [*ROWS[1][:4], "2025-04-02 09:00", ROWS[1][5]]
    assert load("csv", table([HEADER, ROWS[0], ended])).incidents.updated == 1
    assert not Incident.objects.filter(status="open").exists()


def test_every_bad_row_is_named_and_nothing_is_stored(load):
    bad = [
        ["a", "gpu", "gpu[3-1]", "2025-01-01"],
        ["b", "gpu", "", "soon"],
        ["c", "gpu", "", "2025-01-02", "2025-01-01"],
        ["d", "gpu", "", ""],
        ["e", "gpu", "", "01/02/2025"],
        ["f", "gpu", "a", "b", "2025-01-01", "", "text"],
    ]
    with pytest.raises(ValidationError) as refusal:
        load("csv", table([HEADER, *ROWS, *bad]))
    reasons = ["backwards", "not a time", "before occurred_at", "when it occurred", "month first"]
    messages = sorted(refusal.value.messages, key=lambda message: int(message.split()[1][:-1]))
    for line, (message, reason) in enumerate(zip(messages, [*reasons, "7 fields"], strict=True), 5):
        assert message.startswith(f"Line {line}: ") and reason in message
    assert not Incident.objects.exists()


@pytest.mark.parametrize(
    ("format", "content", "reason"),
    [
        ("csv", "", "empty"),
        ("csv", "1,2\n3,4\n", "No header row"),
        ("csv", "title,cause\na,gpu\n", "name one occurred_at"),
        ("csv", "title,date,Date\n", "twice"),
        ("csv", 'date,title\n2025-01-01,"a\n2025-01-02,b\n', "Line 2: a quotation mark"),
        ("csv", "date\n13/01/2025\n01/13/2025\n", "two orders"),
        ("csv", "id,date\n7,2025-01-01\n7,2025-01-02\n", "Line 2 has the same id"),
        ("csv", b"PK\x03\x04", "no workbook that can be read"),
        ("csv", gzip.compress(table().encode() * 99)[:-20], "cut short"),
        ("json", '[{"date": "2025-01-01"},\n{"date": }]', "Line 2: not valid JSON"),
        ("json", '[{"date": "2025-01-01"},\n3]', "Line 2: expected an incident"),
        ("json", '{"version": 2, "incidents": []}', "upgrade trainkeep"),
        ("json", "[" * 99999, "nested too deeply"),
    ],
)
def test_a_file_that_cannot_be_read_gets_the_reason(load, format, content, reason):
    with pytest.raises(ValidationError, match=reason):
        load(format, content)


def test_a_failure_while_storing_takes_back_what_went_before(load):
    incidents.create_incident(title="x", run="llama", fleet="b", actor="test")
    with pytest.raises(ValidationError, match="Line 3: the run llama is in the fleet b"):
        load("csv", "fleet,run,date\na,,2025-01-01\nc,llama,2025-01-01\n")
    assert list(Fleet.objects.values_list("name", flat=True)) == ["b"]


def test_date_and_time_columns_and_foreign_columns(load):
    load("csv", "Ticket,Date,Time,Owner,Status\nINC-7,2025-01-05,23:10,ops,Closed\n")
    incident = Incident.objects.get()
    assert incident.occurred_at == datetime(2025, 1, 5, 23, 10, tzinfo=UTC)
    assert (incident.status, incident.details) == ("resolved", {"Owner": "ops", "id": "INC-7"})


def test_a_ticket_systems_table_is_not_taken_for_an_export(load):
    header = "Start,Node,Created At,Source\n"
    load("csv", f"{header}2025-03-30 14:05,N/A,2025-03-30 14:20,Alert\n")
    assert not Node.objects.exists()
    assert Incident.objects.values_list("source", "details").get() == (
        "import",
        {"source": "Alert"},
    )
    with pytest.raises(ValidationError, match="in the future"):
        load("csv", f"{header}2125-03-30 14:05,gpu1,2025-03-30 14:20,Alert\n")


def export(format, **filters):
    return b"".join(EXPORTERS[format](select_incidents(**filters)))


@pytest.fixture
def varied(db):
    def create(title, **fields):
        at = datetime(2025, 1, Incident.objects.count() + 1, 0, 0, 0, 123456, tzinfo=UTC)
        return incidents.create_incident(title=title, occurred_at=at, actor="me", **fields)[0]

    first = create(
        '=HYPERLINK("http://x")',
        cause="sdc",
        run="@run",
        fleet="a",
        nodes="n[1-3]",
        step=7,
        root_cause="'=quoted; +1\n-2",
        recovery_action="-rm",
        details={"nested": {"a": [1, None, "é"]}},
        recovered_at=datetime(2025, 2, 1, tzinfo=UTC),
    )
    incidents.clear_nodes(first, "n2", actor="me", at=datetime(2025, 3, 1, tzinfo=UTC))
    incidents.dismiss_incident(create("+1", kind="planned", fleet="b"), actor="me")
    incidents.merge_incidents(
        create("twin", run="none"), into=create("kept", run="none"), actor="me"
    )
    set_size(first.fleet, 400, datetime(2024, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize("format", ["csv", "json"])
def test_an_export_imports_again(load, varied, format):
    exported = export(format)
    assert vars(load(format, exported).incidents) == {"created": 0, "updated": 0, "unchanged": 4}
    Fleet.objects.all().delete()
    assert load(format, exported).incidents.created == 4
    # The import gives each fleet a span, which live records had no need of.
    assert re.sub(rb'"spans": \[.*?\]', b'"spans": []', export(format)) == exported
    assert FleetSize.objects.count() == (format == "json")


@pytest.mark.parametrize("format", ["csv", "json"])
def test_an_export_keeps_the_end_of_an_outage_whose_node_was_never_cleared(load, format):
    load("csv", "title,nodes,occurred_at\nFan,n[1-2],2025-03-01 10:00\n")
    retired_at = datetime(2025, 3, 2, tzinfo=UTC)
    IncidentNode.objects.filter(node__name="n1").update(down_until=retired_at)
    exported = export(format)
    Fleet.objects.all().delete()
    load(format, exported)
    ends = IncidentNode.objects.values_list("node__name", "cleared_at", "down_until")
    assert set(ends) == {("n1", None, retired_at), ("n2", None, None)}


def test_an_export_carries_the_time_that_its_fleet_was_observed(load):
    load("csv", table(), start="2025-03-01", end="2025-04-30")
    exported = export("json")
    Fleet.objects.all().delete()
    load("json", exported)
    span = Fleet.objects.get().spans.get()
    assert (f"{span.since:%F}", f"{span.until:%F}") == ("2025-03-01", "2025-05-01")


def test_a_filtered_export_does_not_cover_the_time_whose_faults_it_lacks(load):
    load("csv", table(), start="2025-03-01", end="2025-04-30")
    exported = export("json", since=datetime(2025, 4, 1, tzinfo=UTC))
    Fleet.objects.all().delete()
    load("json", exported)
    assert f"{Fleet.objects.get().spans.get().since:%F}" == "2025-04-01"


def test_no_exported_cell_is_a_formula(varied):
    cells = [cell for row in csv.reader(io.StringIO(export("csv").decode())) for cell in row]
    assert '\'=HYPERLINK("http://x")' in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@", "\t", "\r"))]


def test_upload_and_download(api, api_as):
    url = "/api/v1/imports/csv/"
    upload = {"file": io.BytesIO(table().encode())}
    previewed = api.post(f"{url}?preview=true", upload, format="multipart").json()
    assert previewed["sample"][1]["title"] == "链路抖动" and not Incident.objects.exists()
    assert api.post(url, table(), content_type="text/csv").json()["incidents"]["created"] == 2

    refused = api.post(url, "date\nsoon\n", content_type="text/csv")
    assert refused.status_code == 400
    assert refused.json()["error"]["fields"]["file"][0].startswith("Line 2: occurred_at")
    misplaced = api.post(f"{url}?boot=2025-01-01", table(), content_type="text/csv")
    assert "does not apply" in misplaced.json()["error"]["fields"]["boot"][0]
    assert api_as("trainer").post(url, table(), content_type="text/csv").status_code == 403

    download = api_as("viewer").get("/api/v1/exports/json/?since=2025-04-01T00:00:00Z")
    body = b"".join(download.streaming_content)
    assert [one["title"] for one in json.loads(body)["incidents"]] == ["链路抖动"]
    again = api.post("/api/v1/imports/json/", body, content_type="application/json")
    assert again.json()["incidents"]["unchanged"] == 1
    limited = api_as("trainer", runs=["other"]).get("/api/v1/exports/json/")
    assert json.loads(b"".join(limited.streaming_content))["incidents"] == []


@pytest.mark.parametrize("header", ["Date,Start,End", "date,time,end"])
def test_times_of_day_take_the_rows_date(load, header):
    load("csv", f"{header}\n30/03/2025,03:10,4:00 PM\n01/04/2025,09:00,\n")
    assert set(Incident.objects.values_list("occurred_at", "recovered_at")) == {
        (datetime(2025, 3, 30, 3, 10, tzinfo=UTC), datetime(2025, 3, 30, 16, tzinfo=UTC)),
        (datetime(2025, 4, 1, 9, tzinfo=UTC), None),
    }


@pytest.mark.parametrize(
    ("written", "cause", "kind"),
    [
        ("Planned maintenance", "unknown", "planned"),
        ("Scheduled firmware update", "software", "planned"),
        ("Unplanned maintenance", "unknown", "unplanned"),
        ("GPU显存故障", "gpu_memory", "unplanned"),
        ("网络抖动", "network", "unplanned"),
    ],
)
def test_one_column_can_give_the_cause_and_the_kind(load, written, cause, kind):
    load("csv", f"date,type\n2025-03-30,{written}\n")
    assert Incident.objects.values_list("cause", "kind").get() == (cause, kind)


def test_a_title_loses_its_colours_and_has_one_spelling(load):
    load("json", json.dumps([{"start": "2025-03-30", "title": "\x1b[31mCa\u0302ble\x1b[0m"}]))
    assert Incident.objects.get().title == "C\u00e2ble"


def test_budgets_that_a_row_lacks_are_the_fleets(load, api):
    row = {"start": datetime.now(UTC).isoformat(), "timeout_only": True}
    load("json", json.dumps([row | {"budgets": {"detect": None, "restart": 7}}]))
    budgets = Incident.objects.get().budgets
    assert (budgets["detect"], budgets["restart"], budgets["recover"]) == (300, 7, 600)
    assert api.get("/api/v1/fleets/default/audit/").status_code == 200


def test_an_exports_fleet_is_checked_like_any_other(load):
    fleet = {"name": "a", "gpus_per_node": 0, "history_ends_at": None, "sizes": []}
    with pytest.raises(ValidationError, match="gpus_per_node"):
        load("json", json.dumps({"fleets": [fleet], "incidents": []}))
    assert not Fleet.objects.exists()


@pytest.mark.parametrize(
    "edit", [{"title": "Riser"}, {"recovered_at": datetime(2025, 3, 30, 16, tzinfo=UTC)}]
)
def test_editing_an_imported_incident_leaves_a_node_that_is_still_down(load, edit):
    load("csv", table([[*HEADER, "cleared_at"], [*ROWS[0], "down"]]))

    edited = incidents.update_incident(Incident.objects.get(), actor="test", **edit)

    assert list(edited.node_links.values_list("cleared_at", flat=True)) == [None] * 3
