from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from tests.trainkeep_site.checkpoints import save


def scrape(api):
    answer = api.get("/metrics", HTTP_ACCEPT="text/plain;version=0.0.4")
    assert answer["Content-Type"].startswith("text/plain")
    return {
        (
            sample.name.removeprefix("trainkeep_"),
            *dict(sorted(sample.labels.items())).values(),
        ): sample.value
        for family in text_string_to_metric_families(answer.text)
        for sample in family.samples
    }


def ago(**span):
    return (timezone.now() - timedelta(**span)).isoformat()


@pytest.mark.django_db(transaction=True)
def test_the_metrics_follow_a_run_and_agree_with_the_api(api, run_jobs, settings, tmp_path):
    settings.STORAGE_ROOTS = [str(tmp_path)]
    attempt = {"nodes": ["n[1-4]"], "fleet": "f", "started_at": ago(hours=10)}
    api.post("/api/v1/runs/r/attempts/", attempt)
    old = {"nodes": ["n1"], "fleet": "f", "started_at": ago(days=30)}
    ended = api.post("/api/v1/runs/old/attempts/", old).json()["id"]
    api.patch(
        f"/api/v1/runs/old/attempts/{ended}/", {"ended_at": ago(days=29), "reason": "completed"}
    )
    for step, hours in ((1, 3), (2, 1)):
        uri = str(save(tmp_path / str(step)))
        api.post(
            "/api/v1/checkpoints/",
            {"run": "r", "step": step, "uri": uri, "saved_at": ago(hours=hours)},
        )
    (tmp_path / "2" / "model.safetensors").write_bytes(b"cut short")
    fault = {"title": "x", "cause": "gpu", "nodes": ["n9"], "fleet": "f"}
    assert api.post("/api/v1/incidents/", {**fault, "occurred_at": ago(hours=2)}).status_code == 201

    waiting = scrape(api)
    assert waiting["queue_jobs", "default", "due"] >= 2
    assert waiting["queue_workers", "default"] == 0
    assert ("run_safe_checkpoint_age_seconds", "f", "r") not in waiting

    run_jobs()
    run_jobs(delayed=True)

    metrics = scrape(api)
    reliability = api.get("/api/v1/fleets/f/reliability/").json()
    spares = api.get("/api/v1/fleets/f/spares/").json()
    assert metrics["run_safe_checkpoint_age_seconds", "f", "r"] == pytest.approx(3 * 3600, abs=600)
    assert metrics["run_running", "f", "r"] == metrics["run_resumable", "f", "r"] == 1
    assert ("run_running", "f", "old") not in metrics
    assert metrics["fleet_node_mtbf_seconds", "f"] == pytest.approx(
        reliability["node_mtbf_days"] * 86400, rel=0.01
    )
    assert metrics["run_ettr_ratio", "f", "r"] == pytest.approx(
        api.get("/api/v1/runs/r/ettr/").json()["ettr"], abs=0.01
    )
    assert metrics["fleet_spares_ready", "f"] == 0
    assert metrics.get(("fleet_spares_recommended", "f")) == spares["recommended"]
    assert metrics["queue_workers", "default"] == 1


def test_only_readiness_depends_on_the_database(client, db, monkeypatch):
    assert client.get("/readyz").status_code == 200

    def fail(*query):
        raise OperationalError("down")

    monkeypatch.setattr("django.db.backends.utils.CursorWrapper.execute", fail)
    statuses = client.get("/readyz").status_code, client.get("/healthz").status_code
    monkeypatch.undo()

    assert statuses == (503, 200)
