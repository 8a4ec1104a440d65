"""A real Chromium that notes every error and every request to another host."""

import contextlib
from pathlib import Path

from playwright.sync_api import sync_playwright

_AXE = Path(__file__).parent / "vendor" / "axe" / "axe.min.js"
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 120_000


@contextlib.contextmanager
def chromium(path):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@contextlib.contextmanager
def watched_page(browser, url, **options):
    """A page, and the list of what has gone wrong in it."""
    context = browser.new_context(base_url=url, **options)
    context.set_default_timeout(PATIENCE_MS)
    # Given by the browser itself, so the page's Content-Security-Policy stays in force.
    context.add_init_script(path=_AXE)
    page, troubles = context.new_page(), []

    def note_console(message):
        if message.type == "error":
            troubles.append(f"{page.url}: {message.text}")

    def note_request(request):
        if not request.url.startswith((f"{url}/", "data:")):
            troubles.append(f"{page.url} asked for {request.url}")

    page.on("console", note_console)
    page.on("pageerror", lambda error: troubles.append(f"{page.url}: {error}"))
    page.on("request", note_request)
    try:
        yield page, troubles
    finally:
        context.close()


def sign_in(page, name, password):
    """By keyboard alone: the name's field has the focus."""
    page.goto("/")
    page.get_by_label("Username").wait_for()
    page.keyboard.type(name)
    page.keyboard.press("Tab")
    page.keyboard.type(password)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out", include_hidden=True).wait_for(state="attached")


def serious_findings(page, only=None):
    options = {"resultTypes": ["violations"], "preload": False}
    found = page.evaluate(
        "options => axe.run(options)", options | ({"runOnly": only} if only else {})
    )
    return [
        f"{page.url}: {violation['id']} at {violation['nodes'][0]['html'][:160]}"
        for violation in found["violations"]
        if violation["impact"] in ("serious", "critical")
    ]
