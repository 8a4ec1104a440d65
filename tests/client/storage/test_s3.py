"""S3 as it behaves: throttling, versions, uploads that were cut off, and several stores."""

import json
import uuid

import pytest

from tests.support.s3_proxy import S3Proxy
from tests.support.waiting import free_port
from trainkeep.storage import Unreachable, open_location, stores
from trainkeep.storage.s3 import S3Location
from trainkeep_site.core.config import ConfigError, config


@pytest.fixture
def proxy(s3, monkeypatch):
    with S3Proxy(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


@pytest.fixture(scope="module")
def versioned(s3_server):
    s3_server.client.create_bucket(Bucket="versioned")
    s3_server.client.put_bucket_versioning(
        Bucket="versioned", VersioningConfiguration={"Status": "Enabled"}
    )
    return "versioned"


def held_in(s3, bucket, prefix):
    """The sizes of all versions, and the number of delete markers."""
    listing = s3.client.list_object_versions(Bucket=bucket, Prefix=prefix)
    sizes = sorted(each["Size"] for each in listing.get("Versions", []))
    return sizes, len(listing.get("DeleteMarkers", []))


def test_deleting_in_a_versioned_bucket_frees_the_bytes(s3, versioned):
    for key, size in [("a/w.pt", 10), ("a/w.pt", 10), ("a/other.pt", 3), ("ab/w.pt", 7)]:
        s3.client.put_object(Bucket=versioned, Key=key, Body=b"x" * size)

    assert open_location(f"s3://{versioned}/a").delete(["w.pt"]) == []

    assert held_in(s3, versioned, "a") == ([3, 7], 0)


def test_other_bytes_that_had_the_key_earlier_stay_and_do_not_come_back(s3, versioned):
    s3.client.put_object(Bucket=versioned, Key="b/last.ckpt", Body=b"earlier")
    s3.client.put_object(Bucket=versioned, Key="b/last.ckpt", Body=b"now")

    assert open_location(f"s3://{versioned}/b/last.ckpt").delete(["last.ckpt"]) == []

    assert held_in(s3, versioned, "b/") == ([7], 1)
    assert "Contents" not in s3.client.list_objects_v2(Bucket=versioned, Prefix="b/")


@pytest.mark.parametrize("denied", ["versionId=", "versions"])
def test_versions_that_may_not_be_removed_are_named(s3, proxy, versioned, denied):
    folder = uuid.uuid4().hex
    s3.client.put_object(Bucket=versioned, Key=f"{folder}/w.pt", Body=b"12345")
    proxy.interfere = lambda _, path: denied in path and (403, "AccessDenied")

    assert open_location(f"s3://{versioned}/{folder}").delete(["w.pt"]) == ["w.pt"]

    assert held_in(s3, versioned, folder) == ([5], 1)


def test_patience_outlasts_throttling_but_not_a_refusal(s3, proxy, tmp_path):
    (tmp_path / "w.pt").write_bytes(b"weights")
    location = S3Location(f"s3://{s3.bucket}/{tmp_path.name}", patience=600)
    answers = [(503, "SlowDown")] * 4
    proxy.interfere = lambda *_: answers and answers.pop()

    location.upload(tmp_path / "w.pt", "w.pt")

    stored = s3.client.get_object(Bucket=s3.bucket, Key=f"{tmp_path.name}/w.pt")
    assert (stored["Body"].read(), answers) == (b"weights", [])
    answers += [(403, "AccessDenied")] * 2
    with pytest.raises(Unreachable, match="AccessDenied"):
        location.upload(tmp_path / "w.pt", "w.pt")
    assert len(answers) == 1


def test_uploads_are_aborted_under_the_prefix_only(s3):
    for key in ("cut/step-1/w.pt", "cut/step-10/w.pt"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)

    assert S3Location(f"s3://{s3.bucket}/cut/step-1").abort_uploads() == 1

    left = s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix="cut/")["Uploads"]
    assert [each["Key"] for each in left] == ["cut/step-10/w.pt"]


def test_each_root_is_served_by_its_own_store(s3, configure, monkeypatch, tmp_path):
    for root in ("near", "far", "profiled"):
        s3.client.put_object(Bucket=s3.bucket, Key=f"{root}/w.pt", Body=b"1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-this-one")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    keys = 'access_key_id = "test"\nsecret_access_key = "testsecret"'
    with S3Proxy(s3) as other:
        (tmp_path / "aws").write_text(
            f"[profile cold]\nendpoint_url = {other.url}\n"
            "aws_access_key_id = test\naws_secret_access_key = testsecret\n"
        )
        configure(
            f'[stores."s3://{s3.bucket}/near/"]\nendpoint_url = "{s3.url}"\n{keys}\n'
            f'[stores."s3://{s3.bucket}/far"]\nendpoint_url = "{other.url}"\n{keys}\n'
            f'[stores."s3://{s3.bucket}/profiled"]\nprofile = "cold"\n'
        )

        for root in ("near", "far", "profiled"):
            assert [each.path for each in open_location(f"s3://{s3.bucket}/{root}").files()] == [
                "w.pt"
            ]

    asked_for = {path.partition("prefix=")[2].partition("%")[0] for _, path, _ in other.requests}
    assert asked_for == {"far", "profiled"}
    with pytest.raises(Unreachable):
        open_location(f"s3://{s3.bucket}/nearby").files()
    assert "testsecret" not in repr(config())
    child = json.loads(stores.environment_for(f"s3://{s3.bucket}/near/w.pt")[stores.VARIABLE])
    assert [each["endpoint_url"] for each in child.values()] == [s3.url]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('[stores."/data"]\nregion = "x"', "not an s3:// prefix"),
        ('[stores."s3://a"]\nendpoint = "hunter2"', "no setting 'endpoint'"),
        ('[stores."s3://a"]\nsecret_access_key = "hunter2"', "both access_key_id"),
        ('[stores."s3://a"]\nendpoint_url = "hunter2:9000"', "must begin with http"),
    ],
)
def test_a_wrong_store_is_named_without_its_secrets(configure, table, complaint):
    configure(table)

    with pytest.raises(ConfigError, match=complaint) as refusal:
        config()

    assert "hunter2" not in str(refusal.value)
