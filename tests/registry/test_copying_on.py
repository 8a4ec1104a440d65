"""Workers copy a run's checkpoints on to S3, and no half copy counts."""

import os
import uuid

import pytest

from registry.models.checkpoint import Hold
from registry.replication import copying, sweeping
from tests.registry.story import describe, flip_bit
from trainkeep.storage import RateLimiter
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job
from workers.jobs import copy_on


class Archive:
    def __init__(self, story, s3):
        self.story, self.s3, self.key = story, s3, uuid.uuid4().hex
        self.uri = f"s3://{s3.bucket}/{self.key}"

    def set_policy(self, **settings):
        self.story.send("patch", "runs/llm/policy/", {"copy_to": self.uri, **settings})

    def work(self):
        jobs.enqueue("copies_due")
        self.story.run_jobs(delayed=True)

    def objects(self):
        listing = self.s3.client.list_objects_v2(Bucket=self.s3.bucket, Prefix=self.key)
        return [each["Key"] for each in listing.get("Contents", [])]

    def open_uploads(self):
        listing = self.s3.client.list_multipart_uploads(Bucket=self.s3.bucket, Prefix=self.key)
        return [each["Key"] for each in listing.get("Uploads", [])]

    def copies(self):
        """The status of each step's copy there."""
        listed = self.story.get("checkpoints/?run=llm")["results"]
        return {
            each["step"]: copy["status"]
            for each in listed
            for copy in self.story.checkpoint(each["id"])["copies"]
            if copy["uri"].startswith(self.uri)
        }


@pytest.fixture
def archive(story, s3, settings):
    made = Archive(story, s3)
    settings.STORAGE_ROOTS = [*settings.STORAGE_ROOTS, made.uri]
    return made


def save_three_files(story, size=1000):
    folder = story.root / "llm" / "checkpoint-7"
    folder.mkdir(parents=True)
    for name in ("a.dat", "b.dat", "c.dat"):
        (folder / name).write_bytes(os.urandom(size if name == "b.dat" else 1000))
    files = [describe(path) for path in sorted(folder.iterdir())]
    body = {"run": "llm", "step": 7, "uri": str(folder), "files": files}
    checkpoint = story.send("post", "checkpoints/", body)["id"]
    story.run_jobs()
    assert story.checkpoint(checkpoint)["status"] == "verified"
    return checkpoint, folder


def test_a_copy_is_made_at_the_rate_and_serves_when_the_disk_is_lost(story, archive, monkeypatch):
    checkpoint, charged = story.save(100, 1), []
    monkeypatch.setattr(
        RateLimiter, "acquire", lambda self, size: charged.append((self.bytes_per_second, size))
    )

    archive.set_policy(copy_bytes_per_second=5_000)
    story.run_jobs()

    assert archive.copies() == {100: "verified"}
    assert {rate for rate, _ in charged} == {5_000}
    assert sum(size for _, size in charged) == story.files[checkpoint].stat().st_size
    assert story.resume()["copy"]["uri"] == str(story.files[checkpoint].parent)
    story.files[checkpoint].unlink()
    assert story.resume()["copy"]["uri"].startswith(f"{archive.uri}/llm/00000100-")
    assert not Hold.objects.exists()


def test_the_tier_has_its_own_interval_and_takes_only_safe_checkpoints(story, archive):
    attempt = story.start(0)
    archive.set_policy(copy_every_seconds=3 * 3600)
    for hour in range(1, 7):
        story.save(hour * 100, hour, attempt)
        archive.work()
    assert archive.copies() == {100: "verified", 400: "verified"}

    story.end(attempt, 6.5, reason="completed")
    archive.work()
    assert sorted(archive.copies()) == [100, 400, 600]

    story.save(900, 20, story.start(10, resumed_from=story.resume_id()))
    story.incident("numerics", 21)
    archive.work()
    assert sorted(archive.copies()) == [100, 400, 600]


def test_the_last_copies_there_outlive_the_plan(story, archive):
    attempt = story.start(0)
    archive.set_policy(copy_keep_last=5)
    saved = [story.save(hour * 100, hour, attempt) for hour in range(1, 7)]
    archive.work()
    assert sorted(archive.copies()) == [200, 300, 400, 500, 600]

    archive.set_policy(copy_keep_last=4, keep_days=0, delete_enabled=True, grace_seconds=0)
    for _ in range(2):
        jobs.enqueue("retention")
        archive.work()

    assert [story.files[each].exists() for each in saved] == [False] * 3 + [True] * 3
    assert archive.copies() == {200: "deleted"} | dict.fromkeys((300, 400, 500, 600), "verified")
    assert len(archive.objects()) == 4
    plan = story.get("runs/llm/retention/")
    assert plan["delete"] == [] and "last 4 copies" in plan["keep"][-1]["reason"]


