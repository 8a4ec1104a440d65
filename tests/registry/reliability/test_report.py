import csv
import io
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone
from pytest import approx

from kb.models.notification import Delivery
from kb.notifications.channels import create_channel
from kb.spans import record_span
from registry.reliability.periods import month_of, read_period
from registry.supervision.decisions import record_decision
from tests.frontend.reading import text_of
from tests.registry.reliability.conftest import History
from trainkeep_site.accounts.users import create_user
from trainkeep_site.core.models.job import Job

ROUTE = "/api/v1/fleets/pod/report"
TITLE = "=1+1 | <b>fell</b> off"


@pytest.fixture
def january(api):
    """100 nodes from 2024-12-01, at 2 USD a GPU-hour. Times are hours after 2025-01-01."""
    origin = datetime(2025, 1, 1, tzinfo=UTC)
    history = History(api, hours_ago=0)
    history.origin, history.fleet.price_per_gpu_hour = origin, 2
    history.fleet.save()
    record_span(history.fleet, "log", history.at(-744), history.at(744))
    history.attempt("old", -100, -50, "completed")

    first = history.attempt("llm", 0, 50, "failed")
    saved = history.checkpoint("llm", first, 46)
    history.costly = history.incident(
        50, title=TITLE, detected_at=50.5, recovered_at=51, run="llm", nodes=["n1"]
    )
    decision = {"id": uuid.uuid4(), "actor": "job", "text": "Restarting.", "at": history.at(50.6)}
    record_decision(history.fleet.runs.get(name="llm"), **decision)
    second = history.attempt("llm", 51, 80, "failed", resumed_from=saved, nodes=["n0", "n2"])
    saved = history.checkpoint("llm", second, 79)
    history.incident(80, detected_at=80.05, recovered_at=82, run="llm", cause="software")
    history.attempt("llm", 82, 100, "completed", resumed_from=saved, nodes=["n0", "n2"])
    history.incident(200, recovered_at=210, nodes=["n5"], cause="sdc", taints_nothing=True)
    history.fleet.nodes.get(name="n1").incident_links.update(cleared_at=history.at(74))
    history.fleet.nodes.get(name="n5").incident_links.update(cleared_at=history.at(210))
    return history


def test_a_months_report(january, api):
    run = january.fleet.runs.get(name="llm")
    for hours, status in ((60, "passed"), (70, "failed"), (800, "passed")):
        done = {"kind": "load", "status": status, "finished_at": january.at(hours)}
        run.drills.create(checkpoint=run.checkpoints.first(), **done)
    day = january.fleet.game_days.create(run=run, status="passed", planned_for=timezone.now())
    day.scenarios.create(kind="cut_link", status="passed", injected_at=january.at(300))

    report = api.get(f"{ROUTE}/?month=2025-01").json()

    assert (report["since"], report["until"]) == ("2025-01-01T00:00:00Z", "2025-02-01T00:00:00Z")
    assert (report["failures"], report["node_mtbf_days"]) == (2, approx((74_400 - 34) / 2 / 24))
    assert (report["ettr"], report["meets_objective"]) == (approx(0.92), False)
    assert (report["lost_gpu_hours"], report["lost_cost"]) == approx((8 * 16, 8 * 16 * 2))
    assert (report["previous"]["period"], report["previous"]["ettr"]) == ("December 2024", 1)
    causes = [(r["cause"], r["lost_cost"], r["down_gpu_hours"]) for r in report["by_cause"]]
    assert causes == [("gpu", 160, 24 * 8), ("software", approx(96), 0), ("sdc", 0, 10 * 8)]
    assert [row["lost_gpu_hours"] for row in report["costliest"]] == approx([80, 48, 0])
    assert report["costliest"][0]["id"] == january.costly
    detect = report["phases"][0]
    assert (detect["incidents"], detect["over_budget"], detect["median_seconds"]) == (2, 1, 990)
    assert [row["node"] for row in report["send_back"]] == ["n5"]
    assert report["drills"][0] == {"kind": "load", "passed": 1, "failed": 1, "inconclusive": 0}
    assert [(row["scenarios"], row["passed"]) for row in report["game_days"]] == [(1, 1)]
    ways = [(row["way"], row["median_seconds"]) for row in report["recovery"]["ways"]]
    assert ways == [("supervisor", 3600), ("resubmitted", 7200)]
    assert report["recovery"]["unattended_share"] == 0.5


def test_a_month_with_no_record_claims_nothing(january, api):
    report = api.get(f"{ROUTE}/?month=2025-06").json()
    unknown = ("node_mtbf_days", "ettr", "lost_gpu_hours", "down_gpu_hours", "meets_objective")
    assert [report[name] for name in unknown] == [None] * 5
    assert "There is no record" in api.get(f"{ROUTE}.md?month=2025-06").text


