import shutil
import time
from datetime import timedelta

import numpy
import pytest
import torch
from blake3 import blake3
from django.utils import timezone

from registry.checkpoints import pins
from registry.models.checkpoint import Checkpoint, Copy
from registry.verification.limits import limiter_for
from registry.verification.scrub import scrub
from tests.registry.story import describe, flip_bit, write_weights
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job
from workers.jobs import verify
from workers.runtime.handlers import run_handler


def codes(checkpoint):
    return {finding["code"] for finding in checkpoint["findings"] if finding["severity"] == "error"}


def with_hole():
    weights = numpy.random.default_rng(99).normal(size=(64, 64)).astype("float32")
    weights[16:48] = 0
    return {"fc1.weight": weights}


@pytest.mark.parametrize("keep_mtime", [True, False])
def test_a_flipped_bit_is_corrupt(story, keep_mtime):
    checkpoint = story.save(100, 1)
    assert story.checkpoint(checkpoint)["status"] == "verified"

    flip_bit(story.files[checkpoint], keep_mtime)

    found = story.reverify(checkpoint)
    assert (found["status"], codes(found)) == ("corrupt", {"digest_mismatch"})


def test_a_truncated_file_is_corrupt_though_its_mtime_is_new(story):
    checkpoint = story.save(100, 1)
    path = story.files[checkpoint]
    path.write_bytes(path.read_bytes()[:-100])

    assert story.reverify(checkpoint)["status"] == "corrupt"


def test_a_repaired_file_is_verified_again(story):
    checkpoint = story.save(100, 1, verify=False)
    flip_bit(story.files[checkpoint])
    assert story.reverify(checkpoint)["status"] == "corrupt"

    flip_bit(story.files[checkpoint], keep_mtime=False)

    assert story.reverify(checkpoint)["status"] == "verified"


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_torch_file_with_a_non_finite_weight_is_corrupt(story, root, value):
    weights = torch.randn(32, 32)
    weights[3, 4] = value
    torch.save({"model": {"fc.weight": weights}}, root / "a.pt")
    body = {
        "run": "llm",
        "step": 1,
        "uri": f"file://{root}/a.pt",
        "files": [describe(root / "a.pt")],
    }
    checkpoint = story.send("post", "checkpoints/", body)["id"]

    story.run_jobs()

    found = story.checkpoint(checkpoint)
    assert (found["status"], found["findings"][0]["tensor"]) == ("corrupt", "model.fc.weight")


def test_the_first_verification_records_the_digests(story):
    checkpoint = story.save(100, 1, files=None)
    assert story.checkpoint(checkpoint)["files"][0]["digest"].startswith("blake3:")

    flip_bit(story.files[checkpoint])

    assert story.reverify(checkpoint)["status"] == "corrupt"


def test_storage_that_is_down_is_unreachable_and_is_tried_again(story, root):
    checkpoint = story.save(100, 1, verify=False)
    away = root.rename(root.with_name("unmounted"))
    story.run_jobs()
    assert story.checkpoint(checkpoint)["status"] == "unreachable"

    away.rename(root)
    story.run_jobs(delayed=True)

    assert story.checkpoint(checkpoint)["status"] == "verified"


def test_a_link_out_of_the_roots_is_not_read(story, root, tmp_path):
    (root / "link").symlink_to(write_weights(tmp_path / "secret" / "model.safetensors", 0).parent)
    body = {"run": "llm", "step": 1, "uri": str(root / "link")}
    checkpoint = story.send("post", "checkpoints/", body)["id"]

    story.run_jobs()

    found = story.checkpoint(checkpoint)
    assert (found["status"], found["files"]) == ("unreachable", [])


def test_vanished_is_missing_and_rotated_is_deleted(story):
    checkpoint = story.save(100, 1)
    directory = story.files[checkpoint].parent
    shutil.rmtree(directory)
    assert story.reverify(checkpoint)["status"] == "missing"

    assert story.send("post", "runs/llm/rotated/", {"uri": f"file://{directory}/"}) == {
        "deleted": 1
    }

    assert story.reverify(checkpoint)["status"] == "deleted"


