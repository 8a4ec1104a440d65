"""A checkpoint's page tells wrong bytes from values that only look wrong."""

import pytest

from frontend.ladder import ladder
from registry.models.checkpoint import Checkpoint
from tests.registry.story import flip_bit
from tests.registry.test_likely_damage import INFINITE


def first_rungs(key):
    return [rung.state for rung in ladder(Checkpoint.objects.get(pk=key))[:2]]


@pytest.mark.parametrize("registered", [{}, {"files": []}], ids=["with digests", "without"])
def test_a_finding_about_values_leaves_the_bytes_passed(story, registered):
    doubted = story.save(100, 1, tensors=INFINITE, **registered)
    assert first_rungs(doubted) == ["passed", "suspect"]


def test_a_wrong_digest_fails_the_bytes(story):
    flipped = story.save(100, 1, verify=False)
    flip_bit(story.files[flipped])
    story.run_jobs()
    assert first_rungs(flipped) == ["corrupt", "unproven"]