def test_advice_is_of_the_period(january, api):
    january.incident(90, recovered_at=90, run="llm", cause="hang", timeout_only=True)
    months = [api.get(f"{ROUTE}/?month={month}").json() for month in ("2025-01", "2024-12")]
    assert [[row["code"] for row in each["advice"]] for each in months] == [["nccl_timeout"], []]
    audit = api.get("/api/v1/fleets/pod/audit/?quarter=2025-Q1").json()
    assert [row["code"] for row in audit["findings"]] == ["nccl_timeout"]
    assert audit["computed_at"] > audit["until"]


def test_a_missed_objective_is_not_called_nothing_to_improve(january, api):
    months = [api.get(f"{ROUTE}.md?month={month}").text for month in ("2025-01", "2024-12")]
    assert ["nothing to improve" in text for text in months] == [False, True]
    assert "Start with the largest of the losses" in months[0]


def test_downloads_hold_the_figures_and_keep_text_as_text(january, api):
    document = api.get(f"{ROUTE}.md?month=2025-01")
    assert 'filename="reliability-pod-january-2025.md"' in document["Content-Disposition"]
    assert "ETTR was 92.0%, which misses the objective of 95.0%." in document.text
    assert (
        r"| =1+1 \| \<b\>fell\</b\> off | 2025-01-03 | GPU failure | llm | n1 | 80 |"
        in document.text
    )
    rows = csv.DictReader(io.StringIO(api.get(f"{ROUTE}.csv?month=2025-01").text))
    values = {(row["section"], row["item"], row["measure"]): row["value"] for row in rows}
    assert float(values["summary", "January 2025", "ettr"]) == approx(0.92)
    assert float(values["costliest", f"'{TITLE}", "lost_cost"]) == 160


@pytest.mark.slow
def test_every_page_shows_the_period_and_passes_it_on(january, client):
    client.force_login(create_user(username="reader", role="viewer", password=None, actor="t"))
    shown = {
        "/fleets/": "from 2 failures",
        "/fleets/pod/": "Records cover 2025-01-01 to 2025-01-31",
        "/fleets/pod/time-lost/": "92.0%",
        "/fleets/pod/spares/": "Needed on 2025-02-01",
        "/fleets/pod/report/": "100.0% the period before",
        "/audit/pod/": "2025-01-01 to 2025-01-31",
        "/nodes/n1/": "Records cover 2025-01-01 to 2025-01-31",
        "/planner/": "Records cover 2025-01-01 to 2025-01-31",
    }
    for path, text in shown.items():
        assert text in text_of(client.get(path, {"month": "2025-01", "fleet": "pod"})), path
    page = client.get("/fleets/pod/?since=2025-01-01&until=2025-03-31")
    assert b'href="/fleets/pod/report/?quarter=2025-Q1"' in page.content
    assert "Expected a month such as" in text_of(client.get("/fleets/pod/report/?month=13"))


def test_a_channel_that_chose_it_gets_last_months_report_once(api, run_jobs):
    history = History(api, hours_ago=24 * 70, nodes=10)
    for name, events in (("reports", ["monthly_report"]), ("alerts", [])):
        create_channel(actor="t", name=name, kind="email", target="a@example.com", events=events)
    month = month_of(timezone.now() - timedelta(hours=6), back=1)

    for _ in range(2):
        Job.objects.create(kind="monthly_reports")
        run_jobs()

    delivery = Delivery.objects.get()
    assert delivery.channel.name == "reports"
    assert delivery.notification.title == f"Reliability of pod: {month.since:%B %Y}"
    assert delivery.notification.path == f"/fleets/pod/report/?month={month.since:%Y-%m}"
    assert history.post("fleets/pod/report/send", 202, quarter="2025-Q1") == {"channels": 1}


@pytest.mark.parametrize(
    ("given", "label", "before"),
    [
        ({"month": "2024-3"}, "March 2024", "2024-02-01 to 2024-02-29"),
        ({"quarter": "2025q1"}, "2025 Q1", "2024-10-01 to 2024-12-31"),
        (
            {"since": datetime(2025, 1, 8, tzinfo=UTC), "until": datetime(2025, 1, 15, tzinfo=UTC)},
            "2025-01-08 to 2025-01-14",
            "2025-01-01 to 2025-01-07",
        ),
    ],
)
def test_periods(given, label, before):
    period = read_period(**given)
    assert (period.label, period.shifted(-1).dates) == (label, before)


@pytest.mark.parametrize(
    "given", [{"month": "2025-13"}, {"quarter": "Q5"}, {"month": "2025-01", "quarter": "2025-Q1"}]
)
def test_what_is_no_period_is_refused(given):
    with pytest.raises(ValidationError):
        read_period(**given)
