"""Muon, of Jordan et al., "Muon: An optimizer for hidden layers in neural networks".

torch's takes only matrices, and no biases. timm's computes in bf16, which nearly doubles the time
of a training step on a CPU without instructions for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The quintic that each Newton-Schulz step applies to the singular values.
LINEAR = 3.4445
CUBIC = -4.775
QUINTIC = 2.0315
# AdamW's updates have about this root mean square, so the two can share a learning rate.
UPDATE_SIZE = 0.2


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    # The steps act on the small Gram matrix, so only two products are as wide as the layer.
    gram = matrix @ matrix.T
    total = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(5):
        factor = LINEAR * identity + CUBIC * gram + QUINTIC * gram @ gram
        total = factor @ total
        gram = factor @ gram @ factor
    return total @ matrix


class Muon(torch.optim.AdamW):
    """Orthogonalized Nesterov momentum for weights, and AdamW for biases and norms."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim > 1 and weight.grad is not None:
                    self._update_weight(weight, weight.grad, group)
                    # AdamW skips a parameter without a gradient.
                    weight.grad = None
        super().step()
        return loss

    @torch.no_grad()
    def _update_weight(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        momentum = group["betas"][0]
        if not state:
            # AdamW expects a step in every state that it loads.
            state.update(step=torch.zeros(()), average=torch.zeros_like(weight))
        nesterov_update = grad.lerp(state["average"].lerp_(grad, 1 - momentum), momentum)
        update = orthogonalize_matrix(nesterov_update.flatten(1))
        size = group["lr"] * UPDATE_SIZE * max(update.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=size)
