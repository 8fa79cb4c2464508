"""The interface of a factorized convolution, and its derivatives."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rotinv.nn.eager import is_eager_tensor

# A factorized form is used if it is estimated to be this much faster, since estimates err by 20%.
MIN_SPEEDUP = 1.25
# Cost of a dense multiply-add in nanoseconds. The float32 costs here and in `estimate_cost` are
# least-squares fits to forward and backward passes of random shapes on two AVX2 cores. CPUs with
# native bfloat16 are assumed to be twice as fast in it.
MULTIPLY_ADD_COST = {torch.float32: 0.036, torch.bfloat16: 0.018}


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a convolution of `x` runs under the current autocast state."""
    device = x.device.type
    use_autocast = torch.is_autocast_enabled(device) and x.dtype == torch.float32
    return torch.get_autocast_dtype(device) if use_autocast else x.dtype


def allocate_output(x: Tensor, channels: int) -> Tensor:
    """Allocate (N, channels, H, W): contiguous if `x` is, like `nn.Conv2d`, else channels-last."""
    memory_format = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    shape = (len(x), channels, *x.shape[2:])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


class FactorizedConv(ABC):
    """A convolution with stride 1 and "same" zero padding whose kernel is linear in `weight`.

    Its adjoint is the same algorithm with another mixing matrix. Both gradients therefore follow
    from the filter responses of the output gradient, and no responses are saved for backward.
    """

    @abstractmethod
    def build_kernel(self, weight: Tensor) -> Tensor:
        """Return the equivalent dense kernel, of shape (out_channels, in_channels, k, k)."""

    @abstractmethod
    def build_matrix(self, weight: Tensor, adjoint: bool) -> Tensor:
        """Return the mixing matrix of the convolution, or of its adjoint."""

    @abstractmethod
    def convolve(
        self, x: Tensor, matrix: Tensor, cotangent: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, given a `cotangent` of the output, the gradient of `matrix`."""

    @abstractmethod
    def estimate_cost(
        self, shape: torch.Size, out_channels: int, multiply_add_cost: float
    ) -> float:
        """Estimate the nanoseconds of a forward and backward pass for an input of `shape`."""

    def is_faster(self, x: Tensor, out_channels: int, size: int) -> bool:
        """Return whether to prefer this form for `x` and kernel `size`. Only CPUs are measured."""
        if x.device.type != "cpu" or x.ndim != 4 or size == 1 or not is_eager_tensor(x):
            return False
        multiply_add_cost = MULTIPLY_ADD_COST.get(get_compute_dtype(x))
        if multiply_add_cost is None or x.numel() == 0:
            return False
        batch_size, channels, height, width = x.shape
        pixel_count = batch_size * height * width
        dense_cost = (
            6e5
            + 1.5 * pixel_count * (channels + out_channels)
            + (4 + multiply_add_cost * pixel_count) * channels * out_channels * size**2
        )
        return dense_cost > MIN_SPEEDUP * self.estimate_cost(
            x.shape, out_channels, multiply_add_cost
        )

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return _FactorizedConvFunction.apply(x.to(get_compute_dtype(x)), weight, self)


class _FactorizedConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, conv: FactorizedConv) -> Tensor:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)
        return _convolve(conv, x, weight)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, weight = ctx.saved_tensors
        return _convolve(ctx.conv, tangents[0], weight) + _convolve(ctx.conv, x, tangents[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_output = grads[0]
        if torch.is_grad_enabled() or not is_eager_tensor(grad_output):
            # `convolve` overwrites its buffers, so it can be neither differentiated nor batched.
            def convolve_dense(x: Tensor, weight: Tensor) -> Tensor:
                kernel = ctx.conv.build_kernel(weight).to(x.dtype)
                return F.conv2d(x, kernel, padding="same")

            return *torch.func.vjp(convolve_dense, x, weight)[1](grad_output), None
        cotangent = x if ctx.needs_input_grad[1] else None
        with torch.autocast("cpu", enabled=False):
            with torch.enable_grad():
                weight = weight.detach().requires_grad_()
                matrix = ctx.conv.build_matrix(weight, adjoint=True)
            grad_x, grad_matrix = ctx.conv.convolve(grad_output, matrix, cotangent)
        if grad_matrix is None:
            return grad_x, None, None
        return grad_x, torch.autograd.grad(matrix, weight, grad_matrix.to(matrix.dtype))[0], None


def _convolve(conv: FactorizedConv, x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return conv.convolve(x, conv.build_matrix(weight, adjoint=False))[0]
