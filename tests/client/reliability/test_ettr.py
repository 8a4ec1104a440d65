import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tests.client.reliability.simulation import simulate
from trainkeep import reliability as r
from trainkeep.reliability import DAY, HOUR, Attempt, Drag, Incident, Save, run_timeline

LATER = 100 * DAY


def booked(*records, now=LATER, **options):
    seconds = run_timeline(*records, now=now, **options).ledger().seconds
    return {bucket: value for bucket, value in seconds.items() if value}


@pytest.mark.parametrize("planned_stop", ["incident", "cancelled", "incident inside an attempt"])
def test_worked_example(planned_stop):
    attempts = [Attempt("a", 1, 11, "failed", queued_at=0)]
    if planned_stop == "incident inside an attempt":
        attempts += [Attempt("b", 11.5, None, resumed_from="s")]
    else:
        attempts += [Attempt("b", 11.5, 20, "cancelled", "s"), Attempt("c", 22)]
    stops = (
        [] if planned_stop == "cancelled" else [Incident("p", 20, recovered_at=22, planned=True)]
    )
    timeline = run_timeline(attempts, [Save("s", 10)], stops, now=24)

    assert booked(attempts, [Save("s", 10)], stops, now=24) == {
        "productive": 19.5, "lost_work": 1, "restart": 0.5, "queue": 1, "planned": 2
    }  # fmt: skip
    assert timeline.ledger().ettr == approx(0.8864, abs=5e-5)
    windows = [(8, 12), (10, 11), (12, 24), (20, 22)]
    assert [timeline.ledger(*window).ettr for window in windows] == [0.625, 0, 1, None]
    assert timeline.ledger().budget_left(0.95) == approx(1.1 - 2.5)
    assert timeline.job_mtbf().value == 20.5


CRASH = [Attempt("a", 0, 105, "failed"), Attempt("b", 130, 200, "completed", "s80")]
SAVES = [Save("s80", 80, 80, blocking=2), Save("s90", 90, 90, blocking=2)]


def test_each_phase_has_its_bucket_and_lost_work_goes_back_to_the_save_that_was_used():
    incident = Incident("i", 100, 105, 112, 130, 135, cause="gpu")
    attempts = [CRASH[0], CRASH[1]._replace(queued_at=120)]
    assert booked(attempts, SAVES, [incident]) == {
        "productive": 78 + 65, "saving": 4, "lost_work": 18,
        "detection": 5, "localization": 7, "queue": 10, "restart": 8 + 5,
    }  # fmt: skip
    entries = run_timeline(attempts, SAVES, [incident], now=LATER).entries()
    assert sum(length for label, length in entries if label.incident == "i") == 53


def test_an_incident_with_one_time_is_enough():
    assert booked(CRASH, SAVES, [Incident("i", 100)]) == {
        "productive": 148, "saving": 4, "lost_work": 18, "detection": 5, "restart": 25
    }  # fmt: skip


def test_a_burst_is_one_interruption():
    burst = [Incident(f"i{n}", 100 + n, 105, recovered_at=130) for n in range(4)]
    assert run_timeline(CRASH, SAVES, burst, now=LATER).job_mtbf().failures == 1
    assert booked(CRASH, SAVES, burst) == booked(CRASH, SAVES, burst[:1])


def test_an_incident_left_open_for_its_node_does_not_hold_up_the_run():
    assert booked(CRASH, SAVES, [Incident("i", 100, recovered_at=9000)])["productive"] == 148


def test_an_incident_logged_late_does_not_stop_a_live_attempt():
    attempts = [CRASH[0], CRASH[1]._replace(ended_at=None, reason="")]
    assert booked(attempts, SAVES, [Incident("i", 150, 150)], now=200)["productive"] == 148


def test_a_hang_stops_a_live_attempt_until_it_saves_again():
    hang = [Incident("i", 100, 110, cause="hang")]
    assert booked([Attempt("a", 0)], [], hang, now=150) == {
        "productive": 100, "detection": 10, "localization": 40
    }  # fmt: skip
    assert booked([Attempt("a", 0)], [Save("s", 140)], hang, now=150) == {"productive": 150}


def test_a_run_that_fell_silent_long_ago_ended_there():
    hang = [Incident("i", 100, 110, cause="hang")]
    assert booked([Attempt("a", 0)], [Save("s", 90)], hang) == {
        "productive": 90, "lost_work": 10, "detection": 10
    }  # fmt: skip


