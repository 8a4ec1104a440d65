import pytest
import torch

from tests.client.verify.saves import save
from trainkeep.verify import verify_checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def check(tmp_path):
    """Save a state and verify it against the last one that this test saved and that was sound."""
    saves, profiles = [], [None]

    def save_and_verify(state, format="zip", **options):
        saves.append(save(state, tmp_path / f"save-{len(saves)}", format))
        report = verify_checkpoint(saves[-1].parent, baseline=profiles[-1], **options)
        if report.status == "verified":
            profiles.append(report.profile)
        return report

    return save_and_verify
