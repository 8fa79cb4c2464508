"""Checks that every image of a run has the bands and the value scale of its training images."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from lit_rotinv.datasets.image_sources import FileSource, open_band_stack
from lit_rotinv.datasets.info import DataInfo, compute_low_percentiles
from lit_rotinv.errors import raise_all
from lit_rotinv.io.fill_values import check_zero_border
from lit_rotinv.io.grid import Size
from lit_rotinv.io.parallel import read_all
from lit_rotinv.io.raster import Bands, Raster, ReadOptions
from lit_rotinv.io.source import ImageSource, Pixels

log = logging.getLogger(__name__)
# Sentinel-2 products from processing baseline 04.00 add this to every value.
SENTINEL_OFFSET = 1000
SENTINEL_OFFSET_TOLERANCE = 0.3
MIN_SHIFT_SAMPLE_COUNT = 4096


class PixelFormat(NamedTuple):
    """The bands and the stored data type of an image."""

    band_count: int
    dtype: str
    band_names: tuple[str, ...] | None

    @classmethod
    def from_info(cls, info: DataInfo) -> Self:
        return cls(len(info.mean), info.dtype, tuple(info.band_names) if info.band_names else None)

    @classmethod
    def from_source(cls, source: ImageSource) -> Self:
        names = tuple(source.band_names) if source.band_names else None
        return cls(source.band_count, source.dtype, names)


def open_source(paths: Path | list[Path], options: ReadOptions) -> FileSource:
    """Open one file, or a list of files as a band stack."""
    return Raster(paths, options) if isinstance(paths, Path) else open_band_stack(paths, options)


def open_training_sources(
    inputs: Sequence[Path | list[Path]], options: ReadOptions
) -> list[FileSource]:
    """Open each input with the most common pixel format, or raise `InputError` for all others."""
    sources = read_all(lambda paths: open_source(paths, options), inputs, "Checking images")
    common = Counter(map(PixelFormat.from_source, sources)).most_common(1)[0][0]
    rasters = [source for source in sources if isinstance(source, Raster)]
    scaled = next((raster for raster in rasters if (raster.scales != 1).any()), None)
    problems = [
        f"{source.path}: holds {source.dtype} values, but most images hold {common.dtype}"
        for source in sources
        if source.dtype != common.dtype
    ]
    problems += [
        f"{raster.path}: has no scale tag, but {scaled.path} has the scale {scaled.scales[0]:g}"
        for raster in rasters
        if scaled and (raster.scales == 1).all()
    ]
    fullest = max(sources, key=lambda source: source.band_count)
    problems += [
        f"{source.path.parent}: has {source.band_count} band(s), but {fullest.path.parent} has "
        f"{fullest.band_count}. Select the common ones with --data.bands"
        for source in sources
        if not isinstance(source, Raster) and source.band_count < fullest.band_count
    ]
    raise_all(problems)
    return read_all(lambda source: match_bands(source, common), sources, "Checking bands")


def match_bands(
    source: FileSource, expected: PixelFormat, bands_overridden: bool = False
) -> FileSource:
    """Return `source` with the expected bands in their order, or raise `InputError`.

    Args:
        source: The image.
        expected: The format of the training images.
        bands_overridden: If True, skip matching band descriptions against the expected names.
    """
    names = source.band_names
    has_palette = isinstance(source, Raster) and source.palette
    if expected.band_count == 1 and source.band_count == 3 and not has_palette:
        # Many programs save a gray image as three equal bands.
        sample = source.sample_pixels()
        if (sample == sample[:1]).all():
            source = source.select_bands([0])
    elif names and expected.band_names and not bands_overridden and not has_palette:
        if set(expected.band_names) <= set(names):
            source = source.select_bands([names.index(name) for name in expected.band_names])
        elif len(names) == expected.band_count:
            raise source.make_error(
                f"its bands are {', '.join(names)}, but those of the training images are "
                f"{', '.join(expected.band_names)}. If they correspond, list them by number "
                "with predict's --bands"
            )
    if source.band_count != expected.band_count:
        raise source.make_error(
            f"has {source.band_count} band(s), but the training images have {expected.band_count}"
        )
    return source


@dataclass(frozen=True)
class RunReader:
    """Opens images as a run's training images were opened, and checks them against those.

    Attributes:
        info: The run's data description.
        bands: Overrides the run's band selection and the matching of band names.
        nodata: Overrides the run's untagged fill value.
        offset: Overrides the run's offset for files without scale or offset tags.
        any_values: If True, skip the checks of the value range.
    """

    info: DataInfo
    bands: Bands | None = None
    nodata: float | None = None
    offset: float | None = None
    any_values: bool = False

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(
            self.bands or self.info.bands,
            None if self.bands else self.info.band_names,
            self.info.nodata if self.nodata is None else self.nodata,
            self.info.offset if self.offset is None else self.offset,
            self.info.apply_scale_tags,
        )

    def open(self, paths: Path | list[Path]) -> FileSource:
        """Return the image with the run's bands, or raise `InputError`."""
        info = self.info
        source = open_source(paths, self.options)
        source = match_bands(source, PixelFormat.from_info(info), bool(self.bands))
        # Band numbers do not carry over to another layout, unless the bands' names confirm them.
        is_confirmed = self.bands or (source.band_names and info.band_names)
        if info.bands and not is_confirmed and source.stored_band_count not in info.stored_bands:
            raise source.make_error(
                f"has {source.stored_band_count} band(s), but bands {info.bands} were selected "
                f"from files with {info.stored_bands}. List its bands with predict's --bands"
            )
        if self.options.nodata is None and info.is_segmentation and info.mirror_nodata:
            check_zero_border(source)
        is_scaled = isinstance(source, Raster) and source.is_scaled
        self.check_values(source, is_scaled)
        return source

    def check_values(self, source: ImageSource, is_scaled: bool = False) -> None:
        """Raise `InputError` if the values are on another scale than the training images."""
        info = self.info
        is_8_bit = source.dtype == info.dtype == "uint8" and info.value_range[1] > 1
        if self.any_values or (is_8_bit and not is_scaled):
            return
        sample = source.sample_pixels()
        if _is_out_of_range(sample, source.dtype, info):
            low, high = info.value_range
            raise source.make_error(
                f"its {source.dtype} values range from {sample.min():g} to {sample.max():g}, far "
                f"from the training range of {low:g} to {high:g} ({info.dtype}). Rescale it, or "
                "pass predict's --any_values if it is on the same scale"
            )
        if (
            info.low_percentiles
            and self.offset is None
            and sample.shape[1] >= MIN_SHIFT_SAMPLE_COUNT
        ):
            _check_shift(source, sample, info)


