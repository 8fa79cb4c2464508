"""The SIFT descriptor as a differentiable pooling layer (Kumar et al., section II.B)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn.bases import make_centered_coordinates
from lit_rotinv.nn.constants import get_constant
from lit_rotinv.nn.histograms import compute_histograms, compute_polar_gradients
from lit_rotinv.nn.resample import make_disc_mask

GRID_SIZE = 4
DESCRIPTOR_BINS = 8
ORIENTATION_BINS = 36
CLIP_THRESHOLD = 0.2
DESCRIPTOR_SIZE = GRID_SIZE * GRID_SIZE * DESCRIPTOR_BINS
MIN_PATCH_SIZE = 16
# Peaks within this relative difference are tied: rounding could select either.
PEAK_TIE_TOLERANCE = 1e-5


class SIFTPool2d(nn.Module):
    """One 128-value SIFT descriptor per channel: (N, C, H, W) → (N, C × 128).

    Args:
        orientation: What is aligned with the dominant gradient direction. "upright": nothing.
            "paper": each channel's histogram bins, as published, which is not invariant.
            "frame": the bins and the grid of cells, by one angle per image, which is invariant.
            Tied directions are averaged in evaluation mode. Training mode takes one of them,
            which keeps all shapes static.

    Raises:
        ValueError: If `orientation` is unknown, or the input is not 4D or is smaller than 16×16.

    >>> SIFTPool2d(orientation="frame")(torch.rand(2, 3, 16, 21)).shape
    torch.Size([2, 384])
    """

    def __init__(self, orientation: str = "frame") -> None:
        super().__init__()
        if orientation not in ("upright", "paper", "frame"):
            raise ValueError(f"orientation must be upright, paper or frame, got {orientation!r}")
        self.orientation = orientation

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ValueError(f"input must have shape (N, C, H, W), got {tuple(x.shape)}")
        if min(x.shape[2], x.shape[3]) < MIN_PATCH_SIZE:
            raise ValueError(f"input size must be at least 16×16, got {x.shape[2]}×{x.shape[3]}")
        height, width = x.shape[2:]
        # Half precision is too coarse for 36 bins and for sums over hundreds of pixels.
        with torch.autocast(x.device.type, enabled=False):
            magnitude, angle = (part.flatten(2) for part in compute_polar_gradients(x))
            use_frame = self.orientation == "frame"
            weight = magnitude * get_constant(_make_window, height, width, use_frame, like=angle)
            if use_frame:
                average_ties = not self.training
                descriptors = compute_frame_descriptors(weight, angle, height, width, average_ties)
            else:
                if self.orientation == "paper":
                    angle = angle - find_peak_orientation(weight.detach(), angle.detach())
                cells = compute_upright_cells(weight, angle, height, width)
                descriptors = normalize_descriptors(cells)
        return descriptors.flatten(1).to(x.dtype)

    def extra_repr(self) -> str:
        return f"orientation={self.orientation!r}"


def _make_window(height: int, width: int, use_disc: bool, like: Tensor) -> Tensor:
    """Return Gaussian weights with σ half the patch size, of shape (height × width,)."""
    window = torch.exp(-2 * _make_pixel_coordinates(height, width, like).square().sum(0))
    return window * make_disc_mask(height, width, like).flatten() if use_disc else window


def _make_pixel_coordinates(height: int, width: int, like: Tensor) -> Tensor:
    """Return each pixel's (y, x) in [-0.5, 0.5], of shape (2, height × width)."""
    axes = [make_centered_coordinates(size, like) / size for size in (height, width)]
    return torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)


def find_peak_orientation(weight: Tensor, normalized_angle: Tensor) -> Tensor:
    """Return the center of each channel's highest of 36 bins as θ / 2π, of shape (N, C, 1)."""
    nearest = (normalized_angle * ORIENTATION_BINS).add_(ORIENTATION_BINS + 0.5).long()
    counts = weight.new_zeros(*weight.shape[:2], 2 * ORIENTATION_BINS).scatter_add_(
        2, nearest, weight
    )
    peak = counts.unflatten(2, (2, ORIENTATION_BINS)).sum(2).argmax(2, keepdim=True)
    return peak.to(weight.dtype) / ORIENTATION_BINS


def compute_upright_cells(
    weight: Tensor, normalized_angle: Tensor, height: int, width: int
) -> Tensor:
    """Compute the histograms of a 4×4 grid. A pixel on a cell boundary is split by area."""
    rows, columns = get_constant(_compute_cell_coordinates, height, width, like=weight)
    if height % GRID_SIZE or width % GRID_SIZE:
        return _compute_interpolated_cells(weight, normalized_angle, rows, columns)
    cell_index = (GRID_SIZE * rows + columns).long()
    return compute_histograms(weight, normalized_angle, DESCRIPTOR_BINS, cell_index, GRID_SIZE**2)


def _compute_cell_coordinates(height: int, width: int, like: Tensor) -> Tensor:
    """Return each pixel's cell index plus its fraction in the next cell: (2, 1, height × width)."""
    axes = []
    for size in (height, width):
        ends = torch.arange(1, size + 1, dtype=like.dtype, device=like.device)[:, None]
        edges = torch.arange(1, GRID_SIZE, dtype=like.dtype, device=like.device) * size / GRID_SIZE
        axes.append((ends - edges).clamp(0, 1).sum(1))
    return torch.stack(torch.meshgrid(axes, indexing="ij")).view(2, 1, -1)


