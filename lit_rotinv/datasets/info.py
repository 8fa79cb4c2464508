"""The description of a data set that a checkpoint stores."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rotinv.errors import InputError

# The label of a pixel that is neither trained on nor scored.
IGNORE_INDEX = 255
LOW_PERCENTILE = 0.01


class Batch(NamedTuple):
    """Physical pixel values (NaN at nodata), class indices, and the samples' indices in a split."""

    images: Tensor
    labels: Tensor
    indices: Tensor


@dataclass(frozen=True)
class DataInfo:
    """A data set's classes and preprocessing, with statistics of its training split.

    The field names are part of the stored format.
    """

    name: str
    task: str
    classes: list[str]
    class_counts: list[int]
    mean: list[float]
    std: list[float]
    value_range: list[float]
    sizes: dict[str, int]
    fingerprint: str
    dtype: str = "uint8"
    # The side of a classifier's square input, and the longest side of its images before resizing.
    image_size: int | None = None
    source_size: int | None = None
    black_background: bool = False
    # The bands that the user selected, and the bands' names if the files have them.
    bands: list[int | str] | None = None
    band_names: list[str] | None = None
    # The files' band counts before selection.
    stored_bands: list[int] = field(default_factory=list)
    # Whether each band was a separate file.
    stack_bands: bool = False
    # The finest and coarsest pixel size that the network received, in metres.
    pixel_size: list[float] | None = None
    # The factor by which scenes are resized for the network.
    scale: float = 1.0
    crop_size: int = 128
    # The mean area of an evaluation scene, where `class_counts` does not tell it.
    scene_pixels: int | None = None
    # Whether the sampler already draws each class by the square root of its frequency.
    has_balanced_crops: bool = False
    # The tiles for prediction. By default `crop_size`, with an overlap of a quarter.
    tile_size: int | None = None
    tile_overlap: int | None = None
    # Each class's color, and its value in the labels if they hold values.
    colours: list[list[int]] = field(default_factory=list)
    mask_values: list[int] | None = None
    # Classes that are learned, but excluded from the mean IoU.
    unscored: list[str] = field(default_factory=list)
    # See `ReadOptions`.
    nodata: float | None = None
    offset: float | None = None
    apply_scale_tags: bool = True
    # Whether a segmenter's nodata pixels are mirrored from valid ones, or set to the mean.
    mirror_nodata: bool = True
    # Whether the model subtracts `mean` and divides by `std`.
    normalize: bool = True
    # Each band's first percentile, which an untagged offset shifts.
    low_percentiles: list[float] | None = None

    @property
    def is_segmentation(self) -> bool:
        return self.task == "segmentation"

    @property
    def score_name(self) -> str:
        return "miou" if self.is_segmentation else "accuracy"

    @property
    def sample_pixels(self) -> float:
        """The typical number of pixels in one evaluation sample."""
        if self.is_segmentation:
            return self.scene_pixels or max(sum(self.class_counts) / self.sizes["train"], 1)
        return (self.image_size or 1) ** 2

    @property
    def scored_indices(self) -> list[int]:
        return [index for index, name in enumerate(self.classes) if name not in self.unscored]


def compute_band_sums(pixels: Tensor) -> Tensor:
    """Return each band's count, sum, sum of squares, minimum and maximum as (5, bands).

    `pixels` has shape (bands, ...), and its NaN values are skipped.
    """
    values = pixels.flatten(1).double()
    low = values.nan_to_num(torch.inf).amin(1)
    high = values.nan_to_num(-torch.inf).amax(1)
    count = values.isfinite().sum(1).double()
    return torch.stack([count, values.nansum(1), values.square().nansum(1), low, high])


def merge_band_sums(parts: Iterable[Tensor]) -> Tensor:
    """Combine the `compute_band_sums` of several arrays."""
    stacked = torch.stack(list(parts))
    return torch.cat([stacked[:, :3].sum(0), stacked[:, 3:4].amin(0), stacked[:, 4:].amax(0)])


def compute_band_statistics(sums: Tensor) -> dict[str, Any]:
    """Return the `mean`, `std` and `value_range` fields of `DataInfo`."""
    count, total, squares, low, high = sums
    if not count.all():
        raise InputError("the training images hold only nodata")
    mean = total / count
    std = (squares / count - mean**2).clamp_min(0).sqrt()
    # A constant band would be divided by zero, or by rounding noise.
    std = torch.where(high > low, std, 1)
    return {
        "mean": mean.tolist(),
        "std": std.tolist(),
        "value_range": [float(low.min()), float(high.max())],
    }


def compute_low_percentiles(pixels: Tensor) -> Tensor:
    """Return each band's first percentile, from a subsample of (bands, ...) without NaN."""
    values = pixels.flatten(1)
    return values[:, :: 1 + values.shape[1] // 20_000].nanquantile(LOW_PERCENTILE, 1)
