"""Label rasters as one key for each pixel, and the distinct values that they hold."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.datasets.classes import MAX_CLASSES, MaskValue
from lit_rotinv.io.grid import Window
from lit_rotinv.io.raster import Raster
from lit_rotinv.io.source import ImageSource, Pixels

# The key of a masked or transparent pixel. float32 holds every integer up to this magnitude.
MASKED_KEY = -(2**24)
THRESHOLD_HINT = "If the masks are binary with smoothed edges, pass --data.mask_threshold 128"


@dataclass(frozen=True)
class MaskSummary:
    """The distinct values of one mask, in ascending order of their keys.

    Attributes:
        path: The file.
        values: The distinct values.
        counts: The number of pixels of each.
        blank_indices: The indices of the values that the file marks as nodata.
        is_rgb: Whether the mask has three bands.
        has_palette: Whether the mask has a color table.
        is_bilevel: Whether the mask has one bit a pixel.
    """

    path: Path
    values: list[MaskValue]
    counts: list[int]
    blank_indices: list[int]
    is_rgb: bool = False
    has_palette: bool = False
    is_bilevel: bool = False

    @property
    def has_colors(self) -> bool:
        return self.is_rgb or self.has_palette

    def list_labeled(self) -> list[tuple[MaskValue, int]]:
        """Return each value that occurs and is not nodata, with its pixel count."""
        entries = enumerate(zip(self.values, self.counts, strict=True))
        return [entry for index, entry in entries if entry[1] and index not in self.blank_indices]


class MaskSource(ImageSource):
    """A label raster as one band of keys: its values, palette indices, or packed RGB colors.

    Args:
        raster: The label raster.
        threshold: If given, each band becomes 255 from this value up, and 0 below it.
    """

    def __init__(self, raster: Raster, threshold: int | None = None) -> None:
        super().__init__(raster.path, raster.grid, 1)
        self.raster = raster
        self.threshold = threshold
        self.is_rgb = len(raster.bands) == 3
        self.palette = None if raster.is_bilevel and _is_black_and_white(raster) else raster.palette
        if raster.driver == "JPEG" and threshold is None:
            raise self.make_error(f"JPEG changes a mask's values; save it as PNG. {THRESHOLD_HINT}")
        if len(raster.bands) != 1 and not (self.is_rgb and raster.dtype == "uint8"):
            raise self.make_error(
                f"a mask needs one band or 8-bit RGB, got {len(raster.bands)} of {raster.dtype}"
            )
        # The nodata value keeps its key, because a class table may list it as a class.
        nodata = np.array([raster.nodata_values[band - 1] for band in raster.bands], np.float64)
        is_integer = (nodata == nodata.round()).all() and (np.abs(nodata) < -MASKED_KEY).all()
        self.nodata_key = MASKED_KEY
        if is_integer and not raster.is_scaled and threshold is None:
            self.nodata_key = int(self._pack(nodata))

    def _pack(self, bands: NDArray[Any]) -> Any:
        return bands[0] * 65536 + bands[1] * 256 + bands[2] if self.is_rgb else bands[0]

    def read_inside(self, window: Window) -> Pixels:
        values, is_nodata_value, is_masked = self.raster.read_raw(window)
        if self.threshold is not None and not self.palette:
            values = (values >= (1 if self.raster.is_bilevel else self.threshold)) * np.float32(255)
        keys: Pixels = self._pack(values)
        keys[is_nodata_value] = self.nodata_key
        keys[is_masked] = np.nan
        return keys[None]

    def summarize(self, key_counts: Counter[float]) -> MaskSummary:
        """Describe the result of `count_keys`, or raise `InputError` if it is not labels."""
        keys = sorted(key_counts)
        if len(keys) > MAX_CLASSES:
            raise self.make_error(
                f"holds {len(keys)} distinct colors or values, more than the limit of "
                f"{MAX_CLASSES} classes. {THRESHOLD_HINT}"
            )
        if fractional := [key for key in keys if key != round(key)]:
            raise self.make_error(f"holds the value {fractional[0]:g}, but labels must be integers")
        return MaskSummary(
            self.path,
            [self._decode_key(int(key)) for key in keys],
            [key_counts[key] for key in keys],
            [index for index, key in enumerate(keys) if key in (MASKED_KEY, self.nodata_key)],
            self.is_rgb,
            bool(self.palette),
            self.raster.is_bilevel and self.threshold is None,
        )

    def _decode_key(self, key: int) -> MaskValue:
        if self.is_rgb and key >= 0:
            red, green, blue = key.to_bytes(3)
            return MaskValue(red if red == green == blue else None, (red, green, blue))
        if not self.palette or key < 0:
            return MaskValue(key, (key, key, key) if 0 <= key <= 255 else None)
        red, green, blue = self.palette.get(key, (0, 0, 0))[:3]
        if self.threshold is not None:
            red, green, blue = (255 * (part >= self.threshold) for part in (red, green, blue))
            return MaskValue(red if red == green == blue else None, (red, green, blue))
        return MaskValue(key, (red, green, blue))


def _is_black_and_white(raster: Raster) -> bool:
    colors = {color[:3] for color in (raster.palette or {}).values()}
    return colors <= {(0, 0, 0), (255, 255, 255)}


def encode_keys(keys: Pixels) -> tuple[Pixels, NDArray[np.intp], NDArray[np.intp]]:
    """Run-length encode `keys` as (distinct keys, each run's index among them, run lengths).

    Masks have long runs, so sorting runs is much faster than sorting pixels.
    """
    flat = np.nan_to_num(keys.ravel(), nan=MASKED_KEY)
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, indices = np.unique(flat[starts], return_inverse=True)
    return distinct, indices, np.diff(starts, append=len(flat))


def count_keys(keys: Pixels) -> Counter[float]:
    """Return the number of pixels of each key."""
    distinct, indices, lengths = encode_keys(keys)
    counts = np.bincount(indices, lengths).astype(np.int64)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def map_keys(keys: Pixels, lookup: dict[float, int], default: int) -> NDArray[np.uint8]:
    """Return `lookup[key]` for each of `keys`, or `default` for a key that it lacks."""
    distinct, indices, lengths = encode_keys(keys)
    table = np.array([lookup.get(key, default) for key in distinct.tolist()], np.uint8)
    return table[indices].repeat(lengths).reshape(keys.shape)
