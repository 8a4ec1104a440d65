"""A checkpoint is its contents: copies, damage in place, restores and paths that are gone."""

import shutil

import numpy
import pytest
from safetensors.numpy import save_file

from registry.checkpoints import compaction
from registry.models.checkpoint import Manifest
from registry.resume import usability
from tests.registry.story import describe, flip_bit, write_weights


def copy_of(story, checkpoint, name="copied"):
    return shutil.copytree(story.files[checkpoint].parent, story.root / name / checkpoint)


def scan(story, directory, step, run="llm", **more):
    """Register as a scan does: with no attempt, no digests and the files' new time."""
    body = {"run": run, "step": step, "uri": str(directory), **more}
    found = story.send("post", "checkpoints/", body)["id"]
    story.run_jobs()
    return found


@pytest.mark.parametrize("run", ["llm", "another-name"])
@pytest.mark.parametrize("incident_first", [True, False])
def test_tainted_files_stay_tainted_at_a_new_place(story, run, incident_first):
    attempt = story.start(0)
    clean, spoiled = story.save(100, 1, attempt), story.save(200, 2, attempt)
    story.end(attempt, 3)
    if incident_first:
        story.incident("numerics", 2.5, suspect_since=1.5)

    scan(story, copy_of(story, clean), 100, run)
    copied = scan(story, copy_of(story, spoiled), 200, run)
    if not incident_first:
        story.incident("numerics", 2.5, suspect_since=1.5)

    assert story.tainted() == {spoiled, copied}
    assert story.resume(run)["checkpoint"]["step"] == 100


def test_a_copy_that_gains_a_note_stays_tainted(story):
    attempt = story.start(0)
    clean, spoiled = story.save(100, 1, attempt), story.save(200, 2, attempt)
    story.end(attempt, 3)
    story.incident("numerics", 2.5, suspect_since=1.5)
    directory = copy_of(story, spoiled)
    (directory / "README.md").write_text("Moved from the old cluster.")
    (directory / "config.json").write_text("{}")

    copied = scan(story, directory, 200)

    assert (story.resume_id(), story.tainted()) == (clean, {spoiled, copied})


def test_a_copy_of_an_old_checkpoint_does_not_become_the_resume_point(story):
    attempt = story.start(0)
    old, newest = story.save(100, 1, attempt), story.save(200, 2, attempt)

    copied = scan(story, copy_of(story, old), 100)

    assert story.resume_id() == newest
    assert story.checkpoint(copied)["same_contents"] == [old]


def test_a_clean_attempt_that_computes_the_same_bytes_stays_clean(story):
    first = story.start(0)
    clean, suspect = story.save(100, 1, first), story.save(200, 2, first)
    story.incident("numerics", 2.5, suspect_since=1.5)
    second = story.start(3, resumed_from=clean)

    again = scan(story, copy_of(story, suspect), 200, attempt=second, saved_at=story.at(4))

    assert (story.resume_id(), story.tainted()) == (again, {suspect})


def zero_a_block(path):
    content = bytearray(path.read_bytes())
    content[14_000:18_096] = bytes(4096)
    path.write_bytes(content)


def flip_two_bits(path):
    content = bytearray(path.read_bytes())
    content[1_000] ^= 1
    content[-8] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [zero_a_block, flip_two_bits, lambda p: write_weights(p, 77)])
def test_changed_bytes_are_damage_and_restoring_them_verifies_again(story, damage):
    checkpoint = story.save(100, 1)
    story.send("patch", f"checkpoints/{checkpoint}/", {"pinned": True})
    path = story.files[checkpoint]
    original = path.read_bytes()

    damage(path)
    assert story.reverify(checkpoint)["status"] == "corrupt"

    path.write_bytes(original)
    assert story.reverify(checkpoint)["status"] == "verified"


def test_a_scan_does_not_take_a_damaged_file_for_a_new_save(story):
    checkpoint = story.save(100, 1, files=None)
    flip_bit(story.files[checkpoint], keep_mtime=False)

    found = scan(story, story.files[checkpoint].parent, 100)

    assert [story.checkpoint(key)["status"] for key in (checkpoint, found)] == ["corrupt"] * 2


@pytest.mark.parametrize("with_digests", [True, False])
@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize(
    ("tensors", "values", "damaged"), [(1, 4_096, 1), (2, 4_096, 2), (9, 4_096, 3), (1, 2**20, 1)]
)
def test_damage_that_a_scan_finds_is_no_resume_point(
    story, root, with_digests, is_watched, tensors, values, damaged
):
    attempt = story.start(0)
    for step in (100, 200):
        path = root / str(step) / "model.safetensors"
        path.parent.mkdir()
        weights = numpy.random.default_rng(step).normal(size=(tensors, values)).astype("float32")
        save_file({f"fc{index}.weight": each for index, each in enumerate(weights)}, str(path))
        files = [describe(path)] if with_digests else None
        scan(story, path.parent, step, attempt=attempt, files=files, saved_at=story.at(step / 100))
    content = bytearray(path.read_bytes())
    for index in range(damaged):
        content[-4 * values * index - 4 * 1_234] ^= 1
    path.write_bytes(content)

    scan(story, path.parent, 200, attempt=attempt if is_watched else None, saved_at=story.at(3))

    assert story.resume()["checkpoint"]["step"] == 100


