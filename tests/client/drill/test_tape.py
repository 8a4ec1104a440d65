"""What one step leaves on the tape."""

import torch

from trainkeep.drill.sketches import Sketcher
from trainkeep.drill.state import TrainingState
from trainkeep.drill.tape import Tape


def test_an_optimizer_that_steps_group_by_group_has_all_groups_on_record(tmp_path):
    model = torch.nn.Linear(2, 1)
    groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.2}]
    optimizer = torch.optim.SGD(groups)
    tape = Tape(TrainingState(model, optimizer))
    tape.sketcher = Sketcher(tmp_path / "sketches", 10)
    tape.attach()

    for group in groups:  # As ZeRO does.
        (weight,), optimizer.param_groups = group["params"], [group]
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        weight.grad, optimizer.param_groups = None, groups
    moment = tape.end_step(1, None, with_weights=False)

    assert moment["lr"] == [0.1, 0.2]
    assert {*moment["tensors"]["gradients"]} == {"weight", "bias"}
    assert {*moment["sketches"]["gradients"]} == {"weight", "bias"}
