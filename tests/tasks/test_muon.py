import copy

import pytest
import torch
from torch import nn

from lit_rotinv.tasks.muon import Muon, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(8, 300), (40, 6), (16, 16), (1, 5)])
@pytest.mark.parametrize("decades", [0, 3, 9])
def test_orthogonalize_applies_the_quintic_to_the_singular_values(shape, decades):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = values * torch.logspace(0, -decades, len(values))
    matrix, values = left * values @ right, values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    torch.testing.assert_close(orthogonalize_matrix(matrix.float()), expected, atol=0.01, rtol=0)


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize_matrix(torch.zeros(3, 7)).any()


def test_weights_match_torch_muon_and_biases_match_adamw():
    torch.manual_seed(0)
    candidate, baseline = nn.Conv2d(5, 12, 3), nn.Linear(45, 12)
    baseline.load_state_dict({"weight": candidate.weight.flatten(1), "bias": candidate.bias})
    optimizers = [
        Muon(candidate.parameters(), 0.01, weight_decay=0.5),
        torch.optim.Muon([baseline.weight], 0.01, 0.5, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([baseline.bias], 0.01, weight_decay=0.5),
    ]
    for _ in range(10):
        for parameter, other in zip(candidate.parameters(), baseline.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            other.grad = parameter.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    # The weights move by about 0.01, and torch computes in bf16.
    torch.testing.assert_close(candidate.weight.flatten(1), baseline.weight, atol=5e-4, rtol=0)
    torch.testing.assert_close(candidate.bias, baseline.bias)
