"""Recording that a run's files were moved."""

import shutil

import numpy
import pytest

from registry.checkpoints.pins import set_drill_state
from registry.models.checkpoint import Checkpoint, Copy
from registry.runs import relocating
from tests.registry.story import flip_bit


@pytest.fixture
def saves(story):
    attempt = story.start(0)
    return [story.save(step, step, attempt) for step in (1, 2, 3)]


def relocate(story, old, new):
    body = {"old_prefix": str(old), "new_prefix": str(new)}
    key = story.send("post", "runs/llm/relocations/", body)["id"]
    story.run_jobs()
    return story.get(f"runs/llm/relocations/{key}/")


def locations():
    return list(Copy.objects.order_by("id").values_list("uri", "place", "status", "versions"))


def moved(story, root, checkpoint):
    return root / "new" / story.files[checkpoint].relative_to(root / "llm")


def test_the_records_follow_the_files_and_keep_everything_else(story, root, saves):
    story.send("patch", f"checkpoints/{saves[0]}/", {"pinned": True})
    set_drill_state(Checkpoint.objects.get(id=saves[0]), "passed")
    story.incident("sdc", 3.5, nodes=["n1"], suspect_since=2.5)
    neighbour = story.save(0, 0.5, run="llm", uri=f"{root}/llm-2/0", verify=False)
    shutil.move(root / "llm", root / "new")
    assert story.reverify(saves[1])["status"] == "missing"

    answer = relocate(story, f"file://{root}/llm/", root / "new")

    assert (answer["status"], answer["moved"]) == ("done", 3)
    first, _, last = map(story.checkpoint, saves)
    assert (first["pinned"], first["drill"], last["tainted"]) == (True, "passed", True)
    assert first["uri"] == first["copies"][0]["uri"] == str(moved(story, root, saves[0]).parent)
    assert story.resume()["checkpoint"]["uri"] == str(moved(story, root, saves[1]).parent)
    assert story.checkpoint(neighbour)["uri"] == f"{root}/llm-2/0"
    assert story.reverify(saves[2])["status"] == "verified"


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (flip_bit, "does not match its digest"),
        (lambda path: path.write_bytes(b"short"), "has 5 bytes"),
        (lambda path: shutil.rmtree(path.parent), "is not at"),
    ],
)
def test_one_bad_file_changes_nothing(story, root, saves, damage, said):
    shutil.copytree(root / "llm", root / "new")
    damage(moved(story, root, saves[0]))
    before = locations()

    answer = relocate(story, root / "llm", root / "new")

    assert answer["status"] == "failed" and "Step 1" in answer["summary"]
    assert said in answer["summary"]
    assert locations() == before


@pytest.mark.parametrize("kind", ["no digests", "corrupt by its values"])
def test_half_a_copy_of_an_unverified_checkpoint_is_refused(story, root, kind):
    if kind == "no digests":
        saved = story.save(1, 1, verify=False, files=None)
    else:
        saved = story.save(1, 1, tensors={"fc1.weight": numpy.full((64, 64), numpy.nan)})
    shutil.copytree(root / "llm", root / "new")
    moved(story, root, saved).write_bytes(b"short")

    assert relocate(story, root / "llm", root / "new")["status"] == "failed"

    shutil.copy(story.files[saved], moved(story, root, saved))
    assert relocate(story, root / "llm", root / "new")["status"] == "done"


def test_a_save_at_the_old_place_during_the_check_changes_nothing(story, root, saves):
    shutil.copytree(root / "llm", root / "new")
    run = Checkpoint.objects.get(id=saves[0]).run
    relocation, _ = relocating.request_relocation(run, f"{root}/llm", f"{root}/new", actor="ada")
    moves = relocating.check_files(relocation, lambda share: None)
    story.save(4, 4, verify=False)
    before = locations()

    relocating.record_moves(relocation, moves)

    assert relocation.status == "failed" and "Step 4" in relocation.summary
    assert locations() == before


def test_damage_moves_along_and_files_that_were_taken_for_rotated_come_back(story, root, saves):
    flip_bit(story.files[saves[0]])
    story.reverify(saves[0])
    shutil.move(root / "llm", root / "new")
    for rotated in saves[1:]:
        story.send("post", "runs/llm/rotated/", {"uri": str(story.files[rotated].parent)})
    shutil.rmtree(moved(story, root, saves[1]).parent)

    assert relocate(story, root / "llm", root / "new")["moved"] == 2
    statuses = [story.checkpoint(each)["status"] for each in saves]
    assert statuses == ["corrupt", "deleted", "verified"]


def test_prefixes_that_cannot_be_right_are_refused_at_once(api, root, saves):
    for old, new, field in [
        (root / "ll", root / "new", "old_prefix"),
        ("llm", root / "new", "old_prefix"),
        (root / "llm", root.parent / "outside", "new_prefix"),
        (root / "llm", f"{root}/llm/", "new_prefix"),
    ]:
        body = {"old_prefix": str(old), "new_prefix": str(new)}
        answer = api.post("/api/v1/runs/llm/relocations/", body)
        assert (answer.status_code, list(answer.json()["error"]["fields"])) == (400, [field])


def test_a_move_to_s3_is_checked_there_and_can_be_pulled(
    story, root, saves, s3, settings, tmp_path
):
    import boto3

    from trainkeep.api.pulling import pull

    client, bucket = boto3.client("s3"), "relocated"
    client.create_bucket(Bucket=bucket)
    settings.STORAGE_ROOTS = [str(root), f"s3://{bucket}"]
    for path in story.files.values():
        client.upload_file(str(path), bucket, str(path.relative_to(root)))

    assert relocate(story, root, f"s3://{bucket}")["moved"] == 3

    found = pull("llm@latest", tmp_path / "pulled", story)
    assert found.uri == f"s3://{bucket}/llm/3-2"
    assert (tmp_path / "pulled/model.safetensors").read_bytes() == story.files[
        saves[2]
    ].read_bytes()
