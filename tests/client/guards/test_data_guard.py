import pytest
import torch

import trainkeep
from tests.client.loop import flip_a_byte, make_parts


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.pixels = torch.rand(40, 3, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return {"index": index, "pixels": self.pixels[index], "label": index % 5}


def first_batch(dataset):
    return next(iter(torch.utils.data.DataLoader(dataset, 8, shuffle=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shuffled_batches_pass_in_any_precision(dtype):
    dataset = Images()
    guard = trainkeep.DataGuard(dataset, every=1, samples=8, ranges={"pixels": (0, 0.9999)})
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(dataset, 8, shuffle=True):
            batch["pixels"] = batch["pixels"].to(dtype)
            assert guard.check(batch, batch["index"]) == []


def test_one_low_bit_in_bf16_is_found_and_its_sample_named():
    dataset = Images()
    batch = first_batch(dataset)
    batch["pixels"] = batch["pixels"].bfloat16()
    batch["pixels"].view(torch.int16)[5, 1, 2] ^= 1

    problems = trainkeep.DataGuard(dataset, samples=8).check(batch, batch["index"])

    assert problems == [f"field pixels of sample {batch['index'][5]} is not what the dataset holds"]


def test_a_sample_that_changed_in_storage_is_found():
    dataset = Images()
    guard = trainkeep.DataGuard(dataset, every=1)

    def check():
        return guard.check(torch.utils.data.default_collate([dataset[7]]), [7])

    assert check() == []
    dataset.pixels[7, 0, 0] += 0.5
    assert check() == ["field pixels of sample 7 has changed since it was last read"]


def test_ranges_and_their_names_are_checked():
    dataset = Images()
    batch = torch.utils.data.default_collate([dataset[0], dataset[4]])

    problems = trainkeep.DataGuard(dataset, ranges={"label": (0, 3)}).check(batch, [0, 4])

    assert problems == ["field label runs from 0 to 4, outside 0 to 3"]
    with pytest.raises(trainkeep.TrainkeepError, match="ranges names"):
        trainkeep.DataGuard(dataset, ranges={"labels": (0, 3)}).check(batch, [0, 4])


@pytest.mark.parametrize("row", [[5, 6, 0, 0], [0, 0, 5, 6]])
def test_padding_is_no_difference(row):
    guard = trainkeep.DataGuard([{"ids": [5, 6]}])

    assert guard.check({"ids": torch.tensor([row])}, [0]) == []


def test_random_augmentation_raises_no_alarm_and_training_keeps_its_seeds():
    class Mirrored(Images):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return (
                {**sample, "pixels": sample["pixels"].flip(1)} if torch.rand(()) < 0.5 else sample
            )

    torch.manual_seed(0)
    dataset = Mirrored()
    batch, before = first_batch(dataset), torch.get_rng_state()

    assert trainkeep.DataGuard(dataset, samples=8).check(batch, batch["index"]) == []
    assert torch.equal(torch.get_rng_state(), before)


def test_an_armed_job_stops_at_a_bad_batch(run):
    dataset = Images()
    batch = first_batch(dataset)
    batch["label"] += 1
    session = make_parts().start(run.directory, armed=True, data_guard=trainkeep.DataGuard(dataset))

    with pytest.raises(trainkeep.GuardTripped, match="bad batch at step 1"), session:
        session.check_batch(batch, batch["index"])
        session.end_step(1.0)

    assert [each["cause"] for each in run.incidents()] == ["dataloader"]


def test_a_datasets_files_are_checked_against_their_manifest(tmp_path):
    for name in ("a.bin", "b.bin", "c.bin", "d.log"):
        (tmp_path / name).write_bytes(name.encode() * 10)
    trainkeep.record_dataset(tmp_path)
    assert trainkeep.check_dataset(tmp_path) == []

    flip_a_byte(tmp_path / "a.bin")
    (tmp_path / "b.bin").write_bytes(b"")
    (tmp_path / "d.log").rename(tmp_path / "e.log")

    assert trainkeep.check_dataset(tmp_path) == [
        "a.bin does not match its digest",
        "b.bin has 0 bytes, not 50",
        "d.log is missing",
        "e.log is not in the manifest",
    ]
    assert len(trainkeep.check_dataset(tmp_path, digests=False)) == 3