def _compute_interpolated_cells(
    weight: Tensor, normalized_angle: Tensor, rows: Tensor, columns: Tensor
) -> Tensor:
    """Compute cell histograms with bilinear weights. `rows` and `columns` are in cell units."""
    # A margin of one cell collects the pixels outside the grid.
    padded_size = GRID_SIZE + 1
    rows = (rows + 1).clamp(0, padded_size)[:, None]
    columns = (columns + 1).clamp(0, padded_size)[:, None]
    top = rows.detach().floor().clamp_max(GRID_SIZE)
    left = columns.detach().floor().clamp_max(GRID_SIZE)
    dy = rows - top
    dx = columns - left
    cell_weights = torch.cat([y * x for y in (1 - dy, dy) for x in (1 - dx, dx)], 1)
    cell_index = (top * padded_size + left).long()
    corners = compute_histograms(
        weight, normalized_angle, DESCRIPTOR_BINS, cell_index, padded_size**2, cell_weights
    ).unflatten(3, (padded_size, padded_size))
    return (
        corners[:, :, 0, 1:, 1:]
        + corners[:, :, 1, 1:, :-1]
        + corners[:, :, 2, :-1, 1:]
        + corners[:, :, 3, :-1, :-1]
    )


def find_frame_orientations(weight: Tensor, normalized_angle: Tensor) -> tuple[Tensor, Tensor]:
    """Smooth each image's 36-bin histogram, and fit a parabola around each bin.

    Returns:
        The histogram and θ / 2π at each parabola's vertex, both of shape (N, 36). The angle is
        meaningful only at a peak.
    """
    counts = compute_histograms(weight, normalized_angle, ORIENTATION_BINS).sum((1, 2, 3))
    for _ in range(4):
        counts = (counts.roll(1, 1) + 2 * counts + counts.roll(-1, 1)) / 4
    left = counts.roll(1, 1)
    right = counts.roll(-1, 1)
    min_curvature = (counts * 1e-3).clamp_min(1e-20)
    offsets = (right - left) / (2 * (2 * counts - left - right).maximum(min_curvature))
    bins = torch.arange(ORIENTATION_BINS, device=counts.device)
    return counts, (bins + offsets) / ORIENTATION_BINS


def compute_frame_descriptors(
    weight: Tensor, normalized_angle: Tensor, height: int, width: int, average_ties: bool
) -> Tensor:
    """Compute descriptors on a grid that is rotated to each image's dominant direction.

    With `average_ties`, an image with several highest peaks gets the mean of their descriptors.
    Counting the peaks synchronizes with the host.
    """
    counts, frames = find_frame_orientations(weight, normalized_angle)
    highest_bin = counts.argmax(1, keepdim=True)
    if average_ties:
        maximum = counts.gather(1, highest_bin)
        # A constant or NaN image has no peak, and keeps `highest_bin` alone.
        is_peak = (counts >= maximum * (1 - PEAK_TIE_TOLERANCE)) & (maximum > 0)
        is_peak = is_peak | (torch.arange(ORIENTATION_BINS, device=counts.device) == highest_bin)
        image_index, peak_bin = is_peak.nonzero().unbind(1)
        torch._check(image_index.shape[0] >= 1)  # torch.export cannot infer this.
        if torch.compiler.is_compiling() or len(image_index) > len(counts):
            descriptors = _compute_rotated_descriptors(
                weight.index_select(0, image_index),
                normalized_angle.index_select(0, image_index),
                frames[image_index, peak_bin][:, None],
                height,
                width,
            )
            images = torch.arange(counts.shape[0], device=counts.device)
            membership = (images[:, None] == image_index).to(weight.dtype)
            return (membership / membership.sum(1, keepdim=True)) @ descriptors.flatten(1)
    frame = frames.gather(1, highest_bin)
    return _compute_rotated_descriptors(weight, normalized_angle, frame, height, width)


def _compute_rotated_descriptors(
    weight: Tensor, normalized_angle: Tensor, frame: Tensor, height: int, width: int
) -> Tensor:
    """Compute descriptors relative to `frame`, which is θ / 2π of shape (N, 1)."""
    y, x = get_constant(_make_pixel_coordinates, height, width, like=weight)
    cos = torch.cos(math.tau * frame)
    sin = torch.sin(math.tau * frame)
    rows = GRID_SIZE * (cos * y - sin * x) + (GRID_SIZE - 1) / 2
    columns = GRID_SIZE * (cos * x + sin * y) + (GRID_SIZE - 1) / 2
    # Interpolating between cells makes the descriptor continuous in `frame`.
    cells = _compute_interpolated_cells(weight, normalized_angle - frame[:, None], rows, columns)
    return normalize_descriptors(cells)


def normalize_descriptors(cells: Tensor) -> Tensor:
    """L2-normalize, clip at 0.2 and L2-normalize again: (N, C, ...) → (N, C, 128)."""
    return F.normalize(F.normalize(cells.flatten(2), dim=2).clamp_max(CLIP_THRESHOLD), dim=2)
