"""boto3 clients: one for each store, with the retries that its caller can afford."""

import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from trainkeep.storage.errors import Changed, NotFound, Unreachable
from trainkeep.storage.stores import Store, store_of

try:
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore import exceptions
    from botocore.config import Config
except ImportError as error:
    raise Unreachable("reading s3:// needs boto3: pip install 'trainkeep-client[s3]'") from error

logger = logging.getLogger("trainkeep")

_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_PASSING_CODES = frozenset({"SlowDown", "RequestTimeout", "InternalError"})
_LONGEST_PAUSE = 20.0
_client_lock = threading.Lock()


def client_for(uri: str, patience: float = 0) -> Any:
    """With `patience`, each request is tried for that many seconds through throttling or outage."""
    store = store_of(uri)
    with _client_lock:  # Clients are safe to share between threads; making one is not.
        return _make_client(store, patience, *_cache_key())


def session_for(uri: str) -> Any:
    with _client_lock:
        return _make_session(store_of(uri), *_cache_key())


def _cache_key() -> tuple[object, ...]:
    """The process is part of the key, since sockets must not be shared across a fork."""
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return settings, os.getpid()


@lru_cache(maxsize=32)
def _make_client(store: Store, patience: float, *cache_key: object) -> Any:
    retries: dict[str, Any] = {"mode": "standard"} | ({"total_max_attempts": 1} if patience else {})
    config = Config(connect_timeout=5, read_timeout=60, max_pool_connections=32, retries=retries)
    if store.profile:  # Or AWS_ENDPOINT_URL would send its requests to the other store.
        config = config.merge(Config(ignore_configured_endpoint_urls=True))
    try:
        session = _make_session(store, *cache_key)
        endpoint = store.endpoint_url
        if store.profile and not endpoint:
            endpoint = session._session.get_scoped_config().get("endpoint_url")
        client = session.client("s3", endpoint_url=endpoint, verify=store.ca_bundle, config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise Unreachable(f"the S3 settings cannot be used: {error}") from error
    if patience:
        client.meta.events.register("needs-retry.s3", partial(_pause_before_retry, patience))
    return client


@lru_cache(maxsize=16)
def _make_session(store: Store, *cache_key: object) -> Any:
    return boto3.session.Session(
        aws_access_key_id=store.access_key_id,
        aws_secret_access_key=store.secret_access_key,
        region_name=store.region,
        profile_name=store.profile,
    )


def _pause_before_retry(
    patience: float,
    *,
    operation: Any,
    request_dict: dict[str, Any],
    attempts: int,
    response: Any,
    caught_exception: Exception | None,
    **_: Any,
) -> float | None:
    """Seconds to wait, or None to stop. botocore's own retries count attempts, and not time."""
    trouble = _passing_trouble(response, caught_exception)
    # An upload that has run out of patience must not wait as long again to clean up.
    if trouble is None or operation.name == "AbortMultipartUpload":
        return None
    give_up_at = request_dict["context"].setdefault("give_up_at", time.monotonic() + patience)
    if (left := give_up_at - time.monotonic()) <= 0:
        return None
    if attempts == 5:
        logger.warning("S3 answers %s. Trying for %.0f s more.", trouble, left)
    ceiling = min(0.1 * 2.0 ** min(attempts, 10), _LONGEST_PAUSE)
    return min(random.uniform(ceiling / 2, ceiling), left)  # noqa: S311


def _passing_trouble(response: Any, error: Exception | None) -> str | None:
    if error is not None:
        is_network = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        # The sender's own errors, raised while its body is read, arrive wrapped in this very class.
        is_passing = is_network and type(error) is not exceptions.HTTPClientError
        return type(error).__name__ if is_passing else None
    status, code = response[0].status_code, response[1].get("Error", {}).get("Code", "")
    return f"{status} {code}" if status in _PASSING_STATUSES or code in _PASSING_CODES else None


def address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def refusal_code(error: BaseException) -> str | None:
    """The store's own answer behind one of our errors. None if it gave none, or a passing one."""
    cause = error.__cause__
    if not isinstance(cause, exceptions.ClientError):
        return None
    status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return None if status in _PASSING_STATUSES else cause.response.get("Error", {}).get("Code", "")


@contextmanager
def translated(uri: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        if code in ("404", "NoSuchKey", "NotFound"):
            raise NotFound(f"{uri} does not exist") from error
        if code in ("412", "PreconditionFailed", "416", "InvalidRange"):
            raise Changed(f"{uri} changed while it was read") from error
        if code == "InvalidObjectState":
            raise Unreachable(f"{uri} is archived and must be restored first") from error
        raise Unreachable(f"{uri} cannot be reached: {error}") from error
    except (exceptions.BotoCoreError, Boto3Error) as error:
        raise Unreachable(f"{uri} cannot be reached: {error}") from error
