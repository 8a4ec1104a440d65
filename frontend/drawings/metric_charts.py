"""Charts of the stored metrics."""

from datetime import datetime, timedelta
from itertools import accumulate, dropwhile

from django.utils import timezone

from frontend.charts import Axis, Chart, Series
from registry.reliability import schemas
from registry.reliability.report.shapes import Report
from registry.reliability.report.tables import BUCKET_NAMES
from trainkeep.causes import CAUSES


def daily_ettr(ettr: schemas.Ettr | Report) -> Chart:
    zone = timezone.get_current_timezone()  # Charts show the viewer's zone, and a date must stay.
    days = [
        (datetime.fromisoformat(day["date"]).replace(hour=12, tzinfo=zone), day["ettr"])
        for day in ettr["daily"]
    ]
    objective = [(day, ettr["objective"]) for day, _ in days[:1] + days[-1:]]
    return Chart(
        "ETTR by day, against its objective",
        Axis("Day", "day"),
        Axis("ETTR", "percent", from_zero=False, most=1),
        [Series("ETTR", days), Series("Objective", objective, "limit", "quiet")],
    )


def losses(ettr: schemas.Ettr) -> list[tuple[str, float, float, float]]:
    """Each kind of lost time, largest first: its name, seconds, GPU-hours and bar's length."""
    lost = {name: seconds for name, seconds in ettr["lost_seconds"].items() if seconds > 0}
    return [
        (
            BUCKET_NAMES[name],
            seconds,
            ettr["gpu_hours"][name],
            round(100 * seconds / max(lost.values()), 1),
        )
        for name, seconds in sorted(lost.items(), key=lambda item: -item[1])
    ]


def pareto(reliability: schemas.Reliability) -> Chart:
    rows = reliability["by_cause"]
    names = [CAUSES.get(row["cause"], row["cause"]) for row in rows]
    shares = (min(share, 1.0) for share in accumulate(row["share"] for row in rows))
    return Chart(
        "Node failures by cause, most frequent first",
        Axis("Cause", "text"),
        Axis("Failures"),
        [
            Series(
                "Failures",
                [(n, row["failures"]) for n, row in zip(names, rows, strict=True)],
                "bar",
            ),
            Series("Cumulative share", list(zip(names, shares, strict=True)), right=True),
        ],
        right=Axis("Share", "percent", most=1),
    )


def mtbf_over_time(reliability: schemas.Reliability) -> Chart:
    # The first period may be only minutes long, and its bound would flatten the rest.
    rows = dropwhile(lambda row: not row["failures"], reliability["over_time"])
    periods = {datetime.fromisoformat(row["until"]): row for row in rows}
    bounds = {end: row["node_mtbf_ci95_days"] for end, row in periods.items()}
    return Chart(
        "Node MTBF in each period, with its 95% interval",
        Axis("Period ending", "day"),
        Axis("Node MTBF (days)", log=True, from_zero=False),
        [
            Series(
                "Node MTBF (days)", [(end, row["node_mtbf_days"]) for end, row in periods.items()]
            ),
            Series("95% low", [(end, low) for end, (low, _) in bounds.items()], "limit", "quiet"),
            Series(
                "95% high", [(end, high) for end, (_, high) in bounds.items()], "limit", "quiet"
            ),
        ],
    )


def spare_policy(spares: schemas.Spares, policy: schemas.Backtest) -> Chart:
    days = list(map(datetime.fromisoformat, spares["backtest_days"]))

    def daily(counts: list[int]) -> list[tuple[datetime, int]]:
        return list(zip(days, counts, strict=True))[-400:]

    pools, peaks = daily(policy["pools"]), daily(spares["daily_peak_down"])
    short = [peak for peak, (_, pool) in zip(peaks, pools, strict=True) if peak[1] > pool]
    return Chart(
        "Nodes down each day, against the policy's pool",
        Axis("Day", "day"),
        Axis("Nodes"),
        [
            Series("The pool", _broken_at_gaps(pools), "steps"),
            Series("Most nodes down", _broken_at_gaps(peaks), "area", "quiet"),
            Series("It fell short", short, "mark", "bad"),
        ],
    )


def _broken_at_gaps(daily: list[tuple[datetime, int]]) -> list[tuple[datetime, int | None]]:
    """So that no line is drawn through days that were not observed."""
    points: list[tuple[datetime, int | None]] = []
    for day, count in daily:
        if points and day - points[-1][0] > timedelta(days=2):
            points.append((points[-1][0] + timedelta(days=1), None))
        points.append((day, count))
    return points
