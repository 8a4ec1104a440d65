"""What was built on a checkpoint, across runs."""

import shutil

import pytest


@pytest.mark.slow
def test_it_finds_fine_tunes_copies_and_releases_but_not_what_branched_off_earlier(story, root):
    first = story.start(0)
    early, middle, late = (story.save(step, step, first) for step in (1, 2, 3))
    story.end(first, 4)
    other_nodes = {"nodes": ["m1"]}
    sibling = story.start(5, "sibling", weights_from=early, **other_nodes)
    story.save(1, 6, sibling, "sibling")
    sft = story.start(5, "sft", weights_from=late, **other_nodes)
    tuned = [story.save(step, 5 + step, sft, "sft") for step in (1, 2)][-1]
    rl = story.start(8, "rl", resumed_from=tuned, **other_nodes)
    released = story.save(3, 9, rl, "rl")
    shutil.copytree(story.files[middle].parent, root / "export")
    story.send("post", "checkpoints/", {"run": "export", "step": 2, "uri": str(root / "export")})
    story.send("put", "runs/rl/aliases/release/", {"checkpoint": released})
    story.send("put", "runs/llm/aliases/old/", {"checkpoint": early})
    story.run_jobs()
    story.incident("sdc", 3.5, nodes=["n1"], suspect_since=1.5)

    built = story.get(f"checkpoints/{middle}/descendants/")

    facts = ("run", "link", "parent_run", "checkpoints", "tainted")
    assert [tuple(row[name] for name in facts) for row in built["runs"]] == [
        ("export", "copy", "export", 1, 1),
        ("sft", "weights", "llm", 2, 2),
        ("rl", "resumed", "sft", 1, 1),
    ]
    chosen = [row for row in built["aliases"] if row["alias"] != "latest"]
    assert [(row["run"], row["alias"], row["safe"]) for row in chosen] == [("rl", "release", False)]


def test_a_limited_token_sees_only_its_own_runs(story, api_as):
    saved = story.save(1, 1, story.start(0), verify=False)
    story.start(2, "secret", weights_from=saved)
    path = f"/api/v1/checkpoints/{saved}/descendants/"
    assert "secret" in story.api.get(path).text
    assert api_as("viewer", runs=["llm"]).get(path).json()["runs"] == []
