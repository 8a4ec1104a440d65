import pytest
import torch

from trainkeep.drill import Recorder, current_drill, tensor_digest
from trainkeep.drill.digests import _contract, _weighted_sum, as_integers
from trainkeep.drill.record import condense, join_ranks
from trainkeep.errors import TrainkeepError

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]


def test_the_digest_never_changes_because_witnesses_store_it():
    assert (
        tensor_digest(torch.arange(24, dtype=torch.float32).reshape(2, 3, 4)) == "cde699c9b9400000"
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_single_bit_changes_the_digest(dtype):
    tensor = torch.arange(6.0).reshape(2, 3).to(dtype)
    raw, digests = tensor.view(torch.uint8).view(-1), {tensor_digest(tensor)}
    for bit in range(8 * len(raw)):
        raw[bit // 8] ^= 1 << bit % 8
        digests.add(tensor_digest(tensor))
        raw[bit // 8] ^= 1 << bit % 8
    assert len(digests) == 8 * len(raw) + 1


def test_the_digest_follows_positions_and_not_the_memory_layout():
    tensor = torch.randn(600, 500)
    assert tensor_digest(tensor.t().contiguous().t()) == tensor_digest(tensor)
    assert tensor_digest(tensor.roll(1, 0)) != tensor_digest(tensor)
    words = as_integers(tensor)
    shards = _weighted_sum(words[:, :123], [0, 0]) + _weighted_sum(words[:, 123:], [0, 123])
    assert f"{int(shards) % 2**64:016x}" == tensor_digest(tensor)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 1, 5), (2100, 2000)])
def test_the_gpus_way_to_a_digest_gives_the_cpus_result(shape, monkeypatch):
    tensors = [torch.randn(shape).to(dtype) for dtype in (*DTYPES[:3], torch.bool)]
    on_cpu = [tensor_digest(tensor) for tensor in tensors]
    monkeypatch.setattr("trainkeep.drill.digests._contract_on_cpu", _contract)
    assert [tensor_digest(tensor) for tensor in tensors] == on_cpu


def test_ranks_join_into_the_same_record_however_a_tensor_is_sharded():
    def joined(*ranks):
        records = [
            {
                "fingerprint": {"device": "H100", "deterministic": True},
                "start": {
                    "step": 1,
                    "rng": {},
                    "tensors": {"weights": weights, "buffers": weights},
                },
                "steps": [],
            }
            for weights in ranks
        ]
        return join_ranks([condense(record) for record in records])["start"]["tensors"]

    def holding(digest, sharded, name="w"):
        return {name: ["float32[4]", digest, sharded]}

    whole = joined(holding("07", False), holding("07", False))
    assert joined(*[holding("03", True), holding("04", True)] * 2) == whole
    assert [*joined(holding("07", False), holding("01", False, "next"))["weights"]] == ["w", "next"]
    apart = joined(holding("07", False), holding("08", False))
    assert "split:" in apart["weights"]["w"]
    assert apart["buffers"] == whole["buffers"]


def trained(recorder_for, steps=6):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    recorder = recorder_for(model, optimizer)
    for step in range(1, steps + 1):
        loss = model(batch := torch.randn(2, 4)).sum()
        loss.backward()
        optimizer.step()
        if recorder:
            recorder.batch(batch)
            recorder.step(step, loss)
        if recorder and step == 1:
            recorder.saved(step, "first")
    assert not model._forward_hooks and not optimizer._optimizer_step_post_hooks
    return model[0].weight


def test_a_witness_changes_nothing_in_the_run_and_leaves_no_hook():
    witnesses = {}
    watched = trained(lambda *parts: Recorder(*parts, on_witness=witnesses.__setitem__))
    assert torch.equal(watched, trained(lambda *_: None))
    assert [moment["step"] for moment in witnesses["first"]["steps"]] == [2, 3, 4]
    assert len({moment["batch"] for moment in witnesses["first"]["steps"]}) == 3


def test_a_witness_that_cannot_be_taken_does_not_stop_a_real_job(monkeypatch, caplog):
    def no_memory(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("trainkeep.drill.tape.start_digest", no_memory)
    witnesses = {}
    trained(lambda *parts: Recorder(*parts, on_witness=witnesses.__setitem__))
    assert not witnesses
    assert "could not record the witness" in caplog.text


def test_an_unreadable_request_never_reads_as_a_real_run(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAINKEEP_DRILL", str(tmp_path / "on-another-node"))
    with pytest.raises(TrainkeepError, match="visible on every node"):
        current_drill()
