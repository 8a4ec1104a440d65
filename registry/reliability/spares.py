"""How many hot spares a fleet needs, by the policy that did best on its own history."""

from registry.reliability import schemas, units
from registry.reliability.outages import Outages
from trainkeep.reliability import (
    DAY,
    MAX_BACKTEST_DAYS,
    TARGET_COVERAGE,
    WARM_UP_DAYS,
    PolicyResult,
    backtest_spares,
    binomial_spares,
    daily_failure_chance,
    recommend_policy,
)


def spare_advice(outages: Outages) -> schemas.Spares:
    history, until = outages.history, outages.until
    since = max(outages.since, until - MAX_BACKTEST_DAYS * DAY)
    mtbf = history.node_mtbf(outages.since, until)
    size, down = history.size.at(until), history.down.at(until)
    binomial, bound = (
        binomial_spares(size, daily_failure_chance(value)) if value else None
        for value in (mtbf.value, mtbf.low)
    )
    # A daily rate cannot be read off less than a day.
    results = backtest_spares(history, since, until) if size and until - since >= DAY else []
    best = recommend_policy(results) if results else None
    # No history can show that a fleet needs no spare, and none needs more than it has nodes.
    recommended = max(down, min(size, max(best.today, down + 1))) if best else None
    days = len(best.pools) if best else 0
    first_day = since + WARM_UP_DAYS * DAY
    exceeded = history.down.time_at_each(outages.since, until)[(binomial or 0) + 1 :].sum()
    return {
        "fleet": outages.fleet.name,
        "failures": mtbf.failures,
        "recommended": recommended,
        "nodes_down": down,
        "idle_needed": None if recommended is None else recommended - down,
        "policy": best.policy if best else None,
        "binomial_p99": binomial,
        "binomial_p99_bound": bound,
        "binomial_exceeded": None
        if binomial is None
        else float(exceeded) / (until - outages.since),
        **outages.dated(units.thin_history_notes(mtbf, "node failure") + _caveats(best)),
        "backtest": [_row(result, result is best) for result in results if result.pools],
        "backtest_starts_at": units.iso(first_day) if days else None,
        "daily_peak_down": [
            len(history.down.time_at_each(start, min(until, start + DAY))) - 1
            for start in (first_day + day * DAY for day in range(days))
        ],
    }


def _caveats(best: PolicyResult | None) -> list[str]:
    if best is None:
        return ["There is too little history to size a pool: it takes a day, and a fleet size."]
    if best.coverage is None:
        return [f"With 30 days of history or fewer, the policy is untested. {best.assumes}"]
    if best.coverage < TARGET_COVERAGE:
        return [
            f"No policy reached {TARGET_COVERAGE:.0%} coverage; the best had {best.coverage:.2%}."
        ]
    return []


def _row(result: PolicyResult, default: bool) -> schemas.Backtest:
    return {
        "policy": result.policy,
        "title": result.title,
        "assumes": result.assumes,
        "coverage": result.coverage,
        "mean_pool": result.mean_pool,
        "default": default,
        "today": result.today,
        "pools": result.pools,
    }