def test_a_planned_kill_costs_nothing_and_is_no_failure():
    timeline = run_timeline(CRASH, SAVES, [Incident("i", 104, planned=True)], now=LATER)
    assert timeline.ledger().lost == 4
    assert timeline.job_mtbf().failures == 0


def test_maintenance_after_a_failure_excuses_only_its_own_time():
    attempts = [Attempt("a", 0, 1000, "failed"), Attempt("b", 5000, 6000, "completed", "s")]
    records = attempts, [Save("s", 900)], [Incident("p", 2000, recovered_at=4500, planned=True)]
    assert booked(*records) == {
        "productive": 1900, "lost_work": 100, "restart": 1500, "planned": 2500
    }  # fmt: skip
    assert run_timeline(*records, now=LATER).job_mtbf().failures == 1


def test_the_blame_goes_to_the_incident_that_stopped_the_job():
    incidents = [
        Incident("old", 20, cause="storage"),
        Incident("bare", 104),
        Incident("xid", 105, cause="gpu"),
    ]
    assert run_timeline(CRASH, SAVES, incidents, now=LATER).interruptions() == [(105, "gpu")]


def test_an_incident_that_the_job_outlived_does_not_make_its_time_limit_a_failure():
    attempts = [CRASH[0]._replace(reason="time_limit"), CRASH[1]]
    incident = Incident("i", 20, restarted_at=130, cause="storage")
    assert booked(attempts, SAVES, [incident]) == booked(attempts, SAVES)


@pytest.mark.parametrize("reason", ["time_limit", "preempted"])
def test_a_requeue_loses_time_but_is_no_failure(reason):
    attempts = [CRASH[0]._replace(reason=reason), CRASH[1]]
    assert booked(attempts, SAVES) == {"productive": 148, "saving": 4, "lost_work": 23, "queue": 25}
    assert run_timeline(attempts, SAVES, now=LATER).job_mtbf().failures == 0


def test_a_rollback_past_an_earlier_attempt_loses_that_too():
    attempts = [
        Attempt("a", 0, 100, "failed"),
        Attempt("b", 100, 200, "failed", "s90"),
        Attempt("c", 200, 300, "completed", "s80"),
    ]
    saves = [Save("s80", 80), Save("s90", 90), Save("s150", 150)]
    entries = run_timeline(attempts, saves, [Incident("sdc", 200)], now=LATER).entries()
    lost = {(x.attempt, x.incident): length for x, length in entries if x.bucket == "lost_work"}
    assert lost == {("a", None): 10, ("a", "sdc"): 10, ("b", "sdc"): 100}


def test_a_branch_that_is_taken_up_again_is_not_lost():
    attempts = [
        Attempt("a", 0, 100, "failed"),
        Attempt("b", 100, 120, "failed", "s10"),
        Attempt("c", 120, 200, "completed", "s90"),
    ]
    assert booked(attempts, [Save("s10", 10), Save("s90", 90)])["lost_work"] == 10 + 20


def test_an_attempt_that_names_no_save_is_placed_by_its_steps():
    attempts = [CRASH[0], CRASH[1]._replace(resumed_from=None)]
    assert booked(attempts, [Save("x", 80, 80), Save("y", 150, 100)])["lost_work"] == 25
    assert booked(attempts, [Save("x", 80, 80), Save("y", 150, 20)])["lost_work"] == 105
    assert booked(attempts, [Save("x", 80, 80)])["lost_work"] == 105
    assert "lost_work" not in booked(attempts, saves_recorded=False)


def test_a_fresh_failure_costs_time_until_it_is_abandoned():
    saves = [Save("good", 80), Save("bad", 90, usable=False)]
    assert booked(CRASH[:1], saves, now=300) == {"productive": 80, "lost_work": 25, "restart": 195}
    assert booked(CRASH[:1], saves) == {"productive": 80, "lost_work": 25}


def test_drags_take_their_share_of_productive_time_only():
    drags = [Drag(10, 30, 0.1), Drag(0, 50, 0.2), Drag(100, 140, 0.5, "data_stall")]
    slow = [Incident("i", 0.5, 40, recovered_at=50, cause="fail_slow", halts=False)]
    seconds = booked(CRASH, SAVES, slow, drags)
    assert (seconds["slowdown"], seconds["data_stall"], seconds["productive"]) == (10, 5, 133)


@pytest.mark.parametrize(
    ("ended_at", "reason", "productive", "lost"),
    [(None, "", 86, 0), (1255, "time_limit", 86, 1169), (1255, "completed", 1255, 0)],
)
def test_an_attempt_with_heartbeats_is_productive_up_to_its_last(
    ended_at, reason, productive, lost
):
    attempt = Attempt("a", 0, ended_at, reason, last_seen_at=86)
    ledger = run_timeline([attempt], now=1255).ledger()
    assert (ledger.seconds["productive"], ledger.lost) == (productive, lost)


