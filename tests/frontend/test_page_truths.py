"""A page neither contradicts itself nor lets something be dropped unsaid."""

import re
from datetime import timedelta

from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from frontend.templatetags.ui import with_code
from kb import incidents
from kb.fleet import inventory, nodes
from kb.models.fleet import Fleet
from kb.models.run import Run
from registry.reliability.snapshots import refresh
from tests.frontend.reading import text_of
from trainkeep_site.demo.history import definitions


def test_a_refused_form_says_that_its_files_must_be_chosen_again(web):
    refused = {"title": "Hang", "recovered_at": "soonish"}
    upload = SimpleUploadedFile("job.log", b"step 1\n")

    with_file = web.post("/incidents/new/", refused | {"log_files": upload})
    without = web.post("/incidents/new/", refused)

    assert b"choose them again" in with_file.content
    assert b"choose them again" not in without.content


def test_a_synthetic_run_that_lists_drills_is_not_called_never_drilled(web, pages):
    page = web.get(f"/runs/{definitions.LARGE.name}/").content

    assert b"Resume drill of step" in page
    assert b"never been drilled" not in page


def test_a_command_in_advice_is_set_as_code_and_markup_stays_text():
    assert with_code("Run `a <b>` on <i>") == "Run <code>a &lt;b&gt;</code> on &lt;i&gt;"


def test_a_fleet_of_only_a_workers_node_does_not_take_over_the_home_page(web, pages, settings):
    inventory.ensure_nodes(["worker"], inventory.ensure_fleet())

    home = web.get("/")
    assert (home.context["first"]["fleet"].name, home.context["others"]) == ("synthetic-h100", [])

    Fleet.objects.filter(demo=True).delete()
    assert f"--role trainer --data-dir {settings.DATA_DIR}" in text_of(web.get("/"))


def test_a_phase_of_days_does_not_flatten_the_others(web):
    at = timezone.now() - timedelta(days=9)
    incident, _ = incidents.create_incident(
        actor="t",
        title="Hang",
        occurred_at=at,
        detected_at=at + timedelta(minutes=10),
        localized_at=at + timedelta(days=8),
    )

    detect, localize, *_ = web.get(f"/incidents/{incident.pk}/").context["phases"]

    assert (detect.budget_at, detect.width, localize.width) == (40, 80, 100)


def test_the_backtest_draws_the_chosen_policy_and_marks_the_days_it_fell_short(web, pages):
    advised = web.get(pages["fleet-spares"], {"policy": "no such"}).context
    worst = min(advised["spares"]["backtest"], key=lambda row: row["coverage"])

    chart = web.get(pages["fleet-spares"], {"policy": worst["policy"]}).context["backtest"]

    pool, down, short = (dict(series.points) for series in chart.series)
    assert advised["drawn"]["default"] and not worst["default"]
    assert list(pool.values()) == worst["pools"]
    assert short and set(short) == {day for day in pool if down[day] > pool[day]}


def test_a_step_is_spelt_as_in_logs_and_paths(web, pages):
    run = Run.objects.get(name=definitions.LARGE.name)
    checkpoint = run.checkpoints.order_by("-step").first()
    for address in ("/runs/", f"/runs/{run.name}/", f"/checkpoints/{checkpoint.pk}/"):
        page = web.get(address).content.decode()
        assert str(checkpoint.step) in page and f"{checkpoint.step:,}" not in page
        assert not re.search(r"[Ss]tep \d+,\d{3}", page)


def test_a_node_taken_out_by_hand_counts_as_down(web):
    fleet = inventory.ensure_fleet("small")
    nodes.set_state(inventory.ensure_nodes(["n1"], fleet)[0], "in_repair", actor="t")
    refresh(fleet)

    page = text_of(web.get("/fleets/small/"))

    assert "Down with a fault1" in page and "In repair: 1" in page


def test_a_new_fleet_takes_no_node_of_another_however_long_the_list(web):
    inventory.ensure_nodes(["n150"], inventory.ensure_fleet("old"))
    form = {"fleet": "new", "nodes": "n[1-200]"}

    asked = web.post("/add-fleet/", form)
    agreed = asked.context["form"].fields["make_nodes"].widget.attrs["value"]
    answer = web.post("/add-fleet/", form | {"make_nodes": agreed})

    assert "No node is named n[1-149,151-200]" in text_of(asked)
    assert "n150 is in the fleet old" in text_of(answer)
    assert not Fleet.objects.filter(name="new").exists()


def test_a_new_run_is_announced_only_once_it_is_made(web):
    form = {"title": "Hang", "run": "lama", "occurred_at": "2025-03-02"}

    refused = web.post("/incidents/new/", form | {"recovered_at": "2025-03-01"})
    stored = web.post("/incidents/new/", form, follow=True)

    assert [text_of(page).count("No run was named") for page in (refused, stored)] == [0, 1]
