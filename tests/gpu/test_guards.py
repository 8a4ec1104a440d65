"""The guards read their numbers from the device, and do not make the host wait for it."""

import math
from contextlib import contextmanager

import pytest
import torch

import trainkeep
from tests.client.optimizer_cases import Late
from trainkeep.guards import meter


def train(device, directory, spoil=lambda step, loss: loss, around=None):
    torch.manual_seed(0)
    model = Late().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def take_steps(until):
        while session.step < until:
            batch = torch.randn(16, 8, device=device)
            loss = spoil(session.step + 1, (model(batch, True) - batch).square().mean())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            session.end_step(loss)

    with trainkeep.start(directory, model, optimizer, save_every=None, armed=True) as session:
        take_steps(5)
        with around or torch.enable_grad():
            take_steps(40)
    return session.step


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step, loss: loss * (math.nan if step == 13 else 1), "loss is nan at step 13"),
        (lambda step, loss: loss * (1e6 if step == 13 else 1), "gradient norm .* step 13, above"),
        (lambda step, loss: loss + (1e3 if step >= 13 else 0), "loss leapt .* at step 13"),
    ],
)
def test_a_fault_is_found_at_its_step(device, tmp_path, spoil, message):
    with pytest.raises(trainkeep.GuardTripped, match=message):
        train(device, tmp_path, spoil)


@contextmanager
def never_waiting_for(device):
    """torch then raises at `.item()` and at every other call that drains the device's queue."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def test_healthy_steps_trip_nothing_and_never_drain_the_device(device, tmp_path, caplog):
    assert train(device, tmp_path, around=never_waiting_for(device)) == 40
    assert "not guarded" not in caplog.text


def test_a_window_brings_back_each_steps_numbers(device):
    # 3, 4 and 12 make 13, in three types, of which one is offloaded.
    places = [(3, device, torch.bfloat16), (4, device, torch.float16), (12, "cpu", torch.float32)]
    parts = [torch.full((1,), value, device=where, dtype=kind) for value, where, kind in places]
    clock, readings = meter.Clock(device), []
    for step in (1, 2):
        reading = meter.Reading(clock.mark(), step=step, grad_norm=meter.norm_of(parts))
        reading.loss = meter.scalar(torch.full((2,), step / 4, device=device))
        reading.data_waits.append((clock.mark(), clock.mark()))
        reading.ended = clock.mark()
        readings.append(reading)

    rows, is_finite = meter.Window(readings, meter.norm_of(parts), clock).read()

    assert (rows[:, meter.LOSS].tolist(), is_finite) == ([0.25, 0.5], True)
    assert rows[:, meter.GRAD_SQUARED].tolist() == pytest.approx([169, 169])
    assert (rows[:, meter.COMPUTE] > 0).all() and (rows[:, meter.DATA_WAIT] >= 0).all()
