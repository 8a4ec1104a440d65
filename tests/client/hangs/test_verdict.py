import json

import pytest

from trainkeep.hangs.verdict import name_culprits

IN_TORCH = [
    ["/v/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"],
    ["train.py", 30, "step"],
]
IN_LOADER = [["/usr/lib/python3.11/queue.py", 5, "get"], ["train.py", 12, "load"]]


def rank(number, count=8, *, waits=True, operation="all_reduce", shape="Float[2]", **changes):
    last = {"number": count, "operation": operation, "input": shape}
    group = {"name": "0", "backend": "nccl", "last": last, "waiting": last if waits else None}
    stack = IN_TORCH if waits else IN_LOADER
    return {"rank": number, "stack": stack, "recorder": {"groups": [group]}, **changes}


def late(number, **changes):
    return rank(number, 7, waits=False, **changes)


def mute(number, **changes):
    return {"rank": number, "answered": False, **changes}


def judged(*ranks, per_node=1, size=None, silent=()):
    nodes = {}
    for one in ranks:
        one["world_size"] = size or len(ranks)
        nodes.setdefault(f"n{one['rank'] // per_node}", []).append(one)
    return name_culprits([{"node": name, "ranks": on} for name, on in nodes.items()], silent)


def test_the_summary_names_the_rank_its_node_and_the_users_line():
    report = judged(rank(0), rank(1), late(2), rank(3), per_node=2)

    assert report.summary == (
        "Rank 2 on n1 did not arrive at all_reduce 8 of group 0. It stands at train.py:12 in load."
    )
    groups = [(one["ranks"], one["nodes"], one["culprit"]) for one in report.to_dict()["groups"]]
    assert groups == [("2", "n1", True), ("0-1, 3", "n[0-1]", False)]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([rank(0), rank(1), rank(2)], "Suspect the network"),
        ([rank(0), rank(1, operation="broadcast"), rank(2)], "rank 1 called broadcast"),
        ([rank(0), rank(1), rank(2, shape="Float[3]")], "rank 2 called all_reduce on Float[3]"),
        ([rank(0), late(1), late(2), late(3)], "the fault may lie with rank 0"),
        ([late(0), late(1)], "no rank is seen to wait"),
        ([mute(0, frozen=True), mute(1, frozen=True)], "suspended"),
        ([rank(0), mute(1, state="R")], "too little is known of rank 1"),
        ([rank(0), mute(1, asked=False, stack=IN_LOADER)], "too little is known of rank 1"),
        ([rank(0), mute(1, stack=IN_TORCH)], "nobody"),
        ([rank(0), mute(1, state="D"), mute(2, state="D")], "too little is known"),
        ([], "no rank answered"),
    ],
)
def test_evidence_that_points_at_nobody(ranks, words):
    report = judged(*ranks)

    assert (report.ranks, report.nodes) == ([], [])
    assert words in report.summary


def test_a_rank_that_queued_fewer_collectives_but_waits_in_the_same_one_is_not_late():
    ahead = rank(0)
    ahead["recorder"]["groups"][0]["last"] = {"number": 11, "operation": "barrier", "input": ""}

    assert judged(ahead, rank(1)).ranks == []


def test_a_rank_whose_ring_has_forgotten_the_group_is_late_only_if_its_counts_prove_it():
    def forgetful(count):
        return {"rank": 2, "stack": IN_LOADER, "recorder": {"groups": [], "forgotten": count}}

    assert judged(rank(0), rank(1), forgetful(7)).nodes == ["n2"]
    assert judged(rank(0), rank(1), forgetful(8)).nodes == []


def test_late_ranks_on_several_nodes_accuse_no_node():
    report = judged(rank(0), late(1), late(2), rank(3))

    assert (report.ranks, report.nodes) == ([1, 2], [])


def test_a_whole_node_of_late_ranks_is_named():
    assert judged(rank(0), rank(1), late(2), late(3), per_node=2).nodes == ["n1"]


def test_a_frozen_rank_comes_before_a_late_one():
    assert judged(rank(0), late(1), mute(2, frozen=True)).nodes == ["n2"]


def test_a_rank_blocked_in_the_kernel_is_named():
    assert judged(rank(0), mute(1, state="D")).nodes == ["n1"]


def test_a_silent_node_is_named_only_if_nothing_else_explains_the_wait():
    assert judged(rank(0), rank(1), size=3, silent=["n2"]).nodes == ["n2"]
    assert judged(rank(0), late(1), size=3, silent=["n2"]).nodes == []
    assert judged(late(0), late(1), size=3, silent=["n2"]).nodes == []
    assert judged(rank(0), rank(1), size=4, silent=["n2", "n3"]).nodes == []


def test_a_silent_node_is_not_named_for_a_group_that_it_has_no_part_in():
    pair = [rank(number, member_of={"5": [0, 2]}) for number in (0, 1)]
    for one in pair:
        one["recorder"]["groups"][0]["name"] = "5"

    assert judged(*pair, size=3, silent=["n2"]).nodes == []


def test_frozen_processes_that_never_gave_their_rank_show_the_node():
    frozen = {"frozen": True, "answered": False}
    samples = [
        {"node": "n0", "ranks": [rank(0, world_size=4), rank(1, world_size=4)]},
        {"node": "n1", "ranks": [], "unnumbered": [frozen, frozen]},
    ]

    report = name_culprits(samples)

    assert (report.ranks, report.nodes) == ([2, 3], ["n1"])


def test_without_a_recorder_the_stacks_decide():
    ranks = [rank(0, recorder=None), late(1, recorder=None), rank(2, recorder=None)]

    assert judged(*ranks).nodes == ["n1"]


@pytest.mark.slow
def test_the_report_of_a_huge_job_with_all_stacks_different_stays_small():
    def stack(number):
        return [["é" * 300, number, "f" * 300]] * (25 if number < 99 else 1)

    ranks = [(late if n % 2 else rank)(n, stack=stack(n)) for n in range(16_384)]

    shown = judged(*ranks, per_node=8).to_dict()

    assert len(json.dumps(shown)) < 48_000
    assert shown["groups"][0]["culprit"]
    assert len(shown["groups"]) + shown["groups_left_out"] == 16_384