def _is_out_of_range(sample: Pixels, dtype: str, info: DataInfo) -> bool:
    # A blank edge tile says nothing about the scale.
    if not sample.any():
        return False
    mean = np.array(info.mean)[:, None]
    std = np.array(info.std)[:, None]
    # Another data type suggests another scale. In the same type, it may be only snow or water.
    is_same_type = dtype == info.dtype or {dtype, info.dtype} == {"float32", "float64"}
    max_deviation, max_fraction, min_magnitude_ratio = (
        (15, 0.5, 0.01) if is_same_type else (6, 0.1, 0.5)
    )
    outlier_fraction = (np.abs(sample - mean) > max_deviation * std).mean()
    is_faint = np.abs(sample).max() < np.abs(mean).mean() * min_magnitude_ratio
    return bool(outlier_fraction > max_fraction or is_faint)


def _check_shift(source: ImageSource, sample: Pixels, info: DataInfo) -> None:
    shifts = compute_low_percentiles(torch.from_numpy(sample)).numpy() - info.low_percentiles
    shift = float(np.median(shifts))
    description = f"the first percentile of every band is shifted by about {shift:+.4g}"
    relative_errors = np.abs(shifts * np.sign(shift) / SENTINEL_OFFSET - 1)
    if len(shifts) > 2 and (relative_errors < SENTINEL_OFFSET_TOLERANCE).all():
        current = info.offset or 0
        raise source.make_error(
            f"{description} from training, as Sentinel-2's untagged offset does. Pass --offset="
            f"{current - np.sign(shift) * SENTINEL_OFFSET:g} (predict) or --data.offset (test) to "
            f"remove it, or --offset={current:g} to keep the values"
        )
    if (shifts * np.sign(shift) > np.array(info.std)).all():
        log.warning(
            "%s: %s from training. If that is an offset, pass --offset.", source.path, description
        )


def describe_sources(
    sources: Sequence[FileSource], sizes: Sequence[Size], options: ReadOptions
) -> dict[str, Any]:
    """Return the `DataInfo` fields for `sources`, which the network receives resized to `sizes`."""
    pixel_sizes = [
        source.grid.pixel_size * (source.grid.window.area / (size[0] * size[1])) ** 0.5
        for source, size in zip(sources, sizes, strict=True)
        if source.grid.pixel_size
    ]
    common = Counter(map(PixelFormat.from_source, sources)).most_common(1)[0][0]
    return {
        "dtype": common.dtype,
        "bands": list(options.bands) if options.bands else None,
        "band_names": list(common.band_names) if common.band_names else None,
        "stored_bands": sorted({source.stored_band_count for source in sources}),
        "pixel_size": [min(pixel_sizes), max(pixel_sizes)] if pixel_sizes else None,
        "nodata": options.nodata,
        "offset": options.offset,
        "apply_scale_tags": options.apply_scale_tags,
    }


def open_sources(
    inputs: Sequence[Path | list[Path]], options: ReadOptions, training_info: DataInfo | None
) -> list[FileSource]:
    """Open the images of a data module: for training, or to evaluate the run `training_info`."""
    if training_info is None:
        return open_training_sources(inputs, options)
    # An option that repeats the run's own is not an override.
    overrides = {
        name: value
        for name in ("bands", "nodata", "offset")
        if (value := getattr(options, name)) != getattr(training_info, name)
    }
    return read_all(replace(RunReader(training_info), **overrides).open, inputs, "Checking images")
