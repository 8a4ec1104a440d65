"""The pages in a real Chromium, against a real server and worker."""

import json
import os
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import torch
from playwright.sync_api import expect

from tests.frontend.browsing import PATIENCE_MS, chromium, serious_findings, sign_in, watched_page
from tests.support.paths import ROOT

_FILL = """
import argparse, json
from trainkeep_site.bootstrap import start_django
start_django(argparse.Namespace())
from tests.frontend.site_map import fill_site
print(json.dumps(fill_site()))
"""
_HIDES_A_BUTTON = """[...document.querySelectorAll("td :is(button, .button)")].some(
    (button) => button.getBoundingClientRect().right > innerWidth)"""
DESK = {"width": 1360, "height": 800}
PHONE = {"width": 390, "height": 800}
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on the PATH")
    with chromium(path) as running:
        yield running


@pytest.fixture(scope="module")
def site(browser, start_server):
    with start_server() as server:
        filled = subprocess.run(
            [sys.executable, "-c", _FILL],
            env=server.env,
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert filled.returncode == 0, filled.stderr
        server.pages = json.loads(filled.stdout.splitlines()[-1])
        yield server


@pytest.fixture
def page(browser, site):
    """Signed in, in Tokyo. The test fails on any console error or request to another host."""
    with watched_page(browser, site.url, timezone_id="Asia/Tokyo") as (page, troubles):
        sign_in(page, "admin", site.admin_password)
        # For a test that expects one.
        page.troubles = troubles
        yield page
        assert troubles == []


def train(site, run, steps, node):
    """Register real checkpoints ten minutes apart, and wait until they are verified."""
    began = datetime.now(UTC) - timedelta(hours=1)
    attempt = site.post(f"runs/{run}/attempts/", {"nodes": [node], "started_at": began.isoformat()})
    ids = []
    for count, step in enumerate(steps, 1):
        path = site.storage_root / f"{run}-{step}.pt"
        torch.save({"model": {"weight": torch.rand(64, 64)}}, path)
        saved_at = (began + timedelta(minutes=10 * count)).isoformat()
        body = {"run": run, "step": step, "uri": str(path), "saved_at": saved_at}
        ids.append(site.post("checkpoints/", body | {"attempt": attempt.json()["id"]}).json()["id"])
    site.wait_until(
        lambda: all(site.get(f"checkpoints/{one}/").json()["status"] == "verified" for one in ids)
    )
    return ids


def paste(page, text):
    expect(page.get_by_label("Paste a log")).to_be_focused()
    page.wait_for_load_state()
    page.keyboard.insert_text(text)


def test_an_incident_is_logged_from_a_pasted_log_in_two_clicks(page, site):
    train(site, "pasted", [100], "gpu017")
    at = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=4)
    line = "gpu017 kernel: NVRM: Xid (PCI:0000:9a:00): 79, <b>GPU</b> has fallen off the bus."

    page.get_by_role("link", name="Log an incident").click()
    paste(page, f"step 99\n{at.isoformat()} {line}\n")
    expect(page.get_by_label("Cause", exact=True)).to_have_value("gpu")
    expect(page.get_by_label("Nodes at fault")).to_have_value("gpu017")
    expect(page.get_by_label("Run", exact=True)).to_have_value("pasted")
    in_tokyo = f"{at + timedelta(hours=9):%Y-%m-%d %H:%M:%S}"
    expect(page.get_by_label("Occurred", exact=True)).to_have_value(in_tokyo)
    expect(page.get_by_role("heading", name="Seen before")).to_be_visible()
    expect(page.get_by_role("heading", name="Runbook: GPU failure")).to_be_visible()
    assert serious_findings(page) == []
    page.get_by_role("button", name="Log it").click()

    expect(page.locator(".log").filter(has_text="step 99").locator("mark")).to_contain_text(line)
    (stored,) = site.get("incidents/?run=pasted").json()["results"]
    assert (stored["cause"], stored["nodes"]) == ("gpu", ["gpu017"])
    assert datetime.fromisoformat(stored["occurred_at"]) == at


def test_another_log_replaces_what_was_filled_in_but_not_what_was_typed(page):
    page.goto("/incidents/new/")
    paste(page, "gpu017 kernel: NVRM: Xid (PCI:0000:9a:00): 79, GPU has fallen off the bus.")
    expect(page.get_by_label("Nodes at fault")).to_have_value("gpu017")
    page.get_by_label("Title").fill("Mine")

    page.get_by_label("Paste a log").fill("torch.OutOfMemoryError: CUDA out of memory.")

    expect(page.get_by_label("Cause", exact=True)).to_have_value("gpu_oom")
    expect(page.get_by_label("Nodes at fault")).to_have_value("")
    expect(page.get_by_label("Title")).to_have_value("Mine")


