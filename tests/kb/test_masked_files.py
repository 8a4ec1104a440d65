"""An attachment loses its secrets and keeps its format."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import tarfile
import zipfile

import pytest
from django.core.exceptions import ValidationError

from trainkeep_site.core.masking import files
from trainkeep_site.core.masking.files import masked_file, zstd

TOKEN = b"hf_" + b"qVxTzLmNbRkWpYdGsHcJfAeUoIiKlMnBvC"
LOG = b"step 1\nlogin with %s failed\ncaf\xe9\n"


def zipped(data):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("other.txt", "other")
        archive.writestr("logs/job.log", data)
    return output.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.read("other.txt") == b"other"
        return archive.read("logs/job.log")


def tarred(data):
    output, info = io.BytesIO(), tarfile.TarInfo("job.log.gz")
    info.size = len(packed := gzip.compress(data))
    with tarfile.open(fileobj=output, mode="w:gz") as archive:
        archive.addfile(info, io.BytesIO(packed))
    return output.getvalue()


def untarred(content):
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:gz") as archive:
        return gzip.decompress(archive.extractfile("job.log.gz").read())


FORMATS = {
    "plain": (bytes, bytes),
    "nul": (lambda data: b"\0" + data, lambda content: content.split(b"\0")[1]),
    "gzip": (gzip.compress, gzip.decompress),
    "bzip2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zstd": (zstd.compress, zstd.decompress),
    "zip": (zipped, unzipped),
    "tar": (tarred, untarred),
    "utf-16": (
        lambda data: data.decode("latin-1").encode("utf-16"),
        lambda content: content.decode("utf-16").encode("latin-1"),
    ),
}


@pytest.mark.parametrize("format", FORMATS)
def test_a_secret_is_masked_and_a_file_without_one_is_untouched(format):
    pack, unpack = FORMATS[format]

    assert unpack(masked_file(pack(LOG % TOKEN))) == LOG % b"[masked]"
    clean = pack(LOG % b"nothing")
    assert masked_file(clean) == clean


def test_nuls_inside_a_secret_do_not_hide_it():
    assert masked_file(LOG % (TOKEN[:9] + b"\0" + TOKEN[9:])) == LOG % b"[masked]"
    assert masked_file(f"use {TOKEN.decode()}".encode("utf-16-le")) == b"use [masked]"


def test_a_compressed_log_that_was_cut_short_is_searched():
    content = masked_file(gzip.compress(LOG % TOKEN)[:-8])

    assert gzip.decompress(content) == LOG % b"[masked]"


def test_binary_data_keeps_its_length_and_still_loads():
    noise = random.Random(0).randbytes(200_000)
    dump = pickle.dumps({"noise": noise, "env": TOKEN.decode(), "rank": 3})

    loaded = pickle.loads(masked_file(dump))

    assert loaded == {"noise": noise, "env": "[masked]".ljust(len(TOKEN), "*"), "rank": 3}


def test_what_cannot_be_searched_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2**20)

    with pytest.raises(ValidationError, match="unpacks to more than 1 MiB"):
        masked_file(gzip.compress(bytes(2**21)))
    with pytest.raises(ValidationError, match="damaged or encrypted"):
        masked_file(zipped(LOG % TOKEN)[:-30])
