"""Divergences, from the trainer to the registry and back."""

import math

import pytest
import torch

import trainkeep


def train(directory, steps, level, *, each_step=lambda session: None, **options):
    """Report `level(step)` as the loss, with a little noise. Returns the step that it began at."""
    model = torch.nn.Linear(1, 1)
    with trainkeep.start(directory, model, **{"save_every": 40, **options}) as session:
        first = session.step
        while session.step < steps:
            each_step(session)
            step = session.step + 1
            session.end_step(level(step) + 0.01 * math.sin(step * step), grad_norm=0.5)
    return first


def stair(step):
    return 2.0 if step < 100 else 3.0


def tainted(run):
    return [each["step"] for each in run.checkpoints() if each["tainted"]]


def changes(run):
    return run.server.get(f"runs/{run.name}/loss-changes/").json()["results"][::-1]


def test_a_divergence_taints_from_its_onset_and_the_job_goes_on(run):
    train(run.directory, 160, stair)

    [incident] = run.incidents()
    assert (incident["step"], incident["status"]) == (100, "open")
    assert incident["title"].startswith("The loss has diverged since step 100: it is ")
    assert (tainted(run), run.attempts()[0]["reason"]) == ([120, 160], "completed")
    points = run.server.get(f"runs/{run.name}/loss/").json()["points"]
    assert [(each["step"], round(each["loss"]), each["grad_norm"]) for each in points] == [
        (step, stair(step), 0.5) for step in range(1, 161)
    ]


@pytest.mark.parametrize(
    ("level", "outcome"),
    [
        (lambda step: 3.0 if 100 <= step < 150 else 2.0, "came_back"),
        (lambda step: 2.0 if step < 100 else 3.1 - step / 1000, "settled"),
    ],
)
def test_the_taint_lifts_by_itself(run, level, outcome):
    train(run.directory, 360, level, save_every=120)

    assert [each["outcome"] for each in changes(run)] == [outcome]
    assert (tainted(run), run.incidents()[0]["status"], run.refusals()) == ([], "resolved", [])
    assert train(run.directory, 360, level) == 360


@pytest.mark.parametrize(("heals", "resumes_at"), [(True, 200), (False, 80)])
def test_with_no_server_too(tmp_path, heals, resumes_at):
    train(tmp_path, 200, lambda step: 2.0 if heals and step > 150 else stair(step))

    assert train(tmp_path, 0, stair) == resumes_at


@pytest.mark.parametrize("armed", [False, True])
def test_one_rise_rolls_back_once(run, armed):
    if armed:
        with pytest.raises(trainkeep.GuardTripped, match="diverged since step 100.* rolls back"):
            train(run.directory, 160, stair, armed=True)
    else:
        train(run.directory, 130, stair)

    assert train(run.directory, 160, stair, armed=armed) == 80
    assert train(run.directory, 200, stair, armed=armed) == 160

    assert [each["outcome"] for each in changes(run)] == ["", "repeated"]
    assert tainted(run) == [120]


def test_new_data_from_a_restart_on_costs_no_checkpoint_and_one_stop(tmp_path):
    train(tmp_path, 80, lambda step: 2.0)
    with pytest.raises(trainkeep.GuardTripped, match="since step 81"):
        train(tmp_path, 160, lambda step: 3.0, armed=True)

    assert train(tmp_path, 160, lambda step: 3.0, armed=True) == 80


def test_a_later_rise_is_another_one(tmp_path):
    def stairs(step):
        return stair(step) + (step >= 300)

    for onset in (100, 300):
        with pytest.raises(trainkeep.GuardTripped, match=f"since step {onset}"):
            train(tmp_path, 400, stairs, armed=True)


def test_an_announced_change_is_a_new_baseline_even_after_a_restart(run):
    def level(step):
        return 2.0 if step <= 80 else min(30, step - 78) + 10 * (step >= 200)

    def announce(session):
        if session.step == 80:
            session.expect_loss_change("Longer sequences", steps=30)

    train(run.directory, 90, level, each_step=announce, armed=True, save_every=90)
    with pytest.raises(trainkeep.GuardTripped, match="diverged since step 200"):
        train(run.directory, 300, level, armed=True, save_every=None)

    assert [(each["title"], each["step"]) for each in changes(run)][0] == ("Longer sequences", 81)


@pytest.mark.parametrize(("at", "resumes_at"), [(140, 280), (230, 80)])
def test_an_announcement_lifts_no_divergence_that_began_long_before(tmp_path, at, resumes_at):
    def announce(session):
        if session.step == at:
            session.expect_loss_change()

    train(tmp_path, 280, stair, each_step=announce)

    assert train(tmp_path, 0, stair) == resumes_at


def accept(run):
    run.server.wait_until(lambda: changes(run))
    answer = run.server.post(f"runs/{run.name}/loss-changes/{changes(run)[0]['id']}/accept/", {})
    assert answer.status_code == 200, answer.text


def test_a_running_job_hears_that_its_rise_was_accepted(run):
    def wait_for_a_person(session):
        if session.step == 140:
            accept(run)
            rises = session._job.monitor._rises
            run.server.wait_until(lambda: session._job.progress() or rises.is_accepted)

    def level(step):
        return stair(step) + (step >= 210)

    train(run.directory, 240, level, each_step=wait_for_a_person, heartbeat_seconds=0.05)

    assert [(each["onset_step"], each["outcome"]) for each in changes(run)] == [
        (100, "accepted"),
        (210, ""),
    ]
    assert tainted(run) == [240]


def test_accepting_what_stopped_an_armed_job_undoes_the_rollback(run):
    with pytest.raises(trainkeep.GuardTripped):
        train(run.directory, 160, stair, armed=True)
    accept(run)

    assert train(run.directory, 160, stair, armed=True) == 120
    assert (len(run.incidents()), tainted(run)) == (1, [])
