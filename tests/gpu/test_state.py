"""Saving from the device, and resuming exactly on it."""

import pytest
import torch

import trainkeep
from tests.client import optimizer_cases as cases
from trainkeep.checkpointing.snapshot import make_stager
from trainkeep.verify import verify_checkpoint


def assert_sound(directory):
    """The cases have no loader and no scheduler, which the codes that begin with resume_ say."""
    [saved] = directory.glob("step-*")
    found = [each for each in verify_checkpoint(saved).findings if each.severity != "info"]
    assert [each for each in found if not each.code.startswith("resume_")] == []


@pytest.mark.parametrize("wrapping", ["whole", "fsdp"])
@pytest.mark.parametrize("name", cases.CASES)
def test_a_save_changes_nothing_and_its_resume_is_exact(device, one_rank, tmp_path, name, wrapping):
    cases.check(name, wrapping, device, tmp_path)

    assert_sound(tmp_path)


@pytest.mark.parametrize("wrapping", ["whole", "fsdp"])
@pytest.mark.parametrize("way", ["async_save", "fast_directory"])
def test_so_it_is_while_training_goes_on_beside_the_save(device, one_rank, tmp_path, way, wrapping):
    option = {way: way == "async_save" or tmp_path / "fast"}

    cases.check("master weights", wrapping, device, tmp_path / "run", **option)

    assert_sound(tmp_path / "run")


def test_the_fast_tiers_copy_is_whole_as_soon_as_it_is_made(device):
    weights, stager = torch.zeros(1 << 22, device=device), make_stager()
    for value in (1, 2):  # The second goes into the first one's buffer.
        weights.fill_(value)

        [copy] = stager.stage([weights])

        assert (copy[-1].item(), copy.sum().item()) == (value, value << 22)
        assert copy.is_cpu and copy.data_ptr() != weights.data_ptr()
        assert device.type == "cpu" or copy.is_pinned()


def test_a_fused_optimizer_and_a_scaler_resume_exactly_in_half_precision(device, tmp_path):
    def train(directory, steps):
        torch.manual_seed(0)
        model = cases.Late().to(device)
        rate = torch.tensor(1e-2, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19, growth_interval=3)
        options = {"scaler": scaler, "save_every": steps, "armed": True}
        with trainkeep.start(directory, model, optimizer, **options) as session:
            first = session.step
            while session.step < steps:
                batch = torch.randn(4, 8, device=device)
                with torch.autocast(device.type, torch.float16):
                    loss = (model(batch, True) - batch).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                session.end_step(loss)
        assert optimizer.param_groups[0]["lr"].device == rate.device
        return first, scaler.get_scale(), cases.bits(model)

    train(tmp_path / "cut", 7)

    assert train(tmp_path / "cut", 12) == (7, *train(tmp_path / "whole", 12)[1:])


def test_a_model_on_another_gpu_than_the_current_one_resumes_exactly(device, tmp_path):
    last = torch.device("cuda", torch.cuda.device_count() - 1) if device.type == "cuda" else device

    cases.check("plain", "whole", last, tmp_path / "run", fast_directory=tmp_path / "fast")
