"""How a plan's ETTR moves with the job's size and with its checkpoint interval."""

from typing import Any

from frontend.charts import Axis, Chart, Series
from registry.reliability.schemas import Plan
from trainkeep.reliability import HOUR, daly_interval, efficiency

_ETTR = Axis("Expected ETTR", "percent", from_zero=False, most=1)


def ettr_by_size(plan: Plan) -> Chart:
    inputs = plan["inputs"]

    def at(nodes: int) -> tuple[float, float]:
        mtbf, save = inputs["node_mtbf"] / nodes, inputs["save"]
        interval = inputs.get("interval") or daly_interval(save, mtbf)
        return nodes * inputs["gpus_per_node"], efficiency(interval, save, mtbf, inputs["recovery"])

    sizes = sorted({max(1, round(plan["nodes"] * 2 ** (half / 2))) for half in range(-10, 9)})
    here = at(plan["nodes"])
    x = Axis("GPUs", log=True)
    return _curve("Expected ETTR by the number of GPUs", x, [at(n) for n in sizes], here, plan)


def ettr_by_interval(plan: Plan) -> Chart:
    inputs, mtbf = plan["inputs"], plan["job_mtbf_hours"] * HOUR
    intervals = [max(plan["interval_seconds"], 1) * 2 ** (third / 3) for third in range(-10, 11)]
    points = [(one, efficiency(one, inputs["save"], mtbf, inputs["recovery"])) for one in intervals]
    x = Axis("Time between checkpoints", "seconds", log=True)
    return _curve("Expected ETTR by the checkpoint interval", x, points, points[10], plan)


def _curve(title: str, x: Axis, points: list[Any], here: Any, plan: Plan) -> Chart:
    objective = [(point[0], plan["objective"]) for point in (points[0], points[-1])]
    series = [
        Series("Expected ETTR", points),
        Series("This plan", [here], "mark", "warn"),
        Series("Objective", objective, "limit", "quiet"),
    ]
    return Chart(title, x, _ETTR, series)
