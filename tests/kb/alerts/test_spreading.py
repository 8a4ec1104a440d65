"""One fault on many nodes is one incident and one message."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from kb.fleet.outages import Outage, record_outages
from kb.incidents.spreading import describe_spreads
from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.notification import Delivery
from kb.notifications.channels import create_channel
from tests.kb.alerts.test_alerts import START, alert, deliver  # noqa: F401
from tests.kb.helpers import listed, ok, refused, start_attempt, url
from trainkeep_site.core.models.job import Job


@pytest.fixture
def send(deliver):  # noqa: F811
    def post(numbers, apart=False, minutes=lambda _: 0, **fields):
        alerts = [alert(host=f"g{n}", minutes=minutes(n), **fields) for n in numbers]
        for some in [[one] for one in alerts] if apart else [alerts]:
            receipt = deliver(*some)
        return receipt

    return post


def sizes(api):
    return sorted(len(one["nodes"]) for one in listed(api))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("count", "minutes", "fields", "expected"),
    [
        (7, lambda n: n / 2, {}, [7]),
        (5, lambda n: -n / 2, {"name": "SomethingOdd"}, [5]),
        (4, lambda n: 0, {}, [1] * 4),
        (5, lambda n: n, {}, [1] * 5),
        (6, lambda n: 10 * (n == 5), {}, [1, 5]),
        (5, lambda n: 0, {"cause": "sdc"}, [1] * 5),
    ],
)
def test_five_nodes_in_two_minutes_are_one_incident(
    api, send, apart, count, minutes, fields, expected
):
    send(range(count), apart, minutes, **fields)
    assert sizes(api) == expected


def test_what_a_person_logged_or_another_fleet_saw_stays_apart(api, send, log_incident):
    log_incident(cause="network", nodes=["g90"], occurred_at=START)
    send([91], fleet="other")
    send(range(5))
    assert sizes(api) == [1, 1, 5]


def test_alerts_that_blame_no_node_stay_in_the_fleet_of_their_address(api):
    for host, fleet in (("g1", "east"), ("g2", "east"), ("g3", "west")):
        body = {"alerts": [alert("StorageBandwidthLow", host)]}
        ok(api.post(f"/api/v1/alerts/alertmanager/?fleet={fleet}", body))
    assert sorted(one["fleet"] for one in listed(api)) == ["east", "west"]


def test_the_watchers_reports_and_slurms_outages_are_grouped_too(api, log_incident):
    for n in range(6):
        last = log_incident(source="alert", cause="nvlink", nodes=[f"g{n}"])
    assert len(last["nodes"]) == 6
    downs = [
        Outage(f"h{n}", START + timedelta(seconds=10 * n), None, "Not responding") for n in range(7)
    ]
    record_outages(downs, fleet=None, blame_for_stop=lambda _: None)
    assert sizes(api) == [6, 7] and Node.objects.filter(state="in_repair").count() == 7


def test_one_message_is_updated_and_says_what_the_nodes_share(api, send):
    create_channel(actor="ana", name="Mail", kind="email", target="oncall@example.com")
    ok(api.patch("/api/v1/nodes/", {"nodes": "g[0-40]", "switch": "leaf7"}))
    send([0])
    Delivery.objects.update(state="sent")
    send(range(1, 4), apart=True)
    assert Job.objects.filter(kind="deliver", run_after__gt=timezone.now()).count() == 3
    send(range(4, 40))
    send([40])
    describe_spreads()

    first, update = Delivery.objects.order_by("id")
    assert (first.notification, update.state) == (update.notification, "pending")
    assert update.notification.title == (
        "Update: Network on 41 nodes that share switch leaf7. First: InfinibandLinkDown on g0"
    )
    assert len(listed(api, q="g40")) == 1


def test_the_cost_of_an_alert_does_not_grow(send):
    def queries(numbers, **fields):
        with CaptureQueriesContext(connection) as seen:
            send(numbers, **fields)
        return len(seen)

    assert queries(range(300)) < 200 and queries(range(300), name="StorageBandwidthLow") < 100
    assert queries([300]) == queries([301]) < 40
    assert queries(range(302), resolved=True) < 100


def test_each_node_ends_with_its_own_alert_and_the_incident_with_the_last(api, send):
    send(range(6), minutes=lambda n: n / 10)
    send(range(5), minutes=lambda n: n / 10, resolved=True)
    incident = Incident.objects.get()
    ends = [link.cleared_at for link in incident.node_links.order_by("node__name")]
    assert ends == [*(START + timedelta(seconds=300 + 6 * n) for n in range(5)), None]
    send([5], minutes=lambda n: n / 10, resolved=True)
    assert Incident.objects.get().recovered_at == START + timedelta(seconds=330)


def test_the_crash_of_a_job_on_some_of_the_nodes_joins_it(api, send, log_incident):
    start_attempt(api, nodes=["g[0-1]"], started_at=START - timedelta(hours=1))
    send(range(8))
    log_incident(
        source="crash", cause="hang", run="llama", occurred_at=START + timedelta(minutes=1)
    )
    send([8], minutes=lambda _: 1)
    assert [(one["run"], len(one["nodes"])) for one in listed(api)] == [("llama", 9)]
    describe_spreads()
    assert Incident.objects.get().title.startswith("Network on 9 nodes")


def test_a_person_splits_nodes_off_for_good(api, send):
    send(range(6), apart=True)
    [whole] = listed(api)
    assert refused(api.post(url(whole, "split"), {"nodes": "g[0-5]"})) == ["nodes"]
    part = ok(api.post(url(whole, "split"), {"nodes": "g[1,5]"}), 201)
    send([6])
    assert sizes(api) == [2, 5]
    send([1, 5], resolved=True)
    assert [one["id"] for one in listed(api, status="resolved")] == [part["id"]]


def test_after_a_split_the_title_has_only_the_nodes_that_stayed(api, send):
    send(range(6), apart=True)
    [whole] = listed(api)
    ok(api.post(url(whole, "split"), {"nodes": "g[0-1]"}), 201)
    assert ok(api.get(url(whole)))["title"] == "Network on 4 nodes. First: InfinibandLinkDown on g2"


@pytest.mark.parametrize(
    ("source", "title", "then"),
    [
        ("crash", "Link down on g1.example.com", "Network on g[2-3]"),
        ("crash", "g[1-3] out of service", "Network on g[2-3]"),
        ("crash", "Link down on g2, seen from g10", None),
        ("manual", "Link down on g1", None),
    ],
)
def test_a_split_corrects_a_reports_title_but_not_a_persons(api, log_incident, source, title, then):
    whole = log_incident(title, source=source, cause="network", nodes=["g[1-3]"])
    ok(api.post(url(whole, "split"), {"nodes": "g1"}), 201)
    assert ok(api.get(url(whole)))["title"] == (then or title)


def test_a_persons_title_outlasts_the_alerts_that_were_merged_into_it(api, send, log_incident):
    send(range(5))
    [spread], own = listed(api), log_incident("Leaf 7 lost its power", occurred_at=START)
    ok(api.post(url(spread, "merge"), {"into": own["id"]}))
    send(range(5, 10))
    assert [(one["title"], len(one["nodes"])) for one in listed(api)] == [(own["title"], 10)]


def test_an_edit_of_the_nodes_does_not_drop_those_that_came_meanwhile(api, send):
    send(range(5))
    [seen] = listed(api)
    send([5])
    ok(api.patch(url(seen), {"nodes": seen["nodes"][1:], "version": seen["version"]}), 409)


@pytest.mark.parametrize(("count", "at_last"), [(6, 0), (1, 1)])
def test_after_the_job_is_back_only_a_shared_fault_ends_with_its_alerts(
    api, send, log_incident, count, at_last
):
    start_attempt(api, nodes=["g0"], started_at=START - timedelta(hours=1))
    send(range(count))
    crash = log_incident(source="crash", cause="hang", run="llama", occurred_at=START)
    ok(api.patch(url(crash), {"recovered_at": timezone.now()}))
    assert Node.objects.filter(state="suspect").count() == count
    send(range(count), resolved=True)
    assert Node.objects.filter(state="suspect").count() == at_last


@pytest.mark.slow
@pytest.mark.skipif(connection.vendor != "sqlite", reason="It counts the steps of SQLite's engine.")
def test_one_more_alert_costs_the_same_however_many_came_before(send):
    def steps(numbers, **fields):
        counted = []
        connection.connection.set_progress_handler(lambda: counted.append(1), 10)
        send(numbers, apart=True, **fields)
        connection.connection.set_progress_handler(None, 0)
        return len(counted)

    send(range(20))
    few = steps([20]), steps([0], resolved=1)
    send(range(21, 600))
    firing = steps([600])
    send(range(1, 599), resolved=1)
    assert firing < 1.3 * few[0] and steps([599], resolved=1) < 1.3 * few[1]