def test_a_refused_save_forgets_neither_what_was_filled_in_nor_what_was_removed(page, site):
    xid = "{} kernel: NVRM: Xid (PCI:0000:9a:00): 79, GPU has fallen off the bus."
    nodes = page.get_by_label("Nodes at fault")
    page.goto("/incidents/new/")
    paste(page, xid.format("new001"))
    expect(nodes).to_have_value("new001")
    page.get_by_role("button", name="Log it").click()
    expect(page.get_by_text("No node is named new001")).to_be_visible()
    assert "status of 400" in page.troubles.pop()

    page.get_by_label("Paste a log").fill(xid.format("new002"))
    expect(nodes).to_have_value("new002")
    nodes.fill("")
    page.get_by_label("Title").fill("Unblamed")
    page.get_by_role("button", name="Log it").click()

    stamp = page.get_by_role("button", name="Recovered now")
    expect(stamp).to_be_visible()
    (stored,) = site.get("incidents/?q=unblamed").json()["results"]
    assert (stored["cause"], stored["nodes"]) == ("gpu", [])
    page.set_viewport_size(PHONE)
    assert stamp.bounding_box()["height"] >= 44


def test_the_resume_point_moves_back_when_a_loss_spike_is_logged(page, site):
    train(site, "spiking", [100, 200, 300], "gpu020")
    resume_point = page.locator("#resume .headline")
    page.goto("/runs/spiking/")
    expect(resume_point).to_have_text("Step 300")

    page.get_by_role("link", name="Log an incident on it").click()
    page.get_by_label("Title").fill("Loss spike")
    page.get_by_label("Cause", exact=True).select_option("numerics")
    page.get_by_text("Root cause, remedy and the window").click()
    page.get_by_label("Suspect since").fill("45 min ago")
    page.get_by_role("button", name="Log it").click()

    expect(resume_point).to_have_text("Step 100")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#resume").get_by_role("button", name="Copy").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()").split()
    assert site.command(*command[1:]).stdout.strip().endswith("spiking-100.pt")


def test_a_drill_is_started_and_watched_to_its_end(page, site):
    (checkpoint,) = train(site, "drilled", [100], "gpu021")
    page.goto(f"/checkpoints/{checkpoint}/")
    worker = site.child("worker")
    worker.suspend()
    try:
        page.get_by_role("link", name="Load drill").click()
        page.get_by_role("button", name="Start").click()
        expect(page.get_by_role("progressbar")).to_be_visible()
    finally:
        worker.resume()

    expect(page.get_by_role("heading", level=1)).to_contain_text("Passed")
    expect(page.get_by_role("progressbar")).to_have_count(0)
    page.get_by_role("link", name="step 100").click()
    expect(page.locator(".ladder li").filter(has_text="3. Load")).to_contain_text("Passed")


def test_the_planner_follows_its_fields_and_its_sliders(page):
    page.get_by_role("link", name="Planner").click()
    page.get_by_label("Node MTBF", exact=True).fill("64 d")
    expect(page.locator("#job-mtbf")).to_have_text("90 min")

    slider = page.get_by_label("GPUs slider")
    for _ in range(4):
        slider.press("ArrowLeft")

    expect(page.get_by_label("GPUs", exact=True)).to_have_value("4096")
    expect(page.locator("#job-mtbf")).to_have_text("3 h")
    expect(page).to_have_url(re.compile("gpus=4096"))
    page.wait_for_function("() => Chart.getChart(document.querySelector('canvas'))")
    assert page.evaluate("Object.keys(Chart.instances).length") == 2

    page.get_by_label("Node MTBF", exact=True).fill("")
    expect(page.get_by_role("alert").filter(has_text="Node MTBF")).to_be_visible()
    expect(page.locator("#job-mtbf")).to_have_count(0)


def test_an_import_keeps_its_file_after_the_preview(page):
    page.goto("/import/")
    rows = b"title,occurred_at,box\nFan failed,2025-01-05 10:00,old7\n"
    upload = {"name": "faults.csv", "mimeType": "text/csv", "buffer": rows}
    page.get_by_label("File").set_input_files(upload)

    page.get_by_role("button", name="Preview").click()
    expect(page.locator("#outcome")).to_contain_text("nothing is stored yet")
    page.get_by_label("box is read as").select_option("box=nodes")
    page.get_by_role("button", name="Import").click()

    expect(page.get_by_role("heading", name="Imported")).to_be_visible()
    expect(page.locator("#outcome")).to_contain_text("box as nodes")


