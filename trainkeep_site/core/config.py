"""The server's settings: the environment first, then trainkeep.toml, then the default.

To add a setting, add a field to `Config`, and read it as `config().name`.
"""

import difflib
import functools
import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import tomllib
from django.conf import settings
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, SettingsConfigDict

from trainkeep.errors import TrainkeepError
from trainkeep_site.core.setting_types import (
    ANY_CASE,
    Names,
    Seconds,
    StorageRoots,
    Stores,
    Trimmed,
    WebAddress,
    ZoneName,
    url_with_scheme,
)

logger = logging.getLogger(__name__)

# Left out of error messages and of repr().
SECRET = Field(repr=False)


class ConfigError(TrainkeepError):
    """A setting is wrong, or the configuration file cannot be read."""


def _variable(name: str) -> str:
    return name.upper() if name in ("database_url", "redis_url") else f"TRAINKEEP_{name.upper()}"


class Environment(BaseSettings):
    """The settings that Django needs in order to start. Only the environment can give them."""

    model_config = SettingsConfigDict(
        alias_generator=_variable,
        case_sensitive=True,
        env_ignore_empty=True,
        coerce_numbers_to_str=True,
        frozen=True,
    )

    database_url: Annotated[str, url_with_scheme("postgresql", "postgres", "sqlite"), SECRET] = ""
    redis_url: Annotated[str, url_with_scheme("redis", "rediss"), SECRET] = ""
    sqlite_sync: Annotated[Literal["full", "normal"], ANY_CASE] = "full"
    secret_key: Annotated[Trimmed, SECRET] = ""
    storage_roots: StorageRoots = []
    public_url: WebAddress = "http://127.0.0.1:8000"
    allowed_hosts: Names = []
    requests_per_minute: PositiveInt = 60_000
    log_format: Annotated[Literal["text", "json"], ANY_CASE] = "text"
    log_level: Annotated[Literal["warning", "error", "info", "debug"], ANY_CASE] = "warning"

    oidc_issuer: WebAddress = ""
    oidc_client_id: Trimmed = ""
    oidc_client_secret: Annotated[Trimmed, SECRET] = ""
    oidc_scopes: Trimmed = "openid profile email"
    oidc_groups_claim: Trimmed = "groups"
    oidc_viewer_groups: Names = []
    oidc_trainer_groups: Names = []
    oidc_oncall_groups: Names = []
    oidc_admin_groups: Names = []
    oidc_default_role: Annotated[
        Literal["none", "viewer", "trainer", "oncall", "admin"], ANY_CASE
    ] = "none"

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: Any, env_settings: Any, **unused: Any
    ) -> tuple[Any, ...]:
        """The first source wins. `init_settings` holds what trainkeep.toml gave."""
        return InitSettingsSource(settings_cls, _values_in_files()), env_settings, init_settings


class Config(Environment):
    """Every setting. Those declared here can also be given in trainkeep.toml."""

    web_workers: PositiveInt = 1
    web_threads: PositiveInt = 8
    web_silence_seconds: NonNegativeInt = 30

    worker_threads: PositiveInt = 2
    drill_slots: PositiveInt | None = None  # One for each GPU.
    node: str = ""  # The host's name.
    scratch_dir: str = ""  # `scratch` in the data directory.
    load_drill_limit: Seconds = 12 * 3600

    read_bytes_per_second: NonNegativeInt = 0  # No limit.
    verify_threads: NonNegativeInt = 0  # Chosen by the kind of storage.
    verify_part_bytes: PositiveInt = 8 * 2**30
    scrub_bytes_per_day: NonNegativeInt = 2**40
    scrub_rest_hours: NonNegativeFloat = 24
    retention_seconds: PositiveInt = 600
    taint_confirm_hours: NonNegativeFloat = 6

    log_zone: ZoneName = "UTC"
    slow_rank_ratio: NonNegativeFloat | None = None  # That of trainkeep.reliability.stragglers.
    startup_deadline_seconds: NonNegativeFloat = 1_800
    saving_deadline_seconds: NonNegativeFloat = 1_200
    evaluating_deadline_seconds: NonNegativeFloat = 3_600
    max_excluded_nodes: NonNegativeInt | None = None  # The larger of 2 and 5% of the fleet.
    spare_check_hours: NonNegativeFloat = 24
    spare_rotation_days: NonNegativeFloat = 14

    smtp_host: str = ""
    smtp_security: Annotated[Literal["starttls", "tls", "none"], ANY_CASE] = "starttls"
    smtp_port: Annotated[int, Field(ge=1, le=65535)] | None = None  # The usual one for the above.
    smtp_user: str = ""
    smtp_password: Annotated[str, SECRET] = ""
    smtp_from: str = "trainkeep@localhost"

    # The file's tables. A recipe or a command is checked by the code that runs it.
    read_limits: dict[str, float] = {}
    stores: Annotated[Stores, SECRET] = {}
    recipes: Annotated[dict[str, Any], SECRET] = {}
    node_commands: Annotated[dict[str, Any], SECRET] = {}
    game_day: Annotated[dict[str, Any], SECRET] = {}


