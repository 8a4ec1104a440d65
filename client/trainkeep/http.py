"""One HTTP request, for the client and for the server's notifications."""

import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote

import urllib3

from trainkeep.errors import TrainkeepError


class NoAnswer(TrainkeepError):
    """The request may or may not have arrived."""


def exchange(
    method: str, url: str, *, body: bytes | None, headers: Mapping[str, str], timeout: float
) -> "urllib3.BaseHTTPResponse":
    """Send it once, on a connection of its own, so that threads and forks share nothing.

    A redirect is returned, not followed: that would turn a POST into a GET, and could hand a token
    to another host.
    """
    try:
        with _manager_for(url) as manager:
            return manager.request(
                method, url, body=body, headers=headers, timeout=timeout, retries=False
            )
    except (urllib3.exceptions.HTTPError, UnicodeError) as error:
        # urllib3's own message can hold the URL, and a webhook's URL is a secret.
        raise NoAnswer(str(error.__cause__ or error.__context__ or type(error).__name__)) from error


def _manager_for(url: str) -> urllib3.PoolManager:
    """Goes by `https_proxy`, `http_proxy` and `no_proxy`, which urllib3 does not read."""
    target = urllib3.util.parse_url(url)
    proxy = urllib.request.getproxies().get(target.scheme or "")
    if not proxy or urllib.request.proxy_bypass(target.netloc or ""):
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    credentials = unquote(urllib3.util.parse_url(proxy).auth or "") or None
    headers = urllib3.make_headers(proxy_basic_auth=credentials)
    return urllib3.ProxyManager(proxy, proxy_headers=headers)
