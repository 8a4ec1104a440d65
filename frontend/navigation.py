"""The sections of the site, and which of them a user may open."""

from dataclasses import dataclass, replace
from urllib.parse import unquote

from django.http import HttpRequest
from django.urls import resolve, reverse

from frontend.pages import has_role
from frontend.periods import choose_period

_SECTIONS = [
    {
        "home": "Home",
        "incidents": "Incidents",
        "runs": "Runs",
        "checkpoints": "Checkpoints",
        "drills": "Drills",
    },
    {
        "fleets": "Fleets",
        "nodes": "Nodes",
        "planner": "Planner",
        "audit": "Audit",
        "game-days": "Game days",
    },
    {"imports": "Import", "settings": "Settings", "api-docs": "API"},
]
_TABS = {
    "drills": {
        "drills": "Results",
        "drill-schedules": "Schedule",
        "drill-nodes": "Nodes",
        "drill-recipes": "Recipes",
    },
    "fleet": {
        "fleet": "Failures",
        "fleet-losses": "Time lost",
        "fleet-spares": "Spares",
        "fleet-audit": "Audit",
        "fleet-report": "Report",
    },
    "settings": {
        "settings": "Account",
        "users": "Users",
        "tokens": "Tokens",
        "budgets": "Budgets",
        "signatures": "Signatures",
        "runbooks": "Runbooks",
        "channels": "Notifications",
        "retention": "Retention",
        "workers": "Workers",
        "access-log": "Audit log",
    },
}


@dataclass(frozen=True)
class Link:
    url: str
    label: str
    current: bool


def may_open(request: HttpRequest, url: str) -> bool:
    """Check the role that the view itself requires, so that no page links to a forbidden one."""
    return has_role(request, getattr(resolve(unquote(url)).func, "role", "viewer"))


def sections(request: HttpRequest) -> list[list[Link]]:
    return [_links(request, group) for group in _SECTIONS]


def tabs(request: HttpRequest, section: str, *args: str) -> list[Link]:
    links = _links(request, _TABS[section], *args)
    query = choose_period(request).query if section == "fleet" else ""
    return [replace(link, url=link.url + query) for link in links]


def _links(request: HttpRequest, labels: dict[str, str], *args: str) -> list[Link]:
    urls = {reverse(name, args=args): label for name, label in labels.items()}
    above = [url for url in urls if request.path.startswith(unquote(url)) and url != "/"]
    current = max(above, key=len, default=request.path)
    return [
        Link(url, label, url == current) for url, label in urls.items() if may_open(request, url)
    ]