_FILE_KEYS = Config.model_fields.keys() - Environment.model_fields.keys()
_FIELD_OF_VARIABLE = {_variable(name): name for name in Config.model_fields}
_last_valid: dict[Path, Config] = {}


def config() -> Config:
    """Return the settings in force. An edit to trainkeep.toml takes effect at the next call."""
    path = config_path()
    try:
        stat = path.stat()
        file_version = (stat.st_mtime_ns, stat.st_size)
    except FileNotFoundError:
        if os.environ.get("TRAINKEEP_CONFIG"):
            raise ConfigError(f"TRAINKEEP_CONFIG names {path}, which does not exist.") from None
        file_version = None
    return _load(path, file_version, tuple(os.environ.items()))


def environment() -> Environment:
    """Return the settings without reading trainkeep.toml, whose place Django does not know yet."""
    return _validate({})


def config_path() -> Path:
    named = os.environ.get("TRAINKEEP_CONFIG")
    return Path(named) if named else settings.DATA_DIR / "trainkeep.toml"


def unknown_keys() -> list[str]:
    """Describe each key of trainkeep.toml that is not a setting."""
    return _describe_unknown(_read_file(config_path()))


def file_problems() -> list[str]:
    """What is wrong with trainkeep.toml as it stands, which a running service only logs."""
    path = config_path()
    try:
        document = _read_file(path)
        if document:
            _validate(document)
    except ConfigError as error:
        return [f"{error} The earlier settings and recipes stay in force."]
    return [f"In {path}, {complaint}" for complaint in _describe_unknown(document)]


@functools.lru_cache(maxsize=1)
def _load(path: Path, *cache_key: object) -> Config:
    try:
        document = _read_file(path)
        _last_valid[path] = _validate(document)
    except ConfigError as error:
        if path not in _last_valid:
            raise
        # A slip in editing the file must not make a running service refuse incidents.
        logger.error("%s The earlier settings stay in force.", error)
    else:
        for complaint in _describe_unknown(document):
            logger.warning("in %s, %s", path, complaint)
    return _last_valid[path]


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from error


def _values_in_files() -> dict[str, Any]:
    """`NAME_FILE` names a file that holds the value of `NAME`, as container secrets arrive."""
    values = {}
    for variable in _FIELD_OF_VARIABLE:
        if path := os.environ.get(f"{variable}_FILE"):
            try:
                values[variable] = Path(path).read_text().strip()
            except (OSError, UnicodeError) as error:
                raise ConfigError(f"{variable}_FILE: cannot read {path}: {error}") from error
    return values


def _validate(document: dict[str, Any]) -> Config:
    try:
        return Config(**{_variable(key): document[key] for key in _FILE_KEYS & document.keys()})
    except ValidationError as error:
        raise ConfigError(" ".join(map(_describe_error, error.errors()))) from None


def _describe_error(error: Any) -> str:
    variable, *inner = error["loc"]
    name = _FIELD_OF_VARIABLE[variable]
    in_environment = os.environ.get(variable) or os.environ.get(f"{variable}_FILE")
    where = variable if in_environment else f"In {config_path()}, `{name}`"
    entry = "".join(f" ({key})" for key in inner if isinstance(key, str))
    shown = f"cannot be {error['input']!r}" if Config.model_fields[name].repr else "is not valid"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{where}{entry} {shown}: {reason}."


def _describe_unknown(document: dict[str, Any]) -> list[str]:
    complaints = []
    for key in document:
        if key in Environment.model_fields:
            complaints.append(f"`{key}` is ignored here: set {_variable(key)} in the environment")
        elif key not in _FILE_KEYS:
            near = difflib.get_close_matches(key, _FILE_KEYS, 1)
            hint = f"; did you mean `{near[0]}`?" if near else ""
            complaints.append(f"`{key}` is not a setting{hint}")
    return complaints