def test_a_file_that_holds_a_later_step_is_deleted_not_corrupt(story, root):
    def write(step):
        torch.save({"step": step, "model": {"fc.weight": torch.randn(32, 32)}}, root / "last.pt")

    write(100)
    checkpoint = story.save(100, 1, uri=str(root / "last.pt"), files=None)
    write(200)

    assert story.reverify(checkpoint)["status"] == "deleted"


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_of_two_registrations_of_one_file_the_earlier_save_is_deleted(story, root, order):
    bodies = {}
    for step in (1, 2):
        path = write_weights(root / "last.ckpt", seed=step)
        bodies[step] = {"run": "llm", "step": step, "uri": str(path), "files": [describe(path)]}
    for step in order:
        story.send("post", "checkpoints/", bodies[step] | {"saved_at": story.at(step)})

    story.run_jobs()

    rows = story.get("checkpoints/?run=llm")["results"]
    assert [(row["step"], row["status"]) for row in rows] == [(2, "verified"), (1, "deleted")]


@pytest.mark.parametrize(("rewritten", "status"), [(False, "verified"), (True, "deleted")])
def test_storage_decides_whether_another_run_overwrote_a_checkpoint(story, rewritten, status):
    checkpoint = story.save(100, 1)
    path = story.files[checkpoint]
    if rewritten:
        time.sleep(0.02)
        write_weights(path, seed=1234)

    story.save(5, 2, run="other", uri=str(path.parent))

    assert story.checkpoint(checkpoint)["status"] == status


def test_another_runs_wrong_claim_does_not_remove_a_checkpoint_registered_after_it(story, root):
    path = write_weights(root / "shared" / "model.safetensors", seed=1234)
    claim = story.save(5, 2, run="other", uri=str(path.parent), verify=False)

    checkpoint = story.save(100, 1, uri=str(path.parent), files=[describe(path)])
    story.run_jobs(delayed=True)

    assert story.resume_id() == checkpoint
    assert story.checkpoint(claim)["status"] == "deleted"


@pytest.mark.parametrize("files", [None, "another algorithm"])
def test_an_overwrite_by_another_run_is_noticed_without_comparable_digests(story, files):
    checkpoint = story.save(100, 1)
    time.sleep(0.02)
    path = write_weights(story.files[checkpoint], seed=1234)
    digest = f"blake3:{blake3(path.read_bytes()).hexdigest()}"

    story.save(
        5,
        2,
        run="other",
        uri=str(path.parent),
        files=files and [describe(path) | {"digest": digest}],
    )

    assert story.checkpoint(checkpoint)["status"] == "deleted"


def test_the_id_of_a_copy_cannot_name_a_new_checkpoint(story, root):
    first = story.save(100, 1)
    body = {"uri": str(root / "second"), "tier": "remote"}
    taken = story.send("post", f"checkpoints/{first}/copies/", body)["id"]

    body = {"id": taken, "run": "llm", "step": 200, "uri": str(root / "third")}
    assert story.api.post("/api/v1/checkpoints/", body).status_code == 409


def test_of_saves_with_equal_times_the_later_step_is_compared_with_the_earlier(story):
    holed = story.save(100, 1, tensors=with_hole())
    good = story.save(50, 1)

    assert story.checkpoint(holed)["status"] == "corrupt"
    assert story.resume_id() == good


@pytest.mark.parametrize("backlog", [False, True])
def test_a_new_hole_is_found_against_the_ancestor_in_whichever_order(story, backlog):
    good = story.save(100, 1, verify=not backlog)
    holed = story.save(200, 2, tensors=with_hole())

    assert story.checkpoint(holed)["status"] == "corrupt"
    assert story.resume_id() == good


