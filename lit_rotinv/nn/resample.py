"""Downsampling and masking that commute with right-angle rotations at every size.

A strided window is symmetric only if it is aligned with both borders. An even size therefore uses
windows of 2, and an odd size uses windows centered on every second pixel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn.bases import make_centered_coordinates
from lit_rotinv.nn.constants import get_constant


class SymmetricMaxPool2d(nn.Module):
    """Max pooling: (N, C, H, W) → (N, C, ⌈H / 2⌉, ⌈W / 2⌉). `nn.MaxPool2d(2)` at even sizes."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return _downsample_by_indexing(x, use_max=True)
        odd = (x.shape[-2] % 2, x.shape[-1] % 2)
        return F.max_pool2d(x, (2 + odd[0], 2 + odd[1]), 2, odd)


class BlurPool2d(nn.Module):
    """Binomial blur and downsampling: (N, C, H, W) → (N, C, ⌈H / 2⌉, ⌈W / 2⌉)."""

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        kernel = get_constant(_make_blur_kernel, channels, like=x)
        x = F.conv2d(x, kernel, padding=1, groups=channels)
        if torch.compiler.is_exporting():
            return _downsample_by_indexing(x, use_max=False)
        return F.avg_pool2d(x, (2 - x.shape[-2] % 2, 2 - x.shape[-1] % 2), 2)


def _make_blur_kernel(channels: int, like: Tensor) -> Tensor:
    """Return the 3×3 binomial kernel, of shape (channels, 1, 3, 3)."""
    binomial = 0.5 - make_centered_coordinates(3, like).abs() / 4
    return (binomial[:, None] * binomial).repeat(channels, 1, 1, 1)


def _downsample_by_indexing(x: Tensor, use_max: bool) -> Tensor:
    """Pool by indexing, since the window of an exported pool cannot depend on the input size."""
    for axis in (2, 3):
        size = x.shape[axis]
        center = 2 * torch.arange((size + 1) // 2, device=x.device)
        offsets = (-(size % 2), 0, 1) if use_max else (0, 1 - size % 2)
        taps = torch.stack([x.index_select(axis, (center + o).clamp(0, size - 1)) for o in offsets])
        x = taps.amax(0) if use_max else taps.mean(0)
    return x


def _compute_normalized_radius(height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the radius map, 1 on the inscribed ellipse, and the minor semi-axis in pixels."""
    like = like.new_empty(0, dtype=torch.promote_types(like.dtype, torch.float32))
    rows = make_centered_coordinates(height, like)
    columns = make_centered_coordinates(width, like)
    half_height = rows[-1] + 0.5
    half_width = columns[-1] + 0.5
    radius = ((rows[:, None] / half_height) ** 2 + (columns / half_width) ** 2).sqrt()
    return radius, torch.minimum(half_height, half_width)


def make_disc_mask(height: int, width: int, like: Tensor) -> Tensor:
    """Build a mask that is 1 inside the inscribed ellipse and 0 outside, with a 1-pixel ramp.

    Args:
        height: Height of the mask.
        width: Width of the mask.
        like: Tensor whose device and dtype, promoted to at least float32, are used.

    Returns:
        Tensor of shape (height, width).
    """
    radius, pixel_radius = _compute_normalized_radius(height, width, like)
    return ((1 - radius) * pixel_radius + 0.5).clamp(0, 1)


def _make_tapered_mask(height: int, width: int, taper: float, like: Tensor) -> Tensor:
    if not taper:
        return make_disc_mask(height, width, like).to(like.dtype)
    radius, pixel_radius = _compute_normalized_radius(height, width, like)
    inside = ((1 + 0.5 / pixel_radius - radius) / taper).clamp(0, 1)
    return torch.sin(inside * torch.pi / 2).square().to(like.dtype)


class DiscMask(nn.Module):
    """Zero the corners of (..., H, W), which a rotation by an arbitrary angle crops.

    Args:
        taper: Outer fraction of the radius over which the mask falls smoothly to 0. A sharp edge,
            or the next layer's zero padding, exposes the orientation of the pixel grid.

    Raises:
        ValueError: If `taper` is not in [0, 1].
    """

    def __init__(self, taper: float = 0.0) -> None:
        super().__init__()
        if not 0 <= taper <= 1:
            raise ValueError(f"taper must be in [0, 1], got {taper}")
        self.taper = taper

    def forward(self, x: Tensor) -> Tensor:
        return x * get_constant(_make_tapered_mask, *x.shape[-2:], self.taper, like=x)
