"""Seeded histories against the simulated truth. CONTRIBUTING.md says how to run many more."""

import contextlib
import os
from dataclasses import replace
from datetime import timedelta

import pytest
from django.db import transaction

from registry.rules import clocks, resume, retention, taint, timeline, windows
from tests.registry.model.checking import check_history
from tests.registry.model.pure import PureRegistry
from tests.registry.model.through_api import ApiRegistry

pytestmark = pytest.mark.slow

PURE_HISTORIES = int(os.environ.get("TRAINKEEP_TEST_HISTORIES", 1_000))
API_HISTORIES = int(os.environ.get("TRAINKEEP_TEST_API_HISTORIES", 20))


def pure(world):
    return contextlib.nullcontext(PureRegistry(world))


@pytest.mark.timeout(0)
def test_the_rules_agree_with_the_truth_in_every_order():
    for seed in range(PURE_HISTORIES):
        check_history(seed, pure, looks=None if seed % 20 == 0 else 1)


def test_the_newest_save_of_an_unreported_rollback_is_kept():
    check_history(42_420, pure, looks=None)


@pytest.mark.parametrize("seed", range(API_HISTORIES))
def test_the_api_agrees_with_the_truth_in_every_order(api, root, seed):
    @contextlib.contextmanager
    def empty_registry(world):
        with transaction.atomic(), ApiRegistry(world, api, root) as registry:
            yield registry
            transaction.set_rollback(True)

    check_history(seed, empty_registry, looks=1)


def guess_the_attempt_on_arrival(patch):
    find = taint.faulty_segment

    def among_those_known(line, fault):
        found = find(line, fault)
        if found and found.attempt and found.attempt.received_at > fault.received_at:
            earlier = line.runs[found.run][: line.runs[found.run].index(found)]
            return earlier[-1] if earlier else None
        return found

    patch(taint, "faulty_segment", among_those_known)


def taint_only_what_was_saved_in_the_window(patch):
    trained = taint._trained_in

    def saved_in(line, fault, window):
        saves = trained(line, fault, window)
        return (each for each in saves if not window.until or each.saved_at <= window.until)

    patch(taint, "_trained_in", saved_in)


def order_attempts_by_their_clocks(patch):
    patch(clocks, "attempt_starts", lambda attempts, *_: {a.id: a.started_at for a in attempts})


def trust_the_stamps_of_saves(patch):
    patch(clocks, "save_times", lambda _, saves: {each.id: each.saved_at for each in saves})


def let_silent_attempts_run_for_ever(patch):
    patch(windows, "SILENCE_LIMIT", timedelta(days=10_000))


def take_a_copy_for_a_new_checkpoint(patch):
    patch(timeline.Timeline, "was_found", lambda *_: False)


def offer_what_waits_for_confirmation(patch):
    decide = resume.decide

    def leniently(candidates, **limit):
        cleared = [
            replace(each, obstacle=None) if each.unconfirmed else each for each in candidates
        ]
        return decide(cleared, **limit)

    patch(resume, "decide", leniently)


def delete_on_suspicion(patch):
    patch(retention, "_suspects", lambda _: {})


def delete_final_checkpoints(patch):
    patch(retention, "_final_saves", lambda *_: {})


def delete_bases(patch):
    patch(retention, "_keep_bases", lambda *_: None)


@pytest.mark.parametrize(
    "break_rule",
    [
        guess_the_attempt_on_arrival,
        taint_only_what_was_saved_in_the_window,
        order_attempts_by_their_clocks,
        trust_the_stamps_of_saves,
        let_silent_attempts_run_for_ever,
        take_a_copy_for_a_new_checkpoint,
        offer_what_waits_for_confirmation,
        delete_on_suspicion,
        delete_final_checkpoints,
        delete_bases,
    ],
)
def test_the_model_notices_a_broken_rule(monkeypatch, break_rule):
    break_rule(monkeypatch.setattr)

    with pytest.raises(AssertionError, match="seed"):
        for seed in range(20_000):
            check_history(seed, pure, looks=3)