def test_an_accepted_finding_condemns_neither_that_checkpoint_nor_later_ones(story):
    story.save(100, 1)
    pruned = story.save(200, 2, tensors=with_hole())
    later = story.save(300, 3, tensors=with_hole())
    key = story.checkpoint(pruned)["findings"][0]["key"]

    story.send("post", f"checkpoints/{pruned}/accept/", {"key": key, "reason": "We prune."})
    story.run_jobs()

    assert story.checkpoint(pruned)["status"] == "verified"
    assert story.resume_id() == later


def test_a_wrong_digest_cannot_be_accepted(story):
    checkpoint = story.save(100, 1, verify=False)
    flip_bit(story.files[checkpoint])
    body = {"key": story.reverify(checkpoint)["findings"][0]["key"], "reason": "Please"}

    assert story.api.post(f"/api/v1/checkpoints/{checkpoint}/accept/", body).status_code == 409


@pytest.mark.parametrize(("restarted", "status"), [(False, "corrupt"), (True, "verified")])
def test_a_new_shape_is_an_error_only_within_one_attempt(story, restarted, status):
    attempt = story.start(0)
    parent = story.save(100, 1, attempt)
    if restarted:
        attempt = story.start(2, resumed_from=parent)

    wider = story.save(200, 3, attempt, tensors={"fc1.weight": with_hole()["fc1.weight"][:8]})

    assert story.checkpoint(wider)["status"] == status


def test_a_sound_second_copy_keeps_the_checkpoint_verified(story, root):
    checkpoint = story.save(100, 1)
    mirror = shutil.copytree(story.files[checkpoint].parent, root / "mirror")
    story.send("post", f"checkpoints/{checkpoint}/copies/", {"uri": str(mirror)})
    flip_bit(story.files[checkpoint])

    found = story.reverify(checkpoint)

    assert sorted(copy["status"] for copy in found["copies"]) == ["corrupt", "verified"]
    assert story.resume()["checkpoint"]["uri"] == str(mirror)


def test_the_newest_checkpoint_goes_first_and_the_lag_shows(story):
    saved = [story.save(step, step, verify=False) for step in (2, 3, 1)]
    assert story.get("runs/llm/")["verification_lag"]["pending"] == 3
    Job.objects.exclude(kind="verify").delete()

    lease = jobs.claim(jobs.ready_jobs(), worker="test")

    assert str(Copy.objects.get(id=lease.job.key).checkpoint_id) == saved[1]


def test_a_large_checkpoint_is_read_in_parts(story, root, monkeypatch):
    monkeypatch.setenv("TRAINKEEP_VERIFY_PART_BYTES", "60000")
    shards = [write_weights(root / "big" / f"rank{rank}.safetensors", rank) for rank in range(6)]
    body = {"run": "llm", "step": 1, "uri": str(root / "big"), "files": list(map(describe, shards))}
    checkpoint = story.send("post", "checkpoints/", body)["id"]

    assert story.run_jobs().count("scan_part") == 3
    assert story.checkpoint(checkpoint)["status"] == "verified"

    flip_bit(shards[4])
    assert story.reverify(checkpoint)["findings"][0]["file"] == "rank4.safetensors"


def test_the_scrub_finds_rot_in_the_stalest_copy_within_its_budget(story, monkeypatch):
    saved = [story.save(step, step) for step in range(3)]
    for days, checkpoint in zip((2, 9, 5), saved, strict=True):
        flip_bit(story.files[checkpoint])
        checked_at = timezone.now() - timedelta(days=days)
        Copy.objects.filter(checkpoint=checkpoint).update(checked_at=checked_at)
    size = story.files[saved[0]].stat().st_size
    monkeypatch.setenv("TRAINKEEP_SCRUB_BYTES_PER_DAY", str(size))

    assert (scrub(timedelta(minutes=5)), scrub(timedelta(minutes=5))) == (1, 0)
    story.run_jobs()

    statuses = [story.checkpoint(checkpoint)["status"] for checkpoint in saved]
    assert statuses == ["verified", "corrupt", "verified"]


