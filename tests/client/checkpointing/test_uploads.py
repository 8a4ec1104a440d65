"""A session that saves to S3: throttling, uploads that were cut off, and what each node fetches."""

import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import make_parts, take_steps, train
from tests.support.s3_proxy import S3Proxy
from tests.support.waiting import wait_until
from trainkeep.checkpointing.resume import Resolver
from trainkeep.examples.tiny_model import weights_digest
from trainkeep.verify import verify_checkpoint


@pytest.fixture
def proxy(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("TRAINKEEP_SPOOL_DIR", str(tmp_path / "spool"))
    with S3Proxy(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


@pytest.fixture
def place(s3, tmp_path):
    return f"s3://{s3.bucket}/{tmp_path.name}"


@pytest.mark.parametrize("is_tiered", [False, True], ids=["plain", "tiered"])
def test_a_save_outlasts_throttling(proxy, place, tmp_path, is_tiered):
    parts = make_parts()
    with parts.start(place, fast_directory=tmp_path if is_tiered else None) as session:
        take_steps(session, parts, 3)
        until = time.monotonic() + 2
        proxy.interfere = lambda *_: time.monotonic() < until and (503, "SlowDown")
        saved = session.save()
        saved.wait()

    assert verify_checkpoint(saved.uri).status == "verified"
    assert train(place, 3).first_step == 3


def test_a_save_that_runs_out_of_patience_keeps_its_files(
    proxy, place, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("TRAINKEEP_S3_PATIENCE", "0.2s")
    parts = make_parts()
    with parts.start(place) as session:
        take_steps(session, parts, 3)
        proxy.interfere = lambda method, _: method == "PUT" and (503, "SlowDown")
        with pytest.raises(trainkeep.SaveFailed, match="SlowDown"):
            session.save().wait()
        kept = Path(re.search(r"files stay in (\S+),", caplog.text)[1])
        assert verify_checkpoint(kept).status == "verified"

        proxy.interfere = lambda *_: None
        take_steps(session, parts, 4)
        session.save().wait()

    assert not kept.exists()


def save_a_large_model(place):
    with trainkeep.start(place, torch.nn.Linear(1500, 1500), resume=False) as session:
        session.end_step()
        session.save()


def test_the_next_start_removes_an_upload_that_was_cut_off(s3, proxy, place, launch, tmp_path):
    def left():
        prefix = {"Bucket": s3.bucket, "Prefix": f"{tmp_path.name}/"}
        uploads = s3.client.list_multipart_uploads(**prefix).get("Uploads", [])
        objects = s3.client.list_objects_v2(**prefix).get("Contents", [])
        return sorted(each["Key"].partition("/")[2] for each in (*uploads, *objects))

    def kill_at_the_second_part(method, path):
        if "partNumber=2" in path:
            os.kill(job.processes[0].pid, signal.SIGKILL)

    proxy.interfere = kill_at_the_second_part
    job = launch(save_a_large_model, place)
    job.wait(-signal.SIGKILL)
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"{tmp_path.name}/corpus.tar")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{tmp_path.name}/step-00000001/state.json")
    assert left() == ["corpus.tar", "step-00000001/model.pt", "step-00000001/state.json"]

    with make_parts().start(place) as session:
        assert session.step == 0
        wait_until(lambda: left() == ["corpus.tar"], 120)


def train_sharded(place):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    with trainkeep.start(place, model, optimizer, save_every=2) as session:
        print(f"starting at step {session.step}")
        while session.step < 3:
            model(torch.randn(4, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            session.end_step()
    print(f"final weights {weights_digest(model)}")


def test_each_node_fetches_only_what_it_loads(proxy, place, launch):
    first = launch(train_sharded, place, ranks=2).wait()
    proxy.requests.clear()

    second = launch(train_sharded, place, ranks=2, before=skip_local_verification).wait()

    assert second.output.count("starting at step 2") == 2 and second.digest == first.digest
    fetched = Counter(path.rpartition("/")[2] for how, path, _ in proxy.requests if how == "GET")
    assert [fetched[name] for name in ("__0_0.distcp", "__1_0.distcp", "rank-00001.pt")] == [
        1,
        1,
        1,
    ]
    assert fetched[".metadata"] == 2


def skip_local_verification():
    """With no registry, rank 0 would first read the whole checkpoint to verify it."""
    Resolver._flaw_in = lambda *_: None
