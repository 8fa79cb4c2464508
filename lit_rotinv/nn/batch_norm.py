"""Batch norm with statistics that are shared by the orientations of a field."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn.eager import is_eager_tensor

# torch's channels-last CPU kernel is several times slower below this many channels.
MIN_VECTORIZED_CHANNELS = 16


def normalize_fields(x: Tensor, norm: nn.BatchNorm2d, order: int) -> Tensor:
    """Apply `norm`, which has one channel per field, to `x` (N, order × fields, H, W)."""
    if not _is_narrow_cpu_training(x, norm):
        return _apply_to_fields(norm, x, order)
    output, mean, variance = _FieldBatchNorm.apply(x, norm.weight, norm.bias, order, norm.eps)
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    sample_count = x.numel() // len(mean)
    norm.num_batches_tracked.add_(1)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * sample_count / (sample_count - 1), norm.momentum)
    return output


def _is_narrow_cpu_training(x: Tensor, norm: nn.BatchNorm2d) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.num_features < MIN_VECTORIZED_CHANNELS
        and norm.weight.dtype in (torch.float32, torch.float64)
        and x.device.type == "cpu"
        and is_eager_tensor(x)
        and torch.autograd.forward_ad._current_level < 0
    )


def _apply_to_fields(function: Callable[[Tensor], Tensor], x: Tensor, order: int) -> Tensor:
    # In channels-last format, merging the orientations into the width is a view.
    batch_size, channels, height, width = x.shape
    fields = x.permute(0, 2, 3, 1).reshape(batch_size, height, width * order, -1)
    output: Tensor = function(fields.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return output.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)


class _FieldBatchNorm(torch.autograd.Function):
    """Reduces over pixels for all order × fields channels, then over the orientations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, order: int, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Running statistics with the weight's dtype make the kernel return that dtype.
        unused = weight.new_zeros(2, x.shape[1])
        means, variances = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
        variance, mean = torch.var_mean(means.view(order, -1), 0, correction=0)
        variance += variances.view(order, -1).mean(0)
        ctx.order = order
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.mark_non_differentiable(mean, variance)
        output = F.batch_norm(
            x,
            mean.repeat(order),
            variance.repeat(order),
            weight.repeat(order),
            bias.repeat(order),
            eps=eps,
        )
        return output, mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance = ctx.saved_tensors
        order = ctx.order
        grad = grads[0]
        if torch.is_grad_enabled() or not is_eager_tensor(grad):
            # Higher-order and batched gradients come from torch's own batch norm.
            def normalize(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                norm = partial(
                    F.batch_norm,
                    running_mean=None,
                    running_var=None,
                    weight=weight,
                    bias=bias,
                    training=True,
                    eps=ctx.eps,
                )
                return _apply_to_fields(norm, x, order)

            return *torch.func.vjp(normalize, x, weight, bias)[1](grad), None, None
        inverse_std = (variance + ctx.eps).rsqrt()
        _, *channel_sums = torch.ops.aten.native_batch_norm_backward(
            grad,
            x,
            weight.repeat(order),
            None,
            None,
            mean.repeat(order),
            inverse_std.repeat(order),
            True,
            ctx.eps,
            [False, True, True],
        )
        grad_weight, grad_bias = (sums.view(order, -1).sum(0) for sums in channel_sums)
        sample_count = x.numel() // len(mean)
        scale = weight * inverse_std
        slope = -scale * inverse_std * grad_weight / sample_count
        offset = -scale * grad_bias / sample_count
        # grad_x = scale × grad + slope × (x - mean) + offset
        mean, slope, offset, scale = (
            values.repeat(order) for values in (mean, slope, offset, scale)
        )
        # With unit variance, batch norm computes the last two terms in one pass.
        grad_x = F.batch_norm(
            x, mean, torch.full_like(mean, 1 - ctx.eps), slope, offset, eps=ctx.eps
        )
        return grad_x.addcmul_(grad, scale[:, None, None]), grad_weight, grad_bias, None, None
