"""Convolutions whose kernel is a learned linear combination of basis filters."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn import bases
from lit_rotinv.nn.factorized.rings import RingSumConv

Size = int | tuple[int, int]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
THESIS_INIT_BOUND = 0.01


class BasisConv2d(nn.Module):
    """`nn.Conv2d` with each kernel a learned linear combination of the filters of `basis`.

    With isotropic filters, the layer runs as ring sums and a 1×1 convolution where that is faster.
    Shapes, and the arguments after `basis`, are those of `nn.Conv2d`.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        basis: Square filters, which determine the kernel size.

    Attributes:
        coefficients: Parameter of shape (out_channels, in_channels / groups, filter_count).

    Raises:
        ValueError: If the kernel size is even and `padding` is "same".

    >>> conv = BasisConv2d(3, 8, bases.Basis(torch.ones(1, 3, 3)), padding="same")
    >>> conv(torch.zeros(2, 3, 9, 9)).shape
    torch.Size([2, 8, 9, 9])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        basis: bases.Basis,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        filter_count, size, _ = basis.filters.shape
        if padding == "same" and size % 2 == 0:
            # The padding would be asymmetric, which breaks equivariance.
            raise ValueError(f"kernel_size must be odd with padding='same', got {size}")
        # A layer on the meta device validates and normalizes the arguments as nn.Conv2d does.
        standard = nn.Conv2d(
            in_channels, out_channels, size, stride, padding, dilation, groups, False,
            padding_mode, device="meta",
        )  # fmt: skip
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.kernel_size = standard.kernel_size
        self.stride = standard.stride
        self.padding = standard.padding
        self.dilation = standard.dilation
        self.padding_mode = padding_mode
        self._padding_per_side = standard._reversed_padding_repeated_twice
        self.basis = basis
        self.coefficients = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, filter_count)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None

        rings = bases.ring_indicators(size).flatten(1)
        filters = basis.filters.flatten(1).double()
        self.isotropic = torch.equal(filters[:, rings.argmax(1)] @ rings, filters)
        zero_mean = size > 1 and bool((filters.sum(1).abs() < 1e-6 * filters.abs().sum(1)).all())
        self._factorized = RingSumConv(size, zero_mean)
        self.reset_parameters()
        self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        """Draw `coefficients` from a uniform distribution and set `bias` to zero."""
        bound = self._get_init_bound()
        nn.init.uniform_(self.coefficients, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _get_init_bound(self) -> float:
        return float(self.coefficients[0].numel() ** -0.5)

    @property
    def weight(self) -> Tensor:
        """The effective kernel (Dhar, equation 2), shaped like the weight of `nn.Conv2d`."""
        return torch.tensordot(self.coefficients, self.basis(), 1)

    def forward(self, x: Tensor) -> Tensor:
        if self._supports_factorization() and self._factorized.is_faster(
            x, self.out_channels, self.kernel_size[0]
        ):
            return self.forward_factorized(x)
        return self.forward_dense(x)

    def forward_dense(self, x: Tensor) -> Tensor:
        """Compute `forward` as the thesis does: build the kernel, then convolve."""
        padding = self.padding
        if self.padding_mode != "zeros":
            x = F.pad(x, self._padding_per_side, self.padding_mode)
            padding = (0, 0)
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def forward_factorized(self, x: Tensor) -> Tensor:
        """Compute `forward` for an isotropic basis, with one matrix product per ring."""
        taps = self.basis().flatten(1)[:, self._factorized.tap_indices]
        with torch.autocast("cpu", enabled=False):
            ring_weights = self.coefficients @ taps
        output = self._factorized(x, ring_weights)
        if self.bias is not None:
            output = output.add_(self.bias[:, None, None])
        radius = self.kernel_size[0] // 2
        row_crop = radius - self._padding_per_side[2]
        column_crop = radius - self._padding_per_side[0]
        if row_crop or column_crop:
            output = output[
                ..., row_crop : x.shape[2] - row_crop, column_crop : x.shape[3] - column_crop
            ]
        # Callers of nn.Conv2d may view() its output, so the input's layout is kept.
        return output.contiguous() if x.is_contiguous() else output

    def _supports_factorization(self) -> bool:
        size = self.kernel_size[0]
        return (
            self.isotropic
            and size % 2 == 1
            and self.stride == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
            and max(self._padding_per_side) <= size // 2
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )


def get_square_size(kernel_size: Size) -> int:
    """Return the size of a square kernel. Raise ValueError if it is not square."""
    height, width = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
    if height != width:
        raise ValueError(f"kernel_size must be square, got {kernel_size}")
    return height


class SchmidConv2d(BasisConv2d):
    """Dhar's isotropic convolution on the 13 Schmid filters, a drop-in for `nn.Conv2d`.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Size of the square kernel.
        *args: Further positional arguments of `nn.Conv2d`.
        sigma_set: Row of the thesis's Table 1, from 0 to 5.
        learn_sigma: If True, σ is a parameter.
        **kwargs: Further keyword arguments of `nn.Conv2d`.

    Raises:
        ValueError: If `kernel_size` is not square or < 3, or `sigma_set` is out of range.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *args: Any,
        sigma_set: int = 4,
        learn_sigma: bool = False,
        **kwargs: Any,
    ) -> None:
        basis = bases.schmid_basis(get_square_size(kernel_size), sigma_set, learn_sigma)
        super().__init__(in_channels, out_channels, basis, *args, **kwargs)

    def _get_init_bound(self) -> float:
        return THESIS_INIT_BOUND


class GaussianConv2d(BasisConv2d):
    """A convolution on the 15 Gaussian derivatives up to order 4. It is not equivariant.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Size of the square kernel.
        *args: Further positional arguments of `nn.Conv2d`.
        sigma: Standard deviation in pixels. Default: (kernel_size - 1) / 6.
        learn_sigma: If True, σ is a parameter.
        **kwargs: Further keyword arguments of `nn.Conv2d`.

    Raises:
        ValueError: If `kernel_size` is not square or < 3, or `sigma` <= 0.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *args: Any,
        sigma: float | None = None,
        learn_sigma: bool = False,
        **kwargs: Any,
    ) -> None:
        basis = bases.gaussian_basis(get_square_size(kernel_size), sigma, learn_sigma)
        super().__init__(in_channels, out_channels, basis, *args, **kwargs)

    def _get_init_bound(self) -> float:
        return THESIS_INIT_BOUND


