import html
import json
import re

from kb.models.incident import Incident
from tests.kb.helpers import ok
from tests.registry.story import Story

RUN = "/api/v1/runs/llm/"


def charts_of(page):
    found = re.findall(r'data-chart="([^"]*)" role="img" aria-label="([^"]*) by step', page)
    return {
        title: {one["label"]: one["points"] for one in json.loads(html.unescape(spec))["series"]}
        for spec, title in found
    }


def test_a_runs_page_draws_its_loss_and_accepts_a_rise(web, api, run_jobs, tmp_path, settings):
    settings.STORAGE_ROOTS = [str(tmp_path)]
    story = Story(api, run_jobs, tmp_path)
    first = story.start(0)
    clean = story.save(10, 1, first)
    story.save(30, 3, first)
    rows = [[step, 2 if step < 20 else 6, 0.5] for step in range(1, 41)]
    ok(api.post(f"{RUN}telemetry/", {"attempt": first, "losses": rows}), 201)
    rise = {"attempt": first, "kind": "divergence", "title": "<b>Up</b>", "onset_step": 20}
    rise |= {"step": 40, "occurred_at": story.at(2), "suspect_since": story.at(2)}
    change = ok(api.post(f"{RUN}loss-changes/", rise), 201)["id"]
    story.end(first, 4)
    rows = [[step, 1.5, None] for step in range(11, 16)]
    body = {"attempt": story.start(5, resumed_from=clean), "losses": rows}
    ok(api.post(f"{RUN}telemetry/", body), 201)

    page = web.get("/runs/llm/").content.decode()

    charts = charts_of(page)
    loss = charts["Loss"]
    assert loss["Loss"] == [[step, 2 if step <= 10 else 1.5] for step in range(1, 16)]
    assert [step for step, _ in loss["Rolled back"]] == list(range(11, 41))
    assert (loss["Checkpoint"], loss["Tainted checkpoint"]) == ([[10, 2]], [[30, 6]])
    assert (loss["Incident"], charts["Gradient norm"]["Incident"]) == ([[20, 6]], [[20, 0.5]])
    assert "<b>Up" not in page and f"/loss-changes/{change}/accept/" in page

    web.post(f"/loss-changes/{change}/accept/")

    assert Incident.objects.get(id=change).taints_nothing
    page = web.get("/runs/llm/").content.decode()
    assert "Tainted checkpoint" not in charts_of(page)["Loss"] and "Accepted by" in page
