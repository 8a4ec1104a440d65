"""Each answer states the server's time, more finely than `Date`, for clients to set theirs by."""

import time
from collections.abc import Callable

from django.http import HttpRequest, HttpResponseBase

from trainkeep.api.clock import TIME_HEADER


def middleware(
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> Callable[[HttpRequest], HttpResponseBase]:
    def add_time(request: HttpRequest) -> HttpResponseBase:
        response = get_response(request)
        response[TIME_HEADER] = f"{time.time():.6f}"
        return response

    return add_time
