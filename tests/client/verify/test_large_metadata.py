"""Distributed checkpoints whose metadata is too large to keep as objects, or to read at all."""

import pickle

import pytest
import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from tests.client.verify.saves import alarms, save
from trainkeep.formats import dcp_metadata
from trainkeep.formats.detect import LayoutReader
from trainkeep.manifest import hash_files
from trainkeep.storage import open_location
from trainkeep.verify import verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def write_metadata(directory, tensors, ranks):
    """Each location shares its corner with its shard, so the pickle refers far back for it."""
    entries, places, shape = {}, {}, torch.Size([2, 3])
    for number in range(tensors):
        name = f"layers.{number}.proj.weight"
        chunks = [ChunkStorageMetadata(torch.Size([2 * rank, 0]), shape) for rank in range(ranks)]
        whole = torch.Size([2 * ranks, 3])
        entries[name] = TensorStorageMetadata(TensorProperties(torch.float32), whole, chunks)
        for rank, chunk in enumerate(chunks):
            index = MetadataIndex(name)
            object.__setattr__(index, "offset", chunk.offsets)
            places[index] = _StorageInfo(f"__{rank}_0.distcp", 1000 * number, 1000)
    (directory / ".metadata").write_bytes(pickle.dumps(Metadata(entries, storage_data=places)))


@pytest.mark.slow
def test_every_shard_is_found_in_a_pickle_too_large_to_remember_whole(tmp_path):
    write_metadata(tmp_path, tensors=40, ranks=500)
    location = open_location(tmp_path)
    with location.open(".metadata") as file:
        metadata = dcp_metadata.Metadata(file)

    assert metadata.layout.problems == [] and len(metadata.layout.needs) == 500
    extents = sorted(metadata.extents_in("__499_0.distcp"))
    assert [(each.name, each.offset, each.corner, each.shape, each.whole) for each in extents] == [
        (f"layers.{number}.proj.weight", 1000 * number, (998, 0), (2, 3), (1000, 3))
        for number in range(40)
    ]


def test_a_rank_that_the_metadata_does_not_place_is_missed(tmp_path):
    write_metadata(tmp_path, tensors=2, ranks=3)
    content = pickle.loads((tmp_path / ".metadata").read_bytes())  # Written just above.
    content.storage_data.popitem()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(content))
    location = open_location(tmp_path)
    with location.open(".metadata") as file:
        [problem] = LayoutReader(location).read(file).problems
    assert (problem.code, problem.tensor) == ("missing_shard", "layers.1.proj.weight")


def test_past_the_limit_only_digests_can_verify_it(tmp_path, monkeypatch):
    data = save({f"{n}.weight": torch.randn(4) for n in range(5)}, tmp_path, "dcp")
    expected = hash_files(tmp_path)
    monkeypatch.setattr(dcp_metadata, "MAX_SHARDS", 4)

    unvouched = verify_checkpoint(tmp_path)
    assert unvouched.status == "unreachable" and ("too_large", ".metadata") in alarms(unvouched)
    assert verify_checkpoint(tmp_path, expected=expected).status == "verified"
    data.unlink()
    assert verify_checkpoint(tmp_path, expected=expected).status == "corrupt"
