"""A game day is due every quarter."""

from datetime import timedelta

from django.utils import timezone

from kb.models.fleet import Fleet
from kb.notifications import notify
from registry.models.game_day import GameDay

_QUARTER = timedelta(days=91)


def game_day_due(fleet: Fleet, *, required: bool) -> str | None:
    """Return why a game day is due, if one is.

    Unless `required`, one is due only for a fleet that has held one before.
    """
    now = timezone.now()
    planned = fleet.game_days.filter(status__in=GameDay.UNFINISHED).order_by("planned_for").first()
    if planned and planned.planned_for < now - timedelta(days=1):
        return f"The game day planned for {planned.planned_for:%Y-%m-%d} is not finished"
    if planned and planned.planned_for < now + _QUARTER:
        return None
    held = fleet.game_days.filter(status__in=GameDay.HELD).order_by("-finished_at")
    last = held.values_list("finished_at", flat=True).first()
    if last is None:
        return "It has never held a game day" if required else None
    return f"Its last game day was on {last:%Y-%m-%d}" if last < now - _QUARTER else None


def remind(fleet: Fleet) -> None:
    """Once a calendar quarter, for a fleet that has been training for one."""
    now = timezone.now()
    training = fleet.runs.filter(game_day=False, attempts__started_at__gte=now - _QUARTER)
    if fleet.demo or not training.exists():
        return
    if reason := game_day_due(fleet, required=fleet.created_at < now - _QUARTER):
        notify(
            "game_day_due",
            f"{fleet.pk}:{now.year}-{(now.month + 2) // 3}",
            title=f"A game day is due for {fleet.name}",
            text=f"{reason}.",
            path="/game-days/",
            data={"fleet": fleet.name},
        )
