"""Makes every form safe to send twice, by a double tap, a reload or a retry.

Django masks the CSRF token anew for each page that it draws. So two requests that agree in every
field, that one included, are one form sent twice.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from urllib.parse import quote

from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import redirect, render
from django.utils.crypto import salted_hmac

from trainkeep_site.accounts.models import SentForm

# Tells drafts.js which form's draft it can drop.
SAVED_COOKIE = "trainkeep_saved"
PATIENCE_SECONDS = 20.0


def once(request: HttpRequest, answer: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Answer a request, unless it repeats a form that was saved: then go where that one led.

    A form counts as saved if its answer is a redirect that is not `refused`, or is `shown_once`.
    """
    is_form = request.method == "POST" and "csrfmiddlewaretoken" in request.POST
    if not is_form or "HX-Request" in request.headers:
        return answer()
    digest, deadline = _digest(request), time.monotonic() + PATIENCE_SECONDS
    while True:
        sent, is_first = SentForm.objects.get_or_create(digest=digest)
        if is_first:
            return _answer_first(request, sent, answer)
        if sent.led_to:
            messages.success(request, "This form was already saved, so it was not saved again.")
            return _saved(request, redirect(sent.led_to))
        if time.monotonic() > deadline:
            return render(request, "frontend/still_saving.html", status=409)
        time.sleep(0.1)


def shown_once(response: HttpResponseBase) -> HttpResponseBase:
    """Mark a page that follows a save in place of a redirect, as one that shows a secret does."""
    vars(response)["saved"] = True
    return response


def refused(response: HttpResponseBase) -> HttpResponseBase:
    """Mark a redirect that follows no save."""
    vars(response)["saved"] = False
    return response


def _answer_first(
    request: HttpRequest, sent: SentForm, answer: Callable[[], HttpResponseBase]
) -> HttpResponseBase:
    try:
        response = answer()
        if getattr(response, "saved", response.status_code in (302, 303)):
            sent.led_to = response.get("Location") or request.get_full_path()
    finally:
        # What the form asked for may be stored by now, so this must not turn into a failure.
        with contextlib.suppress(DatabaseError):
            if sent.led_to:
                sent.save()
            else:
                sent.delete()
    return _saved(request, response) if sent.led_to else response


def _saved(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    response.set_cookie(SAVED_COOKIE, quote(request.path, safe=""), samesite="Strict")
    return response


def _digest(request: HttpRequest) -> str:
    files = []
    for name, uploads in request.FILES.lists():
        for upload in uploads:
            content = hashlib.sha256()
            for chunk in upload.chunks():
                content.update(chunk)
            upload.seek(0)
            files.append([name, upload.name, content.hexdigest()])
    form = [request.user.pk, request.get_full_path(), sorted(request.POST.lists()), files]
    # Keyed, since a form may hold a password.
    return salted_hmac("sent form", json.dumps(form), algorithm="sha256").hexdigest()
