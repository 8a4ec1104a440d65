"""The charts of a report."""

from frontend.charts import Axis, Chart, Series
from registry.reliability.report import shapes
from registry.reliability.report.tables import BUCKET_NAMES, cause_name

_BARS = 8


def _bars(title: str, subject: str, unit: str, values: dict[str, float]) -> Chart:
    ranked = sorted(((n, v) for n, v in values.items() if v), key=lambda item: -item[1])
    if len(ranked) > _BARS:
        ranked[_BARS - 1 :] = [("All others", sum(value for _, value in ranked[_BARS - 1 :]))]
    return Chart(title, Axis(subject, "text"), Axis(unit), [Series(unit, ranked, "bar")])


def report_bars(report: shapes.Report) -> list[Chart]:
    """Those that have anything to show."""
    causes = {cause_name(row["cause"]): row for row in report["by_cause"]}
    lost = {name: row["lost_gpu_hours"] or 0 for name, row in causes.items()}
    failures = {name: float(row["failures"]) for name, row in causes.items()}
    buckets = {BUCKET_NAMES[name]: v for name, v in report["lost_gpu_hours_by_bucket"].items()}
    charts = [
        _bars("GPU-hours lost, by cause", "Cause", "GPU-hours", lost),
        _bars("Where the lost time went", "To", "GPU-hours", buckets),
        _bars("Node failures, by cause", "Cause", "Failures", failures),
    ]
    if report["ettr"] is None:
        down = {name: row["down_gpu_hours"] for name, row in causes.items()}
        charts.append(_bars("GPU-hours down, by cause", "Cause", "GPU-hours", down))
    return [chart for chart in charts if not chart.is_empty]
