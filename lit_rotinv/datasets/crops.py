"""Training crops at any angle and scale, cut from the scene so that their corners hold data."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rotinv.datasets.label_sources import Scene
from lit_rotinv.datasets.nodata import mirror_into_nodata
from lit_rotinv.datasets.transforms import make_rotation_matrices, sample_images
from lit_rotinv.io.grid import Window
from lit_rotinv.io.source import Pixels

# A (bands, height, width) image and its (height, width) labels.
Crop = tuple[Pixels, NDArray[np.uint8]]


def read_crop(scene: Scene, window: Window, mirror_nodata: bool) -> Crop:
    """Return the pixels and labels of `window`."""
    pixels = scene.image.read(window)
    if mirror_nodata and np.isnan(pixels[0]).any():
        pixels = mirror_into_nodata(torch.from_numpy(pixels)).numpy()
    return pixels, scene.labels.read(window)


def read_warped_crop(
    scene: Scene, window: Window, mirror_nodata: bool, degrees: float, step: float
) -> Crop:
    """Return the square `window`, after rotating and scaling the scene about its center.

    Args:
        scene: The scene. Its pixels and labels are mirrored at its border.
        window: The crop before the transform.
        mirror_nodata: Whether nodata is mirrored from valid pixels.
        degrees: The counter-clockwise rotation.
        step: The distance in scene pixels between two pixels of the crop.
    """
    size = window.width
    matrix = step * make_rotation_matrices(torch.tensor(float(degrees)))
    margin = math.ceil(size * (float(matrix[0].abs().sum()) - 1) / 2) + 1
    context = window.expand(margin).intersect(scene.image.grid.window)
    pixels, labels = read_crop(scene, context, mirror_nodata)
    offsets = torch.arange(size) - (size - 1) / 2
    points = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), -1) @ matrix.T
    center = torch.tensor([window.left - context.left, window.top - context.top]) + size / 2
    grid = (2 * (points + center) / torch.tensor([context.width, context.height]) - 1)[None]
    image = sample_images(torch.from_numpy(pixels)[None], grid, False, "bilinear")
    target = sample_images(torch.tensor(labels)[None, None].float(), grid, False, "nearest")
    return image[0].numpy(), target[0, 0].byte().numpy()
