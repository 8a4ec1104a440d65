"""Commands where the surroundings are not those that they were first run in."""

import pytest
import requests

from trainkeep_site import data_dir
from trainkeep_site.demo import records
from trainkeep_site.demo.game_day.service import temporary_service

pytestmark = pytest.mark.slow


def test_the_demo_is_removed_after_the_storage_roots_have_changed(db, settings, tmp_path):
    settings.DATA_DIR = tmp_path
    settings.STORAGE_ROOTS = data_dir.storage_roots(tmp_path, [])
    records.prepare()
    played_in = records.output_directory()
    assert played_in.exists()
    settings.STORAGE_ROOTS = [str(tmp_path / "real")]

    records.remove()

    assert not played_in.exists()


def test_a_temporary_service_starts_beside_a_package_named_like_ours(tmp_path, monkeypatch):
    (tmp_path / "workers").mkdir()
    (tmp_path / "workers/__init__.py").write_text("raise SystemExit('the wrong package')")
    monkeypatch.chdir(tmp_path)

    with temporary_service(tmp_path, tmp_path) as (url, token):
        answer = requests.get(f"{url}/api/v1/me/", headers={"Authorization": f"Bearer {token}"})

    assert answer.json()["role"] == "admin"
