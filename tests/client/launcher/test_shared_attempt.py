"""A trainer that uses the library, inside `trainkeep run`."""

import argparse

import pytest

from tests.client.loop import train
from trainkeep.api.run_name import RunName
from trainkeep.cli import run as run_command
from trainkeep.launcher.command_line import open_context
from trainkeep.launcher.wrapper_start import plan_start
from trainkeep.training import handover


@pytest.mark.parametrize("resume", [True, False])
def test_the_attempt_names_only_the_checkpoint_that_was_loaded(run, monkeypatch, resume):
    train(run.directory, 5)
    [offered] = run.verified()
    parser = argparse.ArgumentParser()
    run_command.configure(parser)
    args = parser.parse_args(["--checkpoint-dir", str(run.directory)])
    context = open_context(run.name, args)
    attempt = plan_start(context, RunName(run.name), args).environment["TRAINKEEP_ATTEMPT"]
    monkeypatch.setenv("TRAINKEEP_ATTEMPT", attempt)
    monkeypatch.setenv(handover.VARIABLE, str(handover.Handover.of(context.home, attempt).path))

    train(run.directory, 6, resume=resume)

    _, shared = run.attempts()
    assert (shared["id"], shared["resumed_from"]) == (attempt, offered["id"] if resume else None)
    assert run.refusals() == []
