"""The one reader of raster files. Validity, scale and offset come from GDAL's masks and tags."""

import atexit
import copy
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from lit_rotinv.errors import InputError
from lit_rotinv.io.drivers import GDAL_OPTIONS, open_dataset
from lit_rotinv.io.fill_values import find_fill_value
from lit_rotinv.io.grid import Grid, Window
from lit_rotinv.io.orientation import get_stored_window, get_upright_size, orient_pixels
from lit_rotinv.io.source import ImageSource, Pixels

MAX_SIZE = 1_000_000
MAX_BAND_COUNT = 512
# PNG and JPEG are decoded from the first row, so a window of a larger file is too slow to read.
MAX_SEQUENTIAL_PIXELS = 500_000_000
OPEN_FILE_COUNT = 64
EXIF_READERS: dict[str, Any] = {"PNG": PngImageFile, "JPEG": JpegImageFile, "WEBP": WebPImageFile}
UNINFORMATIVE_NAMES = {"undefined", "gray", "alpha"}

Bands = Sequence[int | str]


@dataclass(frozen=True)
class ReadOptions:
    """How stored values become the values that a model receives.

    Attributes:
        bands: Band numbers from 1, or names. By default all bands except alpha.
        preferred_names: Names that are selected instead of `bands` if the file has them all.
        nodata: A stored value that is nodata, in addition to the file's own masks. NaN declares
            that there is no untagged fill value.
        offset: Added to the values of files that have no scale or offset tags.
        apply_scale_tags: If False, the scale and offset tags are ignored.
    """

    bands: Bands | None = None
    preferred_names: Sequence[str] | None = None
    nodata: float | None = None
    offset: float | None = None
    apply_scale_tags: bool = True


class RawPixels(NamedTuple):
    """Scaled values or palette indices (bands, H, W), and two (H, W) masks of invalid pixels."""

    values: Pixels
    is_nodata_value: NDArray[np.bool_]
    is_masked: NDArray[np.bool_]


def resolve_bands(path: Path, names: list[str], options: ReadOptions) -> list[int] | None:
    """Return the band numbers that `options` select among bands called `names`, if any."""
    preferred = options.preferred_names
    if preferred and all(names.count(name) == 1 for name in preferred):
        return [names.index(name) + 1 for name in preferred]
    numbers = []
    for band in options.bands or []:
        name = str(band).strip().lower()
        if name.isdigit() and 1 <= int(name) <= len(names):
            numbers.append(int(name))
        elif names.count(name) == 1:
            numbers.append(names.index(name) + 1)
        else:
            raise InputError(f"{path}: has no band {band!r}; its bands are {', '.join(names)}")
    return numbers or None


def get_distinct_names(names: list[str]) -> list[str] | None:
    """Return `names` if they identify the bands, or else None."""
    is_distinct = len(set(names)) == len(names) and not UNINFORMATIVE_NAMES & set(names)
    return names if is_distinct else None


class _File:
    """The key of an open dataset. Hashed by identity, so a new `Raster` rereads its file."""

    def __init__(self, path: Path, is_strict: bool = True) -> None:
        self.path = path
        self.options = GDAL_OPTIONS | ({"GDAL_ERROR_ON_LIBJPEG_WARNING": True} if is_strict else {})


@lru_cache(OPEN_FILE_COUNT)
def _get_dataset(file: _File, process_id: int, thread_id: int) -> DatasetReader:
    """GDAL datasets can be shared by neither processes nor threads."""
    return open_dataset(file.path)


# A dataset that is still open while the interpreter shuts down fails in its finalizer.
atexit.register(_get_dataset.cache_clear)