def test_a_term_explains_itself_and_the_map_opens_a_node(page, site):
    page.goto(site.pages["fleet"])

    page.get_by_role("button", name="MTBF").first.press("Enter")
    expect(page.locator("#explanation")).to_contain_text("Mean time between failures")
    page.keyboard.press("Escape")
    page.locator("canvas[data-nodes]").click(position={"x": 8, "y": 8})

    expect(page.get_by_role("heading", level=1)).to_contain_text("syn001")


def test_among_12_500_nodes_a_quarantined_one_stands_out_and_opens(page):
    page.goto("/add-fleet/")
    page.get_by_label("Name").fill("vast")
    page.get_by_label("Nodes").fill("vast[00001-12500]")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Add vast[00001-12500] to the nodes").check()
    assert "status of 400" in page.troubles.pop()
    page.get_by_role("button", name="Save").click()
    page.locator("canvas[data-nodes]").wait_for()
    page.goto("/nodes/vast00001/state/?state=quarantined")
    page.get_by_role("button", name="Save").click()
    page.get_by_role("link", name="vast", exact=True).click()
    page.wait_for_load_state()

    page.set_viewport_size({"width": 20, "height": 800})
    page.evaluate("dispatchEvent(new Event('resize'))")
    assert page.evaluate("document.querySelector('canvas[data-nodes]').height") < 4096
    page.set_viewport_size(PHONE)
    # Its own cell ends at 9: this is on the larger mark that is drawn over its neighbours.
    page.locator("canvas[data-nodes]").click(position={"x": 11, "y": 11})

    expect(page.get_by_role("heading", level=1)).to_contain_text("vast00001")


def test_the_api_can_be_tried_from_its_documentation(page):
    page.get_by_role("link", name="API").click()
    page.get_by_placeholder("Filter by tag").fill("fleets")
    page.locator("#operations-fleets-get_fleets .opblock-summary-method").click()
    assert serious_findings(page) == []
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()

    expect(page.locator(".live-responses-table")).to_contain_text("synthetic-h100")


def test_every_page_is_accessible_in_light_on_a_desk_and_in_dark_on_a_phone(page, site):
    """With TRAINKEEP_TEST_SCREENSHOTS=DIRECTORY, it also saves each page in all four looks."""
    folder, findings = os.environ.get("TRAINKEEP_TEST_SCREENSHOTS"), []

    def look(name, size, scheme):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        page.evaluate("new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")
        if folder:
            page.screenshot(path=f"{folder}/{name}.{size['width']}-{scheme}.png", full_page=True)

    for name, url in (site.pages | {"sign-in": "/sign-in/"}).items():
        assert page.goto(url).ok
        look(name, PHONE, "dark")
        findings += serious_findings(page, ["color-contrast", "scrollable-region-focusable"])
        if page.evaluate("document.documentElement.scrollWidth") > PHONE["width"]:
            findings.append(f"{url} is wider than a phone")
        if page.evaluate(_HIDES_A_BUTTON):
            findings.append(f"{url} has a button out of sight on a phone")
        if folder:
            look(name, PHONE, "light")
            look(name, DESK, "dark")
        look(name, DESK, "light")
        findings += serious_findings(page)
    assert findings == []


def test_a_form_shows_how_a_time_is_read_before_it_is_saved(page):
    page.goto("/incidents/new/")
    page.get_by_label("Occurred", exact=True).fill("2024-03-30 12:00 UTC")
    page.get_by_label("Detected", exact=True).fill("Dec 29 03")

    expect(page.locator(".field-occurred_at output")).to_contain_text("30 Mar 2024, 21:00:00 JST")
    expect(page.locator(".field-detected_at output")).to_contain_text("a year or in an hour")


def test_a_draft_outlives_a_stamp_and_a_double_tap_saves_once(page, site):
    incident = site.post("incidents/", {"title": "Drafts", "root_cause": "Old"}).json()["id"]
    address = f"/incidents/{incident}/"
    comment = page.get_by_label("Comment", exact=True)
    page.goto(address)
    comment.fill("Half a thought")
    page.locator("form[action$='/stamp/'] button").first.click()
    expect(page.get_by_text("Your unsaved draft is back")).to_be_visible()
    expect(comment).to_have_value("Half a thought")

    page.get_by_role("button", name="Add the comment").dblclick()
    expect(page.locator("#timeline .prose", has_text="Half a thought")).to_have_count(1)
    page.reload()
    expect(comment).to_have_value("")

    # A draft from before someone else's edit does not replace that unseen.
    page.goto(f"{address}edit/")
    page.get_by_label("Root cause", exact=True).fill("Mine")
    site.patch(f"incidents/{incident}/", {"root_cause": "Theirs"})
    page.reload()
    expect(page.get_by_label("Root cause", exact=True)).to_have_value("Mine")
    assert page.locator("[name=version]").input_value() != str(
        site.get(f"incidents/{incident}/").json()["version"]
    )
