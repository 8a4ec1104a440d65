"""The components that pages are built from. Every template has them without `load`."""

import re
import shlex
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from django import forms, template
from django.template import Context
from django.urls import reverse
from django.utils import timezone
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt

from frontend import formats, navigation
from frontend.charts import Chart
from frontend.glossary import GLOSSARY
from frontend.metrics import SYNTHETIC_FLEET
from frontend.tones import SHAPES, tone_of
from kb.fleet.budgets import TIMES, phases
from kb.incidents.rules import WINDOW
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.notification import Channel
from kb.notifications import channels
from kb.retractions import may_remove
from registry.models.checkpoint import Checkpoint, DrillState
from registry.models.drill import Drill
from trainkeep import hostlist
from trainkeep.causes import CAUSES
from trainkeep_site.core.installation import WHAT_IS_OFF, why_inactive

register = template.Library()

for _format in (
    formats.number,
    formats.metric,
    formats.percent,
    formats.duration,
    formats.hours,
    formats.size,
    formats.words,
):
    register.filter(_format)

register.filter("tone", tone_of)
register.filter(may_remove)

# No raw HTML, so markup stays text; no images, so nothing is fetched from elsewhere.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


@register.filter
def markdown(text: str) -> SafeString:
    return mark_safe(_MARKDOWN.render(text))


@register.filter
def cause(key: str) -> str:
    return CAUSES.get(key) or formats.words(key)


@register.filter
def hosts(nodes: Any) -> str:
    return hostlist.compress(sorted({str(node) for node in nodes}))


@register.filter
def pairs(details: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in details.items() if value is not None)


@register.filter
def with_code(text: str) -> SafeString:
    """Plain text, with what stands between backticks set as code."""
    return mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


@register.filter
def shell(argument: Any) -> str:
    return shlex.quote(str(argument))


@register.filter
def is_synthetic(fleet: Fleet) -> bool:
    return fleet.demo and fleet.name == SYNTHETIC_FLEET


@register.filter
def any_filled(fields: list[forms.BoundField]) -> bool:
    return any(bound.data for bound in fields)


@register.filter
def may(user: Any, role: str) -> bool:
    return bool(user.has_role(role))


@register.filter
def when(moment: datetime | None) -> str:
    """A time in the viewer's zone, with its age on hover."""
    return _time(moment, formats.local_time, formats.age)


@register.filter
def ago(moment: datetime | None) -> str:
    """An age, with the time on hover."""
    return _time(moment, formats.age, formats.local_time)


def _time(moment: datetime | str | None, text: Any, hover: Any) -> str:
    if not moment:
        return formats.NOTHING
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        moment.isoformat(timespec="seconds"),
        hover(moment),
        text(moment),
    )


@register.simple_tag
def badge(state: Any, label: str = "", tone: str = "") -> SafeString:
    tone = tone or tone_of(state)
    return format_html(
        '<span class="badge {}"><i aria-hidden="true">{}</i>{}</span>',
        tone,
        SHAPES[tone],
        label or formats.words(state),
    )


@register.simple_tag
def standing(checkpoint: Checkpoint) -> SafeString:
    """Show a checkpoint's status, and its taint and drill state if it has any."""
    facts = [badge(checkpoint.status)]
    if checkpoint.tainted:
        facts.append(badge("tainted"))
    if checkpoint.drill != DrillState.NONE:
        facts.append(badge(checkpoint.drill, f"Drill {checkpoint.drill}"))
    if checkpoint.pinned:
        facts.append(badge("pinned"))
    return format_html_join(" ", "{}", ((fact,) for fact in facts))


@register.simple_tag
def drill_badge(drill: Drill) -> SafeString:
    labels = {"partial": "Passed in part", "cleared": "Failed, then cleared"}
    return badge(drill.outcome, labels.get(drill.outcome, ""))


@register.simple_tag
def time_taken(incident: Incident) -> str:
    """From the fault to the recovery, flagged if any phase ran over its budget."""
    ended = incident.recovered_at
    taken = formats.duration(ended - incident.occurred_at) if ended else ""
    over = any(phase.over for phase in phases(incident))
    return format_html("{} {}", badge("over", tone="warn") if over else "", taken)


@register.filter
def changed(value: Any, name: str) -> str:
    """A value in an incident's record of edits."""
    if name in (*TIMES, *WINDOW):
        return when(value)
    if name == "nodes":
        value = hosts(value or [])
    return formats.NOTHING if value in ("", None) else str(value)