def test_the_queue_and_the_start_up_after_a_planned_stop_are_lost():
    again = Attempt("b", 392, 500, "completed", queued_at=300, allocated_at=310, training_at=400)
    seconds = run_timeline([Attempt("a", 0, 100, "cancelled"), again], now=500).ledger().seconds
    assert [seconds[name] for name in ("planned", "queue", "restart")] == [200, 10, 90]


def test_no_attempts_means_no_value():
    assert run_timeline([], now=5).ledger().ettr is None


times = st.integers(0, 120).map(float) | st.floats(0, 120)
maybe = st.none() | times
names = st.sampled_from("abcde")
reasons = st.sampled_from(["", "failed", "lost", "completed", "cancelled", "preempted"])
causes = st.sampled_from(["gpu", "hang", "fail_slow", "preemption"])


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.builds(Attempt, names, times, maybe, reasons, st.none() | names, *[maybe] * 4),
        min_size=1,
        unique_by=lambda attempt: attempt.id,
    ),
    st.lists(st.builds(Save, names, times, st.integers(0, 9), times, st.none() | names)),
    st.lists(
        st.builds(Incident, names, *[maybe] * 5, causes, st.booleans(), st.none() | names),
        max_size=5,
    ),
    st.lists(st.builds(Drag, times, times, st.floats(0, 1), st.just("slowdown")), max_size=3),
    times,
)
@pytest.mark.slow
def test_buckets_sum_to_wall_time_however_the_records_disagree(
    attempts, saves, incidents, drags, cut
):
    now = 130
    last = sorted(attempts, key=lambda attempt: attempt.started_at)[-1]
    first = min(attempts, key=lambda attempt: attempt.started_at)
    timeline = run_timeline(attempts, saves, incidents, drags, now=now)
    seconds = timeline.ledger().seconds

    firsts = (first.queued_at, first.allocated_at, first.started_at)
    assert timeline.start == min(time for time in firsts if time is not None)
    ends = (last.ended_at, last.last_seen_at, now)
    assert next(time for time in ends if time is not None) <= timeline.end <= now
    assert min(seconds.values()) >= 0
    assert sum(seconds.values()) == approx(timeline.end - timeline.start)
    before, after = timeline.ledger(until=cut).seconds, timeline.ledger(since=cut).seconds
    assert {bucket: before[bucket] + after[bucket] for bucket in r.BUCKETS} == approx(seconds)
    series = timeline.series([-1, cut, now], dict.fromkeys("abcde", 2))
    assert series[0] == approx((2 * before["productive"], 2 * r.Ledger(before).counted), abs=1e-9)
    # Nothing outside an attempt may pass for training.
    for span in timeline.spans():
        if span.label.bucket == "productive":
            attempt = next(each for each in attempts if each.id == span.label.attempt)
            assert attempt.started_at <= span.start
            assert attempt.ended_at is None or span.end <= attempt.ended_at


def measure(job):
    return run_timeline(
        [Attempt(**each) for each in job.attempts],
        [Save(**each) for each in job.saves],
        [Incident(**each) for each in job.incidents],
        now=job.wall + LATER,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("nodes", [16, 256, 2048])
def test_measured_ettr_equals_the_truth_of_a_simulation(nodes, seed):
    job = simulate(
        seed, nodes=nodes, node_mtbf=42 * DAY, interval=900, save=30, recovery=600,
        work=10 * DAY, bad_saves=0.2, queue=HOUR,
    )  # fmt: skip
    timeline = measure(job)
    assert timeline.ledger().ettr == approx(job.progress / job.wall, abs=1e-9)
    assert timeline.job_mtbf().failures == job.failures


@pytest.mark.parametrize("gpus", [2**power for power in range(7, 15)])
def test_prediction_is_within_a_point_of_the_simulation(gpus):
    inputs = {"node_mtbf": 42 * DAY, "save": 30, "recovery": 600}
    plan = r.plan_job(gpus=gpus, gpus_per_node=8, **inputs)
    work = math.ceil(500 * plan.job_mtbf_hours * HOUR)
    jobs = [
        simulate(seed, nodes=gpus // 8, interval=plan.interval_seconds, work=work, **inputs)
        for seed in range(8)
    ]
    mean = statistics.mean(job.progress / job.wall for job in jobs)
    assert plan.expected_ettr == approx(mean, abs=0.01)
