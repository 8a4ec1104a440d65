from registry.telemetry.episodes import Episodes
from registry.telemetry.rounds import Rounds


def test_waits_that_are_either_short_or_a_small_share_are_no_stall():
    """Only their sums pass both limits, so no round could be where a stall began."""
    short, small_share = [0.001, 0.0019], [0.028, 0.003]
    steps = [[step, *(short if step // 5 % 2 else small_share)] for step in range(100)]
    rounds, episodes = Rounds(), Episodes()

    for closed in rounds.add([{"rank": 0, "steps": steps}], 0.0, 1):
        episodes.add(closed, rounds.recent, rounds.nodes, 1.1)

    assert episodes.take_news() == []
