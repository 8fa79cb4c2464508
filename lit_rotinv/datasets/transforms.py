"""Rotation and distortion of whole batches of images."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rotinv.nn.constants import get_constant

Rotation = Literal["none", "right_angles", "any_angle"]
# At strength 1: a fraction of the image size, and two fractions of half the image size.
STRETCH_AMPLITUDE = 0.15
SHIFT_AMPLITUDE = 0.12
ELASTIC_AMPLITUDE = 0.1


def make_rotation_matrices(degrees: Tensor) -> Tensor:
    """Return, for each angle, the 2×2 output-to-input map of a counter-clockwise rotation."""
    cos = degrees.deg2rad().cos()
    sin = degrees.deg2rad().sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def _make_size_vector(width: int, height: int, like: Tensor) -> Tensor:
    return like.new_tensor([width, height])


def make_sampling_grid(matrices: Tensor, height: int, width: int) -> Tensor:
    """Return the grid for `sample_images` that applies each 2×2 map about the image center."""
    size = get_constant(_make_size_vector, width, height, like=matrices)
    affine = F.pad(matrices * size / size[:, None], (0, 1))
    return F.affine_grid(affine, [len(matrices), 1, height, width], align_corners=False)


def sample_images(images: Tensor, grid: Tensor, black_background: bool, mode: str) -> Tensor:
    """Resample `images`, which are padded with zeros if `black_background`, or else mirrored."""
    padding = "zeros" if black_background else "reflection"
    grid = grid.to(images).expand(len(images), -1, -1, -1)
    return F.grid_sample(images, grid, mode, padding, align_corners=False)


def rotate_images(
    images: Tensor, degrees: Tensor, black_background: bool, mode: str = "bilinear"
) -> Tensor:
    """Rotate (N, C, H, W) images counter-clockwise, by one angle or one each, at the same size."""
    grid = make_sampling_grid(make_rotation_matrices(degrees.reshape(-1)), *images.shape[2:])
    return sample_images(images, grid, black_background, mode)


def augment_images(
    images: Tensor, rotation: str, distortion: float, shift: float, black_background: bool
) -> Tensor:
    """Apply a random rotation, distortion and shift to each of (N, C, H, W) images.

    The distortion is a stretch, whose matrix is symmetric and so does not rotate, and an elastic
    deformation.
    """
    count, _, height, width = images.shape
    if rotation == "none" and not distortion and not shift:
        return images

    def draw_uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape, device=images.device) - 1

    degrees = 180 * (draw_uniform() + 1) * (rotation != "none")
    if rotation == "right_angles":
        degrees = degrees // 90 * 90
    axes = make_rotation_matrices(180 * draw_uniform())
    stretch = (
        axes @ torch.diag_embed(1 + distortion * STRETCH_AMPLITUDE * draw_uniform(2)) @ axes.mT
    )
    grid = make_sampling_grid(stretch @ make_rotation_matrices(degrees), height, width)
    elastic = F.interpolate(draw_uniform(2, 5, 5), (height, width), mode="bilinear")
    grid = grid + shift * SHIFT_AMPLITUDE * draw_uniform(1, 1, 2)
    grid = grid + distortion * ELASTIC_AMPLITUDE * elastic.permute(0, 2, 3, 1)
    # Bilinear sampling would make the training images blurrier than the predicted ones.
    is_subpixel = rotation == "any_angle" or distortion or shift
    return sample_images(images, grid, black_background, "bicubic" if is_subpixel else "bilinear")