class Raster(ImageSource):
    """A raster file in any format that GDAL or Pillow reads, rotated upright by its EXIF tag.

    Raises:
        InputError: The file is unreadable, exceeds a limit, or lacks a selected band.
    """

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        self.path = path
        self.options = options or ReadOptions()
        self._file = _File(path)
        self._call(self._read_header)

    def _call[Result](self, function: Callable[[DatasetReader], Result]) -> Result:
        try:
            with rasterio.Env(**self._file.options):
                return function(_get_dataset(self._file, os.getpid(), threading.get_ident()))
        except RasterioError as error:
            cause = error.__cause__ or error
            # libjpeg warns of harmless padding between segments, as it does of lost data.
            is_strict = "GDAL_ERROR_ON_LIBJPEG_WARNING" in self._file.options
            if is_strict and "extraneous bytes" in str(cause):
                self._check_jpeg_is_complete()
                self._file = _File(self.path, is_strict=False)
                return self._call(function)
            raise self.make_error(f"corrupt or truncated ({cause})") from error

    def _check_jpeg_is_complete(self) -> None:
        # GDAL reports only libjpeg's first warning, so padding would hide a truncation.
        try:
            with JpegImageFile(self.path) as image:
                image.draft(None, (1, 1))
                image.load()
        except SyntaxError:
            return  # JPEG data in another container, such as TIFF.
        except OSError as error:
            raise self.make_error(f"corrupt or truncated ({error})") from error

    def _read_header(self, dataset: DatasetReader) -> None:
        self.driver: str = dataset.driver
        self._check_limits(dataset)
        self.files = [Path(name) for name in dataset.files if Path(name).is_file()] or [self.path]
        self.stored_band_count: int = dataset.count
        self.gcps = dataset.gcps
        self.rpcs = dataset.rpcs
        self.tags: dict[str, str] = dataset.tags()
        self.nodata_values = dataset.nodatavals
        self._mask_flags = dataset.mask_flag_enums
        self.is_bilevel = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1"
        self.is_georeferenced = bool(
            dataset.crs or self.gcps[0] or self.rpcs or not dataset.transform.is_identity
        )
        self.orientation = 1 if self.is_georeferenced else self._read_exif_orientation()
        size = get_upright_size(dataset.shape, self.orientation)
        self.grid = Grid(*size, dataset.transform, dataset.crs or None)
        colors = dataset.colorinterp
        self.palette = dataset.colormap(1) if colors[0] == ColorInterp.palette else None
        self._names = [
            (description or color.name).strip().lower()
            for description, color in zip(dataset.descriptions, colors, strict=True)
        ]
        self._dtypes = dataset.dtypes
        tags = zip(dataset.scales, dataset.offsets, strict=True)
        self._scaling = [
            tag
            if self.options.apply_scale_tags and tag != (1, 0)
            else (1, self.options.offset or 0)
            for tag in tags
        ]
        if self.palette:
            self._scaling = [(1, 0)] * dataset.count  # The values are indices.
        self._alpha = colors.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in colors else None
        selected = resolve_bands(self.path, self._names, self.options)
        self._set_bands(selected or [band for band in dataset.indexes if band != self._alpha])
        if self._alpha in self.bands:
            self._alpha = None
        if self._alpha and self.driver in ("GTiff", "VRT") and not self._is_alpha_binary(dataset):
            if not selected:
                raise self.make_error(
                    f"band {self._alpha} is tagged as alpha but seems to hold measurements. "
                    "List the bands to use, with --data.bands (fit) or --bands (predict)"
                )
            self._alpha = None

    def _check_limits(self, dataset: DatasetReader) -> None:
        max_pixels = MAX_SEQUENTIAL_PIXELS if self.driver in EXIF_READERS else MAX_SIZE**2
        if (
            max(dataset.shape) > MAX_SIZE
            or math.prod(dataset.shape) > max_pixels
            or dataset.count > MAX_BAND_COUNT
        ):
            raise self.make_error(
                f"its header declares {dataset.width}×{dataset.height} pixels in {dataset.count} "
                f"bands; the limits are {MAX_SIZE:,} a side, {max_pixels:,} pixels and "
                f"{MAX_BAND_COUNT} bands"
            )
        if any("complex" in dtype for dtype in dataset.dtypes):
            raise self.make_error("holds complex values; convert them to amplitude first")

    def _read_exif_orientation(self) -> int:
        if self.driver not in EXIF_READERS:
            return 1
        # The format classes read only the header, and skip the size limit of `Image.open`.
        try:
            with EXIF_READERS[self.driver](self.path) as image:
                return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
        except (OSError, SyntaxError, ValueError) as error:
            raise self.make_error(f"corrupt or truncated ({error})") from error

    def _is_alpha_binary(self, dataset: DatasetReader) -> bool:
        # GDAL tags the fourth 8-bit band as alpha by default, so near infrared often is.
        rows = np.linspace(0, dataset.height - 1, min(dataset.height, 9), dtype=int).tolist()
        windows = [Window(row, 0, 1, dataset.width).to_ranges() for row in rows]
        values = np.concatenate([dataset.read(self._alpha, window=window) for window in windows])
        return bool(((values > 0) & (values < values.max())).mean() <= (values > 0).mean() / 2)

    def _set_bands(self, bands: list[int]) -> None:
        self.bands = bands
        self.dtype = np.result_type(*(self._dtypes[band - 1] for band in bands)).name
        self.scales, self.offsets = np.array([self._scaling[band - 1] for band in bands]).T
        self.is_scaled = bool((self.scales != 1).any() or self.offsets.any())
        names = ["red", "green", "blue"] if self.palette else [self._names[b - 1] for b in bands]
        self.band_count = len(names)
        self.band_names = get_distinct_names(names)

    def select_bands(self, indices: Sequence[int]) -> Self:
        """Return a reader of a subset of this one's bands, by index from 0."""
        raster = copy.copy(self)
        raster._set_bands([self.bands[index] for index in indices])
        return raster

    def with_orientation(self, orientation: int) -> Self:
        """Return a reader that applies this EXIF orientation instead of the file's."""
        raster = copy.copy(self)
        stored_size = get_upright_size(self.grid.size, self.orientation)
        raster.orientation = orientation
        raster.grid = Grid(*get_upright_size(stored_size, orientation))
        return raster

    @property
    def has_mask(self) -> bool:
        """Whether the file or the options can mark a pixel as invalid."""
        flags = [self._mask_flags[band - 1] for band in self.bands]
        has_gdal_mask = any(flag != [MaskFlags.all_valid] for flag in flags)
        return bool(has_gdal_mask or self._alpha or self.options.nodata is not None)

    def read_validity(self, window: Window) -> NDArray[np.bool_]:
        if self.has_mask or self.palette or np.dtype(self.dtype).kind == "f":
            return super().read_validity(window)
        return np.ones(window.size, bool)

    def read_inside(self, window: Window) -> Pixels:
        pixels, is_nodata_value, is_masked = self.read_raw(window, self.options.nodata is None)
        invalid = is_nodata_value | is_masked
        if self.palette:
            table = np.array([self.palette[i] for i in range(len(self.palette))], np.float32)
            rgba = table.T.take(pixels[0].astype(np.intp), axis=1, mode="clip")
            pixels = rgba[:3]
            invalid |= rgba[3] == 0
        if invalid.any():
            pixels[:, invalid] = np.nan
        return pixels

    def read_raw(self, window: Window, reject_fill_values: bool = False) -> RawPixels:
        """Read a window inside the grid, without expanding the palette or applying the masks."""
        ranges = get_stored_window(window, self.grid.size, self.orientation).to_ranges()
        raw = self._call(lambda dataset: self._read_stored(dataset, ranges))
        if reject_fill_values:
            fill_value = find_fill_value(
                raw.values, raw.is_nodata_value | raw.is_masked, self.dtype
            )
            if fill_value is not None:
                raise self.make_error(
                    f"holds the fill value {fill_value:.9g}, which is not tagged as nodata. Pass "
                    f"--data.nodata={fill_value:.9g} (fit) or --nodata={fill_value:.9g} (predict), "
                    "or pass nan to keep it as data"
                )
        values = raw.values
        if self.is_scaled:
            with np.errstate(over="ignore"):
                values = values * self.scales[:, None, None] + self.offsets[:, None, None]
                values = values.astype(np.float32)
        arrays: Any = (orient_pixels(array, self.orientation) for array in (values, *raw[1:]))
        return RawPixels(*arrays)

    def _read_stored(self, dataset: DatasetReader, ranges: Any) -> RawPixels:
        if len({self._dtypes[band - 1] for band in self.bands}) == 1:
            stored = dataset.read(self.bands, window=ranges)
        else:
            stored = np.stack([dataset.read(band, window=ranges) for band in self.bands])
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32, copy=False)
        is_nodata_value = np.zeros(values.shape[1:], bool)
        is_masked = np.zeros(values.shape[1:], bool)
        flags = {flag for band in self.bands for flag in self._mask_flags[band - 1]}
        if MaskFlags.nodata in flags:
            invalid = dataset.read_masks(self.bands, window=ranges) == 0
            is_nodata_value = self._combine_bands(invalid, self.nodata_values[self.bands[0] - 1])
        elif not flags & {MaskFlags.alpha, MaskFlags.all_valid} or not flags:
            is_masked = (dataset.read_masks(self.bands, window=ranges) == 0).any(0)
            # GDAL's mask band takes precedence over the nodata tag, but a file can have both.
            is_nodata_value = self._match_value(values, self.nodata_values[self.bands[0] - 1])
        if self.options.nodata is not None:
            is_nodata_value |= self._match_value(values, self.options.nodata)
        if self._alpha:
            is_masked |= dataset.read(self._alpha, window=ranges) == 0
        if stored.dtype.kind == "f":
            is_masked |= ~np.isfinite(values).all(0)
        return RawPixels(values, is_nodata_value, is_masked)

    def _match_value(self, values: Pixels, nodata: float | None) -> NDArray[np.bool_]:
        if nodata is None:
            return np.zeros(values.shape[1:], bool)
        # The tolerance accepts a rounded form of float32's minimum.
        tolerance = 1e-5 if abs(nodata) > 1e30 else 0
        with np.errstate(over="ignore", invalid="ignore"):
            return self._combine_bands(np.isclose(values, nodata, tolerance, 0), nodata)

    def _combine_bands(self, invalid: NDArray[np.bool_], nodata: float | None) -> Any:
        # An unsigned 0 or 255 in only some bands is the value of a dark or saturated band.
        is_ambiguous = np.dtype(self.dtype).kind == "u" and nodata in (0, 255)
        return invalid.all(0) if is_ambiguous else invalid.any(0)
