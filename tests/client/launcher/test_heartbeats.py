"""The heartbeats that `trainkeep run` makes of a trainer's output."""

import pytest

from tests.client.launcher.megatron_on_cpu import line
from trainkeep.api.client import parse_timestamp
from trainkeep.launcher import heartbeats


class Sent:
    run, attempt = "run", "attempt"

    def __init__(self):
        self.beats, self.training_at = [], None

    def send(self, method, path, **body):
        self.beats.append(body)

    def update_attempt(self, training_at):
        self.training_at = parse_timestamp(training_at)


@pytest.fixture
def watch(monkeypatch):
    def run(output, first_step=0, is_wanted=True):
        """`output` is by the second, counted from the command's start."""
        clock, sent = [0], Sent()
        monkeypatch.setattr(heartbeats, "now", lambda: 1e9 + clock[0])
        beating = heartbeats.OutputHeartbeats(sent, first_step, lambda: is_wanted)
        for clock[0], text in output.items():
            beating.see(text.encode())
            beating.beat()
        return sent

    return run


def test_only_a_new_step_is_a_sign_of_life(watch):
    sent = watch(
        {
            5: '"gradient_accumulation_steps": 2,\n',
            100: "step 510 loss 2.31\n",
            120: "step 520 loss 2.30\n",
            180: "step 530 loss 2.29\nGPU 0: 61 C\n",
            300: "step 530 loss 2.29\n",
            400: "GPU 0: 61 C\n",
        },
        first_step=500,
    )
    found = [
        (b["step"], parse_timestamp(b["sent_at"]) - 1e9, b["interval_seconds"]) for b in sent.beats
    ]
    assert found == [(510, 100, 0), (520, 120, 20), (530, 180, 60)]
    # Ten steps of 2 s each came before the first line.
    assert sent.training_at == 1e9 + 80


def test_an_evaluation_is_announced(watch):
    sent = watch({1: "step 1 loss 3.0\n", 2: "Running evaluation\n", 900: "step 2 loss 2.9\n"})
    assert [each["phase"] for each in sent.beats] == ["running", "evaluating", "running"]


def test_a_silent_evaluation_is_expected_at_its_step_and_stretches_no_deadline(watch):
    settings = "  eval_interval ................................... 250\n"
    seconds = {100: 100, 200: 200, 300: 1300, 400: 1400}
    sent = watch({0: settings} | {at: line(step, 2.5) for step, at in seconds.items()})

    assert [each["phase"] for each in sent.beats] == ["running", "evaluating", "running", "running"]
    assert sent.beats[-1]["interval_seconds"] == 100


def test_the_wait_for_the_second_line_of_slow_steps_is_no_hang(watch):
    sent = watch({20: line(1, 11.0, milliseconds=20_000)})

    assert sent.beats[0]["interval_seconds"] == 2000


def test_nothing_is_sent_without_progress_or_for_a_trainer_that_sends_its_own(watch):
    assert watch({1: "Loading the model\n", 9: "Running validation\n"}).beats == []
    assert watch({1: "step 1 loss 3.0\n"}, is_wanted=False).beats == []
