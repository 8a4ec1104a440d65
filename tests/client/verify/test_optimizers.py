"""An optimizer's state is judged by what its step and the weights say must have happened to it."""

import copy
import shutil

import pytest
import torch
from torch import nn

from tests.client.verify.saves import Training, alarms, alarms_at

pytestmark = pytest.mark.filterwarnings("ignore")


def codes(report):
    return [code for code, _ in alarms(report)]


@pytest.mark.parametrize("format", ["zip", "dcp"])
def test_adam_without_moments_is_damage_only_after_it_must_have_stepped(check, format):
    assert codes(check(Training().state(), format)) == []

    state = Training().run(50).state()
    state["optimizer"]["state"] = {}
    assert "missing_optimizer" in codes(check(state, format))


def test_plain_sgd_needs_no_moments(check):
    assert codes(check(Training(optimizer=torch.optim.SGD).run(50).state())) == []


def test_moments_left_from_the_last_save_in_the_same_file(check):
    training = Training().run(5)
    earlier = copy.deepcopy(training.state())
    check(earlier)
    state = copy.deepcopy(training.run(5).state())
    for number, entry in state["optimizer"]["state"].items():
        entry |= {**earlier["optimizer"]["state"][number], "step": entry["step"]}
    assert codes(check(state)) == ["stale_file"]


@pytest.mark.parametrize("other", [torch.optim.RMSprop, torch.optim.Rprop, torch.optim.SGD])
def test_adam_may_rest_while_another_optimizer_trains(check, other):
    resting, training = Training().run(5), Training(optimizer=other).run(5)
    for _ in range(2):
        critic = {
            "critic": resting.model.state_dict(),
            "opt_critic": resting.optimizer.state_dict(),
        }
        assert codes(check(training.run(5).state(**critic))) == []


def test_one_of_two_optimizers_that_began_again(check):
    dense, experts = Training().run(20), Training().run(20)

    def state():
        more = {
            "experts": experts.model.state_dict(),
            "opt_experts": experts.optimizer.state_dict(),
        }
        return dense.state(**more)

    check(state())
    dense.run(5)
    experts = Training(experts.model).run(5)
    assert alarms(check(state())) == [("step_mismatch", "opt_experts")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("generator.pt", "critic.pt"), []), (("part0.pt", "part1.pt"), ["stale_file"])],
)
def test_a_second_model_may_rest_but_a_part_of_one_model_may_not(tmp_path, names, expected):
    trained, resting = Training().run(5), Training().run(5)
    (tmp_path / "a").mkdir()
    torch.save(trained.state(), tmp_path / "a" / names[0])
    state = {"model": resting.model.state_dict(), "optimizer": resting.optimizer.state_dict()}
    torch.save(state, tmp_path / "a" / names[1])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    torch.save(trained.run(5).state(), tmp_path / "b" / names[0])

    assert [code for code, _ in alarms_at(tmp_path / "b", baseline=tmp_path / "a")] == expected


def test_a_matrix_that_collapses_while_it_gets_gradients(check):
    training = Training().run(5)
    check(training.state())
    state = copy.deepcopy(training.run(5).state())
    state["model"]["3.weight"] *= 1e-38
    assert alarms(check(state)) == [("value_leap", "model.3.weight")]


class WithDeadLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.live, self.dead = nn.Linear(64, 4), nn.Linear(64, 2, bias=False)

    def forward(self, batch):
        return self.live(batch) + 0 * self.dead(batch).sum()


def test_weight_decay_may_take_a_dead_layer_to_nothing(check):
    training = Training(WithDeadLayer(), torch.optim.Adam, weight_decay=0.01, lr=0.01).run(5)
    check(training.state())
    while training.model.dead.weight.abs().max() > 1e-32 and training.step < 5000:
        training.run(50)
    assert 0 < training.model.dead.weight.abs().max() < 1e-30
    assert alarms(check(training.state())) == []
