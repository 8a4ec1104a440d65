"""How fast workers may read each storage root."""

from django.conf import settings

from trainkeep.storage import RateLimiter, normalize_uri, root_of
from trainkeep_site.core import jobs
from trainkeep_site.core.config import config

_limiters: dict[str, RateLimiter] = {}


def limiter_for(uri: str) -> RateLimiter | None:
    """This process's share of the root's limit, which all live workers divide equally."""
    root = root_of(uri, settings.STORAGE_ROOTS)
    by_root = {normalize_uri(key): value for key, value in config().read_limits.items()}
    limit = by_root.get(root, config().read_bytes_per_second)
    if limit <= 0:
        return None
    limiter = _limiters.setdefault(root, RateLimiter(limit))
    limiter.bytes_per_second = limit / max(jobs.live_workers().count(), 1)
    return limiter


def reading_threads() -> int | None:
    """The threads that read one copy. None leaves it to the kind of storage."""
    return config().verify_threads or None
