import pytest
import torch

from poiformer.training.loop import compute_step_count, create_optimizer

MAX_LEARNING_RATE = 0.01


def run_steps_without_gradient(parameters, step_count):
    """Return the learning rate of each step. The gradients are zero, so only weight decay changes `parameters`."""
    optimizer, scheduler = create_optimizer(parameters, MAX_LEARNING_RATE, step_count)
    learning_rates = []
    for _ in range(step_count):
        for tensor in parameters:
            tensor.grad = torch.zeros_like(tensor)
        learning_rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return learning_rates


# Without a minimum, 2,560 examples would give 10 steps, for which OneCycleLR divides by zero.
@pytest.mark.parametrize("example_count", [1, 2560, 100_000])
def test_learning_rate_warms_up_and_decays_for_any_example_count(example_count):
    step_count = compute_step_count(example_count)
    learning_rates = run_steps_without_gradient([torch.ones(2, 2, requires_grad=True)], step_count)
    assert learning_rates[0] == pytest.approx(MAX_LEARNING_RATE / 25)
    assert learning_rates[step_count // 10 - 1] == pytest.approx(MAX_LEARNING_RATE, rel=0.01)
    assert learning_rates[-1] < MAX_LEARNING_RATE / 1000


def test_weight_decay_applies_only_to_matrices():
    matrix = torch.ones(2, 2, requires_grad=True)
    bias = torch.ones(2, requires_grad=True)
    run_steps_without_gradient([matrix, bias], 20)
    assert matrix.max() < 1
    assert bias.tolist() == [1, 1]