@pytest.mark.parametrize("with_digests", [True, False])
def test_a_step_that_a_rollback_saves_again_in_place_replaces_the_old_one(story, with_digests):
    old = story.save(100, 1)
    path = write_weights(story.files[old], seed=77)

    new = scan(story, path.parent, 100, files=[describe(path)] if with_digests else None)

    assert [story.checkpoint(key)["status"] for key in (old, new)] == ["deleted", "verified"]


@pytest.mark.parametrize("list_is_dropped", [False, True])
def test_a_rotated_checkpoint_that_is_restored_verifies_again(story, monkeypatch, list_is_dropped):
    if list_is_dropped:
        monkeypatch.setattr(compaction, "_FILE_LIST_BYTES", 0)
    checkpoint = story.save(100, 1)
    directory, backup = story.files[checkpoint].parent, copy_of(story, checkpoint)
    story.send("post", "runs/llm/rotated/", {"uri": str(directory)})
    shutil.rmtree(directory)
    assert story.reverify(checkpoint)["status"] == "deleted"
    assert (Manifest.objects.get().files == []) == list_is_dropped

    write_weights(story.files[checkpoint], seed=77)
    assert story.reverify(checkpoint)["status"] == "deleted"

    shutil.copytree(backup, directory, dirs_exist_ok=True)
    assert story.reverify(checkpoint)["status"] == "verified"
    assert story.resume_id() == checkpoint


@pytest.mark.parametrize("gone", ["original", "copy"])
@pytest.mark.parametrize("how", ["added", "scanned"])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_start_is_sent_to_the_copy_that_is_still_there(story, gone, how, restarted):
    checkpoint = story.save(100, 1, story.start(0))
    places = {"original": story.files[checkpoint].parent, "copy": copy_of(story, checkpoint)}
    if how == "added":
        story.send("post", f"checkpoints/{checkpoint}/copies/", {"uri": str(places["copy"])})
        story.run_jobs()
    else:
        scan(story, places["copy"], 100)
    if restarted:
        story.start(2, resumed_from=checkpoint)

    shutil.rmtree(places.pop(gone))

    (left,) = places.values()
    assert story.resume()["checkpoint"]["uri"] == str(left)
    story.run_jobs()
    story.run_jobs(delayed=True)
    assert story.resume()["checkpoint"]["uri"] == str(left)


def test_a_moved_checkpoint_is_found_among_other_runs_with_the_same_bytes(story, monkeypatch):
    monkeypatch.setattr(usability, "_MAX_TWINS", 2)
    checkpoint = story.save(100, 1, story.start(0))
    story.start(2, resumed_from=checkpoint)
    for run in ("sweep-1", "sweep-2"):
        scan(story, copy_of(story, checkpoint, run), 100, run)
    moved = copy_of(story, checkpoint)
    scan(story, moved, 100)

    shutil.rmtree(story.files[checkpoint].parent)

    assert story.resume()["checkpoint"]["uri"] == str(moved)


@pytest.mark.parametrize("claim", ["rotated", "overwritten"])
def test_a_trainers_word_does_not_delete_a_pinned_checkpoint_that_is_intact(story, api_as, claim):
    checkpoint = story.save(100, 1)
    story.send("patch", f"checkpoints/{checkpoint}/", {"pinned": True})
    uri, trainer = str(story.files[checkpoint].parent), api_as("trainer")

    if claim == "rotated":
        trainer.post("/api/v1/runs/llm/rotated/", {"uri": uri})
    else:
        trainer.post("/api/v1/checkpoints/", {"run": "llm", "step": 200, "uri": uri})
    assert story.checkpoint(checkpoint)["status"] == "verified"
    story.run_jobs()

    assert story.checkpoint(checkpoint)["status"] == "verified"


def test_a_registration_whose_save_never_happened_does_not_cost_the_earlier_one(story, root):
    checkpoint = story.save(100, 1)
    never_copied = write_weights(root / "elsewhere" / "model.safetensors", seed=77)

    scan(story, story.files[checkpoint].parent, 200, files=[describe(never_copied)])

    assert story.resume_id() == checkpoint


def test_a_deleted_checkpoint_keeps_a_small_record(story, root):
    for index in range(300):
        write_weights(root / "big" / f"rank{index}.safetensors", index, tiny=numpy.ones(1))
    checkpoint = scan(story, root / "big", 100)

    story.send("post", "runs/llm/rotated/", {"uri": str(root / "big")})
    story.run_jobs()

    assert len(story.api.get(f"/api/v1/checkpoints/{checkpoint}/").content) < 4_000
    assert Manifest.objects.values_list("files", "profile").get() == ([], None)
