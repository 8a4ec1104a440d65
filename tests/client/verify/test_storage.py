"""Confinement to the roots, and failures of storage that must never read as corruption."""

import os
import random
import time

import pytest
import torch
from blake3 import blake3

from tests.client.verify.saves import (
    FORMATS,
    Training,
    alarms,
    alarms_at,
    orbax_saves,
    overwrite,
    save,
)
from tests.support.server import free_port
from trainkeep.manifest import hash_files
from trainkeep.storage import (
    Changed,
    OutsideRoots,
    RateLimiter,
    StorageError,
    local,
    open_location,
    root_of,
)
from trainkeep.verify import verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def large():
    return {"fc.weight": torch.randn(1000, 1000)}


class OnRead(RateLimiter):
    """Acts in the middle of a verification, at its first large read."""

    def __init__(self, action):
        self.actions = [action]

    def acquire(self, size):
        if size > 100_000 and self.actions:
            self.actions.pop()()


@pytest.mark.parametrize(
    "uri",
    ["/data/../etc", "/data2/x", "file:///data/%2e%2e/etc", "file://host/data/x", "http://x/data"]
    + ["s3://bucket/runs2", "s3://bucket/runs/../x", "s3://bucket2/runs/x", "/data/\0", ""],
)
def test_places_outside_the_roots_are_refused(uri):
    with pytest.raises(StorageError):
        root_of(uri, ["/data/", "s3://bucket/runs/"])


def test_the_innermost_root_is_chosen():
    assert root_of("file:///data//fast/./x/", ["/data", "file:///data/fast/"]) == "/data/fast"


def test_links_cannot_leave_the_roots(tmp_path):
    root, secret = tmp_path / "root", save(large(), tmp_path / "outside")
    inside = save(large(), root / "real")
    (root / "last.pt").symlink_to(inside)
    (root / "away").symlink_to(secret.parent)
    (root / "real" / "extra.pt").symlink_to(secret)
    roots = [str(root)]

    assert alarms_at(root / "last.pt", roots=roots) == []
    for place in (root / "away", root / "away" / secret.name, root / "real"):
        report = verify_checkpoint(place, roots=roots)
        assert (report.status, alarms(report)[0][0]) == ("unreachable", "outside_roots")
        assert hash_files(secret)[0].digest not in [file.digest for file in report.files]
    for place, path in [(root / "away", secret.name), (root / "real", "../../outside/state.pt")]:
        with pytest.raises(OutsideRoots):
            open_location(place, roots).delete([path])
    assert secret.exists()


def test_gone_is_told_from_unreachable(tmp_path, monkeypatch):
    def outcome(place, root):
        report = verify_checkpoint(place, roots=[str(root)])
        return report.status, report.gone

    mount = tmp_path / "mount"
    assert outcome(mount / "step-1", mount) == ("unreachable", False)
    mount.mkdir()
    assert outcome(mount / "step-1", mount) == ("unreachable", True)
    (tmp_path / "fstab").write_text(f"# comment\nserver:/export {mount} nfs defaults 0 0\n")
    monkeypatch.setattr(local, "_FSTAB", tmp_path / "fstab")
    assert outcome(mount / "step-1", mount) == ("unreachable", False)


def test_pipes_loops_and_odd_names_do_not_stop_a_check(tmp_path):
    save(large(), tmp_path)
    os.mkfifo(tmp_path / "pipe.pt")
    (tmp_path / "up").symlink_to(tmp_path.parent)
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "train.log").write_text("grows")
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "lost+found/#1234").write_text("from another file")
    assert [file.path for file in verify_checkpoint(tmp_path).files] == ["state.pt"]
    assert verify_checkpoint(tmp_path / "pipe.pt").status == "unreachable"


def test_a_file_that_changes_during_the_read_is_read_again(tmp_path):
    path = save(large(), tmp_path)
    os.utime(path, (1, 1))
    report = verify_checkpoint(path, threads=1, limiter=OnRead(lambda: save(large(), tmp_path)))
    assert report.status == "verified"
    assert report.files[0].digest == hash_files(path)[0].digest
    assert report.files[0].version == str(path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("bad_reads", "status", "code"),
    [(1, "verified", "unstable_read"), (99, "unreachable", "still_changing")],
)
def test_bad_reads_do_not_condemn_good_bytes(tmp_path, monkeypatch, bad_reads, status, code):
    path, fill, flips = save(large(), tmp_path), local.LocalReader._fill, list(range(bad_reads))

    def faulty(reader, offset, buffer):
        fill(reader, offset, buffer)
        if offset == 0 and len(buffer) > 100_000 and flips:
            buffer[50_000 + 4 * flips.pop()] ^= 1

    monkeypatch.setattr(local.LocalReader, "_fill", faulty)
    report = verify_checkpoint(path)
    assert (report.status, alarms(report)) == (status, [(code, path.name)])


