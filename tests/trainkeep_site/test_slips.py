"""A mistyped path costs an operator nothing."""

import gzip

import pytest

from kb.notifications.channels import create_channel
from tests.support.server import clean_environment, trainkeep
from trainkeep.errors import TrainkeepError
from trainkeep_site.backups import archive
from trainkeep_site.commands import doctor
from trainkeep_site.health import CHECKS, examine


@pytest.mark.parametrize("content", [b"SQLite format 3\0" * 99, b"x", gzip.compress(b"a log")])
def test_a_backup_does_not_replace_another_kind_of_file(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(TrainkeepError, match="is not a trainkeep backup"):
        archive.require_replaceable(tmp_path / "file")


def test_a_backup_may_replace_an_older_one(tmp_path):
    target = tmp_path / "nightly.tar.gz"
    for night in (1, 2):
        archive.require_replaceable(target)
        archive.write(target, {"night": night}, {})
    assert b'"night": 2' in gzip.decompress(target.read_bytes())


@pytest.mark.parametrize(
    "words", [("token", "list"), ("user", "disable", "ada"), ("export", "csv"), ("demo", "remove")]
)
def test_a_mistyped_data_directory_is_not_made(tmp_path, words):
    where = tmp_path / "typo"
    done = trainkeep(*words, "--data-dir", where, env=clean_environment(), check=False)
    assert done.returncode == 1 and "there is no installation" in done.stderr
    assert not where.exists()


def test_doctor_names_a_misspelt_setting_and_mail_that_cannot_be_sent(db, monkeypatch, tmp_path):
    (tmp_path / "trainkeep.toml").write_text("web_worker = 4\nweb_threads = 4")
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(tmp_path / "trainkeep.toml"))
    create_channel(actor="test", name="Mail", kind="email", target="oncall@example.com")

    found = [(each.state, each.message) for each in examine(["config", "mail"])]

    assert found[1:] == [
        ("failed", "`web_worker` is not a setting; did you mean `web_workers`?"),
        ("warning", "a channel sends e-mail, so workers need TRAINKEEP_SMTP_HOST"),
    ]


def test_doctor_runs_every_check_of_the_installation_unless_some_are_named():
    assert [*doctor._USUAL, "local-worker"] == list(CHECKS)
