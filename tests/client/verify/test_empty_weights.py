"""A model's configuration promises tensors."""

import pytest
import torch
from safetensors.torch import save_file

from tests.client.verify.saves import alarms
from trainkeep.verify import verify_checkpoint


@pytest.mark.parametrize(
    ("other", "expected"),
    [(None, ["placeholder_tensor"]), ("rng_state.pth", ["placeholder_tensor"]), ("net.pt", [])],
)
def test_weights_without_a_tensor_are_damage_unless_they_lie_elsewhere(tmp_path, other, expected):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    save_file({}, tmp_path / "model.safetensors")
    if other:
        torch.save({"a": torch.ones(4)}, tmp_path / other)
    assert [code for code, _ in alarms(verify_checkpoint(tmp_path))] == expected