def test_an_outage_during_a_scrub_does_not_move_the_resume_point(story, root):
    checkpoint = story.save(100, 1)
    Copy.objects.update(checked_at=timezone.now() - timedelta(days=2))
    root.rename(root.with_name("unmounted"))

    assert scrub(timedelta(minutes=5)) == 1
    story.run_jobs()

    assert story.resume_id() == checkpoint


def test_each_root_has_its_own_read_limit(db, settings, tmp_path, monkeypatch):
    settings.STORAGE_ROOTS = ["/slow", "s3://fast"]
    (tmp_path / "config.toml").write_text('[read_limits]\n"/slow/" = 1000')
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(tmp_path / "config.toml"))

    assert limiter_for("/slow/a").bytes_per_second == 1000
    assert limiter_for("/slow/a") is limiter_for("/slow/b")
    assert limiter_for("s3://fast/a") is None


def test_a_checkpoint_on_s3_is_verified_and_its_overwrite_is_noticed(story, s3, settings, root):
    settings.STORAGE_ROOTS = [f"s3://{s3.bucket}"]
    path = write_weights(root / "upload" / "model.safetensors", 0)
    uri = s3.upload(path.parent, "registry/step-1")
    body = {"run": "llm", "step": 1, "uri": uri, "files": [describe(path)]}
    checkpoint = story.send("post", "checkpoints/", body)["id"]
    assert story.reverify(checkpoint)["status"] == "verified"

    s3.upload(write_weights(path, 1).parent, "registry/step-1")

    assert story.reverify(checkpoint)["status"] == "corrupt"


def test_a_scrub_of_one_that_failed_its_drill_condemns_no_successor(story):
    attempt = story.start(0)
    odd = story.save(100, 1, attempt, tensors={"stray.weight": numpy.ones((8, 8), "float32")})
    pins.set_drill_state(Checkpoint.objects.get(id=odd), "failed")
    sound = story.save(200, 2, attempt)

    story.reverify(odd)

    assert story.resume_id() == sound


def test_two_copies_read_at_once_without_digests_must_agree(story, root, monkeypatch):
    checkpoint = story.save(100, 1, files=None, verify=False)
    mirror = shutil.copytree(story.files[checkpoint].parent, root / "mirror")
    story.send("post", f"checkpoints/{checkpoint}/copies/", {"uri": str(mirror)})
    flip_bit(story.files[checkpoint])
    read = verify._read

    def overtaken(*arguments):
        monkeypatch.setattr(verify, "_read", read)
        story.run_jobs()
        return read(*arguments)

    monkeypatch.setattr(verify, "_read", overtaken)
    story.run_jobs()

    copies = story.checkpoint(checkpoint)["copies"]
    assert sorted(copy["status"] for copy in copies) == ["corrupt", "verified"]


@pytest.fixture
def in_parts(story, root, monkeypatch):
    """A checkpoint whose two parts are read and not yet judged, and the job that would judge."""
    monkeypatch.setenv("TRAINKEEP_VERIFY_PART_BYTES", "1")
    shards = [write_weights(root / "big" / f"rank{rank}.safetensors", rank) for rank in range(2)]
    body = {"run": "llm", "step": 1, "uri": str(root / "big"), "files": list(map(describe, shards))}
    checkpoint = story.send("post", "checkpoints/", body)["id"]
    for _ in range(3):
        run_handler(
            jobs.claim(jobs.ready_jobs().filter(kind__in=["verify", "scan_part"]), worker="test")
        )
    return checkpoint, Job.objects.get(kind="verify", state="queued")


def test_a_check_that_was_given_up_leaves_no_readings_for_the_next(story, root, in_parts):
    checkpoint, job = in_parts
    verify.give_up(job)
    flip_bit(root / "big" / "rank1.safetensors")

    assert story.reverify(checkpoint)["status"] == "corrupt"


def test_a_checkpoint_rotated_in_mid_check_is_no_longer_being_verified(story, root, in_parts):
    story.send("post", "runs/llm/rotated/", {"uri": str(root / "big")})
    story.run_jobs()

    assert story.checkpoint(in_parts[0])["verifying"] is None