@register.simple_tag
def estimate(value: float | None, interval: list[float | None], unit: str) -> SafeString:
    """A time with its 95% interval or, where nothing has failed yet, its lower bound."""
    show = {"d": formats.days, "h": formats.hours}[unit]
    low, high = map(show, interval)
    if value is not None:
        return format_html("<b>{}</b>95%: {} to {}", show(value), low, high)
    if interval[0]:
        return format_html("<b>over {}</b>a 95% bound", low)
    return format_html("<b>{}</b>no history", formats.NOTHING)


@register.simple_tag
def shape(tone: str, label: str, form: str = "") -> SafeString:
    """One entry of a drawing's legend."""
    return format_html(
        '<span><svg class="drawing" aria-hidden="true">'
        '<use class="{}" href="#shape-{}" x="7" y="7"/></svg>{}</span>',
        tone,
        form or tone,
        label,
    )


@register.simple_tag
def demo_tag(record: Any) -> str:
    if not record.demo:
        return ""
    return mark_safe('<span class="tag" title="`trainkeep demo remove` deletes it.">demo</span>')


@register.simple_tag
def term(text: str, key: str = "") -> SafeString:
    explanation = GLOSSARY[key or text.lower()]
    return format_html(
        '<button type="button" class="term" title="{}">{}</button>', explanation, text
    )


@register.simple_tag
def inactive_notice() -> str:
    reason = why_inactive()
    return f"{reason} {WHAT_IS_OFF}" if reason else ""


@register.simple_tag
def zone() -> str:
    return timezone.get_current_timezone_name()


@register.simple_tag
def command(*parts: Any) -> SafeString:
    """Text with a button that copies it."""
    return copyable("".join(map(str, parts)))


@register.simple_block_tag
def copyable(content: str) -> SafeString:
    return format_html(
        '<div class="command"><pre>{}</pre>'
        '<button type="button" class="quiet" data-copy>Copy</button></div>',
        content,
    )


@register.inclusion_tag("frontend/parts/chart.html")
def chart(drawn: Chart) -> dict[str, Any]:
    return {"chart": drawn}


@register.simple_tag
def table_rows(rows: list[list[str]]) -> SafeString:
    """Rows of plain text, many times faster than a loop in a template."""
    cells = (format_html("<td>{}</td>" * len(row), *row) for row in rows)
    return format_html_join("", "<tr>{}</tr>", ((row,) for row in cells))


@register.inclusion_tag("frontend/parts/field.html")
def field(bound: forms.BoundField) -> dict[str, Any]:
    return {"field": bound, "is_checkbox": isinstance(bound.field.widget, forms.CheckboxInput)}


@register.simple_tag(takes_context=True)
def post_button(context: Context, label: str, route: str, *args: Any, **values: Any) -> str:
    """A button that posts `values` to a `pages.button` view. Hidden from roles that may not.

    `look` is its CSS class, and `confirm` a question to ask first.
    """
    request, url = context["request"], reverse(route, args=args)
    if not navigation.may_open(request, url):
        return ""
    look, confirm = values.pop("look", "quiet"), values.pop("confirm", "")
    values.update(csrfmiddlewaretoken=context["csrf_token"], back=request.get_full_path())
    return format_html(
        '<form class="inline" method="post" action="{}" data-confirm="{}">{}'
        '<button class="{}">{}</button></form>',
        url,
        confirm,
        format_html_join("", '<input type="hidden" name="{}" value="{}">', values.items()),
        look,
        label,
    )


@register.simple_tag(takes_context=True)
def link_button(context: Context, label: str, route: str, *args: Any, **query: Any) -> str:
    """A link to a form, drawn as a button. Hidden from roles that may not use it."""
    look, url = query.pop("look", "quiet"), reverse(route, args=args)
    if not navigation.may_open(context["request"], url):
        return ""
    target = f"{url}?{urlencode(query)}" if query else url
    return format_html('<a class="button {}" href="{}">{}</a>', look, target, label)


@register.simple_tag(takes_context=True)
def sections(context: Context) -> list[list[navigation.Link]]:
    return navigation.sections(context["request"])


@register.inclusion_tag("frontend/parts/tabs.html", takes_context=True)
def tabs(context: Context, section: str, *args: Any) -> dict[str, Any]:
    return {"links": navigation.tabs(context["request"], section, *args)}


@register.filter
def channel_summary(channel: Channel) -> str:
    return channels.describe(channel)
