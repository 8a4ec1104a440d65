import pytest
from django.core.exceptions import ValidationError

from kb.models.fleet import Node
from kb.models.incident import Incident
from kb.models.notification import Notification
from registry.attempts.recording import start_attempt
from registry.models.attempt import Attempt
from trainkeep.times import parse_time

JOBS = """\
JobID|JobName|State|Submit|Start|End|NodeList|AllocTRES|FailedNode
7|llama|NODE_FAIL|2025-01-20T00:00:00|2025-01-20T01:00:00|2025-01-20T05:00:00|g[1-8]|gres/gpu=64|g3
7.0|python|CANCELLED|2025-01-20T01:00:00|2025-01-20T01:00:00|2025-01-20T05:00:00|g[1-8]||
7|llama|PREEMPTED|2025-01-20T05:00:00|2025-01-20T05:20:00|2025-01-20T09:00:00|g[4-11]|gres/gpu=64|
8|llama|CANCELLED by 1|2025-01-20T09:00:00|2025-01-20T10:00:00|2025-01-20T11:00:00|g4||
9_2|eval|OUT_OF_MEMORY|2025-01-21T00:00:00|2025-01-21T00:00:00|2025-01-21T00:05:00|g9||
10|eval|CANCELLED by 1|2025-01-21T00:00:00|None|2025-01-21T00:01:00|None assigned||
11|eval|RUNNING|2025-01-21T00:00:00|2025-01-21T00:00:00|Unknown|g9||
"""


def in_columns(text):
    rows = [line.split("|") for line in text.splitlines()]
    rows.insert(1, ["-" * 20] * len(rows[0]))
    return "".join(" ".join(cell.rjust(20) for cell in row) + " \n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        JOBS,
        JOBS.replace("\n", "|\n"),
        JOBS.replace("|", "|#"),
        JOBS.replace("|", ";"),
        JOBS.replace("|", "\t").replace("\n", "\r\n\r\n"),
        JOBS.lower(),
        "$ sacct -P -D\n\n" + JOBS + JOBS,
        JOBS.replace("2025-01-20T", "20/01/2025 "),
        JOBS.replace("OUT_OF_MEMORY", "OUT_OF_ME+"),
        JOBS.replace("9_2|eval", "9_2|eval|"),
        JOBS.replace("9_2|eval", "9_2|eval\n"),
        in_columns(JOBS),
    ],
)
def test_jobs_become_attempts_and_failures_incidents(load, content):
    outcome = load("sacct", content, zone="America/New_York")
    attempts = Attempt.objects.order_by("started_at")
    assert [(a.run.name, a.reason, a.node_count, a.gpus, a.started_at.hour) for a in attempts] == [
        ("llama-7", "failed", 8, 64, 6),
        ("llama-7", "preempted", 8, 64, 10),
        ("llama-8", "cancelled", 1, None, 15),
        ("eval-9_2", "failed", 1, None, 5),
    ]
    lost, oom = Incident.objects.order_by("occurred_at")
    assert (lost.cause, lost.nodes.get().name, lost.attempt_id) == ("host", "g3", attempts[0].id)
    assert (lost.restarted_at, lost.status) == (attempts[1].started_at, "resolved")
    assert (oom.cause, oom.nodes.count()) == ("host_oom", 0)
    assert {"job steps", "jobs that never started", "jobs still running"} <= set(outcome.skipped)

    again = load("sacct", JOBS, zone="America/New_York")
    assert (again.attempts.unchanged, again.incidents.created, Incident.objects.count()) == (
        4,
        0,
        2,
    )
    assert not Notification.objects.exists()
    assert not Node.objects.exclude(state="in_service").exists()


def test_runs_by_name_leave_out_what_the_trainer_reported(load):
    times = {
        "started_at": parse_time("2025-01-20 10:01"),
        "ended_at": parse_time("2025-01-20 10:59"),
    }
    start_attempt("llama", nodes=["g4"], reason="cancelled", **times)
    outcome = load("sacct", JOBS, runs="name")
    assert outcome.skipped["jobs that their trainer has reported"] == 1
    assert Attempt.objects.filter(run__name="llama").count() == 3


def test_another_file_of_the_same_jobs_with_other_options_is_refused_not_doubled(load):
    load("sacct", JOBS + "\n")
    with pytest.raises(ValidationError, match="Use the same zone"):
        load("sacct", JOBS, zone="Europe/Paris")
    with pytest.raises(ValidationError, match="into the run llama-7"):
        load("sacct", JOBS, runs="name")
    assert Attempt.objects.count() == 4


def test_the_length_of_a_job_settles_the_hour_that_happens_twice(load):
    row = "1|COMPLETED|2024-10-27T01:00:00|2024-10-27T02:30:00|02:30:00"
    load("sacct", f"JobID|State|Start|End|Elapsed\n{row}\n", zone="Europe/Paris")
    attempt = Attempt.objects.get()
    assert (attempt.ended_at - attempt.started_at).total_seconds() == 9000


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("JobID|JobName|State|ExitCode\n1|a|FAILED|1:0\n", "lacks the columns Start, End"),
        (JOBS.partition("\n")[2], "No header row"),
        (JOBS.replace("|g4||", ""), "Line 5: it has 6 fields and the header has 9"),
        (JOBS.replace("g[1-8]|gres", "g[1-+|gres"), "Line 2: NodeList: .* cut short"),
        (JOBS.replace("T11:00", "T09:00"), "Line 5: End: .* before the start"),
    ],
)
def test_what_a_file_lacks_is_named(load, content, reason):
    with pytest.raises(ValidationError, match=reason):
        load("sacct", content)
    assert not Attempt.objects.exists()


@pytest.mark.parametrize(
    ("name", "attempts", "incidents", "skipped"),
    [
        ("output-midnight-edge-case", 306, 261, {"job steps": 880}),
        ("multiple-multiline", 2, 1, {"job steps": 2, "repeated rows": 2}),
        ("output-invalid-utf8", 2, 1, {"job steps": 9}),
    ],
)
def test_real_output(load, shared, name, attempts, incidents, skipped):
    outcome = load("sacct", (shared / f"data/sacct/sample-sacct-{name}.txt").read_bytes())
    assert (Attempt.objects.count(), Incident.objects.count()) == (attempts, incidents)
    assert outcome.skipped == skipped


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("output", r"only job steps \(68\)"),
        ("running-output", r"only job steps \(10\)"),
        ("output-with-invalid-lines", "Line 2: it has 93 fields and the header has 109"),
    ],
)
def test_real_output_without_a_job(load, shared, name, reason):
    with pytest.raises(ValidationError, match=reason):
        load("sacct", (shared / f"data/sacct/sample-sacct-{name}.txt").read_bytes())


def test_a_few_chinese_words_in_utf_8_are_not_taken_for_russian(load):
    load("sacct", JOBS.replace("llama", "读褂仇各读"))
    assert Incident.objects.filter(title="Slurm job 7 (读褂仇各读) lost a node").exists()
