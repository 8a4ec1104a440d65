"""How many hot spares a fleet needs: as a fixed reserve, and from day to day."""

import numpy as np

from registry.reliability import schemas, units
from registry.reliability.outages import Outages, carried_exposure
from trainkeep.reliability import (
    DAY,
    MAX_BACKTEST_DAYS,
    TARGET_COVERAGE,
    WARM_UP_DAYS,
    PolicyResult,
    backtest_spares,
    binomial_spares,
    daily_failure_chance,
    estimate_mtbf,
    observed_days,
    recommend_policy,
    time_quantile,
)

_LEAST_DAYS_FOR_A_RESERVE = 14
_DAYS_TO_BUY_ON = 90
_COVERAGES = (0.5, 0.9, 0.95, TARGET_COVERAGE, 1.0)


def spare_advice(outages: Outages) -> schemas.Spares:
    history, until = outages.history, outages.until
    since = max(outages.since, history.observed.shifted(until, -(MAX_BACKTEST_DAYS - 1) * DAY))
    exposure, notes = carried_exposure(outages)
    mtbf = estimate_mtbf(exposure, history.failures(outages.since, until))
    size, down = history.size.at(until), history.down.at(until)
    binomial, bound = (
        binomial_spares(size, daily_failure_chance(value)) if value else None
        for value in (mtbf.value, mtbf.low)
    )
    # A daily rate cannot be read off less than a day.
    has_rate = size and history.observed.seconds(since, until) >= DAY
    results = backtest_spares(history, since, until) if has_rate else []
    advised = recommend_policy(results) if results else None
    starts = observed_days(history, since, until)[WARM_UP_DAYS:] if results else []
    time = history.down.time_at_each(outages.since, until)
    reserves, reserve_notes = _fixed_reserves(outages, time)
    notes += units.thin_history_notes(mtbf, "node failure") + _caveats(advised) + reserve_notes
    return {
        "fleet": outages.fleet.name,
        "failures": mtbf.failures,
        "fixed_reserve": time_quantile(time, TARGET_COVERAGE) if reserves else None,
        "fixed_reserves": reserves,
        "recommended": advised.today if advised else None,
        "nodes_down": down,
        "idle_needed": advised.today - down if advised else None,
        "policy": advised.policy if advised else None,
        "binomial_p99": binomial,
        "binomial_p99_bound": bound,
        "binomial_exceeded": None
        if binomial is None
        else float(time[binomial + 1 :].sum() / time.sum()),
        **outages.dated(notes),
        "backtest": [_row(result, result is advised) for result in results if result.pools],
        "backtest_starts_at": units.iso(starts[0]) if starts else None,
        "backtest_days": list(map(units.iso, starts)),
        "daily_peak_down": [
            len(history.down.time_at_each(start, end)) - 1
            for start, end in zip(starts, [*starts[1:], until], strict=False)
        ],
    }


def _fixed_reserves(outages: Outages, time: np.ndarray) -> tuple[list[schemas.Reserve], list[str]]:
    days, started = time.sum() / DAY, outages.history.started(outages.since, outages.until)
    untimed = sum(not outage.timed for outage in started)
    if days < _LEAST_DAYS_FOR_A_RESERVE:
        return [], [f"A fixed reserve takes {_LEAST_DAYS_FOR_A_RESERVE} observed days."]
    if not started and len(time) == 1:
        return [], ["No node was down, so nothing shows how large a fixed reserve must be."]
    if 2 * untimed > len(started):
        return [], ["Most outages have no known end, so nothing shows how many were down at once."]
    notes = []
    if untimed:
        notes.append(f"The fixed reserve leaves out the outages of unknown length: {untimed:,}.")
    if days < _DAYS_TO_BUY_ON:
        notes.append(f"The fixed reserve rests on {days:.0f} days, which may lack a bad week.")
    held = np.cumsum(time) / time.sum()
    counts = sorted({time_quantile(time, share) for share in _COVERAGES})
    return [{"nodes": count, "coverage": min(1.0, float(held[count]))} for count in counts], notes


def _caveats(advised: PolicyResult | None) -> list[str]:
    if advised is None:
        return ["There is too little history to size a pool: it takes a day, and a fleet size."]
    if advised.coverage is None:
        return ["With 30 days of history or fewer, the daily advice is untested."]
    if advised.coverage < TARGET_COVERAGE:
        return [f"On this history the daily advice held only {advised.coverage:.2%} of the time."]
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