class Killed(BaseException):
    """Nothing catches it, as nothing catches SIGKILL."""


@pytest.mark.parametrize("files_copied", [0, 1, 2, 3])
def test_a_worker_that_is_killed_leaves_no_copy_and_the_next_goes_on(
    story, archive, monkeypatch, files_copied
):
    save_three_files(story)
    archive.set_policy()
    copy_file, copied = copying.copy_file, []

    def copy_or_die(source, record, directory, **options):
        if len(copied) == files_copied < 3 and not Job.objects.filter(crashes=1).exists():
            key = f"{directory.partition(archive.s3.bucket + '/')[2]}/{record.path}"
            archive.s3.client.create_multipart_upload(Bucket=archive.s3.bucket, Key=key)
            raise Killed
        copy_file(source, record, directory, **options)
        copied.append(record.path)
        if len(copied) == files_copied == 3:
            raise Killed

    monkeypatch.setattr(copying, "copy_file", copy_or_die)
    sweeping.queue_due_copies()
    with pytest.raises(Killed):
        copy_on.run(jobs.claim(Job.objects.filter(kind="copy_on"), worker="doomed"))

    assert (archive.copies(), len(archive.objects())) == ({}, files_copied)
    assert story.get("runs/llm/retention/")["keep"][0]["reason"] == "it is being copied to S3"
    jobs.expire_leases("doomed")
    jobs.requeue_expired()
    story.run_jobs()
    assert (archive.copies(), archive.open_uploads()) == ({7: "verified"}, [])
    assert copied == ["a.dat", "b.dat", "c.dat"]


def test_a_copy_counts_only_once_it_has_been_read_back(story, archive):
    checkpoint, folder = save_three_files(story)
    archive.set_policy()
    sweeping.queue_due_copies()
    copy_on.run(jobs.claim(Job.objects.filter(kind="copy_on"), worker="test"))
    assert archive.copies() == {7: "pending"}
    archive.s3.client.put_object(
        Bucket=archive.s3.bucket, Key=archive.objects()[0], Body=b"x" * 1000
    )

    archive.work()

    assert archive.copies() == {7: "corrupt"}
    assert story.resume()["copy"]["uri"] == str(folder)


def test_a_source_that_has_rotted_is_not_copied_and_its_half_copy_goes(story, archive):
    checkpoint, folder = save_three_files(story, size=17 << 20)
    flip_bit(folder / "b.dat")

    archive.set_policy(copy_bytes_per_second=0)
    story.run_jobs()

    assert [key.rpartition("/")[2] for key in archive.objects()] == ["a.dat"]
    assert story.checkpoint(checkpoint)["status"] == "corrupt"
    archive.work()
    assert (archive.copies(), archive.objects(), archive.open_uploads()) == ({}, [], [])
    events = story.get("runs/llm/events/")["results"]
    assert "b.dat does not match" in next(e["text"] for e in events if e["kind"] == "copy_failed")
    assert not Hold.objects.exists()


@pytest.mark.parametrize("place", ["s3://elsewhere/x", "{root}/cold", "cold"])
def test_a_destination_must_be_on_s3_and_within_the_roots(story, place):
    story.start(0)

    answer = story.api.patch("/api/v1/runs/llm/policy/", {"copy_to": place.format(root=story.root)})

    assert (answer.status_code, list(answer.json()["error"]["fields"])) == (400, ["copy_to"])


def test_only_a_sessions_old_uploads_are_swept(archive, monkeypatch):
    ours, theirs = f"{archive.key}/llm/step-00000005/model.pt", f"{archive.key}/data/corpus.tar"
    for key in (ours, theirs):
        place = {"Bucket": archive.s3.bucket, "Key": key}
        upload = archive.s3.client.create_multipart_upload(**place)["UploadId"]
        archive.s3.client.upload_part(**place, UploadId=upload, PartNumber=1, Body=b"1")

    sweeping.abort_dead_uploads()
    assert len(archive.open_uploads()) == 2

    monkeypatch.setattr(sweeping, "_DEAD_AFTER_SECONDS", -60)
    sweeping.abort_dead_uploads()
    assert archive.open_uploads() == [theirs]
