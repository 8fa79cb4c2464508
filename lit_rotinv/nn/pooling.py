"""The 2×2 pooling baselines of Kumar's Table I that torch lacks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MixedPool2d(nn.Module):
    """Mixed pooling (Yu et al.): (N, C, H, W) → (N, C, H // 2, W // 2).

    Training selects max or average pooling at random for each channel of each image. Evaluation
    uses the expected value, the mean of the two.
    """

    def forward(self, x: Tensor) -> Tensor:
        max_weight = x.new_full((*x.shape[:2], 1, 1), 0.5)
        max_weight = torch.bernoulli(max_weight) if self.training else max_weight
        return max_weight * F.max_pool2d(x, 2) + (1 - max_weight) * F.avg_pool2d(x, 2)


class StochasticPool2d(nn.Module):
    """Stochastic pooling (Zeiler and Fergus): (N, C, H, W) → (N, C, H // 2, W // 2).

    Training samples one value per window, with probability proportional to the value. Evaluation
    uses the expected value. Negative values are clamped to zero.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        if not self.training:
            mean = F.avg_pool2d(x, 2)
            return F.avg_pool2d(x * x, 2) / torch.where(mean > 0, mean, 1)
        # The argmax of value / exponential noise has probability proportional to the value.
        noise = -torch.rand_like(x, dtype=torch.float32).clamp_min(1e-30).log()
        _, indices = F.max_pool2d(x.detach() / noise, 2, return_indices=True)
        return x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)


class WaveletPool2d(nn.Module):
    """Haar wavelet pooling (Williams and Li): (N, C, H, W) → (N, C, H // 2, W // 2).

    Decomposing two levels and reconstructing one yields the first level's approximation band,
    which is twice the window's mean.
    """

    def forward(self, x: Tensor) -> Tensor:
        return 2 * F.avg_pool2d(x, 2)
