"""An optimizer's state is judged by what its step and the weights say must have happened to it."""

import copy
import shutil

import pytest
import torch
from torch import nn

from tests.client.verify.saves import Training, alarms, alarms_at
from trainkeep.verify import verify_checkpoint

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


def edited(training, edit):
    """The training's state, with the optimizer's entry for each parameter passed to `edit`."""
    state = copy.deepcopy(training.state())
    for entry in state["optimizer"]["state"].values():
        edit(entry)
    return state


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.RMSprop, {}), (torch.optim.NAdam, {})],
)
def test_any_optimizer_that_keeps_averages_must_have_them(check, optimizer, options):
    state = Training(optimizer=optimizer, **options).run(40).state()
    state["optimizer"]["state"] = {}
    assert codes(check(state)) == ["missing_optimizer"]


@pytest.mark.parametrize("format", ["zip", "dcp"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: (entry["exp_avg"].zero_(), entry["exp_avg_sq"].zero_()),
        lambda entry: entry["exp_avg_sq"].zero_(),
        lambda entry: entry["exp_avg_sq"].square_().square_(),
    ],
    ids=["both zero", "second zero", "second too small"],
)
def test_moments_that_no_gradients_could_give(check, edit, format):
    assert set(codes(check(edited(Training().run(40), edit), format))) == {"impossible_state"}


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.9), (0.9, 0.0), (0.0, 0.9)])
@pytest.mark.parametrize("growth", [0.0, 0.999 / 0.9, 3.0])
def test_adams_moments_pass_under_the_gradients_that_part_them_most(check, betas, growth):
    training = Training(nn.Linear(8, 8), betas=betas)
    for training.step in range(1, 41):
        for parameter in training.model.parameters():
            parameter.grad = torch.full_like(parameter, 1e-12 * growth ** (training.step - 1))
        training.optimizer.step()
    assert codes(check(training.state())) == []


def test_a_critic_whose_loss_is_still_weighted_by_zero(check):
    training, critic = Training().run(40), Training().run(40)
    idle = edited(critic, lambda entry: (entry["exp_avg"].zero_(), entry["exp_avg_sq"].zero_()))
    assert codes(check(training.state(critic=idle["model"], opt_critic=idle["optimizer"]))) == []


@pytest.mark.parametrize(("beta", "expected"), [(0.0, []), (0.9, ["zero_hole"])])
def test_only_its_own_settings_explain_momentum_that_is_suddenly_zero(check, beta, expected):
    training = Training(nn.Linear(64, 96), betas=(beta, 0.999)).run(5)
    check(training.state())
    state = copy.deepcopy(training.run(5).state())
    state["optimizer"]["state"][0]["exp_avg"].view(-1)[1000:3000] = 0
    assert codes(check(state)) == expected


def test_a_learning_rate_of_zero_explains_unchanged_weights(check):
    training = Training(lr=0.0)
    for _ in range(2):
        assert codes(check(training.run(5).state())) == []


@pytest.mark.parametrize("options", [{}, {"optimizer": torch.optim.SGD, "momentum": 0.9}])
def test_a_whole_optimizer_left_from_the_last_save(check, options):
    training = Training(nn.Linear(64, 8), **options).run(1)
    earlier = copy.deepcopy(training.state())
    check(earlier, step=1)
    state = {"model": training.run(9).model.state_dict(), "optimizer": earlier["optimizer"]}
    state |= {"rng": earlier["rng"], "step": 10 if options else None}
    assert codes(check(state, step=10)) == ["stale_file"]


def test_one_of_two_optimizers_left_from_the_last_save(check):
    dense, experts = Training().run(5), Training().run(5)
    earlier = copy.deepcopy(experts.optimizer.state_dict())
    check(dense.state(opt_experts=earlier))
    for entry in earlier["state"].values():
        entry["step"] += 5
    [(code, tensor)] = alarms(check(dense.run(5).state(opt_experts=earlier)))
    assert code == "stale_file" and tensor.startswith("opt_experts.")


def test_a_restart_that_alone_would_pass_for_accumulation(check):
    first = Training().run(30)
    check(first.state())
    restarted = Training(first.model).run(10)
    assert codes(check(restarted.state(step=40))) == ["step_mismatch"]


def test_a_collapsed_matrix_needs_a_baseline_or_its_moments(check):
    training = Training().run(5)
    state = copy.deepcopy(training.state())
    state["model"]["3.weight"] *= 1e-41
    assert alarms(check(state)) == [("impossible_value", "model.3.weight")]

    check(training.model.state_dict())
    assert alarms(check(state["model"])) == [("value_leap", "3.weight")]


@pytest.mark.parametrize(("optimizer", "steps"), [(torch.optim.AdamW, 4), (torch.optim.ASGD, 8)])
def test_the_first_updates_of_a_warm_up_move_nothing(check, optimizer, steps):
    training = Training(nn.Linear(64, 8), optimizer)
    training.scheduler = torch.optim.lr_scheduler.LambdaLR(training.optimizer, lambda n: n / 10)
    check(training.state())
    assert codes(check(training.run(steps, accumulate=4).state())) == []

    weights = copy.deepcopy(training.model.state_dict())
    assert codes(check(training.run(8, accumulate=4).state(model=weights))) == ["weights_unchanged"]


def test_rprop_keeps_a_gradient_that_may_be_zero(check):
    training = Training(nn.Linear(64, 96), torch.optim.Rprop).run(1)
    check(training.state())
    state = copy.deepcopy(training.run(1).state())
    state["optimizer"]["state"][0]["prev"].view(-1)[1000:3000] = 0
    assert codes(check(state)) == []


@pytest.mark.parametrize(("has_moved", "expected"), [(False, []), (True, ["stale_file"])])
def test_a_model_may_rest_with_its_optimizer_in_another_file(tmp_path, has_moved, expected):
    pair = {"g": Training().run(5), "d": Training().run(5)}

    def write(step):
        directory = tmp_path / f"step_{step}"
        directory.mkdir()
        (directory / "state.json").write_text(f'{{"step": {step}}}')
        for name, training in pair.items():
            torch.save(training.model.state_dict(), directory / f"{name}.pt")
            torch.save(training.optimizer.state_dict(), directory / f"opt_{name}.pt")
        return directory

    baseline = verify_checkpoint(write(5)).profile
    pair["g"].run(5)
    if has_moved:
        next(pair["d"].model.parameters()).data += 0.01
    assert codes(verify_checkpoint(write(10), baseline=baseline)) == expected


@pytest.mark.parametrize(
    ("moment", "expected"), [("exp_avg", ["impossible_state"]), ("exp_avg_sq", [])]
)
def test_only_the_second_moment_may_be_the_smaller(check, moment, expected):
    state = Training().run(5).state()
    entry = state["optimizer"]["state"][0]
    entry[moment] = entry[moment].mean(-1, keepdim=True)
    assert codes(check(state)) == expected