class RingConv2d(BasisConv2d):
    """A convolution that can learn any isotropic kernel, including the constant one.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Size of the square kernel.
        *args: Further positional arguments of `nn.Conv2d`.
        **kwargs: Further keyword arguments of `nn.Conv2d`.

    Raises:
        ValueError: If `kernel_size` is not square.

    >>> conv, image = RingConv2d(1, 4, 5, padding="same"), torch.rand(1, 1, 8, 8)
    >>> torch.allclose(conv(image.rot90(1, (2, 3))), conv(image).rot90(1, (2, 3)), atol=1e-5)
    True
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, *args: Any, **kwargs: Any
    ) -> None:
        basis = bases.Basis(
            bases.normalize_filters(bases.ring_indicators(get_square_size(kernel_size)))
        )
        super().__init__(in_channels, out_channels, basis, *args, **kwargs)


class MixedConv2d(nn.Module):
    """The concatenated outputs of a `GaussianConv2d` and a `SchmidConv2d`.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels. The last `out_channels // 2` are Schmid's.
        *args: Further positional arguments of both layers, starting with `kernel_size`.
        sigma_set: See `SchmidConv2d`.
        **kwargs: Further keyword arguments of both layers.
    """

    def __init__(
        self, in_channels: int, out_channels: int, *args: Any, sigma_set: int = 4, **kwargs: Any
    ) -> None:
        super().__init__()
        schmid_channels = out_channels // 2
        self.gaussian = GaussianConv2d(in_channels, out_channels - schmid_channels, *args, **kwargs)
        self.schmid = SchmidConv2d(
            in_channels, schmid_channels, *args, sigma_set=sigma_set, **kwargs
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.gaussian(x), self.schmid(x)], 1)
