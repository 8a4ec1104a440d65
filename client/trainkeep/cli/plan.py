"""Work out job MTBF, availability, ETTR, checkpoint interval and spares at a given scale."""

import argparse
import dataclasses
import json

from trainkeep.reliability import (
    DEFAULT_OBJECTIVE,
    HOUR,
    PUBLISHED_DEFAULTS,
    JobSpares,
    Plan,
    PlanError,
    plan_job,
    spoken_duration,
)
from trainkeep.times import TimeError, parse_duration

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="GPUs in the job")
    parser.add_argument("--gpus-per-node", type=int, metavar="G")
    for flag, meaning in (
        ("--node-mtbf", "mean time between one node's failures, such as 42d"),
        ("--save", "how long a checkpoint blocks training, such as 30s"),
        ("--recovery", "from a failure to training again, such as 60m"),
        ("--repair", "mean time for which a failed node stays out; sizes the spares"),
        ("--time-limit", "how long one allocation lasts; sizes the job's own --spares"),
        ("--requeue", "how long the job waits for new nodes once it has no spare left"),
        ("--interval", "training time between checkpoints (default: Daly's)"),
    ):
        parser.add_argument(flag, type=_duration, metavar="TIME", help=meaning)
    parser.add_argument(
        "--objective",
        type=_share,
        default=DEFAULT_OBJECTIVE,
        metavar="ETTR",
        help="such as 0.9 or 90%% (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "Inputs that are left out take defaults, whose sources the output names."


def run(args: argparse.Namespace) -> int:
    inputs, sources = {}, {}
    for name, (default, source) in PUBLISHED_DEFAULTS.items():
        inputs[name] = getattr(args, name)
        if inputs[name] is None:
            inputs[name], sources[name] = default, source
    try:
        plan = plan_job(
            gpus=args.gpus,
            repair=args.repair,
            interval=args.interval,
            objective=args.objective,
            **inputs,
        )
    except PlanError as error:
        raise PlanError(_flag(error.field), error.problem) from None
    if args.json:
        print(json.dumps({**dataclasses.asdict(plan), "sources": sources}))
        return 0
    print(_describe(plan))
    for name, source in sources.items():
        print(f"default {_flag(name)}: {source}")
    for warning in plan.warnings:
        print(f"warning: {warning}")
    return 0


def _describe(plan: Plan) -> str:
    rows = {
        "job": f"{plan.gpus:,} GPUs on {plan.nodes:,} nodes",
        "job MTBF": spoken_duration(plan.job_mtbf_hours * HOUR),
        "availability": f"{plan.availability:.1%}, before lost work",
        "save every": f"{spoken_duration(plan.interval_seconds)}, "
        f"blocking {plan.save_overhead:.1%} of the time",
        "expected ETTR": f"{plan.expected_ettr:.1%}, "
        f"losing {plan.lost_gpu_hours_a_day:,.0f} GPU-hours a day",
        "spares (P99)": f"{plan.spares:,}, assuming {plan.spares_assume}",
        "--spares": _job_spares(plan.job_spares),
    }
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


def _job_spares(advice: JobSpares) -> str:
    if not advice.spares:
        return "0: an idle node in this job would cost more than the waiting that it saves"
    return (
        f"{advice.spares:,} in the job, costing {advice.cost_gpu_hours_a_day:,.0f} GPU-hours a day "
        f"and saving {advice.saved_gpu_hours_a_day:,.0f}"
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _duration(text: str) -> float:
    try:
        return parse_duration(text)
    except TimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.9 or 90%") from None
