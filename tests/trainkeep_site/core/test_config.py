import pytest

from trainkeep_site.core.config import ConfigError, config, environment, unknown_keys


@pytest.fixture
def toml(tmp_path, monkeypatch):
    path = tmp_path / "trainkeep.toml"
    path.touch()
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(path))
    return path


def test_the_environment_wins_over_the_file_and_the_file_over_the_default(toml, monkeypatch):
    toml.write_text("web_workers = 4\nweb_threads = 3\nload_drill_limit = '90 min'")
    monkeypatch.setenv("TRAINKEEP_WEB_WORKERS", "6")
    monkeypatch.setenv("TRAINKEEP_WEB_THREADS", "")

    found = config()

    assert (found.web_workers, found.web_threads, found.worker_threads) == (6, 3, 2)
    assert found.load_drill_limit == 5400


@pytest.mark.parametrize(
    "variable, value",
    [
        ("DATABASE_URL", "postgresql://u:hunter2@127.0.0.1/db"),
        ("REDIS_URL", "redis://:hunter2@127.0.0.1"),
        ("TRAINKEEP_SECRET_KEY", "hunter2"),
        ("TRAINKEEP_OIDC_CLIENT_SECRET", "hunter2"),
        ("TRAINKEEP_SMTP_PASSWORD", "hunter2"),
    ],
)
def test_every_secret_can_come_from_a_file(tmp_path, monkeypatch, variable, value):
    (tmp_path / "secret").write_text(f"{value}\n")
    monkeypatch.setenv(f"{variable}_FILE", str(tmp_path / "secret"))

    assert getattr(config(), variable.removeprefix("TRAINKEEP_").lower()) == value
    assert "hunter2" not in repr(config())


def test_lists_take_commas_or_json_and_choices_any_case(monkeypatch):
    monkeypatch.setenv("TRAINKEEP_ALLOWED_HOSTS", "a.example, b.example,")
    monkeypatch.setenv("TRAINKEEP_STORAGE_ROOTS", '["/data/a,b", "s3://bucket"]')
    monkeypatch.setenv("TRAINKEEP_LOG_LEVEL", "INFO")

    found = environment()

    assert found.allowed_hosts == ["a.example", "b.example"]
    assert (found.storage_roots, found.log_level) == (["/data/a,b", "s3://bucket"], "info")


@pytest.mark.parametrize(
    "variable, value",
    [
        ("TRAINKEEP_SCRUB_BYTES_PER_DAY", "lots"),
        ("TRAINKEEP_WORKER_THREADS", "0"),
        ("TRAINKEEP_TAINT_CONFIRM_HOURS", "nan"),
        ("TRAINKEEP_SMTP_SECURITY", "ssl"),
        ("TRAINKEEP_SMTP_PORT", "70000"),
        ("TRAINKEEP_LOG_ZONE", "Mars/Olympus"),
        ("TRAINKEEP_LOAD_DRILL_LIMIT", "soon"),
        ("TRAINKEEP_STORAGE_ROOTS", "gs://bucket"),
    ],
)
def test_a_wrong_value_is_refused_with_its_name(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)

    with pytest.raises(ConfigError, match=f"^{variable} cannot be '{value}': "):
        environment()


def test_a_wrong_secret_is_not_quoted(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "mysql://u:hunter2@db")

    with pytest.raises(ConfigError, match="DATABASE_URL is not valid: must begin") as refused:
        environment()
    assert "hunter2" not in str(refused.value)


def test_a_wrong_value_in_the_file_names_the_file_and_the_key(toml):
    toml.write_text('[read_limits]\n"/data" = "fast"')

    with pytest.raises(ConfigError, match=rf"In {toml}, `read_limits` \(/data\) cannot be 'fast'"):
        config()


@pytest.mark.parametrize("slip", ["[recipes", "web_threads = 'many'"])
def test_an_edit_takes_effect_and_a_slip_keeps_the_earlier_settings(toml, caplog, slip):
    assert config().recipes == {}
    toml.write_text("[recipes]\nllama = 'train.py'")
    assert config().recipes == {"llama": "train.py"}

    toml.write_text(slip)

    assert config().recipes == {"llama": "train.py"}
    assert "The earlier settings stay in force" in caplog.text


def test_the_file_cannot_choose_the_database(toml):
    toml.write_text("database_url = 'postgresql://127.0.0.1/other'")

    assert config().database_url == ""
    assert unknown_keys() == ["`database_url` is ignored here: set DATABASE_URL in the environment"]