def test_a_checkpoint_rotated_away_during_the_read_is_gone(tmp_path):
    directory = save(large(), tmp_path / "step-1").parent
    torch.save({}, directory / "small.pt")
    remove = OnRead(lambda: open_location(directory).delete(["state.pt", "small.pt"]))
    assert verify_checkpoint(directory, threads=1, limiter=remove).gone


def test_progress_is_told_and_may_cancel(tmp_path):
    path, seen = save(large(), tmp_path), []
    verify_checkpoint(path, progress=lambda *done: seen.append(done))
    assert seen[-1] == (path.stat().st_size,) * 2

    def cancel(done, total):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        verify_checkpoint(path, progress=cancel, limiter=RateLimiter(4e6))


def test_threads_share_one_rate_limit(tmp_path):
    path, started = save(large(), tmp_path), time.monotonic()
    verify_checkpoint(path, threads=4, limiter=RateLimiter(8e6))
    assert time.monotonic() - started > 0.39


def test_deleting_takes_only_the_named_files(tmp_path):
    for name in ("a/x.pt", "a/b/y.pt", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for _ in range(2):
        open_location(tmp_path / "a", [str(tmp_path)]).delete(["x.pt", "b/y.pt"])
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("format", FORMATS)
def test_s3_gives_the_report_that_the_disk_gives(s3, tmp_path, format):
    state = {f"{n}.weight": torch.randn(8) for n in range(30)} | {"w": torch.randn(2200, 2000)}
    state["w"][2100, 7] = float("nan")
    (local := tmp_path / "step-1").mkdir()
    save(state, local, format)
    uri = s3.upload(local, f"{format}/step-1")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{format}/step-10/other.pt", Body=b"half")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{format}/step-1/folder/", Body=b"")
    remote, on_disk = verify_checkpoint(uri), verify_checkpoint(local)
    assert alarms(remote) == [("nan", "w")]
    assert [file.digest for file in remote.files] == [file.digest for file in on_disk.files]
    assert remote.profile == on_disk.profile


def test_orbax_arrays_are_read_from_s3(s3, tmp_path):
    uri = s3.upload(orbax_saves(tmp_path) / "damaged/nan", "orbax/nan")
    assert alarms_at(uri) == [("nan", "params.dense.kernel")]


def test_orbax_arrays_are_read_from_their_own_store(s3, configure, monkeypatch, tmp_path):
    uri = s3.upload(orbax_saves(tmp_path) / "damaged/nan", "own-store/nan")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.url}/elsewhere")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-this-one")
    configure(
        f'[stores."s3://{s3.bucket}/own-store"]\nendpoint_url = "{s3.url}"\n'
        'access_key_id = "test"\nsecret_access_key = "testsecret"\n'
    )
    assert alarms_at(uri) == [("nan", "params.dense.kernel")]


def test_s3_objects_are_copied_pinned_to_a_version_and_deleted(s3, tmp_path):
    path = save(Training().run(2).state(), tmp_path / "source")
    location = open_location(s3.upload(path, "single/state.pt"))
    assert location.copy_to(tmp_path / "copy").read_bytes() == path.read_bytes()
    reader = location.open("state.pt")
    overwrite(path, 20_000, b"\1\2")
    s3.upload(path, "single/state.pt")
    with pytest.raises(Changed):
        reader.read(0, 10)
    assert alarms_at(location.uri)[0][0] == "crc_mismatch"
    location.delete(["state.pt"])
    assert verify_checkpoint(location.uri).gone


def test_s3_that_is_down_or_denies_is_unreachable_not_gone(s3, tmp_path, monkeypatch):
    uri = s3.upload(save({"w": torch.ones(2)}, tmp_path).parent, "denied")
    reports = [verify_checkpoint("s3://no-such-bucket/x")]
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    reports.append(verify_checkpoint(uri))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    reports.append(verify_checkpoint(uri))
    assert [(report.status, report.gone) for report in reports] == [("unreachable", False)] * 3


def test_a_file_large_enough_to_be_hashed_on_several_threads_has_the_same_digest(tmp_path):
    content = random.Random(0).randbytes(1 << 20) * 65
    (tmp_path / "large.bin").write_bytes(content)

    (file,) = verify_checkpoint(tmp_path / "large.bin", threads=2).files

    assert file.digest == f"blake3:{blake3(content).hexdigest()}"
