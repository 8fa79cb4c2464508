"""Polar image gradients and their histograms, which dominate SIFT's run time.

Both have a custom backward pass with half as many passes over memory as autograd's.
"""

import math
from typing import Any

import torch
from torch import Tensor


def compute_polar_gradients(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Compute central differences in polar form (Kumar, equations 1 and 2).

    Args:
        patches: Tensor of shape (N, C, H, W).

    Returns:
        The magnitude and the normalized angle θ / 2π, each of shape (N, C, H, W).
    """
    return _PolarGradient.apply(patches)


def compute_histograms(
    weight: Tensor,
    normalized_angle: Tensor,
    bin_count: int,
    cell_index: Tensor | None = None,
    cell_count: int = 1,
    cell_weights: Tensor | None = None,
) -> Tensor:
    """Accumulate orientation histograms, interpolating linearly between the two nearest bins.

    Args:
        weight: Weight of each pixel, of shape (N, C, pixels).
        normalized_angle: θ / 2π, at least -2, of shape (N, C, pixels).
        bin_count: Number of orientation bins.
        cell_index: Cell of each pixel, broadcastable to (N, C, pixels). Default: 0.
        cell_count: Number of cells.
        cell_weights: K sets of factors for `weight`, of shape (N, K, pixels). Default: K = 1.

    Returns:
        Histograms of shape (N, C, K, cell_count, bin_count).
    """
    lower, upper = _SoftHistogram.apply(
        weight, normalized_angle, cell_weights, cell_index, cell_count, bin_count
    )
    return lower - upper + upper.roll(1, -1)


class _SoftHistogram(torch.autograd.Function):
    """Per lower bin: the sum of the weights, and the sum of weight × interpolation fraction."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        normalized_angle: Tensor,
        cell_weights: Tensor | None,
        cell_index: Tensor | None,
        cell_count: int,
        bin_count: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.bin_count = bin_count
        # This is several times faster than a modulo.
        coordinate = (normalized_angle + 2).frac_().mul_(ctx.bin_count)
        index = coordinate.long()
        fraction = coordinate.frac_()
        index = index if cell_index is None else index.add_(cell_index * ctx.bin_count)
        lower: list[Tensor] = []
        upper: list[Tensor] = []
        for cell_weight in [None] if cell_weights is None else cell_weights.split(1, 1):
            contribution = weight if cell_weight is None else weight * cell_weight
            for sums, values in ((lower, contribution), (upper, contribution * fraction)):
                empty = weight.new_zeros(*weight.shape[:2], cell_count * ctx.bin_count)
                sums.append(
                    empty.scatter_add_(2, index, values).unflatten(2, (cell_count, ctx.bin_count))
                )
        ctx.save_for_backward(weight, index, fraction, cell_weights)
        return torch.stack(lower, 2), torch.stack(upper, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, index, fraction, cell_weights = ctx.saved_tensors
        histogram_grads = zip(*(grad.flatten(3).unbind(2) for grad in grads), strict=True)
        grad_cell_weights = []
        for k, (lower, upper) in enumerate(histogram_grads):
            slope = upper.gather(2, index)
            value = lower.gather(2, index).addcmul_(slope, fraction)
            if ctx.needs_input_grad[2]:
                grad_cell_weights.append((value * weight).sum(1))
            if k == 0:
                grad_weight = value if cell_weights is None else value.mul_(cell_weights[:, :1])
                grad_angle = slope if cell_weights is None else slope.mul_(cell_weights[:, :1])
            else:
                grad_weight.addcmul_(value, cell_weights[:, k : k + 1])
                grad_angle.addcmul_(slope, cell_weights[:, k : k + 1])
        stacked = torch.stack(grad_cell_weights, 1) if grad_cell_weights else None
        return grad_weight, grad_angle.mul_(weight).mul_(ctx.bin_count), stacked, None, None, None


class _PolarGradient(torch.autograd.Function):
    """Central differences in polar form, with zero derivatives where the patch is flat."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor) -> tuple[Tensor, Tensor]:
        ctx.channels_last = not patches.is_contiguous()
        patches = patches.contiguous().to(torch.promote_types(patches.dtype, torch.float32))
        dx = _compute_central_difference(patches, -1, 1)
        dy = _compute_central_difference(patches, -2, 1)
        normalized_angle = torch.atan2(dy, dx).mul_(1 / math.tau).nan_to_num_()
        squared = (dx * dx).addcmul_(dy, dy)
        inverse_magnitude = squared.clamp_min(1e-24).rsqrt_()
        ctx.save_for_backward(
            dx.mul_(inverse_magnitude), dy.mul_(inverse_magnitude), inverse_magnitude
        )
        return squared.mul_(inverse_magnitude), normalized_angle

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        cos, sin, inverse_magnitude = ctx.saved_tensors
        radial = grads[0]
        tangential = grads[1] * inverse_magnitude
        grad_x = (radial * cos).addcmul_(tangential, sin, value=-1 / math.tau)
        grad_y = (radial * sin).addcmul_(tangential, cos, value=1 / math.tau)
        grad = (
            _compute_central_difference(grad_x, -1, -1)
            .add_(_compute_central_difference(grad_y, -2, -1))
            .neg_()
        )
        return grad.contiguous(memory_format=torch.channels_last) if ctx.channels_last else grad


def _compute_central_difference(x: Tensor, axis: int, border_sign: int) -> Tensor:
    """Return x[i + 1] - x[i - 1] along `axis`, padded with `border_sign` × the border pixel."""
    # One subtraction over the flattened tensor is correct except at the borders.
    step = x.shape[-1] if axis == -2 else 1
    flat = x.flatten()
    output = torch.empty_like(flat)
    output[step:-step].copy_(flat[2 * step :]).sub_(flat[: -2 * step])
    output = output.view(x.shape)
    output.select(axis, 0).copy_(x.select(axis, 1) - border_sign * x.select(axis, 0))
    output.select(axis, -1).copy_(border_sign * x.select(axis, -1) - x.select(axis, -2))
    return output
